//! Lowers ONNX's normalisation layers. Statistics are computed in at least f32, even if `stash_type` allows less.

use lowtide_error::{Result, ensure};
use lowtide_ir::UnaryOp::Rsqrt;
use lowtide_ir::{BinaryOp, Builder, DType, NodeId, ReduceOp};

use super::common::{add_optional, affine, replace_where};
use super::pooling::lp_norm;
use crate::onnx::call::{Call, resolve_axes};
use crate::onnx::operator::{Operator, many, one};

const LAYER_ATTRIBUTES: &str = "axis epsilon stash_type";

pub const OPERATORS: &[Operator] = &[
    many("BatchNormalization", batch_norm).attributes("epsilon momentum spatial training_mode").widened(),
    many("LayerNormalization", layer_norm).attributes(LAYER_ATTRIBUTES),
    one("RMSNormalization", rms_norm).attributes(LAYER_ATTRIBUTES),
    one("SimplifiedLayerNormalization", rms_norm).attributes(LAYER_ATTRIBUTES),
    one("InstanceNormalization", |b, c| group_norm(b, c, b.ty(c.input(1)?).elements())).attributes("epsilon").widened(),
    one("GroupNormalization", |b, c| group_norm(b, c, c.count("num_groups", None)?))
        .attributes("epsilon num_groups stash_type")
        .widened(),
    one("MeanVarianceNormalization", mean_variance_norm).attributes("axes epsilon").widened(),
    one("LpNormalization", lp_normalization).attributes("axis p").widened(),
    one("LRN", local_response_norm).attributes("alpha beta bias size").widened(),
];

/// The mean and the variance.
fn moments(b: &mut Builder, x: NodeId, axes: &[usize]) -> Result<[NodeId; 2]> {
    Ok([b.reduce(ReduceOp::Mean, x, axes, true)?, b.variance(x, axes, 0.0)?])
}

fn batch_norm(b: &mut Builder, c: &Call) -> Result<Vec<NodeId>> {
    let [x, scale, bias, mean, variance] = c.first()?;
    let (shape, epsilon) = (b.shape(x).to_vec(), c.float("epsilon", 1e-5)?);
    ensure!(
        c.opset >= 14 || c.node.outputs.len() == 1,
        Unsupported,
        "it is in training mode. Export the model in evaluation mode"
    );
    // Without `spatial`, every element of a sample has its own parameters.
    let is_flat = shape.len() == 1 || (c.int("spatial", 1)? == 0 && !shape.is_empty());
    let x = if is_flat { b.reshape(x, &[shape[0], shape[1..].iter().product()])? } else { x };
    if !c.flag("training_mode")? {
        let y = b.batch_norm(x, 1, [mean, variance], [Some(scale), Some(bias)], epsilon)?;
        return Ok(vec![b.reshape(y, &shape)?]);
    }
    let axes: Vec<usize> = (0..b.rank(x)).filter(|&axis| axis != 1).collect();
    let (current, deviation) = (moments(b, x, &axes)?, b.deviation(x, &axes)?);
    // The mean is subtracted before scaling. Scaling both first would lose the small deviations of a nearly constant
    // channel to cancellation.
    let (zeros, spread) = (b.full(b.dtype(x), &[b.ty(mean).elements()], 0.0)?, b.squeeze(current[1], &axes)?);
    let y = b.batch_norm(deviation, 1, [zeros, spread], [Some(scale), Some(bias)], epsilon)?;
    let (mut outputs, momentum) = (vec![b.reshape(y, &shape)?], c.float("momentum", 0.9)?);
    for (running, current) in [mean, variance].into_iter().zip(current) {
        let (current, kept) = (b.reshape_inferring(current, &[-1])?, b.mul(running, momentum)?);
        outputs.push(affine(b, current, 1.0 - momentum, kept)?);
    }
    Ok(outputs)
}

fn widen(b: &mut Builder, x: NodeId) -> Result<NodeId> {
    if matches!(b.dtype(x), DType::F16 | DType::BF16) { b.cast(x, DType::F32) } else { Ok(x) }
}

fn layer_norm(b: &mut Builder, c: &Call) -> Result<Vec<NodeId>> {
    let (x, scale) = (widen(b, c.input(0)?)?, widen(b, c.input(1)?)?);
    let (axis, epsilon) = (c.axis(-1, b.rank(x))?, c.float("epsilon", 1e-5)?);
    let normalized = b.normalize(x, axis, epsilon, true)?;
    let (scaled, bias) = (b.mul(normalized, scale)?, c.optional(2)?.map(|bias| widen(b, bias)).transpose()?);
    let y = add_optional(b, scaled, bias)?;
    let y = b.cast(y, b.dtype(c.input(0)?))?;
    if !c.wants(1) && !c.wants(2) {
        return Ok(vec![y]);
    }
    let [mean, variance] = moments(b, x, &(axis..b.rank(x)).collect::<Vec<_>>())?;
    let (variance, stash) = (b.add(variance, epsilon)?, c.dtype("stash_type")?.unwrap_or(DType::F32));
    let inverse_deviation = b.unary(Rsqrt, variance)?;
    Ok(vec![y, b.cast(mean, stash)?, b.cast(inverse_deviation, stash)?])
}

fn rms_norm(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let [x, scale] = c.first()?;
    let normalized = b.normalize(x, c.axis(-1, b.rank(x))?, c.float("epsilon", 1e-5)?, false)?;
    let normalized = b.cast(normalized, b.dtype(scale))?;
    b.mul(normalized, scale)
}

fn group_norm(b: &mut Builder, c: &Call, groups: usize) -> Result<NodeId> {
    let normalized = b.group_norm(c.input(0)?, groups, c.float("epsilon", 1e-5)?)?;
    let mut parameter = |index: usize| {
        // Until opset 21 there is one for each group, and since then one for each channel.
        let vector = b.reshape_inferring(c.input(index)?, &[-1])?;
        let repeats = if b.shape(vector)[0] == groups { b.shape(normalized)[1] / groups } else { 1 };
        let vector = b.repeat_elements(vector, 0, repeats)?;
        b.along_axis(vector, normalized, 1)
    };
    let (scale, bias) = (parameter(1)?, parameter(2)?);
    affine(b, normalized, scale, bias)
}

fn mean_variance_norm(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let x = c.input(0)?;
    let axes = match c.ints("axes")?.unwrap_or(&[0, 2, 3]) {
        [] => (0..b.rank(x)).collect(),
        axes => resolve_axes(axes, b.rank(x))?,
    };
    let (deviation, spread) = (b.deviation(x, &axes)?, b.standard_deviation(x, &axes, 0.0)?);
    let divisor = b.add(spread, c.float("epsilon", 1e-9)?)?;
    b.div(deviation, divisor)
}

fn lp_normalization(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let x = c.input(0)?;
    let norm = lp_norm(b, c, |b, powers| b.reduce(ReduceOp::Sum, powers, &[c.axis(-1, b.rank(x))?], true))?;
    let (is_zero, quotient) = (b.binary(BinaryOp::Equal, norm, 0.0)?, b.div(x, norm)?);
    replace_where(b, is_zero, 0.0, quotient)
}

fn local_response_norm(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let size = c.count("size", None)?;
    let (bias, alpha, beta) = (c.float("bias", 1.0)?, c.float("alpha", 1e-4)?, c.float("beta", 0.75)?);
    b.local_response_norm(c.input(0)?, [(size - 1) / 2, size / 2], bias, alpha / size as f64, beta)
}
