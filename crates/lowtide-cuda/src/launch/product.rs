//! Describes convolutions and matrix products as one kind of problem, an implicit GEMM, and launches `product.cu`.
//!
//! A matrix product is treated as a convolution with a window of one pixel, whose rows are the pixels. `product.cu` is
//! the general kernel for both. The arguments of the epilogue, which the other convolution kernels share, are built
//! here too.

use lowtide_compile::{Activation, BufferId, Conv, Epilogue, MatMul, Operand, Precision};
use lowtide_error::Result;
use lowtide_ir::{DType, Layout, Window, WindowAxis};

use super::tiling::{Problem, ROW_BYTES, Tiling};
use super::{Args, Grid, Launch, Site, at_precision, quads, shape, type_name};
use crate::kernels::KERNELS;
use crate::pack::{CHUNK_BYTES, factor_type, row_pitch};

/// A batch of `outer x inner` products, each of which multiplies the input's windows by the rows of a filter. The batch
/// runs over a convolution's groups, or over a matrix product's leading axes.
pub struct Product {
    /// `[N, H, W, channels of one group, outer, inner]`.
    pub input: Operand,
    /// `[channels of one group, depth, outer, inner]`.
    pub filter: Operand,
    /// Whether the filter is a packed weight. In a matrix product it is the result of an earlier step.
    pub is_packed: bool,
    pub precision: Precision,
    pub window: Window,
    pub epilogue: Epilogue,
    /// `[N, H, W, channels]`, starting at the first group's first channel.
    pub output: Operand,
    /// The elements of the output from one group's first channel to the next group's.
    output_group_stride: usize,
}

/// The precision that a convolution is computed in. Under tf32, three kinds of layer use plain f32 because it costs
/// them little.
///
/// A layer with at most four input channels reads an image, so it is a network's first, and all the others would
/// inherit its rounding errors. Very short sums and single rows are limited by memory and not by arithmetic. cuBLAS
/// also computes a single row in f32.
pub fn arithmetic(Conv { filter, output, .. }: &Conv, precision: Precision) -> Precision {
    let reads_image = filter.groups == 1 && filter.inputs <= 4;
    let is_cheap = reads_image || filter.row_len() <= 32 || shape(output) == [1; 3];
    if precision == Precision::Tf32 && is_cheap { Precision::F32 } else { precision }
}

/// The same memory with another shape and strides.
fn viewed<const RANK: usize>(operand: &Operand, shape: [usize; RANK], strides: [isize; RANK]) -> Operand {
    let layout = Layout { shape: shape.into(), strides: strides.into(), offset: operand.layout.offset };
    Operand { layout, ..*operand }
}

impl Product {
    pub fn of_conv(conv: &Conv, precision: Precision) -> Self {
        let ([images, height, width, _], strides) = (shape(&conv.input), &conv.input.layout.strides);
        let (filter, pitch) = (conv.filter, row_pitch(&conv.filter, precision));
        let rows = Layout::contiguous(&[1, filter.groups, filter.outputs, pitch]).permuted(&[2, 3, 0, 1]);
        Self {
            input: viewed(
                &conv.input,
                [images, height, width, filter.inputs, 1, filter.groups],
                [strides[0], strides[1], strides[2], 1, 0, filter.inputs as isize],
            ),
            filter: Operand { buffer: conv.packed, dtype: factor_type(precision), layout: rows },
            is_packed: true,
            precision: arithmetic(conv, precision),
            window: conv.window,
            epilogue: conv.epilogue.clone(),
            output: conv.output.clone(),
            output_group_stride: filter.outputs,
        }
        .with_rows_as_channels()
    }

    /// If the windows tile each row without gaps or overlap, as a vision transformer's patches do, this treats each
    /// window's row as one pixel with more channels. That can be copied in 16-byte chunks even if the image has only
    /// three channels.
    fn with_rows_as_channels(mut self) -> Self {
        let (WindowAxis { size, stride, dilation, padding }, layout) = (self.window[1], &mut self.input.layout);
        let (count, channels) = (self.output.layout.shape[2], layout.shape[3]);
        let are_adjacent = size > 1 && stride == size && dilation == 1 && layout.strides[2] == channels as isize;
        if are_adjacent && padding[0] == 0 && count * size <= layout.shape[2] && layout.shape[5] == 1 {
            (layout.shape[2], layout.shape[3]) = (count, size * channels);
            layout.strides[2] *= size as isize;
            self.window[1] = WindowAxis::POINT;
        }
        self
    }

    pub fn of_matmul(MatMul { left, right, output }: &MatMul, precision: Precision) -> Self {
        let ([outer, inner, rows, depth], [.., columns]) = (shape(left), shape::<4>(right));
        let strides = &left.layout.strides;
        Self {
            input: viewed(
                left,
                [1, 1, rows, depth, outer, inner],
                [0, 0, strides[2], strides[3], strides[0], strides[1]],
            ),
            filter: Operand { layout: right.layout.permuted(&[3, 2, 0, 1]), ..*right },
            is_packed: false,
            precision,
            window: [WindowAxis::POINT; 2],
            epilogue: Epilogue::default(),
            output: viewed(output, [1, 1, rows, columns], [0, 0, columns as isize, 1]),
            output_group_stride: rows * columns,
        }
    }

