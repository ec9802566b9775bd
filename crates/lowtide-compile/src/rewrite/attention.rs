//! Recognises attention that a framework spelled out, so that its score matrix is never stored.

use lowtide_error::Result;
use lowtide_ir::{Attention, BinaryOp, Builder, DType, NodeId, Op, Real, ReduceOp, Scalar, Summation, UnaryOp};

use super::{binary, either_way, number, operand_of};
use crate::AttentionKernel;

/// How many operators may lie between the two products.
const MAX_DEPTH: usize = 8;

/// Added to a score, this or less leaves no trace of it after the softmax.
const MASKING: f64 = -1e4;

/// This or less also rounds the score itself away, so adding it is the same as replacing the score.
const SWALLOWING: f64 = -1e30;

/// `scale * query · keys + bias`.
struct Scores {
    query: NodeId,
    /// Transposed: `[.., D, K]`.
    keys: NodeId,
    scale: f64,
    /// It broadcasts to the scores' present shape.
    bias: Option<NodeId>,
    /// The shape of the product, before any reshape of its leading axes.
    shape: Vec<usize>,
}

pub fn recognise(builder: &mut Builder, id: NodeId) -> Result<Option<NodeId>> {
    let node = builder.node(id);
    let (Op::MatMul(Summation::Rounded), &[weights, values], None) = (&node.op, &node.operands[..], &node.constant)
    else {
        return Ok(None);
    };
    let unguarded = without_nan_guard(builder, keeping_matrices(builder, weights));
    let softmax = keeping_matrices(builder, unguarded.unwrap_or(keeping_matrices(builder, weights)));
    let last_axis = Op::Softmax { axis: builder.rank(softmax) - 1, log: false };
    let Some(raw) = operand_of(builder, softmax, &last_axis) else { return Ok(None) };
    let Some(Scores { query, keys, scale, bias, shape }) = scores(builder, raw, MAX_DEPTH)? else { return Ok(None) };
    let (result, batch) = (builder.shape(id).to_vec(), &shape[..shape.len() - 2]);
    let (depth, width) = (builder.shape(query)[builder.rank(query) - 1], result[result.len() - 1]);
    // The values must not have leading axes that the scores lack.
    if result[..result.len() - 2].iter().product::<usize>() != batch.iter().product()
        || depth.max(width) > AttentionKernel::MAX_WIDTH
        || !(scale as f32).is_normal()
    {
        return Ok(None);
    }
    let matrix = [shape[shape.len() - 1], width];
    let values = builder.broadcast(values, &[&result[..result.len() - 2], &matrix].concat())?;
    let values = builder.reshape(values, &[batch, &matrix].concat())?;
    let bias = bias.map(|bias| regroup(builder, bias, raw, &shape)).transpose()?;
    let key = builder.transpose(keys, builder.rank(keys) - 2, builder.rank(keys) - 1)?;
    let options = Attention { scale: Real(scale as f32), causal: false, zero_masked_rows: unguarded.is_some() };
    let mixed = builder.attention([query, key, values], bias, options)?;
    builder.reshape(mixed, &result).map(Some)
}

/// Looks through a reshape of the leading axes alone.
fn keeping_matrices(builder: &Builder, id: NodeId) -> NodeId {
    let matrix = |id| builder.shape(id).last_chunk::<2>();
    operand_of(builder, id, &Op::Reshape).filter(|&source| matrix(source) == matrix(id)).unwrap_or(id)
}

/// `x`, if `id` is `where(isnan(x), 0, x)`: how exporters give zeros for rows that are masked whole.
fn without_nan_guard(builder: &Builder, id: NodeId) -> Option<NodeId> {
    let (Op::Select, &[is_nan, zero, x]) = (&builder.node(id).op, &builder.node(id).operands[..]) else { return None };
    let compared = binary(builder, operand_of(builder, is_nan, &Op::Unary(UnaryOp::Not))?, BinaryOp::Equal)?;
    (compared == [x, x] && number(builder, zero) == Some(0.0) && builder.shape(id) == builder.shape(x)).then_some(x)
}

/// Spreads `bias` over the shape of `scores`, and regroups its leading axes as `shape` has them.
fn regroup(builder: &mut Builder, bias: NodeId, scores: NodeId, shape: &[usize]) -> Result<NodeId> {
    let mut spread = builder.shape(scores).to_vec();
    if spread == shape {
        return Ok(bias);
    }
    // The last two axes stay as narrow as they are: a mask of keys does not grow to a row for each query.
    let (mut shape, own) = (shape.to_vec(), [&[1, 1], builder.shape(bias)].concat());
    for sizes in [&mut spread, &mut shape] {
        sizes.splice(sizes.len() - 2.., own[own.len() - 2..].iter().copied());
    }
    let bias = builder.broadcast(bias, &spread)?;
    builder.reshape(bias, &shape)
}

/// `(x, factor)`, if `id` is `x` times or over a number.
fn scaled(builder: &Builder, id: NodeId) -> Option<(NodeId, f64)> {
    let divided = binary(builder, id, BinaryOp::Div).and_then(|[x, by]| Some((x, 1.0 / number(builder, by)?)));
    let multiplied = either_way(builder, id, BinaryOp::Mul).find_map(|[x, by]| Some((x, number(builder, by)?)));
    divided.or(multiplied).filter(|(x, _)| builder.shape(*x) == builder.shape(id))
}

