//! The microkernel of every matrix product: a few rows times one panel of columns, summed in registers.
//!
//! Rows are read where they lie, one element at a time, so the left operand is never packed.

use std::ptr::null;

use crate::copy::Matrix;
use crate::epilogue::{Epilogue, Pixels};
use crate::job::part;
use crate::simd::{MAX_LANES, Simd, Vector, dispatch, prefetch_far, unroll};

/// With a panel of four vectors this fills 32 registers, and with a panel of two it fills 16.
pub const TILE_ROWS: usize = 6;

/// A run of terms that are consecutive in every row.
#[derive(Clone, Copy)]
pub struct Segment {
    pub rows: [*const f32; TILE_ROWS],
    /// The panel's row for the first term.
    pub panel: *const f32,
    pub depth: usize,
}

/// Memory to fetch in the background, `step` bytes further for each term.
#[derive(Clone, Copy)]
pub struct Lookahead {
    pub start: *const f32,
    pub step: usize,
}

impl Lookahead {
    pub const NONE: Self = Self { start: null(), step: 0 };
}

pub struct Tile<'a> {
    pub segments: &'a [Segment],
    /// Between a panel's rows, which can be read in whole vectors.
    pub panel_stride: usize,
    pub pixels: &'a Pixels<TILE_ROWS>,
    /// The output's first column, and their number, which is one panel at most.
    pub channel: usize,
    pub width: usize,
    pub epilogue: &'a Epilogue,
    pub lookahead: Lookahead,
}

impl Tile<'_> {
    /// # Safety
    /// All that the tile describes is accessible, and no other thread uses its output.
    #[inline(always)]
    pub unsafe fn compute(&self, simd: Simd) {
        // SAFETY: the caller's promise.
        unsafe {
            self.multiply(simd);
            self.epilogue.finish(simd, self.pixels, self.channel, self.width);
        }
    }

    #[inline(never)]
    unsafe fn multiply(&self, simd: Simd) {
        // SAFETY: the caller's promise.
        unsafe { dispatch!(simd, choose_size(self)) }
    }
}

#[inline(always)]
unsafe fn choose_size<V: Vector>(tile: &Tile) {
    macro_rules! sizes {
        ($($vectors:literal)*) => {
            match tile.width.div_ceil(V::LANES) {
                $($vectors if const { $vectors <= V::PANEL_VECTORS } => sizes!($vectors; 1 2 3 4 5 6),)*
                _ => unreachable!("a tile is wider than a panel"),
            }
        };
        ($vectors:literal; $($rows:literal)*) => {
            match tile.pixels.count {
                // SAFETY: the caller's promise.
                $($rows => V::enable(#[inline(always)] move || unsafe { multiply::<V, $rows, $vectors>(tile) }),)*
                _ => unreachable!("a tile has too many rows"),
            }
        };
    }
    sizes!(1 2 3 4)
}

#[inline(always)]
unsafe fn multiply<V: Vector, const ROWS: usize, const VECTORS: usize>(tile: &Tile) {
    let mut sums = [[V::zero(); VECTORS]; ROWS];
    let Lookahead { start: mut ahead, step } = tile.lookahead;
    if ahead.is_null() {
        ahead = std::ptr::from_ref(tile).cast();
    }
    // SAFETY: the caller's promise.
    unsafe {
        for &Segment { rows, mut panel, depth } in tile.segments {
            for term in 0..depth {
                let mut weights = [V::zero(); VECTORS];
                unroll!(vector < VECTORS => { weights[vector] = V::load(panel.add(vector * V::LANES)) });
                unroll!(row < ROWS => {
                    let factor = V::splat(*rows[row].add(term));
                    unroll!(vector < VECTORS => { sums[row][vector] = factor.mul_add(weights[vector], sums[row][vector]) });
                });
                prefetch_far(ahead);
                (panel, ahead) = (panel.wrapping_add(tile.panel_stride), ahead.wrapping_byte_add(step));
            }
        }
        tile.epilogue.store(sums, (tile.pixels, ROWS), tile.channel, tile.width);
    }
}

/// The rows of each tile. All are about as high, because a low tile cannot keep the arithmetic units busy.
pub fn tiles(rows: usize) -> impl ExactSizeIterator<Item = std::ops::Range<usize>> {
    let count = rows.div_ceil(TILE_ROWS);
    let (high, extra) = (part(rows, count, 0).len(), rows % count);
    let mut end = 0;
    (0..count).map(move |index| {
        let start = end;
        end += high - usize::from(extra > 0 && index >= extra);
        start..end
    })
}

/// The stride for a packed panel or a block of sums of this width: whole cache lines.
pub fn padded(width: usize) -> usize {
    width.next_multiple_of(MAX_LANES)
}

/// `output = left × panel`, or `+=` if `accumulate`. The extent is rows, depth and width.
///
/// # Safety
/// As [`Tile::compute`]. All three matrices have a column stride of 1.
pub unsafe fn multiply_panel(
    simd: Simd,
    [left, panel, output]: [Matrix<f32>; 3],
    [rows, depth, width]: [usize; 3],
    accumulate: bool,
) {
    let epilogue = &Epilogue::NONE.for_block(!accumulate, true);
    for rows in tiles(rows) {
        let starts = std::array::from_fn(|row| left.at(rows.start + row, 0).cast_const());
        let tile = Tile {
            segments: &[Segment { rows: starts, panel: panel.start, depth }],
            panel_stride: panel.row_stride as usize,
            pixels: &Pixels::spaced(rows.len(), (output.at(rows.start, 0), output.row_stride), (null(), 0)),
            channel: 0,
            width,
            epilogue,
            lookahead: Lookahead::NONE,
        };
        // SAFETY: the caller's promise.
        unsafe { tile.multiply(simd) };
    }
}
