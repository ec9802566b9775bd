//! Launches the two attention kernels that run on every card: `half_attention.cu` for aligned f16, and `attention.cu`
//! for everything else. They take the same arguments.

use lowtide_compile::{AttentionKernel, Operand};
use lowtide_error::Result;
use lowtide_ir::DType;
use lowtide_nvidia::Source;

use super::{Args, Grid, Launch, Site, at_precision, is_vectorizable, shape, type_name};
use crate::card::Card;
use crate::kernels::KERNELS;
use crate::pack::factor_type;

/// The queries in a block, and the keys that it takes at a time.
const TILE: usize = 64;
const THREADS: usize = 128;

// The widest head that fits in the registers of `half_attention.cu`, and that kernel's pipeline depth.
const MAX_HEAD: usize = 128;
const STAGES: usize = 3;

/// Launches `attention.cu`, which takes any element types, strides and head sizes.
pub fn lower_general(
    site: &Site,
    kernel @ AttentionKernel { query, key, value, output, .. }: &AttentionKernel,
) -> Result<Launch> {
    let is_aligned = [query, key, value].iter().all(|operand| site.has_vectors(operand, 3, 4));
    let source = at_precision("attention.cu", site.plan.precision).with("ALIGNED", is_aligned);
    let shared_bytes = 4 * TILE * TILE * factor_type(site.plan.precision).size();
    launch(kernel, source, output.layout.shape[3].div_ceil(TILE), shared_bytes)
}

/// The padded head size and the shared memory that `half_attention.cu` would have.
fn f16_sizes(AttentionKernel { key, value, .. }: &AttentionKernel) -> (usize, usize) {
    let head = value.layout.shape[3].max(key.layout.shape[3]).next_multiple_of(16);
    (head, STAGES * 2 * TILE * (2 * head + 16))
}

/// Whether `half_attention.cu` can run the step, provided that its operands are not in the caller's memory.
pub fn supports_f16(card: &Card, kernel @ AttentionKernel { query, key, value, output, .. }: &AttentionKernel) -> bool {
    let (head, shared_bytes) = f16_sizes(kernel);
    let is_aligned = |operand: &Operand| operand.dtype == DType::F16 && is_vectorizable(operand, 3, 8);
    head <= MAX_HEAD && shared_bytes <= card.shared_bytes && [query, key, value, output].into_iter().all(is_aligned)
}

/// Launches `half_attention.cu`.
pub fn lower_f16(kernel: &AttentionKernel) -> Result<Launch> {
    let (head, shared_bytes) = f16_sizes(kernel);
    let source = KERNELS.source("half_attention.cu").with("HEAD", head).with("BIASED", kernel.bias.is_some());
    launch(kernel, source, 1, shared_bytes)
}

/// Fills in the `Args` of `attention.cuh`. `column_tiles` blocks share the columns of each tile of queries.
fn launch(kernel: &AttentionKernel, source: Source, column_tiles: usize, shared_bytes: usize) -> Result<Launch> {
    let AttentionKernel { query, key, value, bias, options, output } = kernel;
    let ([batch, heads, queries, width], [_, _, keys, depth]) = (shape(output), shape(key));
    let source = source
        .with("Query", type_name(query.dtype))
        .with("Key", type_name(key.dtype))
        .with("Value", type_name(value.dtype))
        .with("Bias", type_name(bias.as_ref().unwrap_or(query).dtype))
        .with("Output", type_name(output.dtype));
    let query_tiles = queries.div_ceil(TILE);
    let grid = Grid { shared_bytes, ..Grid::flat(batch * heads * query_tiles * column_tiles * THREADS, THREADS) };
    Args::default()
        .strided(query)
        .strided(key)
        .strided(value)
        .strided(output)
        .strided(bias)
        .longs([bias.as_ref().map_or(0, |bias| bias.layout.strides[3])])
        .divisors([column_tiles, query_tiles, heads])
        .counts([queries, keys, depth, width, options.causal.into(), options.zero_masked_rows.into()])
        .float(options.scale.0)
        .launch(source, grid)
}
