//! Builds the bytes of a kernel's `Args` structure, field by field and with C's alignment.
//!
//! The calls must follow the order of the fields in the kernel's file. As a guard, the total size is passed to the
//! kernel as `ARGS_BYTES`, and the kernel fails to compile if its structure has another.

use lowtide_compile::{BufferId, Fault, Operand};
use lowtide_error::{Result, ensure};
use lowtide_ir::WindowAxis;
use lowtide_nvidia::Source;
use lowtide_nvidia::driver::EncodedTensorMap;

use super::{Grid, Launch};
use crate::tensor_map::TensorMap;

/// The largest count that a kernel takes. Counts are signed 32-bit numbers on the GPU, and the last block or window may
/// reach somewhat past one, so this leaves a margin.
const MAX_COUNT: usize = (1 << 31) - (1 << 26);

/// The alignment of `TensorMap` in `hopper.cuh`.
const TENSOR_MAP_ALIGNMENT: usize = 64;

/// A fault's code is `1 + step * FAULTS.len() + index`, with the index from this list. Zero means no fault.
const FAULTS: [Fault; 3] = [Fault::IndexOutOfRange, Fault::DivisionByZero, Fault::FailedCheck];

/// Decodes the lane's fault word into a step and a fault, if a kernel wrote one.
pub fn decode_fault(code: u64) -> Option<(usize, Fault)> {
    let code = code.checked_sub(1)? as usize;
    Some((code / FAULTS.len(), FAULTS[code % FAULTS.len()]))
}

/// An address that is not known until a lane prepares the plan.
#[derive(Clone, Copy, Debug)]
pub enum Pointer {
    /// The address `offset` bytes into one of the plan's buffers.
    Buffer { id: BufferId, offset: isize },
    /// The address of the lane's fault word.
    FaultWord,
}

/// A kernel's arguments while they are being built.
#[derive(Default)]
pub struct Args {
    bytes: Vec<u8>,
    pointers: Vec<(usize, Pointer)>,
    tensor_maps: Vec<(usize, TensorMap)>,
    largest_count: usize,
}

impl Args {
    fn push<const N: usize>(&mut self, bytes: [u8; N]) -> &mut Self {
        self.bytes.resize(self.bytes.len().next_multiple_of(N), 0);
        self.bytes.extend(bytes);
        self
    }

    fn pointer(&mut self, pointer: Option<Pointer>) -> &mut Self {
        self.push([0; 8]);
        self.pointers.extend(pointer.map(|pointer| (self.bytes.len() - 8, pointer)));
        self
    }

    /// Adds a pointer to the start of a buffer, or null.
    pub fn buffer(&mut self, id: impl Into<Option<BufferId>>) -> &mut Self {
        self.pointer(id.into().map(|id| Pointer::Buffer { id, offset: 0 }))
    }

