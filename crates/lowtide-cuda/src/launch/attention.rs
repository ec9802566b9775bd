//! Launches `attention.cu`.

use lowtide_compile::AttentionKernel;
use lowtide_ir::Result;

use super::{Args, Grid, Launch, Site, at_precision, shape, type_name};
use crate::pack::factor_type;

const TILE: usize = 64;
const THREADS: usize = 128;

pub fn lower(site: &Site, kernel: &AttentionKernel) -> Result<Launch> {
    let AttentionKernel { query, key, value, bias, options, output } = kernel;
    let ([batch, heads, queries, width], [_, _, keys, depth]) = (shape(output), shape(key));
    let source = at_precision("attention.cu", site.plan.precision)
        .with("Query", type_name(query.dtype))
        .with("Key", type_name(key.dtype))
        .with("Value", type_name(value.dtype))
        .with("Bias", type_name(bias.as_ref().unwrap_or(query).dtype))
        .with("Output", type_name(output.dtype))
        .with("ALIGNED", [query, key, value].iter().all(|operand| site.has_vectors(operand, 3, 4)));
    let (column_tiles, query_tiles) = (width.div_ceil(TILE), queries.div_ceil(TILE));
    let shared_bytes = 4 * TILE * TILE * factor_type(site.plan.precision).size();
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
