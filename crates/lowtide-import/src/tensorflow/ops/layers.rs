//! Lowers TensorFlow's matrix products, biases, softmax and batch norm.

use std::rc::Rc;

use lowtide_error::{Result, ensure, error};
use lowtide_ir::{DType, NodeId, ReduceOp, resolve_axis};

use super::call::{Call, tensors};
use super::{Operator, many, one};
use crate::tensorflow::value::Value;

const BATCH_NORM_OUTPUTS: &[&str] =
    &["y", "batch_mean", "batch_variance", "reserve_space_1", "reserve_space_2", "reserve_space_3"];

pub(super) const OPERATORS: &[Operator] = &[
    one("MatMul", |c| multiply(c, ["transpose_a", "transpose_b"])),
    one("BatchMatMul", |c| multiply(c, ["adj_x", "adj_y"])),
    one("BatchMatMulV2", |c| multiply(c, ["adj_x", "adj_y"])),
    one("BatchMatMulV3", |c| multiply(c, ["adj_x", "adj_y"])),
    one("Einsum", |c| c.builder.einsum(c.node.text("equation")?, &c.all()?)),
    one("BiasAdd", add_bias),
    one("BiasAddV1", add_bias),
    one("Softmax", |c| softmax(c, false)),
    one("LogSoftmax", |c| softmax(c, true)),
    many("FusedBatchNorm", fused_batch_norm).outputs(BATCH_NORM_OUTPUTS),
    many("FusedBatchNormV2", fused_batch_norm).outputs(BATCH_NORM_OUTPUTS),
    many("FusedBatchNormV3", fused_batch_norm).outputs(BATCH_NORM_OUTPUTS),
    one("BatchNormWithGlobalNormalization", |c| {
        let [x, mean, variance, offset, scale] = c.first()?;
        let scale = c.node.flag("scale_after_normalization")?.then_some(scale);
        let epsilon = c.node.float("variance_epsilon")?;
        c.builder.batch_norm(x, channel_axis(c, x)?, [mean, variance], [scale, Some(offset)], epsilon)
    }),
];

fn multiply(c: &mut Call, transposed: [&str; 2]) -> Result<NodeId> {
    let mut operands: [NodeId; 2] = c.first()?;
    for (operand, flag) in operands.iter_mut().zip(transposed) {
        let rank = c.builder.rank(*operand);
        let fits = rank == 2 || (rank > 2 && c.node.op != "MatMul");
        ensure!(fits, Input, "it expects matrices, but was given {}", c.builder.ty(*operand));
        if c.node.flag(flag)? {
            *operand = c.builder.transpose(*operand, rank - 2, rank - 1)?;
        }
        if c.node.attribute("Tout").is_some() {
            *operand = c.builder.cast(*operand, c.node.data_type("Tout")?.dtype()?)?;
        }
    }
    c.builder.matmul(operands[0], operands[1])
}

fn channel_axis(c: &Call, x: NodeId) -> Result<usize> {
    resolve_axis(if c.is_channels_first()? { 1 } else { -1 }, c.builder.rank(x))
}

fn add_bias(c: &mut Call) -> Result<NodeId> {
    let [x, bias] = c.first()?;
    let bias = c.builder.along_axis(bias, x, channel_axis(c, x)?)?;
    c.builder.add(x, bias)
}

fn softmax(c: &mut Call, log: bool) -> Result<NodeId> {
    let x = c.input(0)?;
    c.builder.softmax(x, resolve_axis(-1, c.builder.rank(x))?, log)
}

fn fused_batch_norm(c: &mut Call) -> Result<Vec<Value>> {
    let [x, scale, offset, mean, variance] = c.first()?;
    let (axis, epsilon) = (channel_axis(c, x)?, c.node.float_or("epsilon", 1e-4)?);
    let mut outputs = tensors(if c.node.flag_or("is_training", true)? {
        normalize_by_batch(c, axis, epsilon)?
    } else {
        [c.builder.batch_norm(x, axis, [mean, variance], [Some(scale), Some(offset)], epsilon)?, mean, variance]
    });
    let reserved =
        Value::Unavailable(Rc::new(error!(Unsupported, "the reserved outputs of {} are for training", c.node)));
    outputs.resize(BATCH_NORM_OUTPUTS.len(), reserved);
    Ok(outputs)
}

/// Normalises with the batch's own statistics, which is also how Keras 2 writes layer norm. Returns the result and the
/// updated mean and variance.
fn normalize_by_batch(c: &mut Call, axis: usize, epsilon: f64) -> Result<[NodeId; 3]> {
    let [x, scale, offset, old_mean, old_variance] = c.first()?;
    let wide = c.builder.cast(x, DType::F32)?;
    let channels = c.move_axis(wide, axis, 0)?;
    let normal = c.builder.normalize(channels, 1, epsilon, true)?;
    let normal = c.move_axis(normal, 0, axis)?;
    let (scale, offset) = (c.builder.along_axis(scale, x, axis)?, c.builder.along_axis(offset, x, axis)?);
    let scaled = c.builder.mul(normal, scale)?;
    let shifted = c.builder.add(scaled, offset)?;

    let others: Vec<usize> = (1..c.builder.rank(x)).collect();
    let count = c.builder.shape(channels)[1..].iter().product::<usize>() as f64;
    let mean = c.builder.reduce(ReduceOp::Mean, channels, &others, true)?;
    let variance = c.builder.variance(channels, &others, if count > 1.0 { 1.0 } else { 0.0 })?;
    let mut statistics = [c.builder.squeeze(mean, &others)?, c.builder.squeeze(variance, &others)?];
    let weight = c.node.float_or("exponential_avg_factor", 1.0)?;
    for (new, old) in statistics.iter_mut().zip([old_mean, old_variance]).filter(|_| weight != 1.0) {
        let (added, kept) = (c.builder.mul(*new, weight)?, c.builder.mul(old, 1.0 - weight)?);
        *new = c.builder.add(added, kept)?;
    }
    Ok([c.builder.cast(shifted, c.builder.dtype(x))?, statistics[0], statistics[1]])
}
