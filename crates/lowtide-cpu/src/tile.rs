//! The microkernel of every matrix product and dense convolution.
//!
//! It multiplies up to [`TILE_ROWS`] rows of the left matrix by one *panel*, which is a few vectors' worth of columns
//! of the right matrix, packed row after row. The sums stay in registers until the epilogue stores them.
//!
//! ```text
//!      left, in place            panel          sums, in registers
//!   row 0: a a a a a ...       b b b b            c c c c
//!   ...                    x   b b b b     =      ...
//!   row 5: a a a a a ...       ...                c c c c
//!          --- terms -->
//!
//! for each tile, for each segment, for each term:
//!     load that row of the panel
//!     for each row of the tile: sums[row] += broadcast(left[row][term]) * panel row
//! ```
//!
//! The left matrix is read one element at a time through a pointer for each row, so it is never packed. A convolution
//! uses that to point straight at its input pixels, with a [`Segment`] for each contiguous run of terms.

use std::ops::Range;
use std::ptr::null;
use std::sync::atomic::{Ordering, compiler_fence};

use crate::epilogue::{Epilogue, Pixels};
use crate::matrix::Matrix;
use crate::simd::{MAX_LANES, Simd, Vector, dispatch, inlined, prefetch_far, unroll};

/// The height of a full tile. With the panel's row and the broadcast factor, its sums nearly fill the 32 registers of
/// AVX-512 (four vectors wide) or the 16 of AVX2 (two wide).
pub const TILE_ROWS: usize = 6;

/// A run of terms that are contiguous in memory in every row of the left matrix.
#[derive(Clone, Copy)]
pub struct Segment {
    /// The address of the first term in each row.
    pub rows: [*const f32; TILE_ROWS],
    /// The panel's row for the first term.
    pub panel: *const f32,
    /// The number of terms, which must not be zero.
    pub depth: usize,
}

/// Memory that the microkernel prefetches while it computes, advancing by `step` bytes for each term.
#[derive(Clone, Copy)]
pub struct Prefetch {
    pub start: *const f32,
    pub step: usize,
}

impl Prefetch {
    pub const NONE: Self = Self { start: null(), step: 0 };

    /// Spreads the prefetching of `bytes` over `terms` terms. The step is at most two cache lines, so a large range may
    /// be covered only in part.
    pub fn over(start: *const f32, bytes: usize, terms: usize) -> Self {
        Self { start, step: bytes.div_ceil(terms).min(2 * MAX_LANES * size_of::<f32>()) }
    }

    /// The part that remains after `terms` terms.
    pub fn after(self, terms: usize) -> Self {
        Self { start: self.start.wrapping_byte_add(terms * self.step), ..self }
    }
}

/// A sequence of `count` tiles of the same height, whose rows are evenly spaced in both the input and the output.
pub struct Tiles<'a> {
    pub height: usize,
    pub count: usize,
    /// The segments of the first tile. Each later tile's rows are `left_step` elements further on.
    pub segments: &'a [Segment],
    pub left_step: isize,
    /// The number of floats from one row of the panel to the next.
    pub panel_stride: usize,
    pub pixels: Pixels,
    /// The first column of the output.
    pub channel: usize,
    /// The number of columns, which is at most the width of a panel.
    pub width: usize,
    pub epilogue: &'a Epilogue,
    pub prefetch: Prefetch,
}

impl Tiles<'_> {
    /// Computes the tiles and stores them through the epilogue. The caller must run [`Epilogue::finish`] afterwards.
    ///
    /// # Safety
    /// In every segment, `depth` must be positive, and the first `height` rows of every tile must be readable for
    /// `depth` floats. The panel must have `depth` rows, each readable for `width` rounded up to whole vectors.
    /// `pixels`, `channel` and `width` must meet the requirements of [`Epilogue::store`] for `height * count` pixels.
    #[inline(never)]
    pub unsafe fn multiply(&self, simd: Simd) {
        // SAFETY: `self` is passed on unchanged, to a function with the same requirements.
        unsafe { dispatch!(simd, choose_size(self)) }
    }
}

