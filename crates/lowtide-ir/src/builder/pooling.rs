//! Pooling over the spatial axes of `[N, C, ..]`, and local response normalisation, which pools over channels.
//!
//! The IR has only 2-D pooling, so other ranks are reshaped to it.

use lowtide_error::{Result, ensure};

use super::Builder;
use crate::graph::NodeId;
use crate::op::{BinaryOp, Op, PoolKind, ReduceOp, WindowAxis};
use crate::types::{DType, Scalar, TensorType};

impl Builder {
    /// Adds max or average pooling. `window` has one entry for each axis after the first two, and `ceil` is explained
    /// at [`WindowAxis::count`].
    pub fn pool(&mut self, x: NodeId, kind: PoolKind, window: &[WindowAxis], ceil: bool) -> Result<NodeId> {
        self.check_pooling(x, window.len())?;
        let dtype = self.dtype(x);
        if kind == PoolKind::Max && dtype.is_integer() && dtype.size() <= 2 {
            let exact = self.cast(x, DType::F32)?;
            let pooled = self.pool(exact, kind, window, ceil)?;
            return self.cast(pooled, dtype);
        }
        self.in_f32("pooling", [x], |builder, [x]| builder.pool_f32(x, kind, window, ceil))
    }

    fn pool_f32(&mut self, x: NodeId, kind: PoolKind, window: &[WindowAxis], ceil: bool) -> Result<NodeId> {
        let input = self.shape(x).to_vec();
        let mut shape = input[..2].to_vec();
        for (axis, &size) in window.iter().zip(&input[2..]) {
            shape.push(axis.count(size, ceil)?);
        }
        match *window {
            [only] => {
                let row = self.unsqueeze(x, 2)?;
                let row = self.pool_f32(row, kind, &[WindowAxis::POINT, only], ceil)?;
                self.reshape(row, &shape)
            }
            [WindowAxis::POINT, WindowAxis::POINT] => Ok(x),
            [height, width] => self.push(Op::Pool { window: [height, width], kind }, &[x], DType::F32, shape),
            // Max and average pooling are both separable, so the later axes are pooled first, and then the first axis.
            _ => {
                let planes = self.reshape(x, &[&[input[0], input[1] * input[2]], &input[3..]].concat())?;
                let planes = self.pool_f32(planes, kind, &window[1..], ceil)?;
                let columns = self.reshape(planes, &[input[0], input[1], input[2], shape[3..].iter().product()])?;
                let pooled = self.pool_f32(columns, kind, &[window[0], WindowAxis::POINT], ceil)?;
                self.reshape(pooled, &shape)
            }
        }
    }

    /// Adds adaptive pooling, which reduces the axes after the first two to `sizes`. Along an axis of `size`, output
    /// `i` of `n` covers the inputs from `floor(i * size / n)` up to `ceil((i + 1) * size / n)`.
    pub fn adaptive_pool(&mut self, x: NodeId, kind: PoolKind, sizes: &[usize]) -> Result<NodeId> {
        self.check_pooling(x, sizes.len())?;
        let input = self.shape(x)[2..].to_vec();
        TensorType::new(self.dtype(x), sizes)?;
        if sizes.iter().all(|&size| size == 1) {
            let op = if kind == PoolKind::Max { ReduceOp::Max } else { ReduceOp::Mean };
            return self.reduce(op, x, &(2..self.rank(x)).collect::<Vec<_>>(), true);
        }
        if input.iter().zip(sizes).all(|(size, &cells)| size.is_multiple_of(cells)) {
            let even = |(size, cells)| WindowAxis { size: size / cells, stride: size / cells, ..WindowAxis::POINT };
            return self.pool(x, kind, &input.iter().zip(sizes).map(even).collect::<Vec<_>>(), false);
        }
        self.in_f32("adaptive pooling", [x], |builder, [x]| {
            (0..sizes.len()).try_fold(x, |x, axis| builder.adaptive_pool_axis(x, kind, axis + 2, sizes[axis]))
        })
    }

    fn adaptive_pool_axis(&mut self, x: NodeId, kind: PoolKind, axis: usize, cells: usize) -> Result<NodeId> {
        let size = self.shape(x)[axis];
        ensure!(size.checked_mul(cells + 1).is_some() && cells > 0, Input, "{size} cannot be pooled to {cells}");
        let cell = |i: usize| i * size / cells..((i + 1) * size).div_ceil(cells);
        let taps = size.div_ceil(cells) + 1;
        if kind != PoolKind::Max {
            return self
                .resample(x, axis, cells, taps, |i| cell(i).map(|at| (at, 1.0 / cell(i).len() as f64)).collect());
        }
        let indices = self.tabulate(DType::I32, &[cells, taps], |n| {
            let cell = cell(n / taps);
            Scalar::Int((cell.start + n % taps).min(cell.end - 1) as i64)
        })?;
        let windows = self.gather(x, indices, axis, false)?;
        self.reduce(ReduceOp::Max, windows, &[axis + 1], false)
    }

    /// Computes `x / (bias + alpha * Σ x²) ^ beta`, where the sum covers `before` earlier and `after` later channels of
    /// `x [N, C, ..]`.
    pub fn local_response_norm(
        &mut self,
        x: NodeId,
        [before, after]: [usize; 2],
        bias: f64,
        alpha: f64,
        beta: f64,
    ) -> Result<NodeId> {
        let (channels, shape) = (self.check_axis(x, 1)?, self.shape(x).to_vec());
        let size = before.saturating_add(after).saturating_add(1);
        let window = [WindowAxis { size, padding: [before, after], ..WindowAxis::POINT }, WindowAxis::POINT];
        let squares = self.mul(x, x)?;
        let squares = self.reshape(squares, &[shape[0], 1, channels, shape[2..].iter().product()])?;
        let means = self.pool(squares, PoolKind::Average { count_padding: true }, &window, false)?;
        let means = self.reshape(means, &shape)?;
        let scaled = self.mul(means, alpha * size as f64)?;
        let base = self.add(scaled, bias)?;
        let divisor = self.binary(BinaryOp::Pow, base, beta)?;
        self.div(x, divisor)
    }

    fn check_pooling(&self, x: NodeId, axes: usize) -> Result<()> {
        ensure!(
            axes > 0 && self.rank(x) == axes + 2 && !self.shape(x)[2..].contains(&0),
            Input,
            "pooling over {axes} axes expects a batch, channels and {axes} axes that are not empty, but was given {}",
            self.ty(x)
        );
        Ok(())
    }
}
