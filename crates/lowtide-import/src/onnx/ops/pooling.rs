//! Lowers ONNX's pooling and unpooling.

use lowtide_error::{Result, ensure};
use lowtide_ir::BinaryOp::Pow;
use lowtide_ir::{Builder, DType, Layout, NodeId, PadMode, PoolKind, ReduceOp, Scalar, TensorType};
use lowtide_ir::{UnaryOp, WindowAxis};

use super::common::iota;
use super::convolution::{AutoPad, auto_pad, explicit_window, spatial, window};
use super::scatter::{positions, scatter};
use crate::onnx::call::Call;
use crate::onnx::operator::{Operator, many, one};

pub const OPERATORS: &[Operator] = &[
    many("MaxPool", max_pool).attributes("auto_pad ceil_mode dilations kernel_shape pads storage_order strides"),
    one("AveragePool", average_pool)
        .attributes("auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides"),
    one("LpPool", lp_pool).attributes("auto_pad ceil_mode dilations kernel_shape p pads strides").widened(),
    one("GlobalMaxPool", |b, c| global(b, ReduceOp::Max, c.input(0)?)),
    one("GlobalAveragePool", |b, c| global(b, ReduceOp::Mean, c.input(0)?)),
    one("GlobalLpPool", |b, c| lp_norm(b, c, |b, powers| global(b, ReduceOp::Sum, powers))).attributes("p").widened(),
    one("MaxUnpool", max_unpool).attributes("kernel_shape pads strides").static_inputs(&[2]),
];

/// The pooling window, and whether `ceil_mode` lets the last one extend past the input.
fn placement(b: &Builder, c: &Call) -> Result<(Vec<WindowAxis>, bool)> {
    let input = spatial(b, c.input(0)?)?;
    let window = window(c, &input, &c.sizes("kernel_shape", input.len(), 0)?)?;
    if !matches!(auto_pad(c)?, AutoPad::Same { .. }) {
        return Ok((window, c.flag("ceil_mode")?));
    }
    // The padding would be negative, and implementations disagree on whether that moves the windows.
    let falls_short = |(axis, len): (&WindowAxis, &usize)| len.saturating_sub(1) % axis.stride > axis.reach();
    ensure!(!window.iter().zip(&input).any(falls_short), Unsupported, "`auto_pad` with a stride wider than the kernel");
    Ok((window, false))
}

fn global(b: &mut Builder, op: ReduceOp, x: NodeId) -> Result<NodeId> {
    b.reduce(op, x, &(2..b.rank(x)).collect::<Vec<_>>(), true)
}

fn average_pool(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (window, ceil) = placement(b, c)?;
    let count_padding = c.flag("count_include_pad")?;
    ensure!(
        !(ceil && count_padding && window.iter().any(|axis| axis.dilation > 1)),
        Unsupported,
        "ONNX's tests and ONNX Runtime disagree on `ceil_mode` with `count_include_pad` and `dilations`"
    );
    b.pool(c.input(0)?, PoolKind::Average { count_padding }, &window, ceil)
}

fn max_pool(b: &mut Builder, c: &Call) -> Result<Vec<NodeId>> {
    let (x, (window, ceil)) = (c.input(0)?, placement(b, c)?);
    let pooled = b.pool(x, PoolKind::Max, &window, ceil)?;
    if !c.wants(1) {
        return Ok(vec![pooled]);
    }
    let shape = b.shape(pooled).to_vec();
    Ok(vec![pooled, max_indices(b, x, &window, &shape, c.flag("storage_order")?)?])
}

