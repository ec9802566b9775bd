//! General convolution as an implicit GEMM: a matrix product whose left operand, the im2col matrix, is never built.
//!
//! The rows of the product are output pixels, its columns are output channels, and its terms are taps times input
//! channels. The input is channels-last, so each tap's channels are contiguous, and a tile reads them in place through
//! the pointers that [`super::block`] computes. The right operand is the packed filter.
//!
//! ```text
//! for each block of pixels and band of panels:             (one unit)
//!     for each block of terms:
//!         for each panel of the band:
//!             for each tile of 6 pixels: run the microkernel, prefetching the next weights
//!     apply the epilogue's second pass
//! ```

use std::ops::Range;

use super::block::{Block, MAX_DEPTH, MAX_SEGMENTS};
use super::layer::{Layer, Line};
use super::packing::Panel;
use crate::buffers::Buffers;
use crate::context::{Context, Outcome, Task};
use crate::epilogue::Epilogue;
use crate::job::Job;
use crate::machine::{Machine, Split};
use crate::ranges::{even_size, part, pieces};
use crate::simd::MAX_LANES;
use crate::tile::{Prefetch, TILE_ROWS};
use crate::window::{interior, position};

/// A filter of up to this size stays in the second-level cache from one unit to the next. A larger one is *streamed*.
const CACHED_FILTER_BYTES: usize = 300 << 10;
/// With a cached filter, a unit has at least this many pixels.
const CACHED_PIXELS: usize = 48;
/// It has more pixels if their inputs and outputs fit in this many floats.
const CACHED_FLOATS: usize = 16 << 10;
/// A streamed filter is fetched again for each block of pixels, so those blocks are larger.
const STREAMED_PIXELS: usize = 256;
/// The pixels are read again for each panel. Narrow panels are more numerous, so their blocks are kept small enough for
/// a faster cache.
const STREAMED_PIXELS_IF_NARROW: usize = 108;
/// The number of output channels in a band of a streamed filter.
const STREAMED_CHANNELS: usize = 256;

pub struct DenseJob {
    layer: Layer,
    /// The number of blocks of pixels. A unit is one block of pixels times one band of panels.
    blocks: usize,
    bands: usize,
    /// The number of terms in a block of weights.
    depth: usize,
    /// The output columns whose windows do not reach the padding at either side.
    interior: Range<usize>,
    is_streamed: bool,
    split: Split,
}

impl DenseJob {
    pub fn new(layer: Layer, machine: Machine) -> Self {
        let (shape, pixels, panels) = (layer.packing.shape, layer.pixel_count(), layer.packing.panel_count());
        let vectors = shape.groups * shape.outputs.div_ceil(machine.simd.lanes());
        let threads = machine.threads_for(pixels.max(TILE_ROWS).saturating_mul(vectors * (shape.row_len() + 8)) / 2);
        let wanted = if threads == 1 { 1 } else { 4 * threads };
        let is_streamed = layer.packing.bytes() > CACHED_FILTER_BYTES;
        let (mut blocks, mut bands) = if is_streamed {
            let each = if machine.simd.panel() <= MAX_LANES { STREAMED_PIXELS_IF_NARROW } else { STREAMED_PIXELS };
            (pixels.div_ceil(each), panels.div_ceil(STREAMED_CHANNELS / machine.simd.panel()))
        } else {
            let each = CACHED_PIXELS.max(CACHED_FLOATS / (layer.input.shape[3] + shape.rows()));
            (pixels.div_ceil(each).max(wanted.min(pixels / (4 * TILE_ROWS))), 1)
        };
        bands = bands.max(wanted.div_ceil(blocks)).min(panels);
        if blocks * bands < wanted {
            // With so few units, their number should be a multiple of the threads, so that none waits for the others.
            let even = (blocks..).find(|blocks| (blocks * bands).is_multiple_of(threads)).unwrap_or(blocks);
            blocks = even.min(pixels.div_ceil(TILE_ROWS));
        }
        // A block of terms ends with a whole row of taps if possible, or else with a whole tap. The limit keeps it
        // within `MAX_DEPTH` terms and `MAX_SEGMENTS` segments.
        let limit = MAX_DEPTH.min((MAX_SEGMENTS - 2) * shape.inputs);
        let grain = [shape.width * shape.inputs, shape.inputs].into_iter().find(|&grain| grain <= limit);
        let depth = match grain {
            Some(grain) => even_size(shape.row_len() / grain, limit / grain) * grain,
            None => even_size(shape.inputs, limit),
        };
        let interior = interior(&layer.window[1], layer.input.shape[2], layer.output.shape[2]);
        Self {
            layer,
            blocks,
            bands,
            depth,
            interior,
            is_streamed,
            split: Split::one_task_per_unit(blocks * bands, threads),
        }
    }

