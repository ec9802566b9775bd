//! Lowers `GridSample` and `AffineGrid`.
//!
//! Sampling gathers the neighbouring pixels of every position, and sums them with their weights.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::BinaryOp::{And, Min};
use lowtide_ir::{Builder, DType, Layout, NodeId, Span, UnaryOp};

use super::common::{add_optional, affine, iota, is_between, keep_where};
use super::convolution::spatial;
use crate::functions;
use crate::onnx::call::Call;
use crate::onnx::operator::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("GridSample", grid_sample).attributes("align_corners mode padding_mode").widened(),
    one("AffineGrid", affine_grid).attributes("align_corners").static_inputs(&[1]).widened(),
];

#[derive(Clone, Copy, PartialEq)]
enum Outside {
    Zeros,
    Border,
    Reflection,
}

/// One neighbour of every sampled position.
#[derive(Clone, Copy)]
struct Tap {
    index: NodeId,
    weight: NodeId,
    is_inside: NodeId,
}

fn grid_sample(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let x = c.input(0)?;
    let (sizes, grid) = (spatial(b, x)?, b.cast(c.input(1)?, b.dtype(x))?);
    let (batch, channels, last) = (b.shape(x)[0], b.shape(x)[1], sizes.len() + 1);
    ensure!(sizes.len() <= 3, Unsupported, "lowtide lacks sampling over {} axes", sizes.len());
    ensure!(
        b.rank(grid) == last + 1
            && b.shape(grid)[0] == batch
            && b.shape(grid)[last] == sizes.len()
            && !sizes.contains(&0),
        Input,
        "a grid of type {} cannot sample {}",
        b.ty(grid),
        b.ty(x)
    );
    let (one, yes) = (b.scalar(b.dtype(x), 1.0), b.scalar(DType::Bool, true));
    let mut corners = vec![Tap { index: iota(b, batch, last)?, weight: one, is_inside: yes }];
    for (axis, &size) in sizes.iter().enumerate() {
        let coordinate = b.slice(grid, last, Span::new(sizes.len() - 1 - axis, 1))?;
        let taps = taps(b, c, coordinate, size as i64)?;
        let pairs = corners.iter().flat_map(|corner| taps.iter().map(move |tap| (corner, tap)));
        let combined = pairs.map(|(corner, tap)| {
            let (index, weight) = (affine(b, corner.index, size as i64, tap.index)?, b.mul(tap.weight, corner.weight)?);
            Ok(Tap { index, weight, is_inside: b.binary(And, tap.is_inside, corner.is_inside)? })
        });
        corners = combined.collect::<Result<_>>()?;
    }
    let channels_last: Vec<usize> = [0].into_iter().chain(2..=last).chain([1]).collect();
    let pixels = b.permute(x, &channels_last)?;
    let pixels = b.reshape(pixels, &[batch * sizes.iter().product::<usize>(), channels])?;
    let mut total = None;
    for corner in corners {
        let index = b.squeeze(corner.index, &[last])?;
        let values = b.gather(pixels, index, 0, false)?;
        let weighted = b.mul(values, corner.weight)?;
        let term = keep_where(b, corner.is_inside, weighted, 0.0)?;
        total = Some(add_optional(b, term, total)?);
    }
    let Some(total) = total else { bail!(Internal, "a sample has no neighbours") };
    b.permute(total, &lowtide_ir::inverse_permutation(&channels_last))
}

