//! Lowers attention, and the fused operators behind `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.
//!
//! All of them end in the IR's attention primitive, which takes its mask as a bias to add to the scores.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{Attention, Builder, DType, NodeId, Real, ReduceOp, Span, UnaryOp};

use super::linear::linear;
use crate::aten::call::Call;
use crate::aten::entry::{Entry, contiguous, general};
use crate::aten::refusal::EXPORT_IN_EVAL_MODE;
use crate::aten::tensors::Value;

pub(super) const OPERATORS: &[Entry] = &[
    general(
        "scaled_dot_product_attention",
        "query key value attn_mask=None dropout_p=0 is_causal=False scale=None enable_gqa=False",
        |c| scaled_dot_product(c).map(|y| c.opaque_result(y)),
    ),
    general(
        "_native_multi_head_attention",
        "query key value embed_dim num_heads qkv_weight qkv_bias proj_weight proj_bias mask=None need_weights=True \
         average_attn_weights=True mask_type=None",
        native_multi_head,
    ),
    contiguous(
        "_transformer_encoder_layer_fwd",
        "src embed_dim num_heads qkv_weight qkv_bias proj_weight proj_bias use_gelu norm_first eps norm_weight_1 \
         norm_bias_1 norm_weight_2 norm_bias_2 ffn_weight_1 ffn_bias_1 ffn_weight_2 ffn_bias_2 mask=None \
         mask_type=None",
        encoder_layer,
    ),
];

/// Turns a boolean mask into a bias: 0 where `mask` equals `visible`, and negative infinity elsewhere.
fn mask_to_bias(b: &mut Builder, mask: NodeId, visible: bool) -> Result<NodeId> {
    let (open, closed) = (b.scalar(DType::F32, 0.0), b.scalar(DType::F32, f64::NEG_INFINITY));
    if visible { b.select(mask, open, closed) } else { b.select(mask, closed, open) }
}

fn scaled_dot_product(c: &mut Call) -> Result<NodeId> {
    ensure!(c.float("dropout_p")? == 0.0, Unsupported, "the model was saved in training mode. {EXPORT_IN_EVAL_MODE}");
    let mut operands = [c.node("query")?, c.node("key")?, c.node("value")?];
    let shape = c.shape(operands[0]);
    let scale = c.optional("scale", Call::float)?.unwrap_or((*shape.last().unwrap_or(&1) as f64).sqrt().recip());
    let options = Attention { scale: Real(scale as f32), causal: c.flag("is_causal")?, zero_masked_rows: true };
    let (mask, grouped) = (c.optional("attn_mask", Call::node)?, c.flag("enable_gqa")?);
    let b = c.builder();
    if let (true, &[.., heads, _, _]) = (grouped, &shape[..]) {
        for shared in &mut operands[1..] {
            let &[.., groups, _, _] = b.shape(*shared) else { bail!(Input, "{} has no heads", b.ty(*shared)) };
            *shared = b.repeat_elements(*shared, b.rank(*shared) - 3, heads / groups.max(1))?;
        }
    }
    let bias = mask.map(|mask| if b.dtype(mask) == DType::Bool { mask_to_bias(b, mask, true) } else { Ok(mask) });
    b.attention(operands, bias.transpose()?, options)
}

/// The projected heads of a fused operator, each `[batch, heads, length, depth]`.
struct Heads {
    operands: [NodeId; 3],
    bias: Option<NodeId>,
    scale: f64,
}

fn project_heads(c: &mut Call, mut operands: [NodeId; 3]) -> Result<Heads> {
    let (width, heads) = (c.size("embed_dim")?, c.size("num_heads")?);
    ensure!(heads > 0 && width.is_multiple_of(heads), Model, "{width} features do not make {heads} heads");
    let (weights, biases, mask) = (c.node("qkv_weight")?, c.node("qkv_bias")?, c.optional("mask", Call::node)?);
    let masks_keys = c.optional("mask_type", Call::int)? == Some(1);
    let b = c.builder();
    for (n, x) in operands.iter_mut().enumerate() {
        let &[batch, length, _] = b.shape(*x) else {
            bail!(Input, "attention expects NxLx{width}, but was given {}", b.ty(*x))
        };
        let (weights, bias) =
            (b.slice(weights, 0, Span::new(n * width, width))?, b.slice(biases, 0, Span::new(n * width, width))?);
        let projected = linear(b, *x, weights, Some(bias))?;
        let split = b.reshape(projected, &[batch, length, heads, width / heads])?;
        *x = b.transpose(split, 1, 2)?;
    }
    // These operators hide every position whose mask is not zero, even if the mask holds floats.
    let bias = mask.map(|mask| {
        let mask = match *b.shape(mask) {
            [batch, keys] if masks_keys => b.reshape(mask, &[batch, 1, 1, keys])?,
            _ => mask,
        };
        let hidden = b.cast(mask, DType::Bool)?;
        mask_to_bias(b, hidden, false)
    });
    Ok(Heads { operands, bias: bias.transpose()?, scale: ((width / heads) as f64).sqrt().recip() })
}

