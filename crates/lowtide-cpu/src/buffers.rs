//! Turns the operands of a plan into addresses.
//!
//! A job stores a [`View`] of each operand, which names its buffer without pointing to it. The address is looked up in
//! each call, because lanes have different arenas and the caller's tensors move. Nothing here dereferences a pointer.

use lowtide_compile::{BufferId, Call, Operand, Place, Plan};

use crate::matrix::Matrix;

/// An operand whose rank is known at compile time. Strides count elements.
#[derive(Clone, Copy, Debug)]
pub struct View<const RANK: usize> {
    buffer: BufferId,
    offset_bytes: isize,
    pub shape: [usize; RANK],
    pub strides: [isize; RANK],
}

impl<const RANK: usize> View<RANK> {
    /// Takes the first `RANK` axes of the operand.
    pub fn new(operand: &Operand) -> Self {
        let layout = &operand.layout;
        Self {
            buffer: operand.buffer,
            offset_bytes: layout.offset * operand.dtype.size() as isize,
            shape: std::array::from_fn(|axis| layout.shape[axis]),
            strides: std::array::from_fn(|axis| layout.strides[axis]),
        }
    }

    /// The address of the element of type `T` with these leading indices, and zero for the other indices.
    #[inline(always)]
    pub fn at<T, const N: usize>(&self, buffers: &Buffers, index: [usize; N]) -> *mut T {
        let first = buffers.address::<T>(self.buffer).wrapping_byte_offset(self.offset_bytes);
        first.wrapping_offset((0..N).map(|axis| index[axis] as isize * self.strides[axis]).sum())
    }

    /// The address of the first element.
    #[inline(always)]
    pub fn start<T>(&self, buffers: &Buffers) -> *mut T {
        self.at(buffers, [])
    }
}

impl View<4> {
    /// The matrix formed by the last two axes, at the given indices of the first two.
    pub fn matrix(&self, buffers: &Buffers, index: [usize; 2]) -> Matrix<f32> {
        let column_stride = if self.shape[3] == 1 { 1 } else { self.strides[3] };
        Matrix::new(self.at(buffers, index), self.strides[2], column_stride)
    }
}

/// The addresses of one call's arena, weights, inputs and outputs.
#[derive(Clone, Copy)]
pub struct Buffers<'a> {
    pub plan: &'a Plan,
    pub arena: usize,
    pub weights: &'a [usize],
    pub call: Call<'a>,
}

impl Buffers<'_> {
    /// The address of a buffer's first byte.
    #[inline]
    pub fn address<T>(&self, buffer: BufferId) -> *mut T {
        std::ptr::with_exposed_provenance_mut(match self.plan.buffers[buffer.0].place {
            Place::Arena { offset, .. } => self.arena + offset,
            Place::Weight(index) => self.weights[index],
            Place::Input(index) => self.call.inputs[index],
            Place::Output(index) => self.call.outputs[index],
        })
    }
}
