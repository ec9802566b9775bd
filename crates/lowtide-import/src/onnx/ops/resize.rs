//! Lowers ONNX's `Resize` and `Upsample`, one axis at a time.
//!
//! Nearest-neighbour resizing becomes a gather with constant indices. The other modes use the builder's `resize_axis`.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{Builder, Coordinates, DType, Interpolation, NodeId, Rounding, Scalar};

use super::common::keep_where;
use crate::onnx::call::{Call, resolve_axes, size};
use crate::onnx::operator::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("Resize", resize)
        .attributes(
            "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value \
             keep_aspect_ratio_policy mode nearest_mode",
        )
        .static_inputs(&[1, 2, 3])
        .widened(),
    one("Upsample", resize).attributes("mode scales").static_inputs(&[1]).widened(),
];

/// The values of the `coordinate_transformation_mode` attribute.
#[derive(Clone, Copy, PartialEq)]
enum Transform {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    TfHalfPixel,
    AlignCorners,
    Asymmetric,
    CropAndResize,
}

const TRANSFORMS: [(&str, Transform); 7] = [
    ("half_pixel", Transform::HalfPixel),
    ("half_pixel_symmetric", Transform::HalfPixelSymmetric),
    ("pytorch_half_pixel", Transform::PytorchHalfPixel),
    ("tf_half_pixel_for_nn", Transform::TfHalfPixel),
    ("align_corners", Transform::AlignCorners),
    ("asymmetric", Transform::Asymmetric),
    ("tf_crop_and_resize", Transform::CropAndResize),
];

const ROUNDINGS: [(&str, Rounding); 4] = [
    ("round_prefer_floor", Rounding::HalfDown),
    ("round_prefer_ceil", Rounding::HalfUp),
    ("floor", Rounding::Floor),
    ("ceil", Rounding::Ceil),
];

/// How one axis is resized.
struct AxisResize {
    axis: usize,
    input: usize,
    output: usize,
    /// Output elements for each input element.
    scale: f32,
    /// The part of the axis that `CropAndResize` keeps, from 0 to 1.
    region: [f32; 2],
}

impl AxisResize {
    /// The position in the input of output element `i`. It is computed in f32 and in ONNX Runtime's order of
    /// operations, because the rounding decides ties.
    fn position(&self, transform: Transform, i: usize) -> f32 {
        let (i, input, output, scale) = (i as f32, self.input as f32, self.output as f32, self.scale);
        let [start, end] = self.region;
        match transform {
            Transform::PytorchHalfPixel | Transform::AlignCorners if self.output <= 1 => 0.0,
            Transform::HalfPixel | Transform::PytorchHalfPixel => (i + 0.5) / scale - 0.5,
            Transform::HalfPixelSymmetric => input / 2.0 * (1.0 - output / (scale * input)) + (i + 0.5) / scale - 0.5,
            Transform::TfHalfPixel => (i + 0.5) / scale,
            Transform::AlignCorners => i * (input - 1.0) / (output - 1.0),
            Transform::Asymmetric => i / scale,
            Transform::CropAndResize if self.output <= 1 => 0.5 * (start + end) * (input - 1.0),
            Transform::CropAndResize => start * (input - 1.0) + i * (end - start) * (input - 1.0) / (output - 1.0),
        }
    }

    fn nearest(&self, transform: Transform, rounding: Rounding, i: usize) -> i64 {
        /// A position this close to halfway between two pixels counts as a tie.
        const TIE: f64 = 1e-6;
        let position = f64::from(self.position(transform, i));
        let index = match rounding {
            Rounding::Floor => position.floor(),
            Rounding::Ceil => position.ceil(),
            Rounding::HalfUp => (position + 0.5 + TIE).floor(),
            Rounding::HalfDown => (position - 0.5 - TIE).ceil(),
        };
        (index as i64).min(self.input as i64 - 1).max(0)
    }

    fn coordinates(&self, transform: Transform) -> Coordinates {
        let (scale, offset) = (1.0 / f64::from(self.scale), self.position(transform, 0).into());
        let corners = self.input.saturating_sub(1) as f64 / self.output.saturating_sub(1).max(1) as f64;
        match transform {
            Transform::HalfPixel | Transform::PytorchHalfPixel if self.output > 1 => Coordinates::HalfPixel { scale },
            Transform::AlignCorners | Transform::CropAndResize => {
                Coordinates::Affine { scale: corners * f64::from(self.region[1] - self.region[0]), offset }
            }
            _ => Coordinates::Affine { scale, offset },
        }
    }
}

/// The elements of an input, unless it is left out or empty.
fn numbers(b: &Builder, c: &Call, index: usize) -> Result<Option<Vec<f64>>> {
    let given = c.optional(index)?.filter(|&x| b.ty(x).elements() > 0);
    given.map(|_| Ok(c.known(b, index)?.to_f64s())).transpose()
}

