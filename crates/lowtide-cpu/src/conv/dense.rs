//! Convolution as a matrix product whose left operand is never built: each tile points at the input pixels it needs.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::Layer;
use super::packing::Panel;
use crate::epilogue::{Epilogue, Pixels};
use crate::job::{Buffers, Context, Job, Machine, Outcome, Split, even_size, part, pieces};
use crate::tile::{Lookahead, Segment, TILE_ROWS, Tile, tiles};

/// The terms of a block of weights, which stays in cache while the tiles pass over it.
const MAX_DEPTH: usize = 640;
const MAX_SEGMENTS: usize = 64;
/// A filter of up to this many bytes stays in the second-level cache from one task to the next.
const CACHED_FILTER_BYTES: usize = 300 << 10;
/// The pixels of a task. The larger number is for filters that must be fetched again for each.
const CACHED_PIXELS: usize = 48;
const STREAMED_PIXELS: usize = 256;
const STREAMED_PANELS: usize = 4;

/// What taps in the padding read.
static ZEROS: [f32; MAX_DEPTH] = [0.0; MAX_DEPTH];

pub struct DenseJob {
    layer: Layer,
    /// A unit is one block of pixels times one band of panels.
    blocks: usize,
    bands: usize,
    depth: usize,
    is_streamed: bool,
    split: Split,
}

impl DenseJob {
    pub fn new(layer: Layer, machine: Machine) -> Self {
        let (shape, pixels, panels) = (layer.packing.shape, layer.pixel_count(), layer.packing.panel_count());
        let vectors = shape.groups * shape.outputs.div_ceil(machine.simd.lanes());
        let threads = machine.threads_for(pixels.max(8).saturating_mul(vectors * (shape.row_len() + 8)) / 2);
        let wanted = if threads == 1 { 1 } else { 4 * threads };
        let is_streamed = layer.packing.bytes() > CACHED_FILTER_BYTES;
        let (mut blocks, mut bands) = if is_streamed {
            (pixels.div_ceil(STREAMED_PIXELS), panels.div_ceil(STREAMED_PANELS * 64 / machine.simd.panel()))
        } else {
            (pixels.div_ceil(CACHED_PIXELS), 1)
        };
        bands = bands.max(wanted.div_ceil(blocks)).min(panels);
        if blocks * bands < wanted {
            // With few units, every thread should get as many.
            let even = (blocks..).find(|blocks| (blocks * bands).is_multiple_of(threads)).unwrap_or(blocks);
            blocks = even.min(pixels.div_ceil(TILE_ROWS));
        }
        // Blocks of terms end with a row of taps, or else with a tap, where they can.
        let limit = MAX_DEPTH.min((MAX_SEGMENTS - 2) * shape.inputs);
        let grain = [shape.width * shape.inputs, shape.inputs].into_iter().find(|&grain| grain <= limit);
        let depth = match grain {
            Some(grain) => even_size(shape.row_len() / grain, limit / grain) * grain,
            None => even_size(shape.inputs, limit),
        };
        Self { layer, blocks, bands, depth, is_streamed, split: Split::singly(blocks * bands, threads) }
    }

    /// The pixels and the panels of a unit.
    fn unit(&self, unit: usize) -> (Range<usize>, Range<usize>) {
        let pixels = self.layer.pixel_count();
        let tiles = pixels.div_ceil(TILE_ROWS);
        let own = part(tiles, self.blocks, unit / self.bands);
        let start = |tile| part(pixels, tiles, tile).start;
        (start(own.start)..start(own.end), part(self.layer.packing.panel_count(), self.bands, unit % self.bands))
    }

