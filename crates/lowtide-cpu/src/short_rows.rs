//! Softmax and normalisation of rows that are too short to fill vectors, such as each pixel's scores for a few classes.
//!
//! The operands are contiguous `[rows, len]` matrices. A group of `4 * LANES` rows is transposed onto the stack, so
//! that each row has one lane to itself. The passes then loop over the `len` columns without combining lanes, and the
//! result is transposed back.

use std::mem::MaybeUninit;

use lowtide_compile::RowOp;

use crate::buffers::Buffers;
use crate::copy::copy;
use crate::matrix::Matrix;
use crate::ranges::pieces;
use crate::simd::four::{self, Four};
use crate::simd::{Arithmetic, MAX_LANES, Simd, Vector, math};

/// The length of the longest row that is handled here, in vectors.
const MAX_VECTORS: usize = 3;

/// Whether rows of this length and number are faster to process transposed.
pub fn is_worthwhile(len: usize, rows: usize, simd: Simd) -> bool {
    len <= MAX_VECTORS * simd.lanes() && rows >= 4 * simd.lanes()
}

/// Applies `op` to each row. `len` must be one for which [`is_worthwhile`] holds.
///
/// # Safety
/// `source` must be readable, and `target` writable by this thread alone, for `rows * len` floats, and they must not
/// overlap. Any scale or bias of `op` must be a live buffer of at least `len` floats.
#[inline(always)]
pub unsafe fn transform<V: Vector>(
    simd: Simd,
    op: RowOp,
    buffers: &Buffers,
    [source, target]: [*mut f32; 2],
    [rows, len]: [usize; 2],
) {
    let mut storage = [const { MaybeUninit::uninit() }; MAX_VECTORS * MAX_LANES];
    storage[..len].fill(MaybeUninit::new(Four([V::zero(); 4])));
    // SAFETY: the line above initialised these `len` elements.
    let columns = unsafe { storage[..len].assume_init_mut() };
    for some in pieces(rows, 4 * V::LANES) {
        let [source, target] = [source, target].map(|start| Matrix::row_major(start, len).from(some.start, 0));
        let as_matrix = |columns: &mut [Four<V>]| Matrix::row_major(columns.as_mut_ptr().cast(), 4 * V::LANES);
        // SAFETY: `some` is within the rows that the caller guarantees, as are the scale and the bias. `columns` has
        // `len` entries of `4 * LANES` lanes, and `some` has no more rows than that.
        unsafe {
            copy(simd, source.transposed(), as_matrix(columns), [len, some.len()]);
            match op {
                RowOp::Softmax { log } => softmax(columns, log),
                RowOp::Normalize { epsilon, centered, scale, bias } => {
                    let [scale, bias] =
                        [scale, bias].map(|id| id.map(|id| std::slice::from_raw_parts(buffers.address(id), len)));
                    normalize(columns, epsilon, centered, scale, bias);
                }
            }
            copy(simd, as_matrix(columns).transposed(), target, [some.len(), len]);
        }
    }
}

#[inline(always)]
fn softmax<V: Arithmetic>(columns: &mut [V], log: bool) {
    let mut shift = columns[0];
    for &column in &columns[1..] {
        shift = shift.max(column);
    }
    // `others + ones` is the total without the first maximum's term. That term is 1, and including it would round the
    // small terms out of the logarithm.
    let (mut others, mut ones) = (V::zero(), V::splat(-1.0));
    for column in columns.iter_mut() {
        let difference = *column - shift;
        let (term, is_largest) = (math::exp(difference), difference.equal(V::zero()));
        (others, ones) = (V::select(is_largest, others, others + term), V::select(is_largest, ones + term, ones));
        *column = if log { difference } else { term };
    }
    let rest = others + ones;
    let total = if log { math::log1p(rest) } else { V::splat(1.0) / (V::splat(1.0) + rest) };
    for column in columns {
        *column = if log { *column - total } else { *column * total };
    }
}

#[inline(always)]
fn normalize<V: Vector>(
    columns: &mut [Four<V>],
    epsilon: f32,
    centered: bool,
    scale: Option<&[f32]>,
    bias: Option<&[f32]>,
) {
    let (count, mut squares) = (Four::splat(columns.len() as f32), Four::zero());
    let mut rest = Four::zero();
    if centered {
        // This is the corrected two-pass algorithm that `rows.rs` describes.
        let (origin, mut total) = (columns[0], Four::zero());
        for &column in columns.iter() {
            total = total + (column - origin);
        }
        let center = origin + total / count;
        for column in columns.iter_mut() {
            *column = *column - center;
            rest = rest + *column;
        }
        rest = rest / count;
    }
    for column in columns.iter_mut() {
        *column = *column - rest;
        squares = column.mul_add(*column, squares);
    }
    let variance = squares / count + Four::splat(epsilon);
    let factor = Four(four::each!(i => V::splat(1.0) / variance.0[i].sqrt()));
    for (index, column) in columns.iter_mut().enumerate() {
        *column = *column * factor;
        if let Some(scale) = scale {
            *column = *column * Four::splat(scale[index]);
        }
        if let Some(bias) = bias {
            *column = *column + Four::splat(bias[index]);
        }
    }
}