    /// Adds a pointer to an operand's first element, or null.
    pub fn operand<'a>(&mut self, operand: impl Into<Option<&'a Operand>>) -> &mut Self {
        let first =
            |it: &Operand| Pointer::Buffer { id: it.buffer, offset: it.layout.offset * it.dtype.size() as isize };
        self.pointer(operand.into().map(first))
    }

    /// Adds a pointer to an operand of four axes, or null, and then its `PixelStrides`.
    pub fn strided<'a>(&mut self, operand: impl Into<Option<&'a Operand>>) -> &mut Self {
        let operand = operand.into();
        self.operand(operand).longs([0, 1, 2].map(|axis| operand.map_or(0, |operand| operand.layout.strides[axis])))
    }

    /// Adds a tensor map of an operand whose address never changes, or else an unused one. Maps must be the first
    /// fields, so that they are aligned.
    pub fn tensor_map(&mut self, described: Option<(&Operand, TensorMap)>) -> &mut Self {
        let (position, (operand, map)) = (self.bytes.len(), described.unzip());
        self.operand(operand).bytes.resize(position + size_of::<EncodedTensorMap>(), 0);
        self.tensor_maps.extend(map.map(|map| (position, map)));
        self
    }

    /// Adds a `Fault`, with which the kernel can report `fault` in this step.
    pub fn fault(&mut self, step: usize, fault: Fault) -> &mut Self {
        let kind = FAULTS.iter().take_while(|&&other| other != fault).count();
        self.pointer(Some(Pointer::FaultWord)).longs([(1 + step * FAULTS.len() + kind) as isize])
    }

    /// Adds fields of type `i64`.
    pub fn longs(&mut self, values: impl IntoIterator<Item = isize>) -> &mut Self {
        values.into_iter().fold(self, |args, value| args.push((value as i64).to_le_bytes()))
    }

    /// Adds fields of type `int` or `u32`. [`Args::launch`] fails if one is too large.
    pub fn counts(&mut self, values: impl IntoIterator<Item = usize>) -> &mut Self {
        values.into_iter().fold(self, |args, value| args.indexing(value).push((value as u32).to_le_bytes()))
    }

    /// Notes a count that is not a field, but that the kernel computes in 32 bits, so that it is checked too.
    pub fn indexing(&mut self, count: usize) -> &mut Self {
        self.largest_count = self.largest_count.max(count);
        self
    }

    pub fn float(&mut self, value: f32) -> &mut Self {
        self.push(value.to_le_bytes())
    }

    /// Adds a `Divisor` for each size.
    pub fn divisors(&mut self, sizes: impl IntoIterator<Item = usize>) -> &mut Self {
        sizes.into_iter().fold(self, |args, size| {
            let (magic, shift) = reciprocal(size.clamp(1, MAX_COUNT) as u32);
            args.counts([size]).push(magic.to_le_bytes()).push(shift.to_le_bytes())
        })
    }

    /// Adds two `WindowAxis` structures, vertical and horizontal, for a window over an input `[N, H, W, C]`.
    pub fn window(&mut self, window: &[WindowAxis; 2], input: &Operand) -> &mut Self {
        window.iter().zip(&input.layout.shape[1..]).fold(self, |args, (axis, &extent)| {
            args.indexing(extent + axis.padding[0] + axis.padding[1] + axis.reach());
            args.counts([extent, axis.size, axis.stride, axis.dilation]).counts(axis.padding)
        })
    }

    /// Finishes the arguments. Fails if any count is too large for the GPU's 32-bit indices.
    pub fn launch(&mut self, source: Source, grid: Grid) -> Result<Launch> {
        let Self { mut bytes, pointers, tensor_maps, largest_count } = std::mem::take(self);
        let largest = largest_count.max(grid.blocks);
        ensure!(
            largest <= MAX_COUNT,
            Unsupported,
            "it has {largest} pieces of work, and a GPU kernel takes {MAX_COUNT} at most. Use a smaller batch"
        );
        bytes.resize(bytes.len().next_multiple_of(if tensor_maps.is_empty() { 8 } else { TENSOR_MAP_ALIGNMENT }), 0);
        Ok(Launch {
            source: source.with("ARGS_BYTES", bytes.len()),
            grid,
            arguments: bytes,
            pointers,
            tensor_maps,
            waits: true,
        })
    }
}

/// Gives `magic` and `shift` such that `n / divisor` is `((n * magic >> 32) + n) >> shift` for every `n` below 2^31
/// (Granlund and Montgomery, 1994).
fn reciprocal(divisor: u32) -> (u32, u32) {
    let (shift, divisor) = (divisor.next_power_of_two().ilog2(), u64::from(divisor));
    (((((1 << shift) - divisor) << 32) / divisor + 1) as u32, shift)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::KERNELS;

    #[test]
    fn reciprocals_divide_exactly() {
        for divisor in (1..300).chain([65_535, 65_537, 1 << 30, MAX_COUNT as u32]) {
            let (magic, shift) = reciprocal(divisor);
            let last_multiple = i32::MAX as u32 / divisor * divisor;
            for n in [0, 1, divisor - 1, divisor, last_multiple - 1, last_multiple, i32::MAX as u32] {
                let high = ((u64::from(n) * u64::from(magic)) >> 32) as u32;
                assert_eq!((high + n) >> shift, n / divisor, "{n} / {divisor}");
            }
        }
    }

    #[test]
    fn counts_that_would_overflow_on_the_gpu_are_refused() {
        let launch = |count| Args::default().divisors([count]).launch(KERNELS.source("map.cu"), Grid::flat(1, 256));
        assert!(launch(MAX_COUNT).is_ok());
        assert_eq!(launch(1 << 32).unwrap_err().kind(), lowtide_error::ErrorKind::Unsupported);
    }
}
