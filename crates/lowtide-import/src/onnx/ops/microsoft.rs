//! Lowers the `com.microsoft` operators that ONNX Runtime's optimiser puts into transformer encoders.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::BinaryOp::{Equal, Less};
use lowtide_ir::{Attention, Builder, DType, NodeId, Real, ReduceOp, UnaryOp};

use super::activation::swish;
use super::attention::{merge_heads, split_heads};
use super::common::{add_optional, affine, iota, keep_where, replace_where};
use super::linear::scaled_product;
use super::shape::split_into;
use crate::onnx::call::{Call, dims};
use crate::onnx::operator::{Operator, many, one};

pub const OPERATORS: &[Operator] = &[
    one("com.microsoft.Gelu", |b, c| biased(b, c, UnaryOp::Gelu)),
    one("com.microsoft.BiasGelu", |b, c| biased(b, c, UnaryOp::Gelu)).widened(),
    one("com.microsoft.FastGelu", |b, c| biased(b, c, UnaryOp::GeluTanh)).widened(),
    one("com.microsoft.QuickGelu", |b, c| swish(b, c, 1.702)).attributes("alpha").widened(),
    one("com.microsoft.FusedMatMul", fused_matmul).attributes("alpha transA transB transBatchA transBatchB").widened(),
    many("com.microsoft.SkipLayerNormalization", |b, c| skip_norm(b, c, true)).attributes("epsilon").widened(),
    many("com.microsoft.SkipSimplifiedLayerNormalization", |b, c| skip_norm(b, c, false))
        .attributes("epsilon")
        .widened(),
    many("com.microsoft.EmbedLayerNormalization", embed_norm).attributes("epsilon mask_index_type"),
    one("com.microsoft.Attention", packed_attention)
        .attributes("num_heads qkv_hidden_sizes scale mask_filter_value unidirectional")
        .widened(),
    one("com.microsoft.MultiHeadAttention", multi_head_attention)
        .attributes("num_heads scale mask_filter_value unidirectional")
        .widened(),
];

fn biased(b: &mut Builder, c: &Call, op: UnaryOp) -> Result<NodeId> {
    let sum = add_optional(b, c.input(0)?, c.optional(1)?)?;
    b.unary(op, sum)
}

fn fused_matmul(b: &mut Builder, c: &Call) -> Result<NodeId> {
    ensure!(!c.flag("transBatchA")? && !c.flag("transBatchB")?, Unsupported, "lowtide lacks transposed batch axes");
    scaled_product(b, c)
}

fn normalize_last(b: &mut Builder, c: &Call, x: NodeId, centered: bool) -> Result<NodeId> {
    b.normalize(x, b.rank(x).saturating_sub(1), c.float("epsilon", 1e-12)?, centered)
}

fn skip_norm(b: &mut Builder, c: &Call, centered: bool) -> Result<Vec<NodeId>> {
    ensure!(!c.wants(1) && !c.wants(2), Unsupported, "lowtide lacks its statistics, which serve training");
    let [x, skip, scale] = c.first()?;
    let (shift, bias) = if centered { (c.optional(3)?, c.optional(4)?) } else { (None, c.optional(3)?) };
    let x = add_optional(b, x, bias)?;
    let sum = b.add(x, skip)?;
    let normalized = normalize_last(b, c, sum, centered)?;
    let scaled = b.mul(normalized, scale)?;
    Ok(vec![add_optional(b, scaled, shift)?, sum, sum, sum])
}

/// Returns the normalised embeddings, the number of unmasked tokens in each row, and the embeddings before
/// normalisation.
fn embed_norm(b: &mut Builder, c: &Call) -> Result<Vec<NodeId>> {
    let [batch, length] = dims(b, c.input(0)?)?;
    let positions = c.optional(8)?.map_or_else(|| iota(b, length, 0), Ok)?;
    let (words, places) = (b.gather(c.input(2)?, c.input(0)?, 0, false)?, b.gather(c.input(3)?, positions, 0, false)?);
    let segments = c.optional(1)?.map(|segments| b.gather(c.input(4)?, segments, 0, false)).transpose()?;
    let sum = b.add(words, places)?;
    let sum = add_optional(b, sum, segments)?;
    let normalized = normalize_last(b, c, sum, true)?;
    let mask = c.optional(7)?.map_or_else(|| b.full(DType::I32, &[batch, length], 0i64), Ok)?;
    let is_visible = b.binary(Equal, mask, 1i64)?;
    let is_visible = b.cast(is_visible, DType::I32)?;
    Ok(vec![affine(b, normalized, c.input(5)?, c.input(6)?)?, b.reduce(ReduceOp::Sum, is_visible, &[1], false)?, sum])
}