/// Calls the instance of the microkernel that has the tiles' height and width.
///
/// # Safety
/// The requirements of [`Tiles::multiply`] apply.
#[inline(always)]
unsafe fn choose_size<V: Vector>(tiles: &Tiles) {
    macro_rules! sizes {
        ($($vectors:literal)*) => {
            match tiles.width.div_ceil(V::LANES) {
                $($vectors if const { $vectors <= V::PANEL_VECTORS } => sizes!($vectors; 1 2 3 4 5 6),)*
                _ => unreachable!("a tile is wider than a panel"),
            }
        };
        ($vectors:literal; $($rows:literal)*) => {
            match tiles.height {
                // SAFETY: the caller guarantees the tiles, and the two matches make the constants equal to their height
                // and width.
                $($rows => V::enable(inlined!(|| unsafe { multiply::<V, $rows, $vectors>(tiles) })),)*
                _ => unreachable!("a tile has too many rows"),
            }
        };
    }
    sizes!(1 2 3 4)
}

/// The microkernel for tiles of `ROWS` rows and `VECTORS` vectors.
///
/// # Safety
/// The requirements of [`Tiles::multiply`] apply. `ROWS` must be the tiles' height, and `VECTORS` their width in
/// vectors, rounded up.
#[inline(always)]
unsafe fn multiply<V: Vector, const ROWS: usize, const VECTORS: usize>(tiles: &Tiles) {
    let Prefetch { start: mut ahead, step } = tiles.prefetch;
    if ahead.is_null() {
        ahead = std::ptr::from_ref(tiles).cast();
    }
    // One term of a small tile is too little work to hide the loop's overhead, so those loops are unrolled.
    let unroll_factor = const {
        if chain_count(ROWS, VECTORS) > 1 || (ROWS + 1 >= TILE_ROWS && V::LANES * VECTORS <= 32) { 4 } else { 1 }
    };
    let chain_count = const { chain_count(ROWS, VECTORS) };
    for tile in 0..tiles.count {
        // `black_box` makes the compiler reload the fields for each tile. Otherwise it keeps many derived addresses up
        // to date across the loop, which costs more.
        let tiles = std::hint::black_box(tiles);
        tiles.epilogue.prefetch::<ROWS>(tiles.pixels.part(tile * ROWS, ROWS), tiles.channel, VECTORS * V::LANES);
        let mut chains = [[[V::zero(); VECTORS]; ROWS]; 4];
        let (first, panel_stride) = (tile as isize * tiles.left_step, tiles.panel_stride);
        // SAFETY: `term + index` and `term` stay below the segment's `depth`, and `panel` advances one row for each.
        // The caller guarantees those elements, that `depth` is positive, and that the tile's pixels can be stored.
        unsafe {
            for &Segment { rows, mut panel, depth } in tiles.segments {
                let rows = rows.map(|row| row.wrapping_offset(first));
                let unrolled = if unroll_factor > 1 { depth - depth % unroll_factor } else { 0 };
                for term in (0..unrolled).step_by(unroll_factor) {
                    // The prefetch must come first. Placed later, it makes the compiler load all the factors at once
                    // and spill the sums.
                    prefetch_far(ahead);
                    for index in 0..unroll_factor {
                        add_term(&mut chains[index % chain_count], &rows, term + index, panel);
                        panel = panel.wrapping_add(panel_stride);
                        // The fence prevents the same spills, by keeping each term's loads next to its own products.
                        compiler_fence(Ordering::SeqCst);
                    }
                    ahead = ahead.wrapping_byte_add(unroll_factor * step);
                }
                if unroll_factor == 1 {
                    std::hint::assert_unchecked(depth > 0);
                }
                for term in unrolled..depth {
                    prefetch_far(ahead);
                    add_term(&mut chains[0], &rows, term, panel);
                    (panel, ahead) = (panel.wrapping_add(panel_stride), ahead.wrapping_byte_add(step));
                }
            }
            let mut sums = chains[0];
            for chain in &chains[1..chain_count] {
                sums.as_flattened_mut()
                    .iter_mut()
                    .zip(chain.as_flattened())
                    .for_each(|(sum, &part)| *sum = *sum + part);
            }
            let tiles = std::hint::black_box(tiles);
            tiles.epilogue.store(sums, tiles.pixels.part(tile * ROWS, ROWS), tiles.channel, tiles.width);
        }
    }
}

