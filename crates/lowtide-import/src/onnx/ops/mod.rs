//! The tables of ONNX operators, with one file for each family.
//!
//! Each table entry names an operator and the function that lowers it. See [`operator`](super::operator) for what an
//! entry can declare, and CONTRIBUTING.md for how to add one.

mod activation;
mod attention;
mod convolution;
mod create;
mod index;
mod linear;
mod loss;
mod math;
mod microsoft;
mod normalization;
mod pooling;
mod quantized;
mod recurrent;
mod reduce;
mod resize;
mod sampling;
mod scatter;
mod sequence;
mod shape;
mod signal;

use lowtide_error::{Result, bail};
use lowtide_ir::{BinaryOp, Builder, DType, NodeId, Operand, Scalar, UnaryOp};

use super::call::{Call, Value};
use super::model::Node;
use super::trace::{Scope, Tracer};

const FAMILIES: &[&[Operator]] = &[
    activation::OPERATORS,
    attention::OPERATORS,
    convolution::OPERATORS,
    create::OPERATORS,
    index::OPERATORS,
    linear::OPERATORS,
    loss::OPERATORS,
    math::OPERATORS,
    microsoft::OPERATORS,
    normalization::OPERATORS,
    pooling::OPERATORS,
    quantized::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    resize::OPERATORS,
    sampling::OPERATORS,
    scatter::OPERATORS,
    sequence::OPERATORS,
    shape::OPERATORS,
    signal::OPERATORS,
    super::control::OPERATORS,
];

pub fn all() -> impl Iterator<Item = &'static Operator> {
    FAMILIES.iter().copied().flatten()
}

type Lower<T> = fn(&mut Builder, &Call) -> Result<T>;
type LowerControl = for<'m> fn(&mut Tracer<'m, '_>, &Call<'m>, &Scope<'m, '_>) -> Result<Vec<Value>>;

/// How a node is turned into nodes of the IR.
#[derive(Clone, Copy)]
pub enum Lowering {
    One(Lower<NodeId>),
    /// The function returns several tensors. It may leave out trailing outputs that nothing uses.
    Many(Lower<Vec<NodeId>>),
    Value(Lower<Value>),
    Control(LowerControl),
}

/// One row of an operator table.
#[derive(Clone, Copy)]
pub struct Operator {
    pub name: &'static str,
    pub lowering: Lowering,
    /// The attributes that the lowering handles, separated by spaces. A node with any other attribute is refused.
    attributes: &'static str,
    /// The inputs whose values are read while tracing. A model input that reaches one is traced as a constant.
    pub fixed: &'static [usize],
    /// An input that is read while tracing, but that normally holds data, such as `NonZero`'s. It must be constant
    /// already, because no model input is traced as a constant for its sake.
    pub constant_only: Option<usize>,
    /// An input of which only the shape or type is used.
    pub shape_only: Option<usize>,
    /// Whether 16-bit floats are converted to f32 first and rounded once at the end. Lowerings of several steps need
    /// this.
    pub widens: bool,
}

const fn operator(name: &'static str, lowering: Lowering) -> Operator {
    Operator { name, lowering, attributes: "", fixed: &[], constant_only: None, shape_only: None, widens: false }
}

/// An operator with one tensor as its output.
const fn one(name: &'static str, lower: Lower<NodeId>) -> Operator {
    operator(name, Lowering::One(lower))
}

/// An operator with several tensors as its outputs.
const fn many(name: &'static str, lower: Lower<Vec<NodeId>>) -> Operator {
    operator(name, Lowering::Many(lower))
}

/// An operator whose output may be a sequence or an optional.
const fn value(name: &'static str, lower: Lower<Value>) -> Operator {
    operator(name, Lowering::Value(lower))
}

/// An operator that runs a subgraph.
pub const fn control(name: &'static str, lower: LowerControl) -> Operator {
    operator(name, Lowering::Control(lower))
}

impl Operator {
    pub const fn with(self, attributes: &'static str) -> Self {
        Self { attributes, ..self }
    }

    pub const fn fixing(self, fixed: &'static [usize]) -> Self {
        Self { fixed, ..self }
    }

    const fn on_constant(self, input: usize) -> Self {
        Self { constant_only: Some(input), ..self }
    }

    const fn measuring(self, input: usize) -> Self {
        Self { shape_only: Some(input), ..self }
    }

    const fn widened(self) -> Self {
        Self { widens: true, ..self }
    }

    /// Refuses a node with an attribute that the lowering does not handle. Names that start with an underscore are
    /// annotations of other tools, and are ignored.
    pub fn check(&self, node: &Node) -> Result<()> {
        let is_known = |name: &str| name.starts_with('_') || self.attributes.split(' ').any(|known| known == name);
        match node.attributes.iter().find(|(name, _)| !is_known(name)) {
            Some((name, _)) => bail!(Unsupported, "lowtide lacks its attribute `{}`", name.escape_debug()),
            None => Ok(()),
        }
    }
}

/// The numbers `0..len`, followed by `trailing` axes of size 1.
fn iota(b: &mut Builder, len: usize, trailing: usize) -> Result<NodeId> {
    b.tabulate(DType::I64, &[&[len], &vec![1; trailing][..]].concat(), |index| Scalar::Int(index as i64))
}

fn full_like(b: &mut Builder, x: NodeId, dtype: DType, value: impl Into<Scalar>) -> Result<NodeId> {
    let shape = b.shape(x).to_vec();
    b.full(dtype, &shape, value)
}

/// Takes `x` where `condition` is true, and `otherwise` elsewhere.
fn keep_where(b: &mut Builder, condition: NodeId, x: NodeId, otherwise: impl Into<Scalar>) -> Result<NodeId> {
    let otherwise = b.scalar(b.dtype(x), otherwise);
    b.select(condition, x, otherwise)
}

/// Takes `replacement` where `condition` is true, and `x` elsewhere.
fn replace_where(b: &mut Builder, condition: NodeId, replacement: impl Into<Scalar>, x: NodeId) -> Result<NodeId> {
    let replacement = b.scalar(b.dtype(x), replacement);
    b.select(condition, replacement, x)
}

fn not_equal(b: &mut Builder, x: NodeId, other: impl Into<Operand>) -> Result<NodeId> {
    let equal = b.binary(BinaryOp::Equal, x, other)?;
    b.unary(UnaryOp::Not, equal)
}

fn is_between(b: &mut Builder, x: NodeId, low: i64, high: i64) -> Result<NodeId> {
    let nearest = b.clamp(x, low, high)?;
    b.binary(BinaryOp::Equal, nearest, x)
}

/// Fails the call, as ONNX Runtime does, unless every sequence fits in `steps`.
fn check_lengths(b: &mut Builder, lengths: NodeId, steps: usize) -> Result<()> {
    let lengths = b.cast(lengths, DType::I64)?;
    let fits = is_between(b, lengths, 0, steps as i64)?;
    b.check(fits, &format!("the length of a sequence is not between 0 and {steps}"))
}

/// Computes `x * factor + offset`.
fn affine(b: &mut Builder, x: NodeId, factor: impl Into<Operand>, offset: impl Into<Operand>) -> Result<NodeId> {
    let scaled = b.mul(x, factor)?;
    b.add(scaled, offset)
}

fn add_optional(b: &mut Builder, x: NodeId, term: Option<NodeId>) -> Result<NodeId> {
    term.map_or(Ok(x), |term| b.add(x, term))
}