    /// Chooses what to prefetch once the filter is in cache: the residual and the output of the next unit, which starts
    /// at `pixel`. Each panel prefetches one share of them.
    fn outputs_ahead(&self, task: &Task, pixel: usize, tiles: usize, panel: usize, terms: &Range<usize>) -> Prefetch {
        let Layer { output, residual, packing, rows_are_joined, epilogue_spec, .. } = &self.layer;
        let channels = output.shape[3];
        if !rows_are_joined || [output, residual].iter().any(|view| view.strides[2] != channels as isize) {
            return Prefetch::NONE;
        }
        let panels = packing.panel_count();
        let for_residual = if epilogue_spec.has_residual { panels.div_ceil(2) } else { 0 };
        let (view, share, shares) = if panel < for_residual {
            (residual, panel, for_residual)
        } else {
            (output, panel - for_residual, panels - for_residual)
        };
        let floats = tiles * TILE_ROWS * channels / shares;
        let start = view.start::<f32>(task.buffers).wrapping_add(pixel * channels + share * floats);
        Prefetch::over(start, floats * size_of::<f32>(), tiles * packing.depth).after(tiles * terms.start)
    }

    /// Computes one block of pixels for one band of panels.
    ///
    /// # Safety
    /// `task` must be [valid](crate::job) for this job, and `unit` must be one of its units.
    unsafe fn run_unit(&self, task: &Task, unit: usize) {
        let Layer { output, packing, packed, epilogue_spec, .. } = &self.layer;
        let (filter, epilogue) =
            (task.buffers.address::<f32>(*packed).cast_const(), epilogue_spec.resolve(task.buffers));
        let (row_len, pixel_count) = (packing.depth, self.layer.pixel_count());
        let tiles = part(pixel_count.div_ceil(TILE_ROWS), self.blocks, unit / self.bands);
        let [first, end] =
            [tiles.start, tiles.end].map(|tile| part(pixel_count, pixel_count.div_ceil(TILE_ROWS), tile).start);
        let (extent, panels) =
            ([output.shape[1], output.shape[2]], part(packing.panel_count(), self.bands, unit % self.bands));
        let (at, mut panel) = (position(first, extent), packing.panel(panels.start));
        for terms in pieces(row_len, self.depth) {
            let epilogue = epilogue.for_block(terms.start == 0, terms.end == row_len);
            let first_term = self.first_term(&terms);
            for index in panels.clone() {
                // The weights that are needed next are prefetched. After a unit's last block, the thread will most
                // likely go on to the next unit.
                let (next, next_term) = match (index + 1 < panels.end, terms.end < row_len) {
                    (true, _) => (packing.panel(index + 1), terms.start),
                    (false, true) => (packing.panel(panels.start), terms.end),
                    (false, false) => (packing.panel(panels.end % packing.panel_count()), 0),
                };
                let start = filter.wrapping_add(next.offset + next_term * next.stride);
                let prefetch = if self.is_streamed || task.is_first || self.bands > 1 {
                    Prefetch::over(start, next.stride * size_of::<f32>(), tiles.len())
                } else {
                    self.outputs_ahead(task, end, tiles.len(), index, &terms)
                };
                let block = Block {
                    layer: &self.layer,
                    panel,
                    weights: filter.wrapping_add(panel.offset),
                    terms: terms.clone(),
                    first_term,
                    interior: self.interior.clone(),
                    epilogue: &epilogue,
                };
                // SAFETY: the block is a panel of this layer's filter, with at most `self.depth` terms. Pixels
                // `first..end` are inside the output, and this panel of them belongs to this unit alone.
                unsafe { block.run(task.buffers, at, end - first, prefetch) };
                panel = next;
            }
        }
        // SAFETY: `first..end` and `panels` are this unit's own pixels and panels.
        unsafe { self.finish(task, &epilogue, first..end, panels) };
    }