/// The position in `x` of the first maximum of each window, which is `MaxPool`'s second output.
fn max_indices(
    b: &mut Builder,
    x: NodeId,
    window: &[WindowAxis],
    shape: &[usize],
    column_major: bool,
) -> Result<NodeId> {
    let (input, planes) = (spatial(b, x)?, shape[0] * shape[1]);
    let kernel: Vec<usize> = window.iter().map(|axis| axis.size).collect();
    let (places, taps) = (Layout::contiguous(&shape[2..]), TensorType::new(DType::I64, kernel.clone())?.elements());
    let kernel = Layout::contiguous(&kernel);
    let table = |b: &mut Builder, layout: Layout| {
        b.tabulate(DType::I64, &[places.elements(), taps], |n| {
            let coordinate = |of: &Layout, n: usize, axis: usize| n / of.strides[axis] as usize % of.shape[axis];
            let offsets = window.iter().enumerate().map(|(i, axis)| {
                // A tap that falls in the padding is moved to the nearest tap inside.
                let (start, step) = (axis.source(coordinate(&places, n / taps, i), 0), axis.dilation as isize);
                let (at, last) = (start + coordinate(&kernel, n % taps, i) as isize * step, input[i] as isize - 1);
                let inside = at.max(start.rem_euclid(step)).min(last - (last - start).rem_euclid(step));
                inside.clamp(0, last) * layout.strides[i]
            });
            Scalar::Int(offsets.sum::<isize>() as i64)
        })
    };
    let row_major = table(b, Layout::contiguous(&input))?;
    let reversed: Vec<usize> = (0..input.len()).rev().collect();
    let reported = if column_major { table(b, Layout::ordered(&input, &reversed))? } else { row_major };
    let area = input.iter().product::<usize>();
    let flat = b.reshape(x, &[planes, area])?;
    let seen = b.gather(flat, row_major, 1, false)?;
    let (tap, place) = (b.reduce(ReduceOp::ArgMax, seen, &[2], false)?, iota(b, places.elements(), 0)?);
    let (within, plane) = (b.gather_points(reported, &[place, tap], false)?, iota(b, planes, 1)?);
    let start = b.mul(plane, area as i64)?;
    let max_indices = b.add(within, start)?;
    b.reshape(max_indices, shape)
}

/// Computes `sum(|x| ^ p) ^ (1 / p)` for input 0.
pub fn lp_norm(b: &mut Builder, c: &Call, sum: impl FnOnce(&mut Builder, NodeId) -> Result<NodeId>) -> Result<NodeId> {
    let (p, magnitudes) = (c.count("p", Some(2))? as f64, b.unary(UnaryOp::Abs, c.input(0)?)?);
    let powers = b.binary(Pow, magnitudes, p)?;
    let total = sum(b, powers)?;
    if p == 2.0 { b.unary(UnaryOp::Sqrt, total) } else { b.binary(Pow, total, 1.0 / p) }
}

/// Gets each window's sum from average pooling. The input is padded until all windows fit, so that every average has
/// the same divisor.
fn lp_pool(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (mut window, ceil) = placement(b, c)?;
    let mut amounts = vec![[0, 0]; 2];
    for (axis, len) in window.iter_mut().zip(spatial(b, c.input(0)?)?) {
        let needed = axis.count(len, ceil)?.saturating_sub(1) * axis.stride + axis.reach();
        amounts.push([axis.padding[0] as i64, needed as i64 - (len + axis.padding[0]) as i64]);
        axis.padding = [0, 0];
    }
    lp_norm(b, c, |b, powers| {
        let padded = b.pad(powers, &amounts, PadMode::Constant(Scalar::Int(0)))?;
        let means = b.pool(padded, PoolKind::Average { count_padding: true }, &window, false)?;
        b.mul(means, window.iter().map(|axis| axis.size as f64).product::<f64>())
    })
}

fn max_unpool(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let [x, indices] = c.first()?;
    let (input, mut shape) = (spatial(b, x)?, b.shape(x)[..2].to_vec());
    for (axis, &len) in explicit_window(c, &c.sizes("kernel_shape", input.len(), 0)?)?.iter().zip(&input) {
        let full = len.saturating_sub(1).saturating_mul(axis.stride).saturating_add(axis.size);
        shape.push(full.saturating_sub(axis.padding[0] + axis.padding[1]));
    }
    // Implementations disagree on whether the indices count in this shape or in the one that is asked for.
    let is_plain = c.optional(2)?.is_none() || c.known_sizes(b, 2)? == shape;
    ensure!(is_plain, Unsupported, "lowtide lacks an `output_shape` other than the one that the window implies");
    let zeros = b.full(b.dtype(x), &shape, 0.0)?;
    let all = positions(b, &[b.ty(zeros).elements()])?;
    let targets = b.gather(all, indices, 0, false)?;
    scatter(b, zeros, shape.len(), targets, x, None)
}
