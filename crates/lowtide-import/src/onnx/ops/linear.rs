//! Lowers ONNX's matrix products.

use lowtide_error::{Result, ensure};
use lowtide_ir::{Builder, NodeId};

use super::common::add_optional;
use crate::onnx::call::{Call, dims};
use crate::onnx::operator::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("MatMul", |b, c| b.matmul(c.input(0)?, c.input(1)?)),
    one("Gemm", gemm).attributes("alpha beta transA transB").widened(),
    one("Einsum", |b, c| b.einsum(c.text("equation", "")?, &c.all_inputs()?)).attributes("equation").widened(),
    one("GroupedMatMul", grouped_matmul).attributes("transB").widened(),
];

/// Input `index`, with its last two axes swapped if the attribute `flag` says so.
fn transposed_if(b: &mut Builder, c: &Call, index: usize, flag: &str) -> Result<NodeId> {
    let (x, rank) = (c.input(index)?, b.rank(c.input(index)?));
    if c.flag(flag)? && rank >= 2 { b.transpose(x, rank - 2, rank - 1) } else { Ok(x) }
}

fn scaled(b: &mut Builder, x: NodeId, factor: f64) -> Result<NodeId> {
    ensure!(b.dtype(x).is_float() || factor.fract() == 0.0, Unsupported, "it scales integers by {factor}");
    b.mul(x, factor)
}

pub fn scaled_product(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (left, right) = (transposed_if(b, c, 0, "transA")?, transposed_if(b, c, 1, "transB")?);
    let product = b.matmul(left, right)?;
    scaled(b, product, c.float("alpha", 1.0)?)
}

fn gemm(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (product, beta) = (scaled_product(b, c)?, c.float("beta", 1.0)?);
    let bias = c.optional(2)?.filter(|_| beta != 0.0).map(|bias| scaled(b, bias, beta)).transpose()?;
    add_optional(b, product, bias)
}

fn grouped_matmul(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (x, weights, groups) = (c.input(0)?, transposed_if(b, c, 1, "transB")?, c.input(2)?);
    let ([rows, depth], [_, _, columns], [_, choices]) = (dims(b, x)?, dims(b, weights)?, dims(b, groups)?);
    let (x, chosen) = (b.reshape(x, &[rows, 1, 1, depth])?, b.gather(weights, groups, 0, false)?);
    let product = b.matmul(x, chosen)?;
    let product = b.reshape(product, &[rows, choices, columns])?;
    let bias = c.optional(3)?.map(|bias| b.gather(bias, groups, 0, false)).transpose()?;
    add_optional(b, product, bias)
}
