//! Lowers matrix products and linear layers.

use lowtide_error::{Result, ensure};
use lowtide_ir::{Builder, NodeId, ReduceOp, ShapeText};

use crate::aten::call::Call;
use crate::aten::entry::{Entry, contiguous, out_of_place};

pub(super) const OPERATORS: &[Entry] =
    &[
        out_of_place("linear", "input weight bias=None", |c| {
            let (x, weights, bias) = (c.node("input")?, c.node("weight")?, c.optional("bias", Call::node)?);
            linear(c.builder(), x, weights, bias)
        }),
        out_of_place("matmul linalg_matmul", "self other", product),
        contiguous("mm bmm mv dot vdot", "self other", product),
        contiguous("addmm addmv baddbmm", "input self other beta=1 alpha=1", |c| {
            let product = product(c)?;
            let dtype = c.dtype(product);
            let (addend, alpha, beta) = (c.node("input")?, c.float("alpha")?, c.float("beta")?);
            // With a beta of zero, NaN in the addend is ignored.
            c.formula(dtype, [product, addend], |[product, addend]| {
                if beta == 0.0 { product * alpha } else { product * alpha + addend * beta }
            })
        }),
        out_of_place("outer ger", "self other", |c| {
            let dtype = c.promoted(&["self", "other"]);
            let (column, row) = (c.operand("self", dtype)?, c.operand("other", dtype)?);
            let column = c.builder().unsqueeze(column, 1)?;
            c.builder().mul(column, row)
        }),
        out_of_place("bilinear", "input1 input2 weight bias=None", bilinear),
    ];

fn product(c: &mut Call) -> Result<NodeId> {
    let (left, right) = (c.node("self")?, c.node("other")?);
    c.builder().matmul(left, right)
}

/// Computes `x · weightsᵀ + bias`.
pub(super) fn linear(b: &mut Builder, x: NodeId, weights: NodeId, bias: Option<NodeId>) -> Result<NodeId> {
    let features = b.shape(weights).last();
    ensure!(
        b.shape(x).last() == features,
        Input,
        "the layer expects {} features on the last axis, but was given shape {}",
        features.unwrap_or(&0),
        ShapeText(b.shape(x))
    );
    let (given, expected) = (b.dtype(x), b.dtype(weights));
    ensure!(given == expected, Input, "the layer expects {expected} like its weights, but was given {given}");
    let weights = if b.rank(weights) == 2 { b.transpose(weights, 0, 1)? } else { weights };
    let y = b.matmul(x, weights)?;
    bias.map_or(Ok(y), |bias| b.add(y, bias))
}

fn bilinear(c: &mut Call) -> Result<NodeId> {
    let (left, right, weights) = (c.node("input1")?, c.node("input2")?, c.node("weight")?);
    let (bias, filter, rank) = (c.optional("bias", Call::node)?, c.shape(weights), c.rank(left));
    ensure!(filter.len() == 3 && rank > 0 && rank == c.rank(right), Input, "the shapes do not suit a bilinear layer");
    let shape = [&c.shape(right)[..rank - 1], &filter[..2]].concat();
    let b = c.builder();
    let rows = b.reshape(weights, &[filter[0] * filter[1], filter[2]])?;
    let mixed = linear(b, right, rows, None)?;
    let (mixed, left) = (b.reshape(mixed, &shape)?, b.unsqueeze(left, rank - 1)?);
    let terms = b.mul(mixed, left)?;
    let y = b.reduce(ReduceOp::Sum, terms, &[rank], false)?;
    bias.map_or(Ok(y), |bias| b.add(y, bias))
}