    unsafe fn run_unit(&self, buffers: &Buffers, unit: usize) {
        let Layer { packing, packed, recipe, .. } = &self.layer;
        let (filter, epilogue) = (buffers.address::<f32>(*packed).cast_const(), recipe.resolve(buffers));
        let ((pixels, panels), row_len) = (self.unit(unit), packing.shape.row_len());
        for terms in pieces(row_len, self.depth) {
            let epilogue = epilogue.for_block(terms.start == 0, terms.end == row_len);
            for index in panels.clone() {
                // After its last block, a thread will most likely go on to the next unit.
                let (next_panel, next_term) = match (index + 1 < panels.end, terms.end < row_len) {
                    (true, _) => (index + 1, terms.start),
                    (false, true) => (panels.start, terms.end),
                    (false, false) => (panels.end % packing.panel_count(), 0),
                };
                let [panel, next] = [index, next_panel].map(|index| packing.panel(index));
                let block = Block {
                    layer: &self.layer,
                    panel,
                    weights: filter.wrapping_add(panel.offset),
                    terms: terms.clone(),
                    epilogue: &epilogue,
                    next: filter.wrapping_add(next.offset + next_term * next.stride),
                    next_row_bytes: if self.is_streamed || self.blocks < 8 {
                        next.stride * size_of::<f32>()
                    } else {
                        0
                    },
                };
                // SAFETY: the caller's promise, and no other unit has these pixels of this panel.
                unsafe { block.run(buffers, pixels.clone()) };
            }
        }
    }
}

impl Job for DenseJob {
    fn split(&self) -> Split {
        self.split
    }

    unsafe fn run(&self, context: &mut Context) -> Outcome {
        // SAFETY: the caller's promise.
        context.run(self.split, &|task| task.units.for_each(|unit| unsafe { self.run_unit(task.buffers, unit) }))
    }
}

/// Some terms of one panel.
struct Block<'a> {
    layer: &'a Layer,
    panel: Panel,
    weights: *const f32,
    terms: Range<usize>,
    epilogue: &'a Epilogue,
    /// The block to fetch meanwhile.
    next: *const f32,
    next_row_bytes: usize,
}

/// The top left taps of a tile's pixels.
struct Corners {
    /// As if the input went on into the padding.
    addresses: [*const f32; TILE_ROWS],
    /// Rows, then columns.
    positions: [[isize; TILE_ROWS]; 2],
}

