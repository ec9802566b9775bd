//! Launches the kernels in which a thread reads a small window for four neighbouring channels: depthwise convolution,
//! pooling and resampling.

use lowtide_compile::{Conv, Pool, Resample};
use lowtide_error::Result;
use lowtide_ir::PoolKind;

use super::product::epilogue;
use super::{Args, Grid, Launch, Site, quads, shape, type_name, typed};
use crate::kernels::KERNELS;

const MAX_UNROLLED_WIDTH: usize = 7;
const MAX_UNROLLED_STRIDE: usize = 2;

/// Launches `depthwise.cu`.
pub fn depthwise(site: &Site, conv: &Conv) -> Result<Launch> {
    let [images, height, width, channels] = shape(&conv.output);
    let [vertical, horizontal] = conv.window;
    // A thread with more pixels reuses more of what it loads, but a layer too small to fill the card is faster with
    // more threads.
    let is_small = images * height * width * quads(channels) < site.card.resident_threads();
    let pixels = if is_small { 2 } else { 4 };
    let unrolls =
        horizontal.size <= MAX_UNROLLED_WIDTH && horizontal.stride <= MAX_UNROLLED_STRIDE && horizontal.dilation == 1;
    let unrolls_rows = unrolls && vertical.size * horizontal.size <= if pixels < 4 { 25 } else { 9 };
    let runs = width.div_ceil(pixels);
    let threads = images * height * runs * quads(channels);
    let source = KERNELS
        .source("depthwise.cu")
        .with("Input", type_name(conv.input.dtype))
        .with("PIXELS", pixels)
        .with("WIDTH", if unrolls { horizontal.size } else { 0 })
        .with("STRIDE", if unrolls { horizontal.stride } else { 0 })
        .with("HEIGHT", if unrolls_rows { vertical.size } else { 0 })
        .with("MULTIPLIED", conv.filter.outputs > 1)
        .with("ALIGNED", site.has_vectors(&conv.input, 3, 4));
    epilogue(&conv.epilogue, &conv.output, channels, 0)
        .strided(&conv.input)
        .buffer(conv.packed)
        .window(&conv.window, &conv.input)
        .divisors([quads(channels), runs, conv.filter.outputs])
        .counts([threads])
        .launch(source, Grid::flat(threads, 128))
}

/// Launches `pool.cu`.
pub fn pool(site: &Site, Pool { input, kind, window, output }: &Pool) -> Result<Launch> {
    let [images, height, width, channels] = shape(output);
    let threads = images * height * width * quads(channels);
    let source = typed("pool.cu", input, output)
        .with("AVERAGE", *kind != PoolKind::Max)
        .with("ALIGNED", site.has_vectors(input, 3, 4));
    Args::default()
        .strided(input)
        .strided(output)
        .window(window, input)
        .divisors([quads(channels), width, height])
        .counts([channels, (*kind == PoolKind::Average { count_padding: true }).into(), threads])
        .launch(source, Grid::flat(threads, 256))
}

/// Launches `resample.cu`.
pub fn resample(Resample { input, indices, weights, output }: &Resample) -> Result<Launch> {
    let [outer, middle, positions, inner] = shape(output);
    let threads = outer * middle * positions * quads(inner);
    Args::default()
        .strided(input)
        .operand(indices)
        .operand(weights)
        .operand(output)
        .divisors([quads(inner), positions, middle])
        .counts([inner, indices.layout.shape[1], threads])
        .launch(typed("resample.cu", input, output), Grid::flat(threads, 256))
}
