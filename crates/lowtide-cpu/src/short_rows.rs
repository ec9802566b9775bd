//! Softmax and normalisation of rows that are too short to fill vectors, such as each pixel's scores for a few classes.
//!
//! Some rows are transposed, so that each has a lane to itself and nothing is combined across lanes.

use std::mem::MaybeUninit;

use lowtide_compile::RowOp;

use crate::buffers::Buffers;
use crate::copy::copy;
use crate::matrix::Matrix;
use crate::ranges::pieces;
use crate::simd::four::{self, Four};
use crate::simd::{Arithmetic, MAX_LANES, Simd, Vector, math};

/// The longest row, in vectors.
const MAX_VECTORS: usize = 3;

/// Whether rows of this length go faster so.
pub fn is_worthwhile(len: usize, rows: usize, simd: Simd) -> bool {
    len <= MAX_VECTORS * simd.lanes() && rows >= 4 * simd.lanes()
}

/// # Safety
/// Both hold `rows` rows of `len` elements, which [`is_worthwhile`], and no other thread uses the target's.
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
    // SAFETY: these were just written.
    let columns = unsafe { storage[..len].assume_init_mut() };
    for some in pieces(rows, 4 * V::LANES) {
        let [source, target] = [source, target].map(|start| Matrix::row_major(start, len).from(some.start, 0));
        let as_matrix = |columns: &mut [Four<V>]| Matrix::row_major(columns.as_mut_ptr().cast(), 4 * V::LANES);
        // SAFETY: the caller's promise; the columns have a lane for each of these rows.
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
    // The total less the term of the first largest, which is 1 and would round the others out of a logarithm.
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
        // The two passes of `rows.rs`.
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
