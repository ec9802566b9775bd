//! Elementwise operators and reductions.
//!
//! Operands must have the same element type, and their shapes broadcast by NumPy's rule.

use lowtide_error::{Result, bail, ensure};

use super::Builder;
use crate::graph::NodeId;
use crate::op::{BinaryOp, Op, ReduceOp, UnaryOp};
use crate::types::{DType, Scalar, broadcast_shapes};

/// The second operand of an arithmetic method. A number is converted to the first operand's element type.
#[derive(Clone, Copy, Debug)]
pub enum Operand {
    Node(NodeId),
    Number(Scalar),
}

impl From<NodeId> for Operand {
    fn from(id: NodeId) -> Self {
        Self::Node(id)
    }
}

impl<T: Into<Scalar>> From<T> for Operand {
    fn from(value: T) -> Self {
        Self::Number(value.into())
    }
}

impl Builder {
    /// Applies `op` to every element of `x`.
    pub fn unary(&mut self, op: UnaryOp, x: NodeId) -> Result<NodeId> {
        let dtype = self.dtype(x);
        ensure!(op.accepts(dtype), Input, "{op:?} is not defined on {dtype}");
        self.push(Op::Unary(op), &[x], dtype, self.shape(x).to_vec())
    }

    /// Applies `op` to `a` and `b`. Multiplying by, dividing by or raising to 1 adds no arithmetic, and a square
    /// becomes a product.
    pub fn binary(&mut self, op: BinaryOp, a: NodeId, b: impl Into<Operand>) -> Result<NodeId> {
        let b = match b.into() {
            Operand::Node(id) => id,
            Operand::Number(value) => self.scalar(self.dtype(a), value),
        };
        let dtype = self.common_dtype(format_args!("{op:?}"), &[a, b])?;
        ensure!(op.accepts(dtype), Input, "{op:?} is not defined on {dtype}");
        let shape = broadcast_shapes(self.shape(a), self.shape(b))?;
        let number = self.node(b).constant.as_ref().and_then(|constant| constant.splat()).map(Scalar::to_f64);
        match (op, number) {
            (BinaryOp::Mul | BinaryOp::Div | BinaryOp::Pow, Some(1.0)) => self.broadcast(a, &shape),
            (BinaryOp::Pow, Some(2.0)) if shape == self.shape(a) => self.mul(a, a),
            _ => self.push(Op::Binary(op), &[a, b], if op.is_comparison() { DType::Bool } else { dtype }, shape),
        }
    }

    /// Computes `a + b`.
    pub fn add(&mut self, a: NodeId, b: impl Into<Operand>) -> Result<NodeId> {
        self.binary(BinaryOp::Add, a, b)
    }

    /// Computes `a - b`.
    pub fn sub(&mut self, a: NodeId, b: impl Into<Operand>) -> Result<NodeId> {
        self.binary(BinaryOp::Sub, a, b)
    }

    /// Computes `a * b`.
    pub fn mul(&mut self, a: NodeId, b: impl Into<Operand>) -> Result<NodeId> {
        self.binary(BinaryOp::Mul, a, b)
    }

    /// Computes `a / b`. An integer quotient is truncated towards zero.
    pub fn div(&mut self, a: NodeId, b: impl Into<Operand>) -> Result<NodeId> {
        self.binary(BinaryOp::Div, a, b)
    }

    /// Computes `min(max(x, low), high)`.
    pub fn clamp(&mut self, x: NodeId, low: impl Into<Operand>, high: impl Into<Operand>) -> Result<NodeId> {
        let raised = self.binary(BinaryOp::Max, x, low)?;
        self.binary(BinaryOp::Min, raised, high)
    }

    /// Computes the remainder that has the sign of the divisor, like Python's `%`.
    pub fn floor_rem(&mut self, a: NodeId, b: NodeId) -> Result<NodeId> {
        let (remainder, off_by_one) = self.truncated_remainder(a, b)?;
        let corrected = self.add(remainder, b)?;
        self.select(off_by_one, corrected, remainder)
    }

    /// Computes the quotient rounded towards negative infinity, like Python's `//`.
    pub fn floor_div(&mut self, a: NodeId, b: NodeId) -> Result<NodeId> {
        let (remainder, off_by_one) = self.truncated_remainder(a, b)?;
        let multiple = self.sub(a, remainder)?;
        let quotient = self.div(multiple, b)?;
        let correction = self.cast(off_by_one, self.dtype(a))?;
        let quotient = self.sub(quotient, correction)?;
        if !self.dtype(a).is_float() {
            return Ok(quotient);
        }
        let rounded = self.unary(UnaryOp::Round, quotient)?;
        // Two special cases come from the plain quotient: the infinity when the divisor is zero, and the sign when the
        // result is zero.
        let (plain, is_zero) = (self.div(a, b)?, self.binary(BinaryOp::Equal, rounded, 0.0)?);
        let (signed_zero, by_zero) = (self.mul(plain, 0.0)?, self.binary(BinaryOp::Equal, b, 0.0)?);
        let rounded = self.select(is_zero, signed_zero, rounded)?;
        self.select(by_zero, plain, rounded)
    }