impl Block<'_> {
    unsafe fn run(&self, buffers: &Buffers, pixels: Range<usize>) {
        let Layer { input, output, residual, window, packing, is_pointwise, .. } = self.layer;
        let [_, height, width, _] = output.shape;
        let shape = packing.shape;
        let source = input.start::<f32>(buffers).wrapping_add(self.panel.group * shape.inputs).cast_const();
        let (target, addend) = (output.start::<f32>(buffers), residual.start::<f32>(buffers).cast_const());
        let offset = |strides: &[isize; 4], [n, y, x]: [isize; 3]| n * strides[0] + y * strides[1] + x * strides[2];
        let mut at = [pixels.start / width / height, pixels.start / width % height, pixels.start % width];
        let advance = |[n, y, x]: [usize; 3], by: usize| match (x + by < width, y + 1 < height) {
            (true, _) => [n, y, x + by],
            (false, true) => [n, y + 1, 0],
            (false, false) => [n + 1, 0, 0],
        };
        let (tap, channel) = (self.terms.start / shape.inputs, self.terms.start % shape.inputs);
        let first_term = [tap / shape.width, tap % shape.width, channel];
        let tiles = tiles(pixels.len());
        let mut lookahead = Lookahead { start: self.next, step: self.next_row_bytes.div_ceil(tiles.len()) };
        let mut table = [MaybeUninit::uninit(); MAX_SEGMENTS];
        for count in tiles.map(|rows| rows.len()) {
            let index = at.map(|index| index as isize);
            let mut pixels = Pixels::spaced(
                count,
                (target.wrapping_offset(offset(&output.strides, index)), output.strides[2]),
                (addend.wrapping_offset(offset(&residual.strides, index)), residual.strides[2]),
            );
            let segments = if *is_pointwise && at[2] + count <= width {
                let first = source.wrapping_offset(offset(&input.strides, index)).wrapping_add(self.terms.start);
                let rows = std::array::from_fn(|row| first.wrapping_offset(row as isize * input.strides[2]));
                at = advance(at, count);
                let panel = self.weights.wrapping_add(self.terms.start * self.panel.stride);
                std::slice::from_ref(&*table[0].write(Segment { rows, panel, depth: self.terms.len() }))
            } else {
                let mut corners = Corners { addresses: [source; TILE_ROWS], positions: [[0; TILE_ROWS]; 2] };
                for row in 0..TILE_ROWS {
                    let index = at.map(|index| index as isize);
                    let (y, x) = (window[0].source(at[1], 0), window[1].source(at[2], 0));
                    pixels.output[row] = target.wrapping_offset(offset(&output.strides, index));
                    pixels.residual[row] = addend.wrapping_offset(offset(&residual.strides, index));
                    corners.addresses[row] = source.wrapping_offset(offset(&input.strides, [index[0], y, x]));
                    (corners.positions[0][row], corners.positions[1][row]) = (y, x);
                    // Rows that the tile lacks repeat its last.
                    if row + 1 < count {
                        at = advance(at, 1);
                    }
                }
                at = advance(at, 1);
                self.segments(&corners, first_term, &mut table)
            };
            let Panel { stride, channel, width, .. } = self.panel;
            let tile = Tile {
                segments,
                panel_stride: stride,
                pixels: &pixels,
                channel,
                width,
                epilogue: self.epilogue,
                lookahead,
            };
            // SAFETY: the caller's promise; each row of a segment lies in the input or in `ZEROS`.
            unsafe { tile.compute(packing.simd) };
            lookahead.start = lookahead.start.wrapping_byte_add(lookahead.step * self.terms.len());
        }
    }

    /// Cuts the block's terms wherever the input jumps. Taps that are in the padding for all pixels are left out.
    #[inline(always)]
    fn segments<'t>(
        &self,
        corners: &Corners,
        [mut tap_y, mut tap_x, mut channel]: [usize; 3],
        table: &'t mut [MaybeUninit<Segment>; MAX_SEGMENTS],
    ) -> &'t [Segment] {
        let Layer { input, window, packing, .. } = self.layer;
        let inputs = packing.shape.inputs;
        let inside = |axis: usize, tap: usize| {
            let shift = (tap * window[axis].dilation) as isize;
            let is_inside = |row: usize| ((corners.positions[axis][row] + shift) as usize) < input.shape[axis + 1];
            (0..TILE_ROWS).fold(0u8, |mask, row| mask | u8::from(is_inside(row)) << row)
        };
        // A row of taps is one run of memory, unless the padding cuts it.
        let joins_taps = window[1].dilation as isize * input.strides[2] == inputs as isize
            && inside(1, 0) & inside(1, window[1].size - 1) == (1 << TILE_ROWS) - 1;
        let (mut term, mut len) = (self.terms.start, 0);
        while term < self.terms.end {
            let taps = if joins_taps { window[1].size - tap_x } else { 1 };
            let depth = (taps * inputs - channel).min(self.terms.end - term);
            let mask = inside(0, tap_y) & if joins_taps { !0 } else { inside(1, tap_x) };
            if mask != 0 {
                let shift = (tap_y * window[0].dilation) as isize * input.strides[1]
                    + (tap_x * window[1].dilation) as isize * input.strides[2]
                    + channel as isize;
                let rows = std::array::from_fn(|row| {
                    let address = corners.addresses[row].wrapping_offset(shift);
                    std::hint::select_unpredictable(mask >> row & 1 == 1, address, ZEROS.as_ptr())
                });
                table[len].write(Segment { rows, panel: self.weights.wrapping_add(term * self.panel.stride), depth });
                len += 1;
            }
            (term, channel) = (term + depth, 0);
            (tap_y, tap_x) = if tap_x + taps == window[1].size { (tap_y + 1, 0) } else { (tap_y, tap_x + taps) };
        }
        // SAFETY: the first `len` were written above.
        unsafe { table[..len].assume_init_ref() }
    }
}