/// The neighbours along one axis of `size`, for a coordinate that runs from -1 to 1 across it.
fn taps(b: &mut Builder, c: &Call, coordinate: NodeId, size: i64) -> Result<Vec<Tap>> {
    let modes = [("linear", 2), ("bilinear", 2), ("nearest", 1), ("cubic", 4), ("bicubic", 4)];
    let paddings = [("zeros", Outside::Zeros), ("border", Outside::Border), ("reflection", Outside::Reflection)];
    let (count, outside, aligned) =
        (c.choice("mode", &modes)?, c.choice("padding_mode", &paddings)?, c.flag("align_corners")?);
    ensure!(b.dtype(coordinate).is_float(), Unsupported, "lowtide lacks sampling of {}", b.dtype(coordinate));
    let from_edge = b.add(coordinate, 1.0)?;
    let (factor, offset) = if aligned { ((size - 1) as f64 / 2.0, 0.0) } else { (size as f64 / 2.0, -0.5) };
    let position = affine(b, from_edge, factor, offset)?;
    let position = b.clamp(position, -1e15, 1e15)?;
    let base = b.unary(if count == 1 { UnaryOp::Round } else { UnaryOp::Floor }, position)?;
    // NaN has no nearest pixel, so it lies outside. In the other modes it spreads through the weights.
    let index = if count == 1 { functions::cast(b, base, DType::I64)? } else { b.cast(base, DType::I64)? };
    let (fraction, base) = (b.sub(position, base)?, index);
    let tap = |step: i64| {
        let distance = if step > 0 { affine(b, fraction, -1.0, step as f64)? } else { b.sub(fraction, step as f64)? };
        let weight = match (count, step) {
            (1, _) => b.scalar(b.dtype(distance), 1.0),
            (2, _) => affine(b, distance, -1.0, 1.0)?,
            (_, 0 | 1) => polynomial(b, distance, [1.25, -2.25, 0.0, 1.0])?,
            _ => polynomial(b, distance, [-0.75, 3.75, -6.0, 3.0])?,
        };
        let index = b.add(base, step)?;
        let is_inside =
            if outside == Outside::Zeros { is_between(b, index, 0, size - 1)? } else { b.scalar(DType::Bool, true) };
        let index = if outside == Outside::Reflection { reflect(b, index, size, aligned)? } else { index };
        Ok(Tap { index: b.clamp(index, 0i64, size - 1)?, weight, is_inside })
    };
    (-((count - 1) / 2)..=count / 2).map(tap).collect()
}

/// Evaluates a cubic by Horner's rule, with the highest power's coefficient first. The coefficients in [`taps`] are
/// those of Keys' kernel with `a = -0.75`.
fn polynomial(b: &mut Builder, x: NodeId, [first, rest @ ..]: [f64; 4]) -> Result<NodeId> {
    let first = b.scalar(b.dtype(x), first);
    rest.into_iter().try_fold(first, |value, coefficient| affine(b, value, x, coefficient))
}

/// Mirrors about the centres of the edge pixels if `aligned`, and otherwise about their outer sides.
fn reflect(b: &mut Builder, index: NodeId, size: i64, aligned: bool) -> Result<NodeId> {
    let (period, turn) = if aligned { (2 * size - 2, 2 * size - 2) } else { (2 * size, 2 * size - 1) };
    let period = b.scalar(DType::I64, period.max(1));
    let phase = b.floor_rem(index, period)?;
    let mirrored = affine(b, phase, -1i64, turn)?;
    b.binary(Min, phase, mirrored)
}

fn affine_grid(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (theta, shape, aligned) = (c.input(0)?, c.known_sizes(b, 1)?, c.flag("align_corners")?);
    ensure!(matches!(shape.len(), 4 | 5), Input, "it expects the size of a batch of 2-D or 3-D images");
    let (sizes, axes) = (&shape[2..], shape.len() - 2);
    let points = lowtide_ir::TensorType::new(b.dtype(theta), sizes)?.elements();
    let strides = Layout::contiguous(sizes).strides;
    // Each point's coordinates, the last axis first, and then a 1.
    let base = b.tabulate(b.dtype(theta), &[points, axes + 1], |n| {
        let Some(axis) = (axes - 1).checked_sub(n % (axes + 1)) else { return 1.0.into() };
        let (i, size) = ((n / (axes + 1) / strides[axis] as usize % sizes[axis]) as f64, sizes[axis] as f64);
        (if aligned { 2.0 * i / (size - 1.0).max(1.0) - 1.0 } else { (2.0 * i + 1.0) / size - 1.0 }).into()
    })?;
    let theta = b.transpose(theta, 1, 2)?;
    let grid = b.matmul(base, theta)?;
    b.reshape(grid, &[&shape[..1], sizes, &[axes]].concat())
}