    /// The sizes that the choice of a tile depends on.
    pub fn problem(&self) -> Problem {
        let [channels, _, outer, inner] = shape(&self.filter);
        Problem {
            is_packed: self.is_packed,
            groups: outer * inner,
            pixels: self.output.layout.shape[..3].iter().product(),
            channels,
            depth: self.window[0].size * self.window[1].size * self.input.layout.shape[3],
        }
    }

    /// Launches `product.cu`, and after it `product_finish.cu` if partial sums pass through scratch.
    pub fn lower(&self, site: &Site, tiling: Tiling) -> Result<Vec<Launch>> {
        let (problem, precision) = (self.problem(), self.precision);
        let Tiling { tile, parts, steps_per_part, is_clustered } = tiling;
        let factor = factor_type(precision);
        let can_copy = |operand: &Operand, axis| {
            operand.dtype == factor && site.has_vectors(operand, axis, CHUNK_BYTES / factor.size())
        };
        let stages = tile.stages_on(site.card);
        let source = at_precision("product.cu", precision)
            .with("Input", type_name(self.input.dtype))
            .with("Filter", type_name(self.filter.dtype))
            .with("COPY_INPUT", can_copy(&self.input, 3))
            .with("COPY_FILTER", can_copy(&self.filter, 1))
            .with("PACKED", self.is_packed)
            .with("TILE_M", tile.pixels)
            .with("TILE_N", tile.channels)
            .with("WARPS_M", tile.warps[0])
            .with("WARPS_N", tile.warps[1])
            .with("WARPS_K", tile.warps[2])
            .with("STAGES", stages);
        let panel_bytes = stages.min(steps_per_part) * (tile.pixels + tile.channels) * ROW_BYTES;
        let sum_bytes = tile.warps[2] * tile.pixels * (tile.channels + 8) * size_of::<f32>();
        let grid = Grid {
            blocks: problem.tiles(&tile),
            parts,
            is_clustered,
            threads: tile.threads(),
            shared_bytes: panel_bytes.max(sum_bytes),
        };

        let begin = || epilogue(&self.epilogue, &self.output, problem.channels, self.output_group_stride);
        let product = begin()
            .operand(&self.input)
            .longs(self.input.layout.strides.iter().copied())
            .operand(&self.filter)
            .longs(self.filter.layout.strides.iter().copied())
            .buffer(site.scratch().filter(|_| tiling.needs_finishing()))
            .window(&self.window, &self.input)
            .divisors([problem.channels.div_ceil(tile.channels), problem.pixels.div_ceil(tile.pixels)])
            .divisors([self.filter.layout.shape[3], self.input.layout.shape[3], self.window[1].size])
            .counts([problem.groups, problem.depth, steps_per_part])
            .launch(source, grid)?;
        if !tiling.needs_finishing() {
            return Ok(vec![product]);
        }
        let finish = begin()
            .buffer(site.scratch())
            .divisors([quads(problem.channels), problem.pixels])
            .counts([parts, problem.output_quads()])
            .launch(KERNELS.source("product_finish.cu"), Grid::flat(problem.output_quads(), 128))?;
        Ok(vec![product, finish])
    }
}

/// Starts arguments whose first field is the `Epilogue` of `epilogue.cuh`. Each group has `channels` channels, and
/// starts `group_stride` elements after the previous one.
pub fn epilogue(epilogue: &Epilogue, output: &Operand, channels: usize, group_stride: usize) -> Args {
    let ([images, height, width], (activation, [low, high], slopes)) = (shape(output), activation(epilogue));
    let mut args = Args::default();
    for tensor in [Some(output), epilogue.residual.as_ref()] {
        let is_half = tensor.is_some_and(|tensor| tensor.dtype == DType::F16);
        args.strided(tensor).longs([group_stride as isize, is_half.into()]);
    }
    args.buffer(epilogue.bias).buffer(slopes).divisors([width, height]);
    args.counts([channels, activation, epilogue.activate_first.into()]).float(low).float(high);
    args.counts([images * height * width]);
    args
}

/// Gives the activation's value in the enum `Activation` of `epilogue.cuh`, its bounds and its slopes.
pub fn activation(epilogue: &Epilogue) -> (usize, [f32; 2], Option<BufferId>) {
    let (number, bounds, slopes) = match epilogue.activation {
        None => (0, None, None),
        Some(Activation::Clamp(low, high)) => (1, Some([low, high]), None),
        Some(Activation::PRelu(slopes)) => (2, None, Some(slopes)),
        Some(Activation::Sigmoid) => (3, None, None),
        Some(Activation::Tanh) => (4, None, None),
        Some(Activation::Silu) => (5, None, None),
        Some(Activation::Gelu) => (6, None, None),
        Some(Activation::GeluTanh) => (7, None, None),
        Some(Activation::HardSigmoid) => (8, None, None),
        Some(Activation::HardSwish) => (9, None, None),
    };
    (number, bounds.unwrap_or_default(), slopes)
}
