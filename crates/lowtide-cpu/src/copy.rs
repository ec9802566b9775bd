//! Copies between strided matrices: the packing of operands, and the loads and stores of elementwise code.

use crate::matrix::Matrix;
use crate::simd::loops::map;
use crate::simd::{MAX_LANES, Simd, Vector, dispatch, unroll};

/// Writes the image of each element of `source` to `target`.
///
/// # Safety
/// Here and below, both matrices are accessible over `extent` (rows, then columns), and they do not overlap,
/// though here they may be the same.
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
        // SAFETY: the caller's promise.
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

/// Moves elements of `size` bytes.
pub unsafe fn copy_elements(simd: Simd, size: usize, source: Matrix<u8>, target: Matrix<u8>, extent: [usize; 2]) {
    // SAFETY: the caller's promise.
    unsafe {
        match size {
            1 => convert(source, target, extent, |bits| bits),
            2 => convert(source.cast::<u16>(), target.cast(), extent, |bits| bits),
            4 => copy(simd, source.cast(), target.cast(), extent),
            _ => convert(source.cast::<u64>(), target.cast(), extent, |bits| bits),
        }
    }
}

/// Keeps every bit, so it serves all types of four bytes.
pub unsafe fn copy(simd: Simd, source: Matrix<f32>, target: Matrix<f32>, extent: [usize; 2]) {
    let [rows, columns] = extent;
    // SAFETY: the caller's promise.
    unsafe {
        match (source.row_stride, source.column_stride, target.column_stride) {
            (_, 0 | 1, 1) if columns > 1 => dispatch!(simd, copy_rows(source, target, extent)),
            (1, _, 1) if rows > 2 && columns > 3 => dispatch!(simd, transpose(source, target, extent)),
            _ => convert(source, target, extent, |bits| bits),
        }
    }
}

#[inline(always)]
unsafe fn copy_rows<V: Vector>(source: Matrix<f32>, target: Matrix<f32>, [rows, columns]: [usize; 2]) {
    for row in 0..rows {
        // SAFETY: the caller's promise.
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

#[inline(always)]
unsafe fn transpose<V: Vector>(source: Matrix<f32>, target: Matrix<f32>, [rows, columns]: [usize; 2]) {
    for column in (0..columns).step_by(V::LANES) {
        for row in (0..rows).step_by(V::LANES) {
            let (height, width) = (rows - row, columns - column);
            // SAFETY: the caller's promise; the square is cut to the extent.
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

/// Loads a square of `lines` runs of `len` elements, each `LANES` at most. Vector `i` gets element `i` of every run.
#[inline(always)]
pub unsafe fn load_transposed<V: Vector>(start: *const f32, stride: isize, lines: usize, len: usize) -> [V; MAX_LANES] {
    let mut square = [V::zero(); MAX_LANES];
    unroll!(long line < MAX_LANES => {
        if line < V::LANES && line < lines {
            // SAFETY: the caller's promise.
            square[line] = unsafe { V::load_some(start.offset(line as isize * stride), len) };
        }
    });
    // Each round of zips moves one bit of the line's index into the lane's.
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
