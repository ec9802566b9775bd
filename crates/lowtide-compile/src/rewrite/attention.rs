//! Recognises attention that an exporter wrote as two products and a softmax, so that its score matrix is never stored.
//!
//! Matching starts at the second product and works backwards. Any scaling, added terms and masks between the first
//! product and the softmax are collected into one scale and one bias. This file also has the opposite rule, for heads
//! that are too wide for the kernels.

use lowtide_error::Result;
use lowtide_ir::{Attention, BinaryOp, Builder, DType, NodeId, Op, Real, ReduceOp, Scalar, Summation, UnaryOp};

use super::{binary, either_way, number, operand_of};
use crate::kernel::AttentionKernel;

/// The most operators that may lie between the first product and the softmax.
const MAX_DEPTH: usize = 8;

/// A mask value that is at most this gives its key a weight of zero after the softmax.
const MASKING: f64 = -1e4;

/// A mask value that is at most this also absorbs any score in rounding, so adding it is the same as replacing the
/// score by it.
const ABSORBING: f64 = -1e30;

/// A match for scores of the form `scale * query · keys + bias`.
struct Scores {
    query: NodeId,
    /// The transposed keys, of shape `[.., D, K]`.
    keys: NodeId,
    scale: f64,
    /// The bias, which broadcasts to the shape that the scores have at the node being matched.
    bias: Option<NodeId>,
    /// The shape of the product, before any reshape of its leading axes.
    shape: Vec<usize>,
}

/// Replaces `id` by [`Op::Attention`], if it is the product of a softmax of scores with some values.
pub fn recognise(builder: &mut Builder, id: NodeId) -> Result<Option<NodeId>> {
    let node = builder.node(id);
    let (Op::MatMul(Summation::Rounded), &[weights, values], None) = (&node.op, &node.operands[..], &node.constant)
    else {
        return Ok(None);
    };
    let unguarded = without_nan_guard(builder, skip_batch_reshape(builder, weights));
    let softmax = skip_batch_reshape(builder, unguarded.unwrap_or(skip_batch_reshape(builder, weights)));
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

/// Returns the operand of `id` if `id` reshapes only its leading axes, and otherwise `id` itself.
fn skip_batch_reshape(builder: &Builder, id: NodeId) -> NodeId {
    let matrix = |id| builder.shape(id).last_chunk::<2>();
    operand_of(builder, id, &Op::Reshape).filter(|&source| matrix(source) == matrix(id)).unwrap_or(id)
}

/// Returns `x` if `id` is `where(isnan(x), 0, x)`, which is how exporters produce zeros for fully masked rows.
fn without_nan_guard(builder: &Builder, id: NodeId) -> Option<NodeId> {
    let (Op::Select, &[is_nan, zero, x]) = (&builder.node(id).op, &builder.node(id).operands[..]) else { return None };
    let compared = binary(builder, operand_of(builder, is_nan, &Op::Unary(UnaryOp::Not))?, BinaryOp::Equal)?;
    (compared == [x, x] && number(builder, zero) == Some(0.0) && builder.shape(id) == builder.shape(x)).then_some(x)
}

/// Broadcasts `bias` over the leading axes of `scores`, and reshapes those axes to match `shape`.
fn regroup(builder: &mut Builder, bias: NodeId, scores: NodeId, shape: &[usize]) -> Result<NodeId> {
    let mut spread = builder.shape(scores).to_vec();
    if spread == shape {
        return Ok(bias);
    }
    // The last two axes are not broadcast, so that a mask of keys does not grow to one row for each query.
    let (mut shape, own) = (shape.to_vec(), [&[1, 1], builder.shape(bias)].concat());
    for sizes in [&mut spread, &mut shape] {
        sizes.splice(sizes.len() - 2.., own[own.len() - 2..].iter().copied());
    }
    let bias = builder.broadcast(bias, &spread)?;
    builder.reshape(bias, &shape)
}

/// Returns `(x, factor)` if `id` is `x` multiplied or divided by a number.
fn scaled(builder: &Builder, id: NodeId) -> Option<(NodeId, f64)> {
    let divided = binary(builder, id, BinaryOp::Div).and_then(|[x, by]| Some((x, 1.0 / number(builder, by)?)));
    let multiplied = either_way(builder, id, BinaryOp::Mul).find_map(|[x, by]| Some((x, number(builder, by)?)));
    divided.or(multiplied).filter(|(x, _)| builder.shape(*x) == builder.shape(id))
}

/// Matches `id` as scores, looking through at most `depth` operators.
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
        (Op::Reshape, &[source]) if skip_batch_reshape(builder, id) == source => {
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
                // A mask of moderate magnitude is turned into a bias only if it is the sole operator on the scores.
                // Otherwise another mask or a later factor could make the masked scores count again.
                let is_alone = |found: &Scores| depth + 1 == MAX_DEPTH && found.bias.is_none();
                let fits = |found: &Scores| found.shape == node.ty.shape && (filler <= ABSORBING || is_alone(found));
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

/// Expresses as a bias the replacement of scores by `filler` wherever `kept` is false.
fn masked(builder: &mut Builder, found: Scores, kept: NodeId, filler: f64) -> Result<Scores> {
    let (zero, fill) = (builder.scalar(DType::F32, 0.0), builder.scalar(DType::F32, filler));
    let bias = builder.select(kept, found.bias.unwrap_or(zero), fill)?;
    // Queries and keys that are fully masked are set to zero. Their scores are then all equal, as if they had been
    // replaced, and are free of the NaN that padding often contains.
    let mut zero_if_masked = |side: NodeId, from_end: usize| {
        let across = Vec::from_iter(builder.rank(kept).checked_sub(from_end));
        let is_attended = builder.reduce(ReduceOp::Max, kept, &across, true)?;
        builder.select(is_attended, side, zero)
    };
    Ok(Scores {
        query: zero_if_masked(found.query, 1)?,
        keys: zero_if_masked(found.keys, 2)?,
        bias: Some(bias),
        ..found
    })
}

/// Replaces attention whose heads are too wide for the kernels by two products and a softmax.
pub fn decompose_wide(builder: &mut Builder, id: NodeId) -> Result<Option<NodeId>> {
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
    let [zero, negative_infinity] = [0.0, f64::NEG_INFINITY].map(|value| builder.scalar(DType::F32, value));
    if options.causal {
        let rows = builder.tabulate(DType::I64, &[node.ty.shape[2], 1], |row| Scalar::Int(row as i64))?;
        let columns = builder.tabulate(DType::I64, &[builder.shape(key)[2]], |column| Scalar::Int(column as i64))?;
        let attended = builder.binary(BinaryOp::LessEqual, columns, rows)?;
        scores = builder.select(attended, scores, negative_infinity)?;
    }
    let mut weights = builder.softmax(scores, 3, false)?;
    if options.zero_masked_rows {
        let largest = builder.reduce(ReduceOp::Max, scores, &[3], true)?;
        let is_masked = builder.binary(BinaryOp::Equal, largest, negative_infinity)?;
        weights = builder.select(is_masked, zero, weights)?;
    }
    builder.matmul(weights, value).map(Some)
}
