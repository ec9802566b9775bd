//! Normalisation layers (layer, RMS, group and batch norm), and numerically stable variance.

use lowtide_error::{Result, ensure};

use super::Builder;
use crate::graph::NodeId;
use crate::op::{BinaryOp, Op, Real, ReduceOp, UnaryOp};
use crate::types::DType;

impl Builder {
    /// Normalises over all axes from `first_axis` on. With `centered` the result has zero mean and unit variance (layer
    /// norm), and otherwise it has a unit mean square (RMS norm). The caller applies any scale and bias.
    pub fn normalize(&mut self, x: NodeId, first_axis: usize, epsilon: f64, centered: bool) -> Result<NodeId> {
        self.check_axis(x, first_axis)?;
        let shape = self.shape(x).to_vec();
        let rows = self.reshape(x, &[&shape[..first_axis], &[shape[first_axis..].iter().product()]].concat())?;
        let rows = self.normalize_axis(rows, first_axis, epsilon, centered)?;
        self.reshape(rows, &shape)
    }

    /// Like [`Builder::normalize`], but along a single axis.
    pub fn normalize_axis(&mut self, x: NodeId, axis: usize, epsilon: f64, centered: bool) -> Result<NodeId> {
        self.along_rows("normalisation", x, axis, Op::Normalize { axis, epsilon: Real(epsilon as f32), centered })
    }

    /// Splits the channels of `x [N, C, ..]` into `groups` groups, and normalises each. Instance norm is the case with
    /// one group for each channel.
    pub fn group_norm(&mut self, x: NodeId, groups: usize, epsilon: f64) -> Result<NodeId> {
        let (channels, shape) = (self.check_axis(x, 1)?, self.shape(x).to_vec());
        ensure!(groups > 0 && channels % groups == 0, Input, "{channels} channels do not make {groups} groups");
        let rows = self.reshape(x, &[shape[0], groups, shape[1..].iter().product::<usize>() / groups])?;
        let rows = self.normalize(rows, 2, epsilon, true)?;
        self.reshape(rows, &shape)
    }

    /// Adds batch norm for inference, with fixed `[mean, variance]` and optional `[scale, bias]`, which are all vectors
    /// along `axis`. It becomes one multiplication and one addition, which the compiler can fold into a convolution.
    pub fn batch_norm(
        &mut self,
        x: NodeId,
        axis: usize,
        [mean, variance]: [NodeId; 2],
        [scale, bias]: [Option<NodeId>; 2],
        epsilon: f64,
    ) -> Result<NodeId> {
        let dtype = self.dtype(x);
        ensure!(dtype.is_float(), Input, "batch norm expects floats, but was given {dtype}");
        let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
        let (mean, variance) = (self.cast(mean, wide)?, self.cast(variance, wide)?);
        let variance = self.add(variance, epsilon)?;
        let mut factor = self.unary(UnaryOp::Rsqrt, variance)?;
        if let Some(scale) = scale {
            let scale = self.cast(scale, wide)?;
            factor = self.mul(factor, scale)?;
        }
        let bias = bias.unwrap_or_else(|| self.scalar(wide, 0.0));
        let (bias, moved_mean) = (self.cast(bias, wide)?, self.mul(mean, factor)?);
        let shift = self.sub(bias, moved_mean)?;
        let (factor, shift) = (self.along_axis(factor, x, axis)?, self.along_axis(shift, x, axis)?);
        let x = self.cast(x, wide)?;
        let scaled = self.mul(x, factor)?;
        let shifted = self.add(scaled, shift)?;
        self.cast(shifted, dtype)
    }

    /// Subtracts from `x` its mean over `axes`.
    ///
    /// The mean is rounded to a float. In a nearly constant row, that rounding error is as large as the deviations
    /// themselves, so the mean of the remainder is subtracted too.
    pub fn deviation(&mut self, x: NodeId, axes: &[usize]) -> Result<NodeId> {
        (0..2).try_fold(x, |x, _| self.reduce(ReduceOp::Mean, x, axes, true).and_then(|mean| self.sub(x, mean)))
    }

    /// Computes the sum of squared deviations over `axes`, divided by their count minus `correction`. The axes remain,
    /// with size 1.
    pub fn variance(&mut self, x: NodeId, axes: &[usize], correction: f64) -> Result<NodeId> {
        let [variance, unit] = self.scaled_variance(x, axes, correction)?;
        let halfway = self.mul(variance, unit)?;
        self.mul(halfway, unit)
    }

    /// Computes the square root of [`Builder::variance`]. It is correct even where the variance itself would overflow
    /// or underflow.
    pub fn standard_deviation(&mut self, x: NodeId, axes: &[usize], correction: f64) -> Result<NodeId> {
        let [variance, unit] = self.scaled_variance(x, axes, correction)?;
        let root = self.unary(UnaryOp::Sqrt, variance)?;
        self.mul(root, unit)
    }

    /// Returns the variance in units of the largest deviation, and that unit. The scaling keeps the squares from
    /// overflowing or underflowing.
    fn scaled_variance(&mut self, x: NodeId, axes: &[usize], correction: f64) -> Result<[NodeId; 2]> {
        let deviation = self.deviation(x, axes)?;
        let count: f64 = axes.iter().map(|&axis| self.shape(x)[axis] as f64).product();
        if count == 0.0 {
            return self.reduce(ReduceOp::Mean, x, axes, true).map(|nan| [nan; 2]);
        }
        let distance = self.unary(UnaryOp::Abs, deviation)?;
        let largest = self.reduce(ReduceOp::Max, distance, axes, true)?;
        let unit = self.binary(BinaryOp::Max, largest, f64::from(f32::MIN_POSITIVE))?;
        let scaled = self.div(deviation, unit)?;
        let squares = self.mul(scaled, scaled)?;
        let mean = self.reduce(ReduceOp::Mean, squares, axes, true)?;
        Ok([self.mul(mean, count / (count - correction).max(0.0))?, unit])
    }
}
