//! Lowers interpolation: the `upsample_*` operators, `grid_sampler` and `affine_grid_generator`.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::UnaryOp::{Abs, Floor, Round};
use lowtide_ir::{BinaryOp, Coordinates, DType, Interpolation, NodeId, Rounding, Scalar, Span};

use super::pooling::spatial_rank;
use crate::aten::call::Call;
use crate::aten::entry::{Entry, out_of_place};
use crate::formula::Term;

// Depending on the overload, the scales come as one list, or as one argument for each axis.
const NEAREST: &str = "self output_size scales=None scales_2=None scales_3=None";
const SMOOTH: &str = "self output_size align_corners scales=None scales_2=None scales_3=None";

pub(super) const OPERATORS: &[Entry] = &[
    out_of_place("upsample_nearest1d upsample_nearest2d upsample_nearest3d", NEAREST, |c| {
        resize(c, Interpolation::Nearest(Rounding::Floor))
    }),
    out_of_place("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", NEAREST, |c| {
        resize(c, Interpolation::Nearest(Rounding::HalfUp))
    }),
    out_of_place("upsample_linear1d upsample_bilinear2d upsample_trilinear3d _upsample_bilinear2d_aa", SMOOTH, |c| {
        resize(c, Interpolation::Linear)
    }),
    out_of_place("upsample_bicubic2d", SMOOTH, |c| resize(c, Interpolation::Cubic(-0.75))),
    out_of_place("_upsample_bicubic2d_aa", SMOOTH, |c| resize(c, Interpolation::Cubic(-0.5))),
    out_of_place(
        "grid_sampler grid_sampler_2d",
        "input grid interpolation_mode padding_mode align_corners",
        grid_sample,
    ),
    out_of_place("affine_grid_generator", "theta size align_corners", affine_grid),
];

fn resize(c: &mut Call, interpolation: Interpolation) -> Result<NodeId> {
    let (mut x, count) = (c.node("self")?, spatial_rank(c));
    let (input, dtype) = (c.shape(x), c.dtype(x));
    ensure!(
        input.len() == count + 2,
        Input,
        "expected a batch, channels and {count} more axes, but was given {}",
        c.builder().ty(x)
    );
    let is_nearest = matches!(interpolation, Interpolation::Nearest(_));
    ensure!(
        is_nearest || dtype.is_float(),
        Unsupported,
        "interpolating {dtype} is not supported. Convert to float first"
    );
    let mut factors: Vec<Option<f64>> = c.scalars("scales")?.into_iter().map(|factor| Some(factor.to_f64())).collect();
    if factors.len() < count {
        factors = vec![
            factors.first().copied().flatten(),
            c.optional("scales_2", Call::float)?,
            c.optional("scales_3", Call::float)?,
        ];
    }
    let scaled = input[2..].iter().zip(&factors).map(|(&from, factor)| (from as f64 * factor.unwrap_or(0.0)) as usize);
    let sizes = if c.has("output_size") { c.sizes_for("output_size", count)? } else { scaled.collect() };
    let (aligned, antialias) = (c.flag("align_corners")?, c.name.ends_with("_aa"));
    // PyTorch's kernel for small images ignores the factor wherever the size stays or doubles.
    let is_small = count == 2 && sizes.iter().fold(0usize, |sum, &size| sum.saturating_add(size)) <= 128;
    let snaps = is_small && interpolation == Interpolation::Nearest(Rounding::Floor);
    for axis in (0..count).rev() {
        let (from, to) = (input[axis + 2], sizes[axis]);
        let factor = factors[axis].filter(|&factor| factor > 0.0 && !(snaps && (to == from || to == 2 * from)));
        ensure!(to > 0, Input, "an axis of {from} is resized to nothing. Use a larger input");
        if to == from && (antialias || interpolation == Interpolation::Linear) {
            continue;
        }
        let scale = factor.map_or(f64::from(from as f32 / to as f32), |factor| 1.0 / factor);
        let coordinates = match (interpolation, Coordinates::align_corners(from, to)) {
            (Interpolation::Nearest(Rounding::Floor), _) => Coordinates::Affine { scale, offset: 0.0 },
            (_, Coordinates::Affine { scale, .. }) if aligned && antialias => Coordinates::HalfPixel { scale },
            (_, corners) if aligned => corners,
            _ => Coordinates::HalfPixel { scale },
        };
        x = c.builder().resize_axis(x, axis + 2, to, coordinates, interpolation, antialias, antialias)?;
    }
    Ok(x)
}

