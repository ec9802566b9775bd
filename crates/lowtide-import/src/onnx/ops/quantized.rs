//! Lowers ONNX's linear quantisation to 8 and 16 bits.
//!
//! There are no integer kernels. A product runs in f32, in chunks short enough that no sum is rounded, and the chunks
//! are added in i32. So the results are exact.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::BinaryOp::{Equal, Max, Min};
use lowtide_ir::{Builder, DType, NodeId, ReduceOp, Span, Summation, UnaryOp};

use super::common::{add_optional, replace_where};
use super::convolution::{ATTRIBUTES, conv, spatial};
use super::reduce::identity;
use crate::onnx::call::{Call, size};
use crate::onnx::operator::{Operator, many, one};

pub const OPERATORS: &[Operator] = &[
    // `saturate` concerns 8-bit floats only.
    one("QuantizeLinear", quantize_linear).attributes("axis block_size output_dtype precision saturate"),
    one("DequantizeLinear", dequantize_linear).attributes("axis block_size output_dtype"),
    many("DynamicQuantizeLinear", dynamic_quantize_linear),
    one("MatMulInteger", |b, c| integer_matmul(b, c, [0, 2], [1, 3])),
    one("ConvInteger", |b, c| integer_conv(b, c, [0, 2], [1, 3])).attributes(ATTRIBUTES),
    one("QLinearMatMul", qlinear_matmul),
    one("QLinearConv", qlinear_conv).attributes(ATTRIBUTES),
];

/// Reshapes a scale or zero point to broadcast against `x`. It may be per tensor, per index of `axis`, or per block.
fn spread(b: &mut Builder, c: &Call, parameter: NodeId, x: NodeId) -> Result<NodeId> {
    if b.ty(parameter).elements() == 1 {
        return b.reshape(parameter, &[]);
    }
    let (axis, block) = (c.axis(1, b.rank(x))?, size(c.int("block_size", 0)?)?);
    if block == 0 {
        return b.along_axis(parameter, x, axis);
    }
    let repeated = b.repeat_elements(parameter, axis, block)?;
    b.slice(repeated, axis, Span::new(0, b.shape(x)[axis]))
}

/// Rounds, adds the zero point, and saturates.
fn quantize(b: &mut Builder, scaled: NodeId, zero_point: Option<NodeId>, dtype: DType) -> Result<NodeId> {
    ensure!(dtype.is_integer() && dtype.size() <= 2, Unsupported, "lowtide lacks quantisation to {dtype}");
    let rounded = b.unary(UnaryOp::Round, scaled)?;
    let (rounded, zero_point) = (b.cast(rounded, DType::F32)?, zero_point.map(|x| b.cast(x, DType::F32)).transpose()?);
    let shifted = add_optional(b, rounded, zero_point)?;
    let saturated = b.clamp(shifted, identity(ReduceOp::Max, dtype), identity(ReduceOp::Min, dtype))?;
    b.cast(saturated, dtype)
}

fn quantize_linear(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let [x, scale] = c.first()?;
    let zero_point = c.optional(2)?.map(|zero_point| spread(b, c, zero_point, x)).transpose()?;
    let dtype = zero_point.map(|x| b.dtype(x)).or(c.dtype("output_dtype")?).unwrap_or(DType::U8);
    let precision = c.dtype("precision")?.unwrap_or(b.dtype(scale));
    let scale = spread(b, c, scale, x)?;
    let (x, scale) = (b.cast(x, precision)?, b.cast(scale, precision)?);
    let scaled = b.div(x, scale)?;
    quantize(b, scaled, zero_point, dtype)
}

/// Computes `x - zero_point` in f32.
fn centered(b: &mut Builder, x: NodeId, zero_point: Option<NodeId>) -> Result<NodeId> {
    let x = b.cast(x, DType::F32)?;
    zero_point.map_or(Ok(x), |zero_point| b.cast(zero_point, DType::F32).and_then(|zero_point| b.sub(x, zero_point)))
}

fn dequantize_linear(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let [x, scale] = c.first()?;
    let dtype = c.dtype("output_dtype")?.unwrap_or(b.dtype(scale));
    let zero_point = c.optional(2)?.map(|zero_point| spread(b, c, zero_point, x)).transpose()?;
    let scale = spread(b, c, scale, x)?;
    let (steps, scale) = (centered(b, x, zero_point)?, b.cast(scale, DType::F32)?);
    let y = b.mul(steps, scale)?;
    b.cast(y, dtype)
}

fn dynamic_quantize_linear(b: &mut Builder, c: &Call) -> Result<Vec<NodeId>> {
    let x = c.input(0)?;
    let axes: Vec<usize> = (0..b.rank(x)).collect();
    let (low, high) = (b.reduce(ReduceOp::Min, x, &axes, false)?, b.reduce(ReduceOp::Max, x, &axes, false)?);
    let (low, high) = (b.binary(Min, low, 0.0)?, b.binary(Max, high, 0.0)?);
    let range = b.sub(high, low)?;
    let (is_flat, scale) = (b.binary(Equal, range, 0.0)?, b.div(range, 255.0)?);
    let scale = replace_where(b, is_flat, 1.0, scale)?;
    let depth = b.unary(UnaryOp::Neg, low)?;
    let (zero_point, scaled) = (b.div(depth, scale)?, b.div(x, scale)?);
    let zero_point = quantize(b, zero_point, None, DType::U8)?;
    Ok(vec![quantize(b, scaled, Some(zero_point), DType::U8)?, scale, zero_point])
}

