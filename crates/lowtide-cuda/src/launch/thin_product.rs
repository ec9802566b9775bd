//! Launches `thin_product.cu`, the f16 convolution for inputs with fewer than eight channels, such as images.

use lowtide_compile::{Conv, Precision};
use lowtide_error::Result;
use lowtide_ir::{DType, WindowAxis};

use super::product::activation;
use super::{Args, Grid, Launch, Site, is_vectorizable, shape};
use crate::kernels::KERNELS;

/// The rows and columns of output pixels in a tile.
const TILE: [usize; 2] = [8, 16];
const THREADS: usize = 128;
const MAX_TILE_CHANNELS: usize = 64;
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;

// These limits keep the shared memory within what every card has, and the grid's second axis short.
const MAX_DEPTH: usize = 256;
const MAX_REGION: usize = 8 << 10;
const MAX_OUTPUTS: usize = 256;

/// The part of the input that a tile's windows cover: its number of rows, and the elements in each row.
fn region(conv: &Conv) -> [usize; 2] {
    let covered =
        |axis: WindowAxis, pixels: usize| (pixels - 1).saturating_mul(axis.stride).saturating_add(axis.reach());
    [covered(conv.window[0], TILE[0]), covered(conv.window[1], TILE[1]).saturating_mul(conv.filter.inputs)]
}

/// Whether this kernel can run the convolution, provided that its output is not in the caller's memory.
pub fn supports(precision: Precision, conv @ Conv { input, filter, epilogue, output, .. }: &Conv) -> bool {
    let [rows, pitch] = region(conv);
    precision == Precision::F16
        && [input.dtype, output.dtype] == [DType::F16; 2]
        && filter.groups == 1
        && filter.inputs < 8
        && filter.outputs <= MAX_OUTPUTS
        && filter.row_len() <= MAX_DEPTH
        && rows.saturating_mul(pitch) <= MAX_REGION
        && input.layout.strides[2] == filter.inputs as isize
        && epilogue.residual.is_none()
        // A single row would leave most of each tile empty.
        && output.layout.shape[1] > 1
        && is_vectorizable(output, 3, 8)
}

pub fn lower(
    site: &Site,
    conv @ Conv { input, filter, packed, window, epilogue, output, .. }: &Conv,
) -> Result<Launch> {
    let ([images, height, width, channels], [rows, pitch]) = (shape(output), region(conv));
    let (tile_channels, slices) = (channels.next_multiple_of(16).min(MAX_TILE_CHANNELS), filter.row_len().div_ceil(16));
    let (down, across) = (height.div_ceil(TILE[0]), width.div_ceil(TILE[1]));
    let (tiles, (activation, [low, high], slopes)) = (images * down * across, activation(epilogue));
    // This adds up the fields of the kernel's `Shared`. The input's region follows them.
    let fixed_bytes = tile_channels * (32 * slices + 16)
        + TILE[0] * TILE[1] * (2 * tile_channels + 16)
        + 8 * tile_channels
        + 32 * slices
        + 8;
    let source = KERNELS
        .source("thin_product.cu")
        .with("CHANNELS", tile_channels)
        .with("SLICES", slices)
        .with("FIXED_BYTES", fixed_bytes)
        .with("ACTIVATION", format!("Activation({activation})"));
    let grid = Grid {
        blocks: tiles.min(BLOCKS_PER_MULTIPROCESSOR * site.card.multiprocessors),
        parts: channels.div_ceil(tile_channels),
        is_clustered: false,
        threads: THREADS,
        shared_bytes: fixed_bytes + rows * pitch * DType::F16.size(),
    };
    Args::default()
        .strided(input)
        .strided(output)
        .buffer(*packed)
        .buffer(epilogue.bias)
        .buffer(slopes)
        .window(window, input)
        .divisors([filter.inputs, filter.width, pitch, across, down])
        .counts([tiles, height, width, channels, filter.row_len(), rows * pitch])
        .float(low)
        .float(high)
        .indexing((input.layout.shape[2] + window[1].padding[0]) * filter.inputs + pitch)
        .launch(source, grid)
}
