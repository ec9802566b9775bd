//! Copies and converts strided matrices. It packs the operands of matrix products, and does the loads and stores of
//! elementwise kernels.
//!
//! The loop order follows the strides. Contiguous rows are copied a vector at a time. A source that is contiguous down
//! its columns is transposed in registers, in squares of `LANES` by `LANES`. Anything else moves one element at a time.

use crate::matrix::Matrix;
use crate::simd::loops::map;
use crate::simd::{MAX_LANES, Simd, Vector, dispatch, unroll};

/// Writes `image` of each element of `source` to the same position in `target`.
///
/// # Safety
/// `source` must be readable and `target` writable over `extent`, which is `[rows, columns]`. They may be the same
/// matrix, but must not overlap in any other way.
#[inline(always)]
pub unsafe fn convert<T: Copy, U>(source: Matrix<T>, target: Matrix<U>, extent: [usize; 2], image: impl Fn(T) -> U) {
    let (source, target, [rows, columns]) = match extent {
        [rows, columns] if source.is_dense(extent) && target.is_dense(extent) => {
            (Matrix::row_major(source.start, 0), Matrix::row_major(target.start, 0), [1, rows * columns])
        }
        [rows, columns] if columns < rows.min(8) => (source.transposed(), target.transposed(), [columns, rows]),
        _ => (source, target, extent),
    };
    for row in 0..rows {
        // SAFETY: the loops visit each position of the caller's extent once. Flattening or transposing both matrices,
        // above, changes only the order.
        unsafe {
            if source.column_stride == 1 && target.column_stride == 1 {
                let (from, to) = (source.at(row, 0), target.at(row, 0));
                (0..columns).for_each(|column| *to.add(column) = image(*from.add(column)));
            } else {
                (0..columns).for_each(|column| *target.at(row, column) = image(*source.at(row, column)));
            }
        }
    }
}

/// Copies a matrix whose elements have `size` bytes, which is 1, 2, 4 or 8.
///
/// # Safety
/// Over `extent`, `source` must be readable and `target` writable as aligned elements of that size. They must not
/// overlap.
pub unsafe fn copy_elements(simd: Simd, size: usize, source: Matrix<u8>, target: Matrix<u8>, extent: [usize; 2]) {
    // SAFETY: each arm casts to a type of `size` bytes, for which the caller guarantees both matrices.
    unsafe {
        match size {
            1 => convert(source, target, extent, |bits| bits),
            2 => convert(source.cast::<u16>(), target.cast(), extent, |bits| bits),
            4 => copy(simd, source.cast(), target.cast(), extent),
            _ => convert(source.cast::<u64>(), target.cast(), extent, |bits| bits),
        }
    }
}

/// Copies a matrix of f32. It preserves every bit, so it serves for any type of four bytes.
///
/// # Safety
/// `source` must be readable and `target` writable over `extent`, and they must not overlap.
pub unsafe fn copy(simd: Simd, source: Matrix<f32>, target: Matrix<f32>, extent: [usize; 2]) {
    let [rows, columns] = extent;
    // SAFETY: the caller guarantees both matrices over `extent`, and each pattern checks the strides that its function
    // needs.
    unsafe {
        match (source.row_stride, source.column_stride, target.column_stride) {
            (_, 0 | 1, 1) if columns > 1 => dispatch!(simd, copy_rows(source, target, extent)),
            (1, _, 1) if rows > 2 && columns > 3 => dispatch!(simd, transpose(source, target, extent)),
            _ => convert(source, target, extent, |bits| bits),
        }
    }
}

/// Copies or broadcasts each row with vector stores.
///
/// # Safety
/// The requirements of [`copy`] apply. The column stride must be 1 in the target, and 0 or 1 in the source.
#[inline(always)]
unsafe fn copy_rows<V: Vector>(source: Matrix<f32>, target: Matrix<f32>, [rows, columns]: [usize; 2]) {
    for row in 0..rows {
        // SAFETY: `row < rows`, and the caller guarantees `columns` contiguous floats in each row, or one in a
        // broadcast row.
        unsafe {
            if source.column_stride == 0 {
                let value = V::splat(*source.at(row, 0));
                map!(V, [] = [], target.at(row, 0), columns => value);
            } else {
                map!(V, [x] = [source.at(row, 0)], target.at(row, 0), columns => x);
            }
        }
    }
}

/// Copies from a column-major matrix to a row-major one.
///
/// # Safety
/// The requirements of [`copy`] apply. The source's row stride and the target's column stride must be 1.
#[inline(always)]
unsafe fn transpose<V: Vector>(source: Matrix<f32>, target: Matrix<f32>, [rows, columns]: [usize; 2]) {
    for column in (0..columns).step_by(V::LANES) {
        for row in (0..rows).step_by(V::LANES) {
            let (height, width) = (rows - row, columns - column);
            // SAFETY: `height` and `width` cut the square off at the edges of the extent that the caller guarantees.
            unsafe {
                let square = load_transposed::<V>(source.at(row, column), source.column_stride, width, height);
                unroll!(long line < MAX_LANES => {
                    if line < V::LANES && line < height {
                        square[line].store_some(target.at(row + line, column), width);
                    }
                });
            }
        }
    }
}

/// Loads a square of floats and transposes it, so that vector `i` holds element `i` of every line. Missing elements are
/// zero.
///
/// # Safety
/// There must be `min(lines, LANES)` lines, `stride` floats apart, each readable for `min(len, LANES)` floats.
#[inline(always)]
pub unsafe fn load_transposed<V: Vector>(start: *const f32, stride: isize, lines: usize, len: usize) -> [V; MAX_LANES] {
    let mut square = [V::zero(); MAX_LANES];
    unroll!(long line < MAX_LANES => {
        if line < V::LANES && line < lines {
            // SAFETY: `line` is below both `LANES` and `lines`, so it is one of the lines that the caller guarantees.
            square[line] = unsafe { V::load_some(start.offset(line as isize * stride), len) };
        }
    });
    // This is a perfect shuffle. Each round moves one bit of the line's index into the lane's index.
    unroll!(round < 4 => {
        if 1 << round < V::LANES {
            let before = square;
            unroll!(pair < MAX_LANES / 2 => {
                if pair < V::LANES / 2 {
                    [square[2 * pair], square[2 * pair + 1]] = before[pair].zip(before[pair + V::LANES / 2]);
                }
            });
        }
    });
    square
}