/// Reads a tensor of bytes and subtracts its zero point. A vector of zero points applies to the axis that has
/// `trailing` axes after it.
fn operand(b: &mut Builder, c: &Call, [data, zero_point]: [usize; 2], trailing: usize) -> Result<NodeId> {
    let x = c.input(data)?;
    ensure!(matches!(b.dtype(x), DType::U8 | DType::I8), Input, "it expects bytes, but was given {}", b.dtype(x));
    let zero_point = c.optional(zero_point)?.map(|zero_point| aligned(b, zero_point, trailing)).transpose()?;
    // With a zero point of another type, differences could pass 255 and their sums would be rounded.
    let (dtype, own) = (b.dtype(x), zero_point.map_or(b.dtype(x), |zero_point| b.dtype(zero_point)));
    ensure!(own == dtype, Input, "it expects a zero point of {dtype} like its tensor, but was given {own}");
    centered(b, x, zero_point)
}

fn aligned(b: &mut Builder, parameter: NodeId, trailing: usize) -> Result<NodeId> {
    match *b.shape(parameter) {
        [1] => b.reshape(parameter, &[]),
        [len] => b.reshape(parameter, &[&[len], &vec![1; trailing][..]].concat()),
        _ => Ok(parameter),
    }
}

/// Sums `part(span)` in i32, over spans of `chunk` that cover `len`.
fn sum_in_chunks(
    b: &mut Builder,
    len: usize,
    chunk: usize,
    part: impl Fn(&mut Builder, Span) -> Result<NodeId>,
) -> Result<NodeId> {
    ensure!(chunk > 0 && len / chunk <= 4096, Unsupported, "its sums are too long to take exactly");
    let mut total = None;
    for start in (0..len.max(1)).step_by(chunk) {
        let sums = part(b, Span::new(start, chunk.min(len - start)))?;
        let sums = b.cast(sums, DType::I32)?;
        total = Some(add_optional(b, sums, total)?);
    }
    total.map_or_else(|| bail!(Internal, "a sum has no parts"), Ok)
}

fn integer_matmul(b: &mut Builder, c: &Call, left: [usize; 2], right: [usize; 2]) -> Result<NodeId> {
    let (left, right) = (operand(b, c, left, 1)?, operand(b, c, right, 0)?);
    // This call only checks the shapes. Nothing uses its result, so it is dropped from the graph.
    b.matmul(left, right)?;
    let (left_axis, right_axis) = (b.rank(left) - 1, b.rank(right).saturating_sub(2));
    sum_in_chunks(b, b.shape(left)[left_axis], Summation::EXACT_TERMS, |b, span| {
        let (left, right) = (b.slice(left, left_axis, span)?, b.slice(right, right_axis, span)?);
        b.matmul_with(left, right, Summation::Exact)
    })
}

fn integer_conv(b: &mut Builder, c: &Call, x: [usize; 2], weights: [usize; 2]) -> Result<NodeId> {
    let kernel = spatial(b, c.input(weights[0])?)?;
    let (x, weights) = (operand(b, c, x, 0)?, operand(b, c, weights, kernel.len() + 1)?);
    // This call only checks the shapes. Nothing uses its result, so it is dropped from the graph.
    conv(b, c, x, weights, Summation::Rounded)?;
    let (shape, groups, channels) = (b.shape(x).to_vec(), c.count("group", Some(1))?, b.shape(weights)[1]);
    let grouped = b.reshape(x, &[&[shape[0], groups, channels], &shape[2..]].concat())?;
    sum_in_chunks(b, channels, Summation::EXACT_TERMS / kernel.iter().product::<usize>().max(1), |b, span| {
        let (x, weights) = (b.slice(grouped, 2, span)?, b.slice(weights, 1, span)?);
        let x = b.reshape(x, &[&[shape[0], groups * span.len], &shape[2..]].concat())?;
        conv(b, c, x, weights, Summation::Exact)
    })
}

/// Multiplies integer sums by both operands' scales, and quantises them with the output's scale and zero point, which
/// are inputs 6 and 7. `trailing` aligns each operand's scale with its axis.
fn requantize(b: &mut Builder, c: &Call, sums: NodeId, trailing: [usize; 2]) -> Result<NodeId> {
    let mut scale = |index, trailing| aligned(b, c.input(index)?, trailing).and_then(|x| b.cast(x, DType::F32));
    let (left, right, output) = (scale(1, trailing[0])?, scale(4, trailing[1])?, scale(6, trailing[0])?);
    let product = b.mul(left, right)?;
    let (sums, factor) = (b.cast(sums, DType::F32)?, b.div(product, output)?);
    let (scaled, zero_point) = (b.mul(sums, factor)?, aligned(b, c.input(7)?, trailing[0])?);
    quantize(b, scaled, Some(zero_point), b.dtype(zero_point))
}

fn qlinear_matmul(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let sums = integer_matmul(b, c, [0, 2], [3, 5])?;
    requantize(b, c, sums, [1, 0])
}

fn qlinear_conv(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let sums = integer_conv(b, c, [0, 2], [3, 5])?;
    let sums = c.optional(8)?.map_or(Ok(sums), |bias| b.add_channel_bias(sums, bias))?;
    requantize(b, c, sums, [b.rank(sums) - 2; 2])
}
