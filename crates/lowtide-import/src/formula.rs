//! Lets a lowering write an elementwise formula with Rust's operators, as in `x * x + 1.0`.
//!
//! Each operation on a [`Term`] adds a node to the graph. The builder's methods can fail and Rust's operators cannot,
//! so the first error is stored, the remaining operations do nothing, and [`evaluate`] returns the error at the end.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Neg, Sub};

use lowtide_error::{Error, Result};
use lowtide_ir::{BinaryOp, Builder, DType, NodeId, Operand, ReduceOp, UnaryOp};

/// The builder, which is moved here while a formula is evaluated, and the first error that it returned.
type Context = RefCell<(Builder, Option<Error>)>;

/// A tensor inside a formula.
#[derive(Clone, Copy)]
pub(crate) struct Term<'a> {
    context: &'a Context,
    node: NodeId,
}

impl From<Term<'_>> for Operand {
    fn from(term: Term<'_>) -> Self {
        term.node.into()
    }
}

/// The type in which the frameworks compute inside one operator: f32 for 16-bit floats, and otherwise `dtype` itself.
pub(crate) fn widened(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}

/// Adds `formula` to the graph, with the operands converted to `dtype`. A formula on 16-bit floats is computed in f32
/// and rounded once at the end, as the frameworks do it.
pub(crate) fn evaluate<const N: usize>(
    builder: &mut Builder,
    dtype: DType,
    operands: [NodeId; N],
    formula: impl FnOnce([Term<'_>; N]) -> Term<'_>,
) -> Result<NodeId> {
    let context = RefCell::new((std::mem::take(builder), None));
    let node = formula(operands.map(|node| Term { context: &context, node }.cast(widened(dtype)))).node;
    let error;
    (*builder, error) = context.into_inner();
    match error {
        Some(error) => Err(error),
        None if builder.dtype(node) == widened(dtype) => builder.cast(node, dtype),
        None => Ok(node),
    }
}

/// Evaluates a formula of one tensor, in that tensor's element type.
pub(crate) fn map(builder: &mut Builder, x: NodeId, function: impl FnOnce(Term<'_>) -> Term<'_>) -> Result<NodeId> {
    evaluate(builder, builder.dtype(x), [x], |[x]| function(x))
}

impl Term<'_> {
    /// Applies any method of the builder to this term. After an error it does nothing, and returns the term unchanged.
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

    pub fn dtype(self) -> DType {
        self.context.borrow().0.dtype(self.node)
    }

    /// A constant with this term's element type.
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

    /// Reduces `axes`, and keeps them with size 1 so that the result broadcasts against this term.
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

    /// Takes `if_true` where this term is true, and `if_false` elsewhere.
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
