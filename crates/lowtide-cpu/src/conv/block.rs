//! One block of a convolution's weights, applied to some pixels: finds the input that each tile needs.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::layer::{Layer, Line};
use super::packing::Panel;
use crate::buffers::Buffers;
use crate::epilogue::Epilogue;
use crate::tile::{Prefetch, Segment, TILE_ROWS, Tiles, leading_tiles};
use crate::window::{advance, first_tap};

/// The terms of a block, which stays in cache while the tiles pass over it.
pub const MAX_DEPTH: usize = 640;
pub const MAX_SEGMENTS: usize = 64;

/// What taps in the padding read.
static ZEROS: [f32; MAX_DEPTH] = [0.0; MAX_DEPTH];

/// Some terms of one panel.
pub struct Block<'a> {
    pub layer: &'a Layer,
    pub panel: Panel,
    pub weights: *const f32,
    pub terms: Range<usize>,
    /// The row of taps, the tap and the channel of the first term.
    pub first_term: [usize; 3],
    /// The output's columns whose taps miss the padding on both sides.
    pub interior: Range<usize>,
    pub epilogue: &'a Epilogue,
}

/// The top left taps of a tile's pixels.
struct Corners {
    /// As if the input went on into the padding.
    addresses: [*const f32; TILE_ROWS],
    /// Rows, then columns.
    positions: [[isize; TILE_ROWS]; 2],
}

impl Block<'_> {
    /// Computes `left` pixels, from the image, row and column `at` on. [`Epilogue::finish`] must follow.
    ///
    /// # Safety
    /// The buffers are the plan's, and no other thread has these pixels of this panel.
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
                    // Rows that the tile lacks repeat its last.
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
            // SAFETY: the caller's promise; each row of a segment lies in the input or in `ZEROS`.
            unsafe { tiles.multiply(packing.simd) };
            (left, prefetch) = (left - pixels.count, prefetch.after(count * self.terms.len()));
        }
    }

    /// As [`Block::run`], for one line.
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
        // SAFETY: the caller vouches for the line's outputs, and each row of a segment lies in the input or in `ZEROS`.
        unsafe { tiles.multiply(self.layer.packing.simd) };
    }

    /// The first input channel of the panel's group.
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

    /// For pixels of one row, none of which has a tap in the padding at the sides.
    #[inline(always)]
    fn interior_segments<'t>(&self, first: *const f32, step: isize, top: isize, table: &'t mut Table) -> &'t [Segment] {
        let Layer { input, window, .. } = self.layer;
        self.build_segments(true, table, |tap_y, _, shift| {
            let is_inside = ((top + (tap_y * window[0].dilation) as isize) as usize) < input.shape[1];
            is_inside.then(|| std::array::from_fn(|row| first.wrapping_offset(shift + row as isize * step)))
        })
    }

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

    /// Cuts the terms wherever the input jumps. `rows` takes a tap and its distance from the corner, and gives the
    /// pixels' addresses unless all are in the padding.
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
        // SAFETY: the first `len` were written above.
        unsafe { table[..len].assume_init_ref() }
    }
}

type Table = [MaybeUninit<Segment>; MAX_SEGMENTS];
