//! Launches `warpgroup_attention.cu`, the f16 attention for sm_90, which uses tensor maps and `wgmma`.

use lowtide_compile::{AttentionKernel, Operand, Precision};
use lowtide_error::Result;
use lowtide_ir::DType;

use super::tiling::ROW_BYTES;
use super::warpgroup_product::PATCH_ROWS;
use super::{Args, Grid, Launch, Site, at_precision, is_vectorizable, shape, type_name};
use crate::card::Card;
use crate::tensor_map::{CopyMode, TensorMap};

/// The queries of one warpgroup, the keys that it takes at a time, and the f16 columns in a panel.
const TILE: usize = 64;
const MAX_PANELS: usize = 2;
const STAGES: usize = 4;
const BARRIER_BYTES: usize = 1024;

/// The number of panels side by side that hold a head.
fn panels(kernel: &AttentionKernel) -> usize {
    kernel.key.layout.shape[3].max(kernel.value.layout.shape[3]).div_ceil(TILE)
}

/// Whether this kernel can run the step, provided that its operands are not in the caller's memory.
pub fn supports(card: &Card, kernel: &AttentionKernel) -> bool {
    let can_map = |operand: &Operand| {
        let mut axes = operand.layout.shape.iter().zip(&operand.layout.strides);
        operand.dtype == DType::F16
            && is_vectorizable(operand, 3, 8)
            && axes.all(|(&size, &stride)| size == 1 || stride > 0)
    };
    card.has_warpgroups()
        && panels(kernel) <= MAX_PANELS
        && kernel.options.scale.0 > 0.0
        && [&kernel.query, &kernel.key, &kernel.value, &kernel.output].into_iter().all(can_map)
}

/// Pairs an operand `[batch, heads, rows, columns]` with a tensor map whose box is one panel of `rows` rows.
fn mapped(operand: &Operand, rows: u32) -> Option<(&Operand, TensorMap)> {
    let (shape, strides) = (&operand.layout.shape, &operand.layout.strides);
    let stride = |axis: usize| if shape[axis] == 1 { shape[3] } else { strides[axis] as usize } * operand.dtype.size();
    let map = TensorMap {
        element: Precision::F16,
        sizes: shape.iter().rev().map(|&size| size as u64).collect(),
        strides: [2, 1, 0].map(|axis| stride(axis) as u64).into(),
        mode: CopyMode::Tiled(vec![TILE as u32, rows, 1, 1]),
    };
    Some((operand, map))
}

pub fn lower(site: &Site, kernel: &AttentionKernel) -> Result<Launch> {
    let AttentionKernel { query, key, value, bias, options, output } = kernel;
    let ([batch, heads, queries], panels) = (shape(output), panels(kernel));
    // With two warpgroups in a block the keys are read half as often, which pays off if there are still enough blocks
    // to fill the card. With a bias and one panel it does not, since the bias takes the registers that a second
    // resident block would need.
    let fills_card = batch * heads * queries.div_ceil(TILE) >= 2 * site.card.multiprocessors;
    let groups = if fills_card && queries > TILE && (bias.is_none() || panels > 1) { 2 } else { 1 };
    let source = at_precision("warpgroup_attention.cu", Precision::F16)
        .with("PANELS", panels)
        .with("STAGES", STAGES)
        .with("BIASED", bias.is_some())
        .with("Bias", type_name(bias.as_ref().unwrap_or(query).dtype));
    let (query_tiles, threads) = (queries.div_ceil(groups * TILE), 128 * groups);
    let shared_bytes = BARRIER_BYTES + (2 * STAGES + groups) * panels * TILE * ROW_BYTES;
    Args::default()
        .tensor_map(mapped(query, TILE as u32))
        .tensor_map(mapped(key, TILE as u32))
        .tensor_map(mapped(value, TILE as u32))
        .tensor_map(mapped(output, PATCH_ROWS))
        .strided(bias)
        .longs([bias.as_ref().map_or(0, |bias| bias.layout.strides[3])])
        .divisors([query_tiles, heads])
        .counts([queries, key.layout.shape[2], options.causal.into(), options.zero_masked_rows.into()])
        .float(options.scale.0)
        .launch(source, Grid { shared_bytes, ..Grid::flat(batch * heads * query_tiles * threads, threads) })
}
