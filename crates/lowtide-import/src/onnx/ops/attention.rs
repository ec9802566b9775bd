//! Lowers ONNX's `Attention` and `RotaryEmbedding`.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::BinaryOp::{And, Equal, Less, LessEqual};
use lowtide_ir::{Attention, Builder, DType, NodeId, PadMode, Real, ReduceOp, Span, UnaryOp};

use super::common::{add_optional, affine, iota, keep_where, replace_where};
use crate::onnx::call::{Call, dims, size};
use crate::onnx::operator::{Operator, many, one};

pub const OPERATORS: &[Operator] = &[
    // The softmax is taken in f32, whatever `softmax_precision` allows.
    many("Attention", attention)
        .attributes(
            "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision \
             left_window_size right_window_size",
        )
        .widened(),
    one("RotaryEmbedding", rotary_embedding).attributes("interleaved num_heads rotary_embedding_dim").widened(),
];

/// Rearranges `[batch, length, heads * size]` to `[batch, heads, length, size]`.
pub fn split_heads(b: &mut Builder, x: NodeId, heads: usize) -> Result<NodeId> {
    let [batch, length, width] = dims(b, x)?;
    let split = b.reshape(x, &[batch, length, heads, width / heads])?;
    b.transpose(split, 1, 2)
}

pub fn merge_heads(b: &mut Builder, x: NodeId) -> Result<NodeId> {
    let [batch, heads, length, size] = dims(b, x)?;
    let moved = b.transpose(x, 1, 2)?;
    b.reshape(moved, &[batch, length, heads * size])
}

/// Reads input `index` as `[batch, heads, length, size]`. For a 3-D input, the attribute `count` gives the number of
/// heads.
fn input_with_heads(b: &mut Builder, c: &Call, index: usize, count: &str) -> Result<NodeId> {
    let x = c.input(index)?;
    if b.rank(x) == 4 { Ok(x) } else { split_heads(b, x, c.count(count, None)?) }
}

fn attention(b: &mut Builder, c: &Call) -> Result<Vec<NodeId>> {
    let query = input_with_heads(b, c, 0, "q_num_heads")?;
    let mut with_past = |index: usize| {
        let new = input_with_heads(b, c, index, "kv_num_heads")?;
        c.optional(index + 3)?.map_or(Ok(new), |past| b.concat(&[past, new], 2))
    };
    let (all_keys, all_values) = (with_past(1)?, with_past(2)?);
    let ([_, heads, queries, depth], [_, shared_heads, keys, _]) = (dims(b, query)?, dims(b, all_keys)?);
    let repeats = heads / shared_heads.max(1);
    let (key, value) = (b.repeat_elements(all_keys, 1, repeats)?, b.repeat_elements(all_values, 1, repeats)?);
    let (scale, cap) = (c.float("scale", 1.0 / (depth as f32).sqrt())?, c.float("softcap", 0.0)?);
    let is_unfused = cap > 0.0 || c.wants(3);
    let causal = c.flag("is_causal")? && !is_unfused && c.optional(4)?.is_none() && c.optional(6)?.is_none();
    let bias = bias(b, c, queries, keys, c.flag("is_causal")? && !causal)?;
    let (mixed, scores) = if is_unfused {
        unfused(b, c, [query, key, value], bias, scale, cap)?
    } else {
        let options = Attention { scale: Real(scale as f32), causal, zero_masked_rows: bias.is_some() };
        (b.attention([query, key, value], bias, options)?, None)
    };
    let y = if b.rank(c.input(0)?) == 4 { mixed } else { merge_heads(b, mixed)? };
    Ok([y, all_keys, all_values].into_iter().chain(scores).collect())
}

/// The bias to add to the scores: the mask, with negative infinity for keys that are hidden by causality, a sliding
/// window or a sequence's length.
fn bias(b: &mut Builder, c: &Call, queries: usize, keys: usize, causal: bool) -> Result<Option<NodeId>> {
    let mask = c.optional(3)?.map(|mask| additive_mask(b, mask, keys)).transpose()?;
    let lengths = c.optional(6)?.map(|lengths| b.reshape_inferring(lengths, &[-1, 1, 1, 1])).transpose()?;
    let (query, key) = (iota(b, queries, 1)?, iota(b, keys, 0)?);
    let position = match (c.optional(4)?, lengths) {
        (Some(past), _) => b.add(query, dims::<4>(b, past)?[2] as i64)?,
        (None, Some(lengths)) => b.sub(lengths, queries as i64).and_then(|earlier| b.add(query, earlier))?,
        (None, None) => query,
    };
    let mut conditions: Vec<NodeId> =
        lengths.map(|lengths| b.binary(Less, key, lengths)).into_iter().collect::<Result<_>>()?;
    let (behind, ahead) = (c.int("left_window_size", -1)?, if causal { 0 } else { c.int("right_window_size", -1)? });
    for (low, high, reach) in [(position, key, behind), (key, position, ahead)] {
        if reach >= 0 {
            let distance = b.sub(low, high)?;
            conditions.push(b.binary(LessEqual, distance, reach)?);
        }
    }
    let Some(first) = conditions.pop() else { return Ok(mask) };
    let is_visible = conditions.into_iter().try_fold(first, |all, condition| b.binary(And, all, condition))?;
    let mask = mask.unwrap_or_else(|| b.scalar(DType::F32, 0.0));
    keep_where(b, is_visible, mask, f64::NEG_INFINITY).map(Some)
}