/// Runs attention on the projected heads, merges them, and applies the output projection.
fn attend(c: &mut Call, heads: &Heads) -> Result<NodeId> {
    let options = Attention { scale: Real(heads.scale as f32), causal: false, zero_masked_rows: false };
    let (weights, bias) = (c.node("proj_weight")?, c.node("proj_bias")?);
    let b = c.builder();
    let mixed = b.attention(heads.operands, heads.bias, options)?;
    let mixed = b.transpose(mixed, 1, 2)?;
    let shape = b.shape(mixed).to_vec();
    let merged = b.reshape(mixed, &[shape[0], shape[1], shape[2] * shape[3]])?;
    linear(b, merged, weights, Some(bias))
}

fn native_multi_head(c: &mut Call) -> Result<Value> {
    let operands = [c.node("query")?, c.node("key")?, c.node("value")?];
    let heads = project_heads(c, operands)?;
    let y = attend(c, &heads)?;
    if !c.flag("need_weights")? {
        return Ok(Value::Tuple(vec![c.contiguous_result(y), Value::None]));
    }
    let average = c.flag("average_attn_weights")?;
    let b = c.builder();
    let keys = b.transpose(heads.operands[1], 2, 3)?;
    let scores = b.matmul(heads.operands[0], keys)?;
    let mut scores = b.mul(scores, heads.scale)?;
    if let Some(bias) = heads.bias {
        let bias = b.cast(bias, b.dtype(scores))?;
        scores = b.add(scores, bias)?;
    }
    let weights = b.softmax(scores, 3, false)?;
    let weights = if average { b.reduce(ReduceOp::Mean, weights, &[1], false)? } else { weights };
    Ok(c.tuple_result(&[y, weights]))
}

fn encoder_layer(c: &mut Call) -> Result<NodeId> {
    let x = c.node("src")?;
    let x = residual(c, x, ["norm_weight_1", "norm_bias_1"], |c, x| {
        project_heads(c, [x; 3]).and_then(|heads| attend(c, &heads))
    })?;
    residual(c, x, ["norm_weight_2", "norm_bias_2"], |c, x| {
        let activation = if c.flag("use_gelu")? { UnaryOp::Gelu } else { UnaryOp::Relu };
        let (first, second) =
            ([c.node("ffn_weight_1")?, c.node("ffn_bias_1")?], [c.node("ffn_weight_2")?, c.node("ffn_bias_2")?]);
        let hidden = linear(c.builder(), x, first[0], Some(first[1]))?;
        let hidden = c.builder().unary(activation, hidden)?;
        linear(c.builder(), hidden, second[0], Some(second[1]))
    })
}

/// Computes `x + block(x)`, with a layer norm either before the block or after the sum.
fn residual(
    c: &mut Call,
    x: NodeId,
    norm: [&str; 2],
    block: fn(&mut Call, NodeId) -> Result<NodeId>,
) -> Result<NodeId> {
    let (scale, shift, epsilon, norm_first) =
        (c.node(norm[0])?, c.node(norm[1])?, c.float("eps")?, c.flag("norm_first")?);
    let normalise = |b: &mut Builder, x: NodeId| {
        let normal = b.normalize(x, b.rank(x).saturating_sub(1), epsilon, true)?;
        let scaled = b.mul(normal, scale)?;
        b.add(scaled, shift)
    };
    let input = if norm_first { normalise(c.builder(), x)? } else { x };
    let change = block(c, input)?;
    let sum = c.builder().add(change, x)?;
    if norm_first { Ok(sum) } else { normalise(c.builder(), sum) }
}
