//! The microkernel of every matrix product: a few rows times one panel of columns, summed in registers.
//!
//! Rows are read where they lie, one element at a time, so the left operand is never packed.

use std::ops::Range;
use std::ptr::null;
use std::sync::atomic::{Ordering, compiler_fence};

use crate::epilogue::{Epilogue, Pixels};
use crate::matrix::Matrix;

use crate::simd::{MAX_LANES, Simd, Vector, dispatch, inlined, prefetch_far, unroll};

/// With a panel of four vectors this fills 32 registers, and with a panel of two it fills 16.
pub const TILE_ROWS: usize = 6;

/// A run of terms that are consecutive in every row.
#[derive(Clone, Copy)]
pub struct Segment {
    pub rows: [*const f32; TILE_ROWS],
    /// The panel's row for the first term.
    pub panel: *const f32,
    /// Not zero.
    pub depth: usize,
}

/// Memory to fetch in the background, `step` bytes further for each term.
#[derive(Clone, Copy)]
pub struct Prefetch {
    pub start: *const f32,
    pub step: usize,
}

impl Prefetch {
    pub const NONE: Self = Self { start: null(), step: 0 };

    /// Covers `bytes` in the time of so many terms, if a pair of lines for each term can.
    pub fn over(start: *const f32, bytes: usize, terms: usize) -> Self {
        Self { start, step: bytes.div_ceil(terms).min(2 * MAX_LANES * size_of::<f32>()) }
    }

    pub fn after(self, terms: usize) -> Self {
        Self { start: self.start.wrapping_byte_add(terms * self.step), ..self }
    }
}

/// Tiles of one height that follow each other at even distances.
pub struct Tiles<'a> {
    pub height: usize,
    pub count: usize,
    /// The first tile's. Each later tile's rows are `left_step` elements further on.
    pub segments: &'a [Segment],
    pub left_step: isize,
    /// Between a panel's rows, which can be read in whole vectors.
    pub panel_stride: usize,
    pub pixels: Pixels,
    /// The output's first column, and their number, which is one panel at most.
    pub channel: usize,
    pub width: usize,
    pub epilogue: &'a Epilogue,
    pub prefetch: Prefetch,
}

impl Tiles<'_> {
    /// [`Epilogue::finish`] must follow.
    ///
    /// # Safety
    /// All that the tiles describe is accessible, and no other thread uses their output.
    #[inline(never)]
    pub unsafe fn multiply(&self, simd: Simd) {
        // SAFETY: the caller's promise.
        unsafe { dispatch!(simd, choose_size(self)) }
    }
}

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
                // SAFETY: the caller's promise.
                $($rows => V::enable(inlined!(|| unsafe { multiply::<V, $rows, $vectors>(tiles) })),)*
                _ => unreachable!("a tile has too many rows"),
            }
        };
    }
    sizes!(1 2 3 4)
}

#[inline(always)]
unsafe fn multiply<V: Vector, const ROWS: usize, const VECTORS: usize>(tiles: &Tiles) {
    let Prefetch { start: mut ahead, step } = tiles.prefetch;
    if ahead.is_null() {
        ahead = std::ptr::from_ref(tiles).cast();
    }
    // The terms in a turn of the loop. A narrow tile's term is too little work to hide the loop's own instructions.
    let unroll_factor = const {
        if chain_count(ROWS, VECTORS) > 1 || (ROWS + 1 >= TILE_ROWS && V::LANES * VECTORS <= 32) { 4 } else { 1 }
    };
    let chain_count = const { chain_count(ROWS, VECTORS) };
    for tile in 0..tiles.count {
        // Reloading these for each tile is cheaper than the many addresses that the compiler would keep up instead.
        let tiles = std::hint::black_box(tiles);
        tiles.epilogue.prefetch::<ROWS>(tiles.pixels.part(tile * ROWS, ROWS), tiles.channel, VECTORS * V::LANES);
        let mut chains = [[[V::zero(); VECTORS]; ROWS]; 4];
        let (first, panel_stride) = (tile as isize * tiles.left_step, tiles.panel_stride);
        // SAFETY: the caller's promise.
        unsafe {
            for &Segment { rows, mut panel, depth } in tiles.segments {
                let rows = rows.map(|row| row.wrapping_offset(first));
                let unrolled = if unroll_factor > 1 { depth - depth % unroll_factor } else { 0 };
                for term in (0..unrolled).step_by(unroll_factor) {
                    // Anywhere later, it makes the compiler hold all the factors at once, and spill sums.
                    prefetch_far(ahead);
                    for index in 0..unroll_factor {
                        add_term(&mut chains[index % chain_count], &rows, term + index, panel);
                        panel = panel.wrapping_add(panel_stride);
                        // As with the prefetch: it keeps each term's loads beside its own products.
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

/// A few sums would each wait for their own last multiply-add, so they are split by term. Tiles of three rows or more
/// never are: a batch is cut into those, and equal rows of it should give equal bits.
const fn chain_count(rows: usize, vectors: usize) -> usize {
    match (rows, rows * vectors) {
        (1 | 2, 1 | 2) => 4,
        (1 | 2, 3 | 4) => 2,
        _ => 1,
    }
}

#[inline(always)]
unsafe fn add_term<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    rows: &[*const f32; TILE_ROWS],
    term: usize,
    panel: *const f32,
) {
    let mut weights = [V::zero(); VECTORS];
    // SAFETY: the caller's promise.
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

/// The height of the first tile for some rows, and how many tiles have it. The rest are lower by one: a tile that is
/// much lower could not keep the arithmetic units busy.
#[inline(always)]
pub fn leading_tiles(rows: usize) -> (usize, usize) {
    let count = rows.div_ceil(TILE_ROWS);
    let height = (1..TILE_ROWS).find(|height| height * count >= rows).unwrap_or(TILE_ROWS);
    (height, rows - (height - 1) * count)
}

/// The stride for a packed panel or a block of sums of this width: whole cache lines.
pub fn padded(width: usize) -> usize {
    width.next_multiple_of(MAX_LANES)
}

/// `output = left × panel`, or `+=` if `accumulate`. The extent is rows, depth and width.
///
/// # Safety
/// As [`Tiles::multiply`]. All three matrices have a column stride of 1.
pub unsafe fn multiply_panel(
    simd: Simd,
    [left, panel, output]: [Matrix<f32>; 3],
    [rows, depth, width]: [usize; 3],
    accumulate: bool,
    prefetch: Prefetch,
) {
    let (pixels, epilogue) = (Pixels::without_residual(rows, output), Epilogue::NONE.for_block(!accumulate, true));
    // SAFETY: the caller's promise.
    unsafe { multiply_rows(simd, [left, panel], depth, pixels, 0..width, &epilogue, prefetch) }
}

/// The same into some channels of `pixels`, through an epilogue. [`Epilogue::finish`] must follow.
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
        // SAFETY: the caller's promise.
        unsafe { tiles.multiply(simd) };
        (done, prefetch) = (done + height * count, prefetch.after(count * depth));
    }
}