fn grid_sample(c: &mut Call) -> Result<NodeId> {
    let (x, grid) = (c.node("input")?, c.node("grid")?);
    let (mode, padding, aligned) = (c.int("interpolation_mode")?, c.int("padding_mode")?, c.flag("align_corners")?);
    ensure!(mode == 0 || mode == 1, Unsupported, "only bilinear and nearest sampling are supported");
    let (&[batch, _, height, width], &[grids, _, _, 2]) = (&c.shape(x)[..], &c.shape(grid)[..]) else {
        bail!(Unsupported, "only images (NxCxHxW, with a grid of NxHxWx2) can be sampled");
    };
    ensure!(batch == grids, Input, "there are {batch} images but {grids} grids");
    let b = c.builder();
    let pixels = b.permute(x, &[0, 2, 3, 1])?;
    let images = b.tabulate(DType::I64, &[batch, 1, 1], |n| Scalar::Int(n as i64))?;
    let (columns, rows) = (b.slice(grid, 3, Span::new(0, 1))?, b.slice(grid, 3, Span::new(1, 1))?);
    let sampled = c.formula(c.dtype(x), [pixels, rows, columns], |[pixels, rows, columns]| {
        let (rows, columns) = (locate(rows, height, padding, aligned), locate(columns, width, padding, aligned));
        let mut sum = pixels.number(0.0);
        for row in neighbours(rows, height, mode == 1) {
            for column in neighbours(columns, width, mode == 1) {
                let seen = pixels.then(|b, pixels| {
                    let (row, column) = (b.squeeze(row.index.node(), &[3])?, b.squeeze(column.index.node(), &[3])?);
                    b.gather_points(pixels, &[images, row, column], false)
                });
                // A pixel outside the image is masked, not weighted by zero. Its index was clamped to an edge pixel,
                // and zero times a NaN or an infinity there would be NaN.
                let seen = row.is_inside.with(BinaryOp::And, column.is_inside).choose(seen, pixels.number(0.0));
                sum = sum + seen * (row.weight * column.weight);
            }
        }
        sum
    })?;
    c.builder().permute(sampled, &[0, 3, 1, 2])
}

/// Converts a grid coordinate from the range -1 to 1 into pixels. The padding modes are 0 for zeros, 1 for border and 2
/// for reflection.
fn locate(at: Term<'_>, size: usize, padding: i64, aligned: bool) -> Term<'_> {
    let last = size as f64 - 1.0;
    let (low, span) = if aligned { (0.0, last) } else { (-0.5, size as f64) };
    let mut offset = (at + 1.0) * (span / 2.0);
    if padding == 2 && span > 0.0 {
        offset = -(offset.apply(Abs).with(BinaryOp::Rem, 2.0 * span) - span).apply(Abs) + span;
    }
    let position = offset + low;
    // PyTorch's clipping sends NaN to the first pixel.
    if padding == 0 { position } else { position.above(0.0).choose(position.min(last), at.number(0.0)) }
}

/// A pixel next to a sampled position, along one axis.
struct Neighbour<'a> {
    /// The pixel's index, clamped to the image.
    index: Term<'a>,
    is_inside: Term<'a>,
    weight: Term<'a>,
}

fn neighbours(at: Term<'_>, size: usize, nearest: bool) -> Vec<Neighbour<'_>> {
    let below = at.apply(Floor);
    let taps = if nearest {
        vec![(at.apply(Round), at.number(1.0))]
    } else {
        vec![(below, below + 1.0 - at), (below + 1.0, at - below)]
    };
    let inside = taps.into_iter().map(|(index, weight)| {
        let clamped = index.max(0.0).min(size as f64 - 1.0);
        Neighbour { index: clamped.cast(DType::I64), is_inside: clamped.equals(index), weight }
    });
    inside.collect()
}

fn affine_grid(c: &mut Call) -> Result<NodeId> {
    let (theta, aligned) = (c.node("theta")?, c.flag("align_corners")?);
    let &[batch, _, height, width] = &c.sizes("size")?[..] else { bail!(Unsupported, "only 2-D grids are supported") };
    let centre = |at: usize, size: usize| {
        (2.0 * at as f64 + 1.0 - size as f64) / (size - usize::from(aligned && size > 1)) as f64
    };
    let b = c.builder();
    let points = b.tabulate(b.dtype(theta), &[height, width, 3], |n| {
        [centre(n / 3 % width, width), centre(n / 3 / width, height), 1.0][n % 3].into()
    })?;
    let (points, theta) = (b.reshape(points, &[height * width, 3])?, b.transpose(theta, 1, 2)?);
    let grid = b.matmul(points, theta)?;
    b.reshape(grid, &[batch, height, width, 2])
}
