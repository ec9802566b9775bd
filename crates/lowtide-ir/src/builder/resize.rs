//! Resizes tensors one axis at a time.
//!
//! The source indices and filter weights are computed here into tables, so back ends need only a weighted gather and
//! know nothing about interpolation modes.

use lowtide_error::{Result, ensure};

use super::Builder;
use crate::graph::NodeId;
use crate::op::Op;
use crate::types::{DType, Scalar};

/// Maps output index `i` to a position on the input's axis. `scale` is the number of input elements for each output
/// element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coordinates {
    /// The position is `(i + 0.5) * scale - 0.5`.
    HalfPixel { scale: f64 },
    /// The position is `i * scale + offset`. Aligned corners have `scale = (input - 1) / (output - 1)`.
    Affine { scale: f64, offset: f64 },
}

impl Coordinates {
    /// Returns the mapping in which the first and last elements of the input and the output coincide.
    pub fn align_corners(input: usize, output: usize) -> Self {
        let scale = if output > 1 { input.saturating_sub(1) as f64 / (output - 1) as f64 } else { 0.0 };
        Self::Affine { scale, offset: 0.0 }
    }

    fn scale(self) -> f64 {
        let (Self::HalfPixel { scale } | Self::Affine { scale, .. }) = self;
        scale
    }

    /// Returns the input position of output `i`. It is computed in f32, as the frameworks do, because that rounding
    /// decides ties in nearest-neighbour resizing.
    fn position(self, i: usize) -> f64 {
        match self {
            Self::HalfPixel { scale } => f64::from((i as f32 + 0.5) * scale as f32) - 0.5,
            Self::Affine { scale, offset } => f64::from(i as f32 * scale as f32) + offset,
        }
    }
}

/// How nearest-neighbour resizing rounds a position to an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    Floor,
    Ceil,
    HalfUp,
    HalfDown,
}

/// The filter that resizing uses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interpolation {
    /// Takes the nearest element.
    Nearest(Rounding),
    /// Interpolates linearly between neighbours.
    Linear,
    /// Uses Keys' cubic filter with this coefficient, which is -0.75 in PyTorch and -0.5 in Pillow.
    Cubic(f64),
}

impl Builder {
    /// Resizes one axis to `size`.
    ///
    /// With `antialias`, the filter widens when the axis shrinks. Taps outside the input normally repeat its edge. With
    /// `exclude_outside` they are dropped and the others are renormalised, as in Pillow and in PyTorch's antialiasing.
    #[expect(clippy::too_many_arguments, reason = "the frameworks vary each of these on its own")]
    pub fn resize_axis(
        &mut self,
        x: NodeId,
        axis: usize,
        size: usize,
        coordinates: Coordinates,
        interpolation: Interpolation,
        antialias: bool,
        exclude_outside: bool,
    ) -> Result<NodeId> {
        let input = self.check_axis(x, axis)? as i64;
        ensure!(input > 0, Input, "axis {axis} of {} is empty, so it cannot be resized", self.ty(x));
        let scale = coordinates.scale();
        ensure!(
            scale.abs() < 1e9 && coordinates.position(0).abs() < 1e9,
            Input,
            "{coordinates:?} is not a valid scale"
        );
        if size as i64 == input && scale == 1.0 && coordinates.position(0) == 0.0 {
            return Ok(x);
        }
        let (radius, coefficient) = match interpolation {
            Interpolation::Nearest(rounding) => {
                let indices = self.tabulate(DType::I32, &[size], |i| {
                    Scalar::Int(round(coordinates.position(i), rounding).clamp(0, input - 1))
                })?;
                return self.gather(x, indices, axis, false);
            }
            Interpolation::Linear => (1.0, None),
            Interpolation::Cubic(coefficient) => (2.0, Some(coefficient)),
        };
        let width = if antialias { scale.max(1.0) } else { 1.0 };
        let taps = (2.0 * radius * width).ceil() as usize;
        self.resample(x, axis, size, taps, |i| {
            let centre = coordinates.position(i);
            let first = (centre - radius * width).floor() as i64 + 1;
            let sources = (first..first + taps as i64).filter(|at| !exclude_outside || (0..input).contains(at));
            let weigh = |at: i64| filter(((at as f64 - centre) / width).abs(), coefficient);
            let total: f64 = sources.clone().map(weigh).sum();
            sources.map(|at| (at.clamp(0, input - 1) as usize, weigh(at) / total)).collect()
        })
    }

    /// Replaces `axis` by `size` weighted sums of its elements. `row(i)` gives the (index, weight) pairs of output `i`,
    /// of which there are at most `taps`. An input of u8 or u16 gives a result of f32.
    pub fn resample(
        &mut self,
        x: NodeId,
        axis: usize,
        size: usize,
        taps: usize,
        row: impl Fn(usize) -> Vec<(usize, f64)>,
    ) -> Result<NodeId> {
        let input = self.check_axis(x, axis)?;
        ensure!(
            size.saturating_mul(taps.max(1)) <= 1 << 24,
            Unsupported,
            "resizing to {size} with {taps} taps is too large"
        );
        ensure!(i32::try_from(input).is_ok_and(|n| n > 0), Input, "an axis of {input} elements cannot be resized");
        self.budget().spend(size * (16 + 4 * taps))?;
        let _lease = self.budget().lease(size * (48 + 16 * taps.max(4)))?;
        let rows: Vec<_> = (0..size).map(|i| merge_repeats(row(i)).into_boxed_slice()).collect();
        ensure!(rows.iter().flatten().all(|&(index, _)| index < input), Internal, "a tap lies outside its axis");
        let taps = rows.iter().map(|row| row.len()).max().unwrap_or(0).max(1);
        let entry = |n: usize| rows[n / taps].get(n % taps).copied().unwrap_or((0, 0.0));
        let indices = self.tabulate(DType::I32, &[size, taps], |n| Scalar::Int(entry(n).0 as i64))?;
        let weights = self.tabulate(DType::F32, &[size, taps], |n| Scalar::Float(entry(n).1))?;
        let mut shape = self.shape(x).to_vec();
        shape[axis] = size;
        let is_pixels = matches!(self.dtype(x), DType::U8 | DType::U16);
        let build = |builder: &mut Self, [x]: [NodeId; 1]| {
            builder.push(Op::Resample { axis }, &[x, indices, weights], DType::F32, shape)
        };
        if is_pixels { build(self, [x]) } else { self.in_f32("resizing", [x], build) }
    }
}

/// Merges neighbouring taps that read the same element, as taps past an edge do. Left separate, weights of opposite
/// signs would turn an infinite element into NaN.
fn merge_repeats(mut taps: Vec<(usize, f64)>) -> Vec<(usize, f64)> {
    taps.dedup_by(|tap, earlier| {
        let repeats = tap.0 == earlier.0;
        if repeats {
            earlier.1 += tap.1;
        }
        repeats
    });
    taps
}

fn round(position: f64, rounding: Rounding) -> i64 {
    (match rounding {
        Rounding::Floor => position.floor(),
        Rounding::Ceil => position.ceil(),
        Rounding::HalfUp => (position + 0.5).floor(),
        Rounding::HalfDown => (position - 0.5).ceil(),
    }) as i64
}

/// Evaluates Keys' cubic filter if a coefficient is given, and the triangle filter otherwise.
fn filter(distance: f64, cubic: Option<f64>) -> f64 {
    match cubic {
        None => (1.0 - distance).max(0.0),
        Some(a) if distance < 1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
        Some(a) if distance < 2.0 => (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a,
        Some(_) => 0.0,
    }
}
