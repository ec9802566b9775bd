//! Launches `half_attention.cu` where it applies, and otherwise `attention.cu`.

use lowtide_compile::{AttentionKernel, Operand};
use lowtide_error::Result;
use lowtide_ir::DType;
use lowtide_nvidia::Source;

use super::{Args, Grid, Launch, Site, at_precision, shape, type_name};
use crate::kernels::KERNELS;
use crate::pack::factor_type;

const TILE: usize = 64;
const THREADS: usize = 128;

// Of `half_attention.cu`.
const MAX_HEAD: usize = 128;
const STAGES: usize = 3;

/// A kernel, and what its blocks need.
struct Method {
    source: Source,
    column_tiles: usize,
    shared_bytes: usize,
}

fn general(site: &Site, AttentionKernel { query, key, value, output, .. }: &AttentionKernel) -> Method {
    let is_aligned = [query, key, value].iter().all(|operand| site.has_vectors(operand, 3, 4));
    Method {
        source: at_precision("attention.cu", site.plan.precision).with("ALIGNED", is_aligned),
        column_tiles: output.layout.shape[3].div_ceil(TILE),
        shared_bytes: 4 * TILE * TILE * factor_type(site.plan.precision).size(),
    }
}

fn in_halves(site: &Site, AttentionKernel { query, key, value, bias, output, .. }: &AttentionKernel) -> Option<Method> {
    let head = value.layout.shape[3].max(key.layout.shape[3]).next_multiple_of(16);
    let shared_bytes = STAGES * 2 * TILE * (2 * head + 16);
    let source = KERNELS.source("half_attention.cu").with("HEAD", head).with("BIASED", bias.is_some());
    let suits = |operand: &Operand| operand.dtype == DType::F16 && site.has_vectors(operand, 3, 8);
    (head <= MAX_HEAD && shared_bytes <= site.card.shared_bytes && [query, key, value, output].into_iter().all(suits))
        .then_some(Method { source, column_tiles: 1, shared_bytes })
}

pub fn lower(site: &Site, kernel: &AttentionKernel) -> Result<Launch> {
    let AttentionKernel { query, key, value, bias, options, output } = kernel;
    let ([batch, heads, queries, width], [_, _, keys, depth]) = (shape(output), shape(key));
    let Method { source, column_tiles, shared_bytes } =
        in_halves(site, kernel).unwrap_or_else(|| general(site, kernel));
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
