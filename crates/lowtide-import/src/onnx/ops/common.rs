//! Small combinations of the builder's methods that several families of ONNX operators use.

use lowtide_error::Result;
use lowtide_ir::{BinaryOp, Builder, DType, NodeId, Operand, Scalar, UnaryOp};

/// The numbers `0..len`, followed by `trailing` axes of size 1.
pub fn iota(b: &mut Builder, len: usize, trailing: usize) -> Result<NodeId> {
    b.tabulate(DType::I64, &[&[len], &vec![1; trailing][..]].concat(), |index| Scalar::Int(index as i64))
}

pub fn full_like(b: &mut Builder, x: NodeId, dtype: DType, value: impl Into<Scalar>) -> Result<NodeId> {
    let shape = b.shape(x).to_vec();
    b.full(dtype, &shape, value)
}

/// Takes `x` where `condition` is true, and `otherwise` elsewhere.
pub fn keep_where(b: &mut Builder, condition: NodeId, x: NodeId, otherwise: impl Into<Scalar>) -> Result<NodeId> {
    let otherwise = b.scalar(b.dtype(x), otherwise);
    b.select(condition, x, otherwise)
}

/// Takes `replacement` where `condition` is true, and `x` elsewhere.
pub fn replace_where(b: &mut Builder, condition: NodeId, replacement: impl Into<Scalar>, x: NodeId) -> Result<NodeId> {
    let replacement = b.scalar(b.dtype(x), replacement);
    b.select(condition, replacement, x)
}

pub fn not_equal(b: &mut Builder, x: NodeId, other: impl Into<Operand>) -> Result<NodeId> {
    let equal = b.binary(BinaryOp::Equal, x, other)?;
    b.unary(UnaryOp::Not, equal)
}

pub fn is_between(b: &mut Builder, x: NodeId, low: i64, high: i64) -> Result<NodeId> {
    let nearest = b.clamp(x, low, high)?;
    b.binary(BinaryOp::Equal, nearest, x)
}

/// Fails the call, as ONNX Runtime does, unless every sequence fits in `steps`.
pub fn check_lengths(b: &mut Builder, lengths: NodeId, steps: usize) -> Result<()> {
    let lengths = b.cast(lengths, DType::I64)?;
    let fits = is_between(b, lengths, 0, steps as i64)?;
    b.check(fits, &format!("the length of a sequence is not between 0 and {steps}"))
}

/// Computes `x * factor + offset`.
pub fn affine(b: &mut Builder, x: NodeId, factor: impl Into<Operand>, offset: impl Into<Operand>) -> Result<NodeId> {
    let scaled = b.mul(x, factor)?;
    b.add(scaled, offset)
}

pub fn add_optional(b: &mut Builder, x: NodeId, term: Option<NodeId>) -> Result<NodeId> {
    term.map_or(Ok(x), |term| b.add(x, term))
}
