//! Lowers TensorFlow's resizing of `[N, H, W, C]` images, one axis at a time.
//!
//! Positions are computed in f32, as TensorFlow computes them, so that they round in the same way.

use std::f32::consts::PI;

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{Coordinates, DType, Interpolation, NodeId, Rounding};

use super::call::Call;
use super::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("ResizeNearestNeighbor", |c| resize(c, c.input(0)?, nearest)).static_inputs(&[1]),
    one("ResizeBilinear", |c| resize_as_floats(c, linear)).static_inputs(&[1]),
    one("ResizeBicubic", |c| resize_as_floats(c, cubic)).static_inputs(&[1]),
    one("ResizeArea", |c| resize_as_floats(c, area)).static_inputs(&[1]),
    one("ScaleAndTranslate", |c| resize_as_floats(c, scale_and_translate)).static_inputs(&[1, 2, 3]),
];

/// One spatial axis of a resize.
#[derive(Clone, Copy)]
struct Axis {
    index: usize,
    input: usize,
    output: usize,
    /// Input pixels for each output pixel.
    scale: f32,
    has_half_pixels: bool,
}

impl Axis {
    fn coordinates(self) -> Coordinates {
        let scale = self.scale.into();
        if self.has_half_pixels { Coordinates::HalfPixel { scale } } else { Coordinates::Affine { scale, offset: 0.0 } }
    }

    fn clamp(self, position: i64) -> usize {
        position.clamp(0, self.input as i64 - 1) as usize
    }

    fn resample(
        self,
        c: &mut Call,
        x: NodeId,
        taps: usize,
        row: impl Fn(usize) -> Vec<(usize, f64)>,
    ) -> Result<NodeId> {
        c.work += self.output.saturating_mul(taps).min(1 << 24);
        c.builder.resample(x, self.index, self.output, taps, row)
    }
}

type ResizeAxis = fn(&mut Call, NodeId, Axis) -> Result<NodeId>;

fn resize_as_floats(c: &mut Call, resize_axis: ResizeAxis) -> Result<NodeId> {
    // Resampling reads bytes as they are, which saves a copy of the largest image.
    let x = c.input(0)?;
    let x = if c.builder.dtype(x) == DType::U8 { x } else { c.builder.cast(x, DType::F32)? };
    let resized = resize(c, x, resize_axis)?;
    c.builder.cast(resized, DType::F32)
}

fn resize(c: &mut Call, mut x: NodeId, resize_axis: ResizeAxis) -> Result<NodeId> {
    let (shape, sizes) = (c.shape(x), c.sizes(1)?);
    let (&[_, (1..), (1..), _], &[(1..), (1..)]) = (&shape[..], &sizes[..]) else {
        bail!(Input, "it cannot resize {} to {sizes:?}", c.builder.ty(x));
    };
    let (aligns_corners, has_half_pixels) = (c.node.flag("align_corners")?, c.node.flag("half_pixel_centers")?);
    ensure!(!(aligns_corners && has_half_pixels), Model, "it has both align_corners and half_pixel_centers");
    for (index, output) in [(1, sizes[0]), (2, sizes[1])] {
        let (input, corner) = (shape[index], usize::from(aligns_corners && output > 1));
        let scale = (input - corner) as f32 / (output - corner) as f32;
        c.work += output;
        x = resize_axis(c, x, Axis { index, input, output, scale, has_half_pixels })?;
    }
    Ok(x)
}

fn nearest(c: &mut Call, x: NodeId, axis: Axis) -> Result<NodeId> {
    let rounding =
        if axis.has_half_pixels || c.node.flag("align_corners")? { Rounding::HalfUp } else { Rounding::Floor };
    c.builder.resize_axis(
        x,
        axis.index,
        axis.output,
        axis.coordinates(),
        Interpolation::Nearest(rounding),
        false,
        false,
    )
}

fn linear(c: &mut Call, x: NodeId, axis: Axis) -> Result<NodeId> {
    c.builder.resize_axis(x, axis.index, axis.output, axis.coordinates(), Interpolation::Linear, false, false)
}

/// Bicubic resizing. TensorFlow looks its weights up in a table of 1,024 steps, so the fraction is rounded to those
/// steps.
fn cubic(c: &mut Call, x: NodeId, axis: Axis) -> Result<NodeId> {
    let (shift, coefficient) = if axis.has_half_pixels { (0.5, -0.5) } else { (0.0, -0.75) };
    axis.resample(c, x, 4, |output| {
        let position = (output as f32 + shift) * axis.scale - shift;
        let (left, fraction) =
            (position.floor() as i64, ((position - position.floor()) * 1024.0).round_ties_even() / 1024.0);
        let taps = (-1..=2).filter(|tap| !axis.has_half_pixels || (0..axis.input as i64).contains(&(left + tap)));
        normalized(taps.map(|tap| (axis.clamp(left + tap), keys((tap as f32 - fraction).abs(), coefficient))))
    })
}

