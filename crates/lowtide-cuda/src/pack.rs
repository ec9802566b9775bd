//! Packs a convolution's filter into the layout that its kernel reads. A tap is one position in the filter's window.
//!
//! ```text
//! as stored   [output channels, input channels, taps]
//! products    [output channels, taps, input channels]    in f32 or f16, each row padded to whole 16-byte chunks
//! depthwise   [channels / 32, taps, 32]                  in f32, padded to a multiple of 32 channels
//! ```
//!
//! Weights are not rounded to tf32 here. The kernels do that as they use them, because some input shapes apply the same
//! filter in plain f32.

use lowtide_compile::{FilterShape, Precision, ReadRows, WriteBytes};
use lowtide_error::Result;
use lowtide_ir::{DType, f16};

/// The bytes that one `cp.async` instruction copies.
pub const CHUNK_BYTES: usize = 16;
/// The channels that are interleaved in a depthwise filter, as in `depthwise.cu`.
const DEPTHWISE_BLOCK: usize = 32;
/// Rows are read in batches of about this size, so that packing adds little to the peak of memory.
const BATCH_BYTES: usize = 256 << 10;

/// The element type in which the factors of a product are stored.
pub fn factor_type(precision: Precision) -> DType {
    if precision == Precision::F16 { DType::F16 } else { DType::F32 }
}

/// Whether the filter runs on `depthwise.cu`: each group has one input channel, and too few output channels for tensor
/// cores to pay off.
pub fn is_depthwise(shape: &FilterShape) -> bool {
    shape.inputs == 1 && shape.groups > 1 && shape.outputs < 16
}

/// The elements from one packed row of a product's filter to the next.
pub fn row_pitch(shape: &FilterShape, precision: Precision) -> usize {
    shape.row_len().next_multiple_of(CHUNK_BYTES / factor_type(precision).size())
}

/// The number of bytes that [`pack`] writes.
pub fn packed_bytes(shape: &FilterShape, precision: Precision) -> usize {
    if is_depthwise(shape) {
        shape.rows().next_multiple_of(DEPTHWISE_BLOCK) * shape.row_len() * size_of::<f32>()
    } else {
        shape.rows() * row_pitch(shape, precision) * factor_type(precision).size()
    }
}

/// Reads the filter's rows in order, and writes them packed.
pub fn pack(shape: &FilterShape, precision: Precision, read: &mut ReadRows, write: &mut WriteBytes) -> Result<()> {
    let unit = if is_depthwise(shape) { DEPTHWISE_BLOCK } else { 1 };
    let batch = (BATCH_BYTES / (shape.row_len() * size_of::<f32>())).max(1).next_multiple_of(unit);
    for first in (0..shape.rows()).step_by(batch) {
        let rows = read(first..shape.rows().min(first + batch))?;
        let (rows, pitch) = (rows.as_slice::<f32>(), row_pitch(shape, precision));
        match precision {
            _ if is_depthwise(shape) => write(bytemuck::cast_slice(&interleave(rows, shape.row_len()))),
            Precision::F16 => write(bytemuck::cast_slice(&taps_first(rows, shape, pitch, f16::from_f32))),
            _ => write(bytemuck::cast_slice(&taps_first(rows, shape, pitch, |weight| weight))),
        }?;
    }
    Ok(())
}

/// Turns `[channels, taps]` into `[channels / 32, taps, 32]`.
fn interleave(rows: &[f32], taps: usize) -> Vec<f32> {
    let mut packed = vec![0.0; rows.len().next_multiple_of(DEPTHWISE_BLOCK * taps)];
    for (channel, row) in rows.chunks(taps).enumerate() {
        let first = channel / DEPTHWISE_BLOCK * DEPTHWISE_BLOCK * taps + channel % DEPTHWISE_BLOCK;
        packed[first..].iter_mut().step_by(DEPTHWISE_BLOCK).zip(row).for_each(|(place, &weight)| *place = weight);
    }
    packed
}

/// Turns each row from `[inputs, taps]` into `[taps, inputs]`, and pads it to `pitch` elements.
fn taps_first<T: Copy + Default>(rows: &[f32], shape: &FilterShape, pitch: usize, round: impl Fn(f32) -> T) -> Vec<T> {
    let taps = shape.height * shape.width;
    let mut packed = vec![T::default(); rows.len() / shape.row_len() * pitch];
    for (row, packed) in rows.chunks(shape.row_len()).zip(packed.chunks_mut(pitch)) {
        for (tap, packed) in packed.chunks_mut(shape.inputs).take(taps).enumerate() {
            packed.iter_mut().zip(row.chunks_exact(taps)).for_each(|(place, input)| *place = round(input[tap]));
        }
    }
    packed
}
