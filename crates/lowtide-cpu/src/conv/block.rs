//! Applies one block of a convolution's weights to a run of pixels, by telling the microkernel where each tile's input
//! is.
//!
//! The terms of a sum are ordered by tap row, tap column and input channel. In a channels-last input, the channels of a
//! tap are contiguous, and often a whole row of taps is. Each contiguous run becomes a [`Segment`] with one pointer for
//! each pixel of the tile.
//!
//! The loop goes over the tiles in pixel order. Tiles in the interior of a row share one table of segments. A tile at
//! an edge gets its own, in which taps in the padding point to [`ZEROS`]. A segment that is padding for every pixel is
//! left out.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::layer::{Layer, Line};
use super::packing::Panel;
use crate::buffers::Buffers;
use crate::epilogue::Epilogue;
use crate::tile::{Prefetch, Segment, TILE_ROWS, Tiles, leading_tiles};
use crate::window::{advance, first_tap};

/// The most terms in a block, whose weights should stay in cache while the tiles pass over them.
pub const MAX_DEPTH: usize = 640;
/// The size of the table of segments, which limits the number of taps in a block.
pub const MAX_SEGMENTS: usize = 64;

/// The input for taps in the padding. It is as long as the longest segment.
static ZEROS: [f32; MAX_DEPTH] = [0.0; MAX_DEPTH];

/// A range of at most [`MAX_DEPTH`] terms of one panel of a layer's filter.
pub struct Block<'a> {
    pub layer: &'a Layer,
    pub panel: Panel,
    /// The panel's first row in the packed filter.
    pub weights: *const f32,
    pub terms: Range<usize>,
    /// The tap row, tap column and input channel of the first term.
    pub first_term: [usize; 3],
    /// The output columns whose windows do not reach the padding at either side.
    pub interior: Range<usize>,
    pub epilogue: &'a Epilogue,
}

/// The top left tap of each pixel in a tile.
struct Corners {
    /// The addresses that the taps would have if the input extended into the padding.
    addresses: [*const f32; TILE_ROWS],
    /// The input rows of the taps, and then their columns.
    positions: [[isize; TILE_ROWS]; 2],
}