fn area(c: &mut Call, x: NodeId, axis: Axis) -> Result<NodeId> {
    axis.resample(c, x, axis.scale.ceil() as usize + 2, |output| {
        let (start, end) = (output as f32 * axis.scale, (output + 1) as f32 * axis.scale);
        let share = |pixel: i64| (end.min(pixel as f32 + 1.0) - start.max(pixel as f32)) / axis.scale;
        (start.floor() as i64..end.ceil() as i64).map(|pixel| (axis.clamp(pixel), share(pixel).into())).collect()
    })
}

/// Lowers `ScaleAndTranslate`, which `tf.image.resize` uses for antialiasing and for its rarer filters.
fn scale_and_translate(c: &mut Call, x: NodeId, axis: Axis) -> Result<NodeId> {
    let (&[scale_y, scale_x], &[shift_y, shift_x]) = (&c.known(2)?.to_f64s()[..], &c.known(3)?.to_f64s()[..]) else {
        bail!(Input, "it needs two scales and two translations");
    };
    let (scale, shift) = if axis.index == 1 { (scale_y, shift_y) } else { (scale_x, shift_x) };
    ensure!(scale > 0.0 && shift.is_finite(), Input, "scale {scale} and translation {shift} are not valid");
    let step = (1.0 / scale) as f32;
    let width = if c.node.flag_or("antialias", true)? { step.max(1.0) } else { 1.0 };
    let (radius, filter) = filter(c.node.text_or("kernel_type", "lanczos3")?)?;
    let taps = ((2.0 * radius * width).ceil() as usize).saturating_add(1).min(axis.input);
    axis.resample(c, x, taps, |output| {
        let centre = (output as f32 + 0.5) * step - step * shift as f32;
        if !(0.0..=axis.input as f32).contains(&centre) {
            return Vec::new();
        }
        let first = axis.clamp((centre - radius * width - 0.5).ceil() as i64);
        let last = axis.clamp((centre + radius * width - 0.5).floor() as i64);
        normalized((first..=last).map(|pixel| (pixel, filter(((pixel as f32 + 0.5 - centre) * (1.0 / width)).abs()))))
    })
}

fn normalized(taps: impl Iterator<Item = (usize, f32)> + Clone) -> Vec<(usize, f64)> {
    let total: f64 = taps.clone().map(|(_, weight)| f64::from(weight)).sum();
    taps.filter(|_| total != 0.0).map(|(pixel, weight)| (pixel, f64::from(weight) / total)).collect()
}

/// Maps a pixel's distance from the sampled position to its weight.
type Filter = fn(f32) -> f32;

/// The radius and the function of the filter called `name`.
fn filter(name: &str) -> Result<(f32, Filter)> {
    Ok(match &name.to_lowercase()[..] {
        "lanczos1" => (1.0, |distance| lanczos(distance, 1.0)),
        "lanczos3" => (3.0, |distance| lanczos(distance, 3.0)),
        "lanczos5" => (5.0, |distance| lanczos(distance, 5.0)),
        "gaussian" => (1.5, |distance| if distance < 1.5 { (-2.0 * distance * distance).exp() } else { 0.0 }),
        "box" => (1.0, |distance| f32::from(u8::from(distance < 0.5) + u8::from(distance <= 0.5)) / 2.0),
        "triangle" => (1.0, |distance| (1.0 - distance).max(0.0)),
        "keyscubic" => (2.0, |distance| keys(distance, -0.5)),
        "mitchellcubic" => (2.0, mitchell),
        other => bail!(Unsupported, "kernel_type {other} is not supported"),
    })
}

fn lanczos(distance: f32, radius: f32) -> f32 {
    let angle = PI * distance;
    match distance {
        ..=1e-3 => 1.0,
        _ if distance > radius => 0.0,
        _ => radius * angle.sin() * (angle / radius).sin() / (angle * angle),
    }
}

fn keys(distance: f32, a: f32) -> f32 {
    match distance {
        ..1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
        1.0..2.0 => (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a,
        _ => 0.0,
    }
}

fn mitchell(distance: f32) -> f32 {
    match distance {
        ..1.0 => (7.0 / 6.0 * distance - 2.0) * distance * distance + 8.0 / 9.0,
        1.0..2.0 => ((-7.0 / 18.0 * distance + 2.0) * distance - 10.0 / 3.0) * distance + 16.0 / 9.0,
        _ => 0.0,
    }
}
