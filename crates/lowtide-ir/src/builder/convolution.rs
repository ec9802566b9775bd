//! Convolutions and transposed convolutions over one, two or three spatial axes, with channels first.
//!
//! The IR has only 2-D operators. A 1-D convolution gains an axis of size 1, and a 3-D convolution becomes a sum of 2-D
//! ones.

use lowtide_error::{Result, bail, ensure};

use super::Builder;
use super::movement::PadMode;
use crate::graph::NodeId;
use crate::op::{Op, Span, Summation, WindowAxis};
use crate::types::{DType, Scalar, ShapeText};

impl WindowAxis {
    /// Refuses windows that no framework accepts, and windows so large that index arithmetic could overflow.
    pub(super) fn check(&self) -> Result<()> {
        const LIMIT: usize = 1 << 24;
        let Self { size, stride, dilation, padding } = *self;
        ensure!(
            [size, stride, dilation].iter().all(|n| (1..LIMIT).contains(n)) && padding.iter().all(|&n| n < LIMIT),
            Input,
            "a window of size {size}, stride {stride}, dilation {dilation} and padding {padding:?} is not valid"
        );
        Ok(())
    }

    /// Returns how many window positions fit on an axis of `size`.
    ///
    /// With `ceil` (PyTorch's `ceil_mode`), the last window may extend past the padded input, provided that it starts
    /// before the trailing padding.
    pub fn count(&self, size: usize, ceil: bool) -> Result<usize> {
        self.check()?;
        let overhang = if ceil { self.stride - 1 } else { 0 };
        let Some(travel) = (size + self.padding[0] + self.padding[1] + overhang).checked_sub(self.reach()) else {
            bail!(Input, "a window of {} does not fit an axis of {size}. Use a larger input", self.reach());
        };
        let count = travel / self.stride + 1;
        Ok(if ceil && (count - 1) * self.stride >= size + self.padding[0] { count - 1 } else { count })
    }

    /// Returns this window with "same" padding, which gives `ceil(size / stride)` positions. If the total padding is
    /// odd, `extra_after` puts the extra element at the end instead of the start.
    pub fn with_same_padding(self, size: usize, extra_after: bool) -> Result<Self> {
        self.check()?;
        let total = (size.div_ceil(self.stride).saturating_sub(1) * self.stride + self.reach()).saturating_sub(size);
        let (less, more) = (total / 2, total - total / 2);
        Ok(Self { padding: if extra_after { [less, more] } else { [more, less] }, ..self })
    }
}

/// Selects between [`Op::Conv`] and [`Op::ConvTranspose`].
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Ordinary(Summation),
    Transposed,
}

impl Builder {
    /// Adds a convolution of `x [N, C, ..]` with `weights [O, C / groups, ..]`. `window` has one entry for each spatial
    /// axis.
    pub fn conv(&mut self, x: NodeId, weights: NodeId, window: &[WindowAxis], groups: usize) -> Result<NodeId> {
        self.conv_with(x, weights, window, groups, Summation::Rounded)
    }

    /// Like [`Builder::conv`], but lets the caller require exact sums.
    pub fn conv_with(
        &mut self,
        x: NodeId,
        weights: NodeId,
        window: &[WindowAxis],
        groups: usize,
        summation: Summation,
    ) -> Result<NodeId> {
        self.check_convolution(x, weights, window, groups, false)?;
        self.in_f32("convolution", [x, weights], |builder, [x, weights]| {
            let sizes = window.iter().zip(&builder.shape(x)[2..]).map(|(axis, &size)| axis.count(size, false));
            let sizes = sizes.collect::<Result<Vec<_>>>()?;
            builder.convolve(x, weights, window, groups, &sizes, Kind::Ordinary(summation))
        })
    }

    /// Adds a transposed convolution of `x [N, C, ..]` with `weights [C, O / groups, ..]`.
    ///
    /// The full result is first extended at its end by `output_padding`, and the window's padding is then cropped from
    /// it.
    pub fn conv_transpose(
        &mut self,
        x: NodeId,
        weights: NodeId,
        window: &[WindowAxis],
        output_padding: &[usize],
        groups: usize,
    ) -> Result<NodeId> {
        self.check_convolution(x, weights, window, groups, true)?;
        ensure!(output_padding.len() == window.len(), Input, "{output_padding:?} is not a padding for each axis");
        let mut sizes = Vec::new();
        for ((axis, &size), &extra) in window.iter().zip(&self.shape(x)[2..]).zip(output_padding) {
            let full = size.saturating_sub(1).saturating_mul(axis.stride).saturating_add(axis.reach());
            sizes.push(full.saturating_add(extra).saturating_sub(axis.padding[0] + axis.padding[1]));
            ensure!(size > 0 && sizes.last() != Some(&0), Input, "an input of type {} is too small", self.ty(x));
        }
        self.in_f32("transposed convolution", [x, weights], |builder, [x, weights]| {
            let shape = builder.shape(weights).to_vec();
            let (inputs, outputs, taps) = (shape[0] / groups, shape[1], &shape[2..]);
            let grouped = builder.reshape(weights, &[&[groups, inputs, outputs], taps].concat())?;
            let swapped = builder.transpose(grouped, 1, 2)?;
            let weights = builder.reshape(swapped, &[&[groups * outputs, inputs], taps].concat())?;
            builder.convolve(x, weights, window, groups, &sizes, Kind::Transposed)
        })
    }