fn axis_resizes(b: &Builder, c: &Call, is_early: bool, crops: bool) -> Result<Vec<AxisResize>> {
    let shape = b.shape(c.input(0)?);
    let axes = c.ints("axes")?.map_or(Ok((0..shape.len()).collect()), |axes| resolve_axes(axes, shape.len()))?;
    let listed = c.floats("scales")?.map(|scales| scales.iter().map(|&scale| scale.into()).collect());
    let (scales, sizes) = (listed.or(numbers(b, c, if is_early { 1 } else { 2 })?), numbers(b, c, 3)?);
    let Some(given) = sizes.as_ref().or(scales.as_ref()).filter(|given| given.len() == axes.len()) else {
        bail!(Input, "it needs a scale or a size for each of {} axes", axes.len());
    };
    let regions = if crops { numbers(b, c, 1)?.unwrap_or_default() } else { Vec::new() };
    ensure!(!crops || regions.len() == 2 * axes.len(), Input, "it needs a region on each of {} axes", axes.len());
    let ratio = |index: usize| given[index] as f32 / if sizes.is_some() { shape[axes[index]] as f32 } else { 1.0 };
    type Pick = fn(f32, f32) -> f32;
    let policies: [(_, Option<Pick>); 3] =
        [("stretch", None), ("not_larger", Some(f32::min)), ("not_smaller", Some(f32::max))];
    let policy = c.choice("keep_aspect_ratio_policy", &policies)?.filter(|_| sizes.is_some());
    let common = policy.and_then(|pick| (0..axes.len()).map(ratio).reduce(pick));
    let axis_resize = |(index, &axis): (usize, &usize)| {
        let (input, scale) = (shape[axis], common.unwrap_or(ratio(index)));
        let output = match (common, &sizes) {
            (Some(_), _) => (scale * input as f32).round() as i64,
            (None, Some(sizes)) => sizes[index] as i64,
            (None, None) => (scale * input as f32) as i64,
        };
        let region = if crops { [regions[index] as f32, regions[axes.len() + index] as f32] } else { [0.0, 1.0] };
        Ok(AxisResize { axis, input, output: size(output)?, scale, region })
    };
    axes.iter().enumerate().map(axis_resize).collect()
}

fn resize(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let is_early = c.opset < 11 || c.node.kind == "Upsample";
    let transform =
        if is_early { Transform::Asymmetric } else { c.choice("coordinate_transformation_mode", &TRANSFORMS)? };
    let cubic = Some(Interpolation::Cubic(c.float("cubic_coeff_a", -0.75)?));
    let linear = Some(Interpolation::Linear);
    let filter = c.choice("mode", &[("nearest", None), ("linear", linear), ("bilinear", linear), ("cubic", cubic)])?;
    let mut x = c.input(0)?;
    ensure!(filter.is_none() || b.dtype(x).is_float(), Unsupported, "lowtide lacks interpolation of {}", b.dtype(x));
    let mut axis_resizes = axis_resizes(b, c, is_early, transform == Transform::CropAndResize)?;
    axis_resizes.retain(|s| s.input != s.output || (s.scale != 1.0 && s.input > 0) || s.region != [0.0, 1.0]);
    for axis_resize in &axis_resizes {
        let early_rounding = if axis_resize.scale < 1.0 { Rounding::Ceil } else { Rounding::Floor };
        let rounding = if is_early { early_rounding } else { c.choice("nearest_mode", &ROUNDINGS)? };
        let source = |i: usize| axis_resize.nearest(transform, rounding, i);
        x = match filter {
            Some(filter) => interpolate(b, c, x, axis_resize, transform, filter)?,
            None => {
                let indices = b.tabulate(DType::I32, &[axis_resize.output], |i| Scalar::Int(source(i)))?;
                b.gather(x, indices, axis_resize.axis, false)?
            }
        };
        let keeps_all = || filter.is_none() && (0..axis_resize.output).all(|i| source(i) == i as i64);
        ensure!(
            axis_resize.input != axis_resize.output || (transform != Transform::CropAndResize && keeps_all()),
            Unsupported,
            "ONNX and ONNX Runtime disagree on an axis that is scaled or cropped, yet keeps its size"
        );
    }
    for axis_resize in axis_resizes.iter().filter(|_| transform == Transform::CropAndResize) {
        let inside = 0.0..=axis_resize.input as f32 - 1.0;
        let is_inside = b.tabulate(DType::Bool, &[axis_resize.output], |i| {
            inside.contains(&axis_resize.position(transform, i)).into()
        })?;
        let is_inside = b.along_axis(is_inside, x, axis_resize.axis)?;
        x = keep_where(b, is_inside, x, c.float("extrapolation_value", 0.0)?)?;
    }
    Ok(x)
}

fn interpolate(
    b: &mut Builder,
    c: &Call,
    x: NodeId,
    axis_resize: &AxisResize,
    transform: Transform,
    filter: Interpolation,
) -> Result<NodeId> {
    let antialias = c.flag("antialias")? && axis_resize.scale < 1.0;
    ensure!(
        !antialias || !matches!(transform, Transform::AlignCorners | Transform::CropAndResize),
        Unsupported,
        "lowtide lacks antialiasing with this coordinate transformation"
    );
    let coordinates = axis_resize.coordinates(transform);
    b.resize_axis(x, axis_resize.axis, axis_resize.output, coordinates, filter, antialias, c.flag("exclude_outside")?)
}
