//! Launches `direct_product.cu`, the convolution with a thread for each pixel, for layers with many pixels and short
//! sums.

use lowtide_compile::{Conv, Precision};
use lowtide_error::Result;

use super::product::{arithmetic, epilogue};
use super::{Grid, Launch, Site, shape, type_name};
use crate::card::Card;
use crate::kernels::KERNELS;
use crate::pack::{factor_type, row_pitch};

const THREADS: usize = 128;
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
const QUAD_BYTES: usize = 16;

/// With longer sums, more channels or fewer pixels, the tiles of `product.cu` are faster.
const MAX_DEPTH: usize = 64;
const MAX_OUTPUTS: usize = 128;
const MIN_PIXELS_PER_MULTIPROCESSOR: usize = 64;

/// With at most this many output channels tensor cores would be nearly idle, so this kernel wins at any precision.
const FEW_OUTPUTS: usize = 4;

/// Whether this kernel is the best general one for the convolution.
pub fn supports(card: &Card, precision: Precision, conv @ Conv { filter, output, .. }: &Conv) -> bool {
    let is_plain = arithmetic(conv, precision) == Precision::F32;
    let pixels: usize = shape::<3>(output).iter().product();
    filter.groups == 1
        && filter.row_len() <= MAX_DEPTH
        && filter.outputs <= if is_plain { MAX_OUTPUTS } else { FEW_OUTPUTS }
        && pixels >= MIN_PIXELS_PER_MULTIPROCESSOR * card.multiprocessors
}

pub fn lower(site: &Site, conv @ Conv { input, filter, window, output, .. }: &Conv) -> Result<Launch> {
    let ([images, height, width, channels], precision) = (shape(output), site.plan.precision);
    let tile_channels = [4, 16].into_iter().find(|&enough| channels <= enough).unwrap_or(32);
    let (quads, parts) = (tile_channels / 4, channels.div_ceil(tile_channels));
    let source = KERNELS
        .source("direct_product.cu")
        .with("Input", type_name(input.dtype))
        .with("Filter", type_name(factor_type(precision)))
        .with("CHANNELS", tile_channels)
        .with("ALIGNED", site.has_vectors(input, 3, 4));
    let most_blocks = (BLOCKS_PER_MULTIPROCESSOR * site.card.multiprocessors).div_ceil(parts);
    let grid = Grid {
        blocks: (images * height * width).div_ceil(THREADS).min(most_blocks),
        parts,
        is_clustered: false,
        threads: THREADS,
        shared_bytes: (THREADS * (quads | 1) + filter.row_len().next_multiple_of(4) * (1 + quads)) * QUAD_BYTES,
    };
    epilogue(&conv.epilogue, output, channels, 0)
        .strided(input)
        .buffer(conv.packed)
        .window(window, input)
        .divisors([filter.inputs, filter.width])
        .counts([filter.row_len(), row_pitch(filter, precision)])
        .launch(source, grid)
}