    /// Adds `bias [C]` to `x [N, C, ..]`.
    pub fn add_channel_bias(&mut self, x: NodeId, bias: NodeId) -> Result<NodeId> {
        let bias = self.along_axis(bias, x, 1)?;
        self.add(x, bias)
    }

    fn check_convolution(
        &self,
        x: NodeId,
        weights: NodeId,
        window: &[WindowAxis],
        groups: usize,
        transposed: bool,
    ) -> Result<()> {
        let (input, filter) = (self.shape(x), self.shape(weights));
        ensure!((1..=3).contains(&window.len()), Unsupported, "convolution over {} axes", window.len());
        window.iter().try_for_each(WindowAxis::check)?;
        ensure!(
            filter.len() == window.len() + 2
                && window.iter().map(|axis| &axis.size).eq(&filter[2..])
                && !filter.contains(&0)
                && filter[0].is_multiple_of(groups),
            Model,
            "weights of shape {} do not suit a convolution over {} axes in {groups} groups",
            ShapeText(filter),
            window.len()
        );
        let channels = if transposed { filter[0] } else { filter[1] * groups };
        ensure!(
            input.len() == filter.len() && input[1] == channels,
            Input,
            "the convolution expects shape Nx{channels}x{}, but was given {}",
            ["L", "HxW", "DxHxW"][window.len() - 1],
            ShapeText(input)
        );
        let (given, expected) = (self.dtype(x), self.dtype(weights));
        ensure!(given == expected, Input, "the convolution expects {expected} like its weights, but was given {given}");
        Ok(())
    }

    fn convolve(
        &mut self,
        x: NodeId,
        weights: NodeId,
        window: &[WindowAxis],
        groups: usize,
        sizes: &[usize],
        kind: Kind,
    ) -> Result<NodeId> {
        let shape = [&[self.shape(x)[0], self.shape(weights)[0]], sizes].concat();
        if self.ty(x).elements() == 0 {
            return self.full(DType::F32, &shape, 0.0);
        }
        match *window {
            [only] => {
                let (x, weights) = (self.unsqueeze(x, 2)?, self.unsqueeze(weights, 2)?);
                let row = self.convolve(x, weights, &[WindowAxis::POINT, only], groups, &[1, sizes[0]], kind)?;
                self.reshape(row, &shape)
            }
            [height, width] => {
                let window = [height, width];
                let op = match kind {
                    Kind::Ordinary(summation) => Op::Conv { window, groups, summation },
                    Kind::Transposed => Op::ConvTranspose { window, groups },
                };
                self.push(op, &[x, weights], DType::F32, shape)
            }
            _ => self.convolve_by_depth(x, weights, window, groups, &shape, kind),
        }
    }

    /// Builds a 3-D convolution as a sum of 2-D ones, one for each tap along the depth. The depth axis is folded into
    /// the batch.
    fn convolve_by_depth(
        &mut self,
        x: NodeId,
        weights: NodeId,
        window: &[WindowAxis],
        groups: usize,
        shape: &[usize],
        kind: Kind,
    ) -> Result<NodeId> {
        let (depth, input, transposed) = (window[0], self.shape(x).to_vec(), kind == Kind::Transposed);
        let frames = self.permute(x, &[0, 2, 1, 3, 4])?;
        // Along the depth, a transposed convolution equals an ordinary one with its taps reversed, over an input that
        // has zeros inserted between its frames.
        let (frames, stride, before) = if transposed {
            let spread = self.reshape(frames, &[input[0], input[2], 1, input[1], input[3], input[4]])?;
            let spread = self.pad_axis(spread, 2, [0, depth.stride as i64 - 1])?;
            let spread = self.reshape(spread, &[input[0], input[2] * depth.stride, input[1], input[3], input[4]])?;
            (spread, 1, depth.reach() as i64 - 1 - depth.padding[0] as i64)
        } else {
            (frames, depth.stride, depth.padding[0] as i64)
        };
        let needed = ((shape[2] - 1) * stride + depth.reach()) as i64;
        let frames = self.pad_axis(frames, 1, [before, needed - before - self.shape(frames)[1] as i64])?;
        let mut sum = None;
        for tap in 0..depth.size {
            let tap_frames =
                self.slice(frames, 1, Span { start: tap * depth.dilation, len: shape[2], step: stride as isize })?;
            let tap_frames = self.reshape(tap_frames, &[input[0] * shape[2], input[1], input[3], input[4]])?;
            let plane = self.slice(weights, 2, Span::new(if transposed { depth.size - 1 - tap } else { tap }, 1))?;
            let plane = self.squeeze(plane, &[2])?;
            let term = self.convolve(tap_frames, plane, &window[1..], groups, &shape[3..], kind)?;
            sum = Some(sum.map_or(Ok(term), |sum| self.add(term, sum))?);
        }
        let Some(sum) = sum else { bail!(Internal, "a window has no taps") };
        let sum = self.reshape(sum, &[shape[0], shape[2], shape[1], shape[3], shape[4]])?;
        self.permute(sum, &[0, 2, 1, 3, 4])
    }

    fn pad_axis(&mut self, x: NodeId, axis: usize, sides: [i64; 2]) -> Result<NodeId> {
        let amounts: Vec<_> = (0..self.rank(x)).map(|i| if i == axis { sides } else { [0, 0] }).collect();
        self.pad(x, &amounts, PadMode::Constant(Scalar::Float(0.0)))
    }
}