    /// Returns C's remainder, and a mask of the elements where it is not zero and its sign differs from the divisor's.
    fn truncated_remainder(&mut self, a: NodeId, b: NodeId) -> Result<(NodeId, NodeId)> {
        let remainder = self.binary(BinaryOp::Rem, a, b)?;
        let (negative, divisor_negative) =
            (self.binary(BinaryOp::Less, remainder, 0.0)?, self.binary(BinaryOp::Less, b, 0.0)?);
        let signs_differ = self.binary(BinaryOp::Xor, negative, divisor_negative)?;
        let inexact = self.cast(remainder, DType::Bool)?;
        Ok((remainder, self.binary(BinaryOp::And, signs_differ, inexact)?))
    }

    /// Takes each element from `if_true` or `if_false`, according to `condition`.
    pub fn select(&mut self, condition: NodeId, if_true: NodeId, if_false: NodeId) -> Result<NodeId> {
        let dtype = self.common_dtype("Select", &[if_true, if_false])?;
        ensure!(self.dtype(condition) == DType::Bool, Input, "a condition must be bool, not {}", self.dtype(condition));
        let shape = broadcast_shapes(self.shape(if_true), self.shape(if_false))?;
        let shape = broadcast_shapes(&shape, self.shape(condition))?;
        self.push(Op::Select, &[condition, if_true, if_false], dtype, shape)
    }

    /// Converts `x` to `dtype`, by the rules of [`Scalar::cast`].
    pub fn cast(&mut self, x: NodeId, dtype: DType) -> Result<NodeId> {
        if self.dtype(x) == dtype { Ok(x) } else { self.push(Op::Cast, &[x], dtype, self.shape(x).to_vec()) }
    }

    /// Reduces `x` over `axes`, which may be given in any order. With `keep_axes` they remain in the result, with size
    /// 1.
    ///
    /// `Mean` needs floats, `Sum` and `Product` refuse bool, and `ArgMax` and `ArgMin` take exactly one axis.
    pub fn reduce(&mut self, op: ReduceOp, x: NodeId, axes: &[usize], keep_axes: bool) -> Result<NodeId> {
        let (mut shape, mut count, dtype) = (self.shape(x).to_vec(), 1, self.dtype(x));
        let mut axes = axes.to_vec();
        axes.sort_unstable();
        ensure!(axes.windows(2).all(|pair| pair[0] != pair[1]), Input, "{op:?} is given an axis twice");
        for &axis in &axes {
            count *= self.check_axis(x, axis)?;
            shape[axis] = 1;
        }
        let gives_index = matches!(op, ReduceOp::ArgMax | ReduceOp::ArgMin);
        ensure!(!gives_index || axes.len() == 1, Input, "{op:?} takes one axis, not {}", axes.len());
        let defined = match op {
            ReduceOp::Mean => dtype.is_float(),
            ReduceOp::Sum | ReduceOp::Product => dtype != DType::Bool,
            _ => true,
        };
        ensure!(defined, Input, "{op:?} is not defined on {dtype}");
        let reduced = match (count, op) {
            (0, ReduceOp::Sum) => self.full(dtype, &shape, 0.0)?,
            (0, ReduceOp::Product) => self.full(dtype, &shape, 1.0)?,
            (0, ReduceOp::Mean) => self.full(dtype, &shape, f64::NAN)?,
            (0, ReduceOp::Max | ReduceOp::Min) if dtype == DType::Bool => {
                self.full(dtype, &shape, op == ReduceOp::Min)?
            }
            (0, _) => bail!(Input, "{op:?} over an empty axis of {} has no value", self.ty(x)),
            (1, _) if !gives_index => x,
            _ => {
                let op = Op::Reduce { op, axes: axes.clone() };
                self.push(op, &[x], if gives_index { DType::I64 } else { dtype }, shape)?
            }
        };
        if keep_axes { Ok(reduced) } else { self.squeeze(reduced, &axes) }
    }

    /// Computes the inclusive running sum along `axis`.
    pub fn cumsum(&mut self, x: NodeId, axis: usize) -> Result<NodeId> {
        self.check_axis(x, axis)?;
        ensure!(self.dtype(x) != DType::Bool, Input, "CumSum is not defined on bool");
        self.push(Op::CumSum { axis }, &[x], self.dtype(x), self.shape(x).to_vec())
    }
}