impl Block<'_> {
    /// Computes `left` consecutive pixels, starting at the image, row and column `at`. The caller must run
    /// [`Epilogue::finish`] afterwards.
    ///
    /// # Safety
    /// `buffers` must be as [`Job::run`](crate::job::Job::run) requires, and the fields must be as they are documented.
    /// The pixels must be inside the output, and no other thread may use the panel's channels of them.
    pub unsafe fn run(&self, buffers: &Buffers, mut at: [usize; 3], mut left: usize, mut prefetch: Prefetch) {
        let Layer { input, output, window, packing, rows_are_joined, .. } = self.layer;
        let (extent @ [_, width], Panel { stride, channel, width: channels, .. }) =
            ([output.shape[1], output.shape[2]], self.panel);
        let source = self.source(buffers);
        let corner = |at: [usize; 3]| self.corner(source, at);
        let pixel_step = window[1].stride as isize * input.strides[2];
        let mut table = [MaybeUninit::uninit(); MAX_SEGMENTS];
        while left > 0 {
            let (height, mut count) = leading_tiles(if *rows_are_joined { left } else { left.min(width - at[2]) });
            let pixels = self.layer.pixels(buffers, at, 0);
            let segments = if at[2] >= self.interior.start && at[2] + height <= self.interior.end {
                count = count.min(((self.interior.end - at[2]) / TILE_ROWS).max(1));
                let (first, y, _) = corner(at);
                at = advance(at, height * count, extent);
                self.interior_segments(first, pixel_step, y, &mut table)
            } else {
                count = 1;
                let mut corners = Corners { addresses: [source; TILE_ROWS], positions: [[0; TILE_ROWS]; 2] };
                for row in 0..TILE_ROWS {
                    (corners.addresses[row], corners.positions[0][row], corners.positions[1][row]) = corner(at);
                    // A short tile fills its unused rows with its last pixel.
                    if row + 1 < height {
                        at = advance(at, 1, extent);
                    }
                }
                at = advance(at, 1, extent);
                self.edge_segments(&corners, &mut table)
            };
            let pixels = pixels.part(0, height * count);
            let tiles = Tiles {
                height,
                count,
                segments,
                left_step: height as isize * pixel_step,
                panel_stride: stride,
                pixels,
                channel,
                width: channels,
                epilogue: self.epilogue,
                prefetch,
            };
            // SAFETY: each row of a segment is either taps inside the checked input or `ZEROS`, which is used only when
            // `count` is 1. Segments are never empty, and `Packing::bytes` lets panels be read in whole vectors. The
            // caller guarantees exclusive use of the output pixels.
            unsafe { tiles.multiply(packing.simd) };
            (left, prefetch) = (left - pixels.count, prefetch.after(count * self.terms.len()));
        }
    }

    /// Computes one line of pixels, as a single tile.
    ///
    /// # Safety
    /// The requirements of [`Block::run`] apply to the line's pixels.
    pub unsafe fn run_line(&self, buffers: &Buffers, line: Line) {
        let (Line { first: [image, y, x], count }, source) = (line, self.source(buffers));
        let mut corners = Corners { addresses: [source; TILE_ROWS], positions: [[0; TILE_ROWS]; 2] };
        for row in 0..TILE_ROWS {
            let at = [image, y, x + row.min(count - 1) * self.layer.window[1].dilation];
            (corners.addresses[row], corners.positions[0][row], corners.positions[1][row]) = self.corner(source, at);
        }
        let mut table = [MaybeUninit::uninit(); MAX_SEGMENTS];
        let tiles = Tiles {
            height: count,
            count: 1,
            segments: self.edge_segments(&corners, &mut table),
            left_step: 0,
            panel_stride: self.panel.stride,
            pixels: self.layer.line(buffers, line),
            channel: self.panel.channel,
            width: self.panel.width,
            epilogue: self.epilogue,
            prefetch: Prefetch::NONE,
        };
        // SAFETY: `edge_segments` points each row at taps inside the checked input or at `ZEROS`, and the caller
        // guarantees exclusive use of the line's output pixels.
        unsafe { tiles.multiply(self.layer.packing.simd) };
    }

    /// The address of the first input channel of the panel's group, in the first pixel.
    #[inline(always)]
    fn source(&self, buffers: &Buffers) -> *const f32 {
        self.layer.input.start::<f32>(buffers).wrapping_add(self.panel.group * self.layer.packing.shape.inputs)
    }

    /// The address, row and column of an output pixel's top left tap.
    #[inline(always)]
    fn corner(&self, source: *const f32, [image, y, x]: [usize; 3]) -> (*const f32, isize, isize) {
        let Layer { input, window, .. } = self.layer;
        let [y, x] = [first_tap(&window[0], y), first_tap(&window[1], x)];
        let offset = image as isize * input.strides[0] + y * input.strides[1] + x * input.strides[2];
        (source.wrapping_offset(offset), y, x)
    }

    /// The segments for evenly spaced pixels of one row, none of which has a tap in the padding at the sides.
    #[inline(always)]
    fn interior_segments<'t>(&self, first: *const f32, step: isize, top: isize, table: &'t mut Table) -> &'t [Segment] {
        let Layer { input, window, .. } = self.layer;
        self.build_segments(true, table, |tap_y, _, shift| {
            let is_inside = ((top + (tap_y * window[0].dilation) as isize) as usize) < input.shape[1];
            is_inside.then(|| std::array::from_fn(|row| first.wrapping_offset(shift + row as isize * step)))
        })
    }

    /// The segments for a tile whose pixels may be anywhere, with any taps in the padding.
    #[inline(always)]
    fn edge_segments<'t>(&self, corners: &Corners, table: &'t mut Table) -> &'t [Segment] {
        let Layer { input, window, .. } = self.layer;
        let inside = |axis: usize, tap: usize| {
            let shift = (tap * window[axis].dilation) as isize;
            let is_inside = |row: usize| ((corners.positions[axis][row] + shift) as usize) < input.shape[axis + 1];
            (0..TILE_ROWS).fold(0u8, |mask, row| mask | u8::from(is_inside(row)) << row)
        };
        let misses_sides = inside(1, 0) & inside(1, window[1].size - 1) == (1 << TILE_ROWS) - 1;
        self.build_segments(misses_sides, table, |tap_y, tap_x, shift| {
            let mask = inside(0, tap_y) & inside(1, tap_x);
            let row = |row: usize| {
                let address = corners.addresses[row].wrapping_offset(shift);
                std::hint::select_unpredictable(mask >> row & 1 == 1, address, ZEROS.as_ptr())
            };
            (mask != 0).then(|| std::array::from_fn(row))
        })
    }

    /// Cuts the block's terms into segments wherever the input is not contiguous.
    ///
    /// `rows` takes a tap's row, its column and its offset from the corner. It returns each pixel's address for that
    /// tap, or `None` if all of them are in the padding.
    #[inline(always)]
    fn build_segments<'t>(
        &self,
        misses_sides: bool,
        table: &'t mut Table,
        rows: impl Fn(usize, usize, isize) -> Option<[*const f32; TILE_ROWS]>,
    ) -> &'t [Segment] {
        let Layer { input, window, packing, .. } = self.layer;
        let (inputs, [mut tap_y, mut tap_x, mut channel]) = (packing.shape.inputs, self.first_term);
        let tap_strides = [0, 1].map(|axis| window[axis].dilation as isize * input.strides[axis + 1]);
        let joins_taps = misses_sides && tap_strides[1] == inputs as isize;
        let (mut term, mut len) = (self.terms.start, 0);
        while term < self.terms.end {
            let taps = if joins_taps { window[1].size - tap_x } else { 1 };
            let depth = (taps * inputs - channel).min(self.terms.end - term);
            let shift = tap_y as isize * tap_strides[0] + tap_x as isize * tap_strides[1] + channel as isize;
            if let Some(rows) = rows(tap_y, tap_x, shift) {
                table[len].write(Segment { rows, panel: self.weights.wrapping_add(term * self.panel.stride), depth });
                len += 1;
            }
            (term, channel) = (term + depth, 0);
            (tap_y, tap_x) = if tap_x + taps == window[1].size { (tap_y + 1, 0) } else { (tap_y, tap_x + taps) };
        }
        // SAFETY: the loop above wrote the first `len` entries.
        unsafe { table[..len].assume_init_ref() }
    }
}

type Table = [MaybeUninit<Segment>; MAX_SEGMENTS];
