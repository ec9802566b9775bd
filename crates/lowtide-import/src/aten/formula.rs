//! Elementwise formulas written with Rust's operators.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Neg, Sub};

use lowtide_ir::{BinaryOp, Builder, DType, Error, NodeId, Operand, ReduceOp, Result, UnaryOp};

use super::Call;
use super::dtype::{floating, widened};

/// Holds the builder while a formula is evaluated, and the first error.
type Context = RefCell<(Builder, Option<Error>)>;

#[derive(Clone, Copy)]
pub(super) struct Term<'a> {
    context: &'a Context,
    node: NodeId,
}

impl From<Term<'_>> for Operand {
    fn from(term: Term<'_>) -> Self {
        term.node.into()
    }
}

impl Call<'_, '_> {
    /// Evaluates `formula` on the operands as `dtype`, rounding half-precision results once, at the end.
    pub fn formula<const N: usize>(
        &mut self,
        dtype: DType,
        operands: [NodeId; N],
        formula: impl FnOnce([Term<'_>; N]) -> Term<'_>,
    ) -> Result<NodeId> {
        let context = RefCell::new((std::mem::take(self.builder()), None));
        let node = formula(operands.map(|node| Term { context: &context, node }.cast(widened(dtype)))).node;
        let (builder, error) = context.into_inner();
        *self.builder() = builder;
        match error {
            Some(error) => Err(error),
            None if self.dtype(node) == widened(dtype) => self.builder().cast(node, dtype),
            None => Ok(node),
        }
    }

    /// A function of `self` whose result is a float even for integers.
    pub fn float_formula(&mut self, formula: impl FnOnce(Term<'_>) -> Term<'_>) -> Result<NodeId> {
        let x = self.node("self")?;
        self.formula(floating(self.dtype(x)), [x], |[x]| formula(x))
    }

    /// A formula of named tensors and numbers in `dtype`.
    pub fn formula_of<const N: usize>(
        &mut self,
        dtype: DType,
        names: [&str; N],
        formula: impl FnOnce([Term<'_>; N]) -> Term<'_>,
    ) -> Result<NodeId> {
        let nodes = names.iter().map(|name| self.operand(name, widened(dtype))).collect::<Result<Vec<_>>>()?;
        self.formula(dtype, std::array::from_fn(|index| nodes[index]), formula)
    }
}

impl Term<'_> {
    /// Any other step of the builder. After an error, terms are placeholders and nothing more is built.
    pub fn then(self, step: impl FnOnce(&mut Builder, NodeId) -> Result<NodeId>) -> Self {
        let (builder, error) = &mut *self.context.borrow_mut();
        if error.is_some() {
            return self;
        }
        let node = step(builder, self.node).map_err(|cause| *error = Some(cause)).unwrap_or(self.node);
        Self { node, ..self }
    }

    pub fn node(self) -> NodeId {
        self.node
    }

    /// A number of this term's type.
    pub fn number(self, value: f64) -> Self {
        self.then(|builder, x| Ok(builder.scalar(builder.dtype(x), value)))
    }

    pub fn cast(self, dtype: DType) -> Self {
        self.then(|builder, x| builder.cast(x, dtype))
    }

    pub fn apply(self, op: UnaryOp) -> Self {
        self.then(|builder, x| builder.unary(op, x))
    }

    pub fn with(self, op: BinaryOp, other: impl Into<Operand>) -> Self {
        self.then(|builder, x| builder.binary(op, x, other))
    }

    /// Keeps the reduced axes.
    pub fn reduce(self, op: ReduceOp, axes: &[usize]) -> Self {
        self.then(|builder, x| builder.reduce(op, x, axes, true))
    }

    pub fn max(self, other: impl Into<Operand>) -> Self {
        self.with(BinaryOp::Max, other)
    }

    pub fn min(self, other: impl Into<Operand>) -> Self {
        self.with(BinaryOp::Min, other)
    }

    pub fn equals(self, other: impl Into<Operand>) -> Self {
        self.with(BinaryOp::Equal, other)
    }

    pub fn below(self, other: impl Into<Operand>) -> Self {
        self.with(BinaryOp::Less, other)
    }

    pub fn above(self, bound: f64) -> Self {
        self.number(bound).below(self)
    }

    pub fn is_nan(self) -> Self {
        self.equals(self).apply(UnaryOp::Not)
    }

    /// `if_true` where this term holds, and `if_false` elsewhere.
    pub fn choose(self, if_true: Self, if_false: Self) -> Self {
        self.then(|builder, condition| builder.select(condition, if_true.node, if_false.node))
    }
}

macro_rules! binary_operators {
    ($($name:ident $method:ident),*) => {$(
        impl<T: Into<Operand>> $name<T> for Term<'_> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.with(BinaryOp::$name, other)
            }
        }
    )*};
}

binary_operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Term<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.apply(UnaryOp::Neg)
    }
}