fn scores(builder: &mut Builder, id: NodeId, depth: usize) -> Result<Option<Scores>> {
    let (node, Some(depth)) = (builder.node(id).clone(), depth.checked_sub(1)) else { return Ok(None) };
    let within = |builder: &mut Builder, source: NodeId| {
        if builder.shape(source) == node.ty.shape { scores(builder, source, depth) } else { Ok(None) }
    };
    if let Some((source, factor)) = scaled(builder, id) {
        let Some(found) = within(builder, source)? else { return Ok(None) };
        let bias = found.bias.map(|bias| builder.mul(bias, factor)).transpose()?;
        return Ok(Some(Scores { scale: found.scale * factor, bias, ..found }));
    }
    match (&node.op, &node.operands[..]) {
        (Op::MatMul(Summation::Rounded), &[query, keys]) if node.constant.is_none() => {
            let [(query, first), (keys, second)] =
                [query, keys].map(|side| scaled(builder, side).unwrap_or((side, 1.0)));
            Ok(Some(Scores { query, keys, scale: first * second, bias: None, shape: node.ty.shape }))
        }
        (Op::Reshape, &[source]) if keeping_matrices(builder, id) == source => {
            let Some(found) = scores(builder, source, depth)? else { return Ok(None) };
            let bias = found.bias.map(|bias| regroup(builder, bias, source, &node.ty.shape)).transpose()?;
            Ok(Some(Scores { bias, ..found }))
        }
        (Op::Binary(BinaryOp::Add), &[a, b]) => {
            for [source, term] in [[a, b], [b, a]] {
                if let Some(found) = within(builder, source)? {
                    let bias = found.bias.map_or(Ok(term), |bias| builder.add(bias, term))?;
                    return Ok(Some(Scores { bias: Some(bias), ..found }));
                }
            }
            Ok(None)
        }
        (Op::Select, &[condition, a, b]) => {
            for (source, fill, kept_if_true) in [(a, b, true), (b, a, false)] {
                let filler = builder.node(fill).constant.as_ref().and_then(|constant| constant.splat());
                let Some(filler) = filler.map(Scalar::to_f64).filter(|&filler| filler <= MASKING) else { continue };
                // Under a smaller filler, another mask or a later factor could bring the hidden scores back.
                let is_alone = |found: &Scores| depth + 1 == MAX_DEPTH && found.bias.is_none();
                let fits = |found: &Scores| found.shape == node.ty.shape && (filler <= SWALLOWING || is_alone(found));
                if let Some(found) = within(builder, source)?.filter(fits) {
                    let kept = if kept_if_true { condition } else { builder.unary(UnaryOp::Not, condition)? };
                    return masked(builder, found, kept, filler).map(Some);
                }
            }
            Ok(None)
        }
        _ => Ok(None),
    }
}

/// Scores that are replaced by `filler` except where `kept`.
fn masked(builder: &mut Builder, found: Scores, kept: NodeId, filler: f64) -> Result<Scores> {
    let (zero, fill) = (builder.scalar(DType::F32, 0.0), builder.scalar(DType::F32, filler));
    let bias = builder.select(kept, found.bias.unwrap_or(zero), fill)?;
    // Queries and keys that are hidden whole become zero. Their scores are then equal, and free of the NaN that padding
    // often holds, as if they had been replaced.
    let mut unless_hidden = |side: NodeId, from_end: usize| {
        let across = Vec::from_iter(builder.rank(kept).checked_sub(from_end));
        let is_seen = builder.reduce(ReduceOp::Max, kept, &across, true)?;
        builder.select(is_seen, side, zero)
    };
    Ok(Scores { query: unless_hidden(found.query, 1)?, keys: unless_hidden(found.keys, 2)?, bias: Some(bias), ..found })
}

/// Heads too wide for the attention kernels become two products and a softmax.
pub fn spell_out_wide(builder: &mut Builder, id: NodeId) -> Result<Option<NodeId>> {
    let node = builder.node(id).clone();
    let (Op::Attention(options), &[query, key, value, ref bias @ ..]) = (&node.op, &node.operands[..]) else {
        return Ok(None);
    };
    if builder.shape(query)[3].max(builder.shape(value)[3]) <= AttentionKernel::MAX_WIDTH {
        return Ok(None);
    }
    let keys = builder.transpose(key, 2, 3)?;
    let product = builder.matmul(query, keys)?;
    let scaled = builder.mul(product, f64::from(options.scale.0))?;
    let mut scores = bias.iter().try_fold(scaled, |scores, &bias| builder.add(scores, bias))?;
    let [zero, nothing] = [0.0, f64::NEG_INFINITY].map(|value| builder.scalar(DType::F32, value));
    if options.causal {
        let rows = builder.tabulate(DType::I64, &[node.ty.shape[2], 1], |row| Scalar::Int(row as i64))?;
        let columns = builder.tabulate(DType::I64, &[builder.shape(key)[2]], |column| Scalar::Int(column as i64))?;
        let seen = builder.binary(BinaryOp::LessEqual, columns, rows)?;
        scores = builder.select(seen, scores, nothing)?;
    }
    let mut weights = builder.softmax(scores, 3, false)?;
    if options.zero_masked_rows {
        let largest = builder.reduce(ReduceOp::Max, scores, &[3], true)?;
        let is_masked = builder.binary(BinaryOp::Equal, largest, nothing)?;
        weights = builder.select(is_masked, zero, weights)?;
    }
    builder.matmul(weights, value).map(Some)
}