fn packed_attention(b: &mut Builder, c: &Call) -> Result<NodeId> {
    ensure!(c.optional(4)?.is_none(), Unsupported, "lowtide lacks its key and value cache");
    let product = b.matmul(c.input(0)?, c.input(1)?)?;
    let packed = add_optional(b, product, c.optional(2)?)?;
    let parts = split_into(b, packed, 2, &c.sizes("qkv_hidden_sizes", 3, dims::<3>(b, packed)?[2] / 3)?)?;
    attend(b, c, &parts, c.optional(3)?)
}

fn multi_head_attention(b: &mut Builder, c: &Call) -> Result<NodeId> {
    ensure!(c.optional(6)?.is_none(), Unsupported, "lowtide lacks its key and value cache");
    let is_plain = |index| c.input(index).is_ok_and(|x| b.rank(x) == 3);
    ensure!((0..3).all(is_plain), Unsupported, "lowtide lacks packed queries, keys and values");
    let mut parts = c.first::<3>()?;
    if let Some(bias) = c.optional(3)? {
        for (bias, part) in split_into(b, bias, 0, &parts.map(|part| b.shape(part)[2]))?.into_iter().zip(&mut parts) {
            *part = b.add(*part, bias)?;
        }
    }
    attend(b, c, &parts, c.optional(4)?)
}

/// The part that `Attention` and `MultiHeadAttention` share. `parts` are the query, key and value. Both operators take
/// an extra bias as input 5.
fn attend(b: &mut Builder, c: &Call, parts: &[NodeId], mask: Option<NodeId>) -> Result<NodeId> {
    let heads = c.count("num_heads", None)?;
    let [query, key, value] = [0, 1, 2].map(|index| split_heads(b, parts[index], heads));
    let (query, key, value) = (query?, key?, value?);
    let ([batch, _, queries, depth], [_, _, keys, _]) = (dims(b, query)?, dims(b, key)?);
    let causal = c.flag("unidirectional")?;
    ensure!(!causal || queries == keys, Unsupported, "lowtide lacks unidirectional attention between two lengths");
    let mut bias = c.optional(5)?;
    if let Some(mask) = mask {
        let (zero, penalty) = (b.scalar(DType::F32, 0.0), c.float("mask_filter_value", -10000.0)?);
        let penalties = match *b.shape(mask) {
            [items] if items == batch => {
                let (lengths, positions) = (b.reshape(mask, &[batch, 1, 1, 1])?, iota(b, keys, 0)?);
                let lengths = b.cast(lengths, DType::I64)?;
                b.binary(Less, positions, lengths).and_then(|is_visible| keep_where(b, is_visible, zero, penalty))?
            }
            [items, length] | [items, _, length] => {
                let mask = b.reshape_inferring(mask, &[items as i64, 1, -1, length as i64])?;
                b.binary(Less, mask, 1i64).and_then(|is_hidden| replace_where(b, is_hidden, penalty, zero))?
            }
            _ => bail!(Unsupported, "lowtide lacks masks of type {}", b.ty(mask)),
        };
        bias = Some(add_optional(b, penalties, bias)?);
    }
    let scale =
        Some(c.float("scale", 0.0)? as f32).filter(|&scale| scale != 0.0).unwrap_or(1.0 / (depth as f32).sqrt());
    let mixed =
        b.attention([query, key, value], bias, Attention { scale: Real(scale), causal, zero_masked_rows: false })?;
    merge_heads(b, mixed)
}