    /// Computes one panel of some lines of pixels, for the patches that Winograd's method leaves out. The caller must
    /// run [`Epilogue::finish`] afterwards.
    ///
    /// # Safety
    /// `buffers` must be as [`Job::run`] requires, and `panel` and `epilogue` must be this layer's. The lines must be
    /// inside the output, and no other thread may use the panel's channels of them.
    pub unsafe fn run_lines(
        &self,
        buffers: &Buffers,
        panel: Panel,
        epilogue: &Epilogue,
        lines: impl Iterator<Item = Line> + Clone,
    ) {
        let Layer { packing, packed, .. } = &self.layer;
        for terms in pieces(packing.depth, self.depth) {
            let block = Block {
                layer: &self.layer,
                panel,
                weights: buffers.address::<f32>(*packed).wrapping_add(panel.offset),
                first_term: self.first_term(&terms),
                epilogue: &epilogue.for_block(terms.start == 0, terms.end == packing.depth),
                terms,
                interior: self.interior.clone(),
            };
            // SAFETY: the block has at most `self.depth` terms, and the caller guarantees the buffers, the panel and
            // exclusive use of each line.
            lines.clone().for_each(|line| unsafe { block.run_line(buffers, line) });
        }
    }

    /// Finds the tap row, tap column and input channel at which a block of terms starts.
    fn first_term(&self, terms: &Range<usize>) -> [usize; 3] {
        let shape = self.layer.packing.shape;
        let tap = terms.start / shape.inputs;
        [tap / shape.width, tap % shape.width, terms.start % shape.inputs]
    }

    /// Applies the epilogue's second pass to a whole band at once, which is much faster than one panel at a time.
    ///
    /// # Safety
    /// `task` must be [valid](crate::job) for this job, and `pixels` and `panels` must be those of one of its units.
    unsafe fn finish(&self, task: &Task, epilogue: &Epilogue, mut pixels: Range<usize>, panels: Range<usize>) {
        let Layer { output, packing, rows_are_joined, .. } = &self.layer;
        if !epilogue.has_second_pass() {
            return;
        }
        let [left, right] = [panels.start, panels.end - 1].map(|index| packing.panel(index));
        let channels = left.channel..right.channel + right.width;
        let runs = std::iter::from_fn(|| {
            let at = (!pixels.is_empty()).then(|| position(pixels.start, [output.shape[1], output.shape[2]]))?;
            let count = if *rows_are_joined { pixels.len() } else { pixels.len().min(output.shape[2] - at[2]) };
            pixels.start += count;
            Some(self.layer.pixels(task.buffers, at, count))
        });
        // SAFETY: the runs cover the unit's pixels in the checked output and residual, and no other unit has these
        // channels of them.
        unsafe { epilogue.finish(packing.simd, runs, channels.start, channels.len()) };
    }
}

impl Job for DenseJob {
    fn name(&self) -> &'static str {
        "implicit GEMM"
    }

    fn split(&self) -> Split {
        self.split
    }

    unsafe fn run(&self, context: &mut Context) -> Outcome {
        // SAFETY: `Context::run` made the task from this job's split, and `unit` is one of its units.
        context
            .run_products(self.split, &|task| task.units.clone().for_each(|unit| unsafe { self.run_unit(&task, unit) }))
    }
}