/// The number of independent accumulators for each sum.
///
/// A tile with few sums would stall on the latency of the multiply-add, so its terms are spread over several
/// accumulators. That changes the rounding, so it is never done for three rows or more: a batch is cut into such tiles,
/// and equal rows of a batch should give equal bits.
const fn chain_count(rows: usize, vectors: usize) -> usize {
    match (rows, rows * vectors) {
        (1 | 2, 1 | 2) => 4,
        (1 | 2, 3 | 4) => 2,
        _ => 1,
    }
}

/// Adds one term to every sum of a tile.
///
/// # Safety
/// `panel` must be readable for `VECTORS` whole vectors, and element `term` of the first `ROWS` rows must be readable.
#[inline(always)]
unsafe fn add_term<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    rows: &[*const f32; TILE_ROWS],
    term: usize,
    panel: *const f32,
) {
    let mut weights = [V::zero(); VECTORS];
    // SAFETY: `vector < VECTORS` and `row < ROWS`, which are the bounds that the caller guarantees.
    unsafe {
        for (vector, weight) in weights.iter_mut().enumerate() {
            *weight = V::load(panel.add(vector * V::LANES));
        }
        unroll!(row < ROWS => {
            let factor = V::splat(*rows[row].add(term));
            for (sum, weight) in sums[row].iter_mut().zip(weights) {
                *sum = factor.mul_add(weight, *sum);
            }
        });
    }
}

/// Cuts `rows` into the fewest tiles, and returns the height and the number of the tallest. The others are one row
/// shorter. Heights are kept even because a very short tile cannot keep the arithmetic units busy.
#[inline(always)]
pub fn leading_tiles(rows: usize) -> (usize, usize) {
    let count = rows.div_ceil(TILE_ROWS);
    let height = (1..TILE_ROWS).find(|height| height * count >= rows).unwrap_or(TILE_ROWS);
    (height, rows - (height - 1) * count)
}

/// Rounds a width up to whole cache lines, to give the row stride of a packed panel or a block of sums.
pub fn padded(width: usize) -> usize {
    width.next_multiple_of(MAX_LANES)
}

/// Computes `output = left × panel`, or adds the product to the output if `accumulate` is set.
///
/// # Safety
/// All three matrices must have contiguous rows, and `depth` must be positive. `left` must be readable over
/// `[rows, depth]`, and `panel` over `[depth, width]` with the width rounded up to whole vectors. `output` must be
/// writable over `[rows, width]`, and no other thread may use it.
pub unsafe fn multiply_panel(
    simd: Simd,
    [left, panel, output]: [Matrix<f32>; 3],
    [rows, depth, width]: [usize; 3],
    accumulate: bool,
    prefetch: Prefetch,
) {
    let (pixels, epilogue) = (Pixels::without_residual(rows, output), Epilogue::NONE.for_block(!accumulate, true));
    // SAFETY: the caller guarantees `left` and `panel`. The pixels are the rows of its `output`, and this epilogue
    // reads no bias or residual.
    unsafe { multiply_rows(simd, [left, panel], depth, pixels, 0..width, &epilogue, prefetch) }
}

/// Computes `left × panel` into some channels of `pixels`, through an epilogue. The caller must run
/// [`Epilogue::finish`] afterwards.
///
/// # Safety
/// `left` and `panel` must be as [`multiply_panel`] requires, for `pixels.count` rows and `channels.len()` columns. The
/// pixels and channels must meet the requirements of [`Epilogue::store`].
#[inline]
pub unsafe fn multiply_rows(
    simd: Simd,
    [left, panel]: [Matrix<f32>; 2],
    depth: usize,
    pixels: Pixels,
    channels: Range<usize>,
    epilogue: &Epilogue,
    mut prefetch: Prefetch,
) {
    let (rows, mut done) = (pixels.count, 0);
    while done < rows {
        let (height, count) = leading_tiles(rows - done);
        let starts = std::array::from_fn(|row| left.at(done + row, 0).cast_const());
        let tiles = Tiles {
            height,
            count,
            segments: &[Segment { rows: starts, panel: panel.start, depth }],
            left_step: height as isize * left.row_stride,
            panel_stride: panel.row_stride as usize,
            pixels: pixels.part(done, height * count),
            channel: channels.start,
            width: channels.len(),
            epilogue,
            prefetch,
        };
        // SAFETY: these tiles cover rows `done..done + height * count`, which `leading_tiles` keeps within the rows
        // that the caller guarantees.
        unsafe { tiles.multiply(simd) };
        (done, prefetch) = (done + height * count, prefetch.after(count * depth));
    }
}