/// Converts a mask to a bias. Since opset 24 a mask may be shorter than the keys, and then hides the remaining ones.
fn additive_mask(b: &mut Builder, mask: NodeId, keys: usize) -> Result<NodeId> {
    let zero = b.scalar(DType::F32, 0.0);
    let mask = match b.dtype(mask) {
        DType::Bool => keep_where(b, mask, zero, f64::NEG_INFINITY)?,
        _ => b.cast(mask, DType::F32)?,
    };
    let mut amounts = vec![[0, 0]; b.rank(mask)];
    if let (Some(last), Some(&given)) = (amounts.last_mut(), b.shape(mask).last()) {
        last[1] = keys.saturating_sub(given) as i64;
    }
    b.pad(mask, &amounts, PadMode::Constant(f64::NEG_INFINITY.into()))
}

/// Computes attention from separate products and a softmax. That is needed for a soft cap, and for returning the
/// scores, which the attention primitive never stores.
fn unfused(
    b: &mut Builder,
    c: &Call,
    [query, key, value]: [NodeId; 3],
    bias: Option<NodeId>,
    scale: f64,
    cap: f64,
) -> Result<(NodeId, Option<NodeId>)> {
    let key = b.transpose(key, 2, 3)?;
    let products = b.matmul(query, key)?;
    let scaled = b.mul(products, scale)?;
    let capped = match cap > 0.0 {
        true => b.div(scaled, cap).and_then(|x| b.unary(UnaryOp::Tanh, x)).and_then(|x| b.mul(x, cap))?,
        false => scaled,
    };
    let biased = add_optional(b, capped, bias)?;
    let (weights, largest) = (b.softmax(biased, 3, false)?, b.reduce(ReduceOp::Max, biased, &[3], true)?);
    let sees_nothing = b.binary(Equal, largest, f64::NEG_INFINITY)?;
    let weights = replace_where(b, sees_nothing, 0.0, weights)?;
    let scores = match c.int("qk_matmul_output_mode", 0)? {
        0 => scaled,
        1 => capped,
        2 => biased,
        3 => weights,
        mode => bail!(Unsupported, "lowtide lacks qk_matmul_output_mode = {mode}"),
    };
    Ok((b.matmul(weights, value)?, Some(scores)))
}

fn rotary_embedding(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let x = input_with_heads(b, c, 0, "num_heads")?;
    let [batch, heads, length, width] = dims(b, x)?;
    let turned = Some(size(c.int("rotary_embedding_dim", 0)?)?).filter(|&turned| turned > 0).unwrap_or(width);
    ensure!(
        turned <= width && turned.is_multiple_of(2),
        Input,
        "{turned} of {width} features cannot be turned in pairs"
    );
    let (pairs, interleaved) = (turned / 2, c.flag("interleaved")?);
    let mut table = |index: usize| {
        let cache = c.input(index)?;
        let rows = c.optional(3)?.map_or(Ok(cache), |positions| b.gather(cache, positions, 0, false))?;
        b.unsqueeze(rows, 1)
    };
    let (cosine, sine) = (table(1)?, table(2)?);
    let (step, second) = if interleaved { (2, 1) } else { (1, pairs) };
    let real = b.slice(x, 3, Span { start: 0, len: pairs, step })?;
    let imaginary = b.slice(x, 3, Span { start: second, len: pairs, step })?;
    let (along, across, lift) = (b.mul(real, cosine)?, b.mul(imaginary, sine)?, b.mul(real, sine)?);
    let parts = [b.sub(along, across)?, affine(b, imaginary, cosine, lift)?];
    let rotated = b.stack(&parts, if interleaved { 4 } else { 3 })?;
    let rotated = b.reshape(rotated, &[batch, heads, length, turned])?;
    let rest = b.slice(x, 3, Span::new(turned, width - turned))?;
    let y = b.concat(&[rotated, rest], 3)?;
    if b.rank(c.input(0)?) == 4 { Ok(y) } else { merge_heads(b, y) }
}
