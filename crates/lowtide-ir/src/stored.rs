//! Reads a strided view of a file's elements into a dense array, buffering only a small part of the file at a time.
//!
//! A contiguous view is one read. A transposed view is read in blocks of columns, and any other view is divided until
//! its parts are small.

use lowtide_error::Result;

use crate::array::Array;
use crate::layout::Layout;
use crate::op::Span;
use crate::storage::Storage;
use crate::types::{DType, TensorType};

/// The most of a file that is buffered at a time while a view is gathered from it.
const WINDOW_BYTES: usize = 256 << 10;

/// Runs of at least this many consecutive elements are read individually if they lie far apart.
pub(crate) const MIN_RUN: usize = 16;

/// The number of columns that are transposed together. In f32 they fill one cache line of the target.
const COLUMNS: usize = 16;

/// Reads the elements of type `dtype` that `layout` selects in `storage`.
pub(crate) fn read_stored(storage: &Storage, dtype: DType, layout: &Layout) -> Result<Array> {
    let mut array = Array::zeros(TensorType { dtype, shape: layout.shape.clone() });
    if layout.elements() == 0 {
        return Ok(array);
    }
    if layout.is_contiguous() {
        storage.read_at(layout.offset as u64 * dtype.size() as u64, array.bytes_mut())?;
        return Ok(array);
    }
    match (layout.strides[0], layout.shape[0], dtype.size()) {
        (1, 8.., 2) => read_columns::<u16>(storage, layout, bytemuck::cast_slice_mut(array.bytes_mut()))?,
        (1, 8.., 4) => read_columns::<u32>(storage, layout, bytemuck::cast_slice_mut(array.bytes_mut()))?,
        _ => gather(storage, layout, &mut array, &Layout::contiguous(&layout.shape))?,
    }
    Ok(array)
}

/// Reads a view whose first axis is the file's innermost one, by a blocked transpose. TensorFlow's filters and the
/// weights of ONNX's `MatMul` are stored this way.
fn read_columns<T: bytemuck::Pod>(storage: &Storage, layout: &Layout, target: &mut [T]) -> Result<()> {
    let (rows, row_len) = (layout.shape[0], target.len() / layout.shape[0]);
    // The padding keeps columns whose length is a power of two from mapping to the same cache sets.
    let pitch = rows + COLUMNS;
    let mut buffer = vec![T::zeroed(); pitch * COLUMNS.min(row_len)];
    let mut starts = layout.sliced(0, Span::new(0, 1)).positions();
    for first in (0..row_len).step_by(COLUMNS) {
        let count = COLUMNS.min(row_len - first);
        for (column, start) in buffer.chunks_mut(pitch).zip(starts.by_ref().take(count)) {
            storage.read_at((start * size_of::<T>()) as u64, bytemuck::cast_slice_mut(&mut column[..rows]))?;
        }
        if count == COLUMNS {
            // With a constant length, this loop is unrolled and needs no bounds checks.
            let columns: [&[T]; COLUMNS] = std::array::from_fn(|column| &buffer[column * pitch..][..rows]);
            for (row, line) in (0..rows).zip(target.chunks_mut(row_len)) {
                line[first..][..COLUMNS].iter_mut().zip(&columns).for_each(|(element, column)| *element = column[row]);
            }
        } else {
            for (row, line) in target.chunks_mut(row_len).enumerate() {
                line[first..].iter_mut().zip(buffer.chunks(pitch)).for_each(|(element, column)| *element = column[row]);
            }
        }
    }
    Ok(())
}

/// Halves the view along its longest stride until each part, including its gaps, is small enough to read whole.
fn gather(storage: &Storage, from: &Layout, target: &mut Array, to: &Layout) -> Result<()> {
    let (dtype, extent) = (target.dtype(), from.extent());
    let run = from.shape[from.rank() - 1];
    if from.strides[from.rank() - 1] == 1
        && to.strides[to.rank() - 1] == 1
        && run >= MIN_RUN
        && extent.len() > 8 * from.elements()
    {
        // The view is a few columns of a wide matrix, so reading its whole extent would read mostly gaps.
        let starts = |layout: &Layout| layout.sliced(layout.rank() - 1, Span::new(0, 1)).positions();
        let (size, bytes) = (dtype.size(), target.bytes_mut());
        return starts(from)
            .zip(starts(to))
            .try_for_each(|(from, to)| storage.read_at((from * size) as u64, &mut bytes[to * size..][..run * size]));
    }
    let longest = (0..from.rank()).filter(|&axis| from.shape[axis] > 1).max_by_key(|&axis| from.strides[axis].abs());
    if let Some(axis) = longest.filter(|_| extent.len() * dtype.size() > WINDOW_BYTES) {
        let half = from.shape[axis] / 2;
        return [Span::new(0, half), Span::new(half, from.shape[axis] - half)]
            .into_iter()
            .try_for_each(|span| gather(storage, &from.sliced(axis, span), target, &to.sliced(axis, span)));
    }
    let mut window = Array::zeros(TensorType { dtype, shape: vec![extent.len()] });
    storage.read_at(extent.start as u64 * dtype.size() as u64, window.bytes_mut())?;
    target.copy_from(to, &window, &Layout { offset: from.offset - extent.start, ..from.clone() });
    Ok(())
}
