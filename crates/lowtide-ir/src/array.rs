//! A dense tensor in host memory.
//!
//! Arrays hold literals, folded constants and the values of the reference evaluator. The element type is known only at
//! run time, so elements are read either as a typed slice or one at a time as a [`Scalar`].

use std::fmt;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use lowtide_error::{Result, ensure};

use crate::layout::{Layout, coalesce};
use crate::types::{DType, Scalar, TensorType};

const _: () = assert!(cfg!(target_endian = "little"), "model files are read as little-endian");

/// A Rust type that stores the elements of one [`DType`].
pub trait Element: bytemuck::Pod {
    /// The element type that this Rust type stores.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => { $(impl Element for $rust { const DTYPE: DType = DType::$dtype; })* };
}
elements!(u8 => U8, i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32, i64 => I64);
elements!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);

/// A tensor that owns its elements and stores them in row-major order.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Array {
    ty: TensorType,
    /// The elements' bytes. They are allocated as `u64` so that they are aligned for every element type.
    words: Vec<u64>,
}

impl Array {
    /// Creates an array of zeros. The caller must have limited the size, because the allocation is not charged to
    /// anything.
    pub fn zeros(ty: TensorType) -> Self {
        Self { words: vec![0; ty.bytes().div_ceil(8)], ty }
    }

    /// Creates an array whose row-major element `i` is `element(i)`, cast to the element type.
    pub fn from_fn(ty: TensorType, mut element: impl FnMut(usize) -> Scalar) -> Self {
        let mut array = Self::zeros(ty);
        (0..array.ty.elements()).for_each(|index| array.set(index, element(index)));
        array
    }

    /// Creates an array of rank 0 that holds `value`, cast to `dtype`.
    pub fn scalar(dtype: DType, value: impl Into<Scalar>) -> Self {
        let value = value.into();
        Self::from_fn(TensorType { dtype, shape: Vec::new() }, |_| value)
    }

    /// Copies little-endian elements into a new array. It fails unless `bytes` has exactly the size of `ty`.
    pub fn from_bytes(ty: TensorType, bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() == ty.bytes(), Model, "a tensor of type {ty} is given {} bytes of data", bytes.len());
        let mut array = Self::zeros(ty);
        array.bytes_mut().copy_from_slice(bytes);
        Ok(array)
    }

    /// Copies row-major elements into a new array. It fails unless their number matches `shape`.
    pub fn from_slice<T: Element>(shape: &[usize], elements: &[T]) -> Result<Self> {
        Self::from_bytes(TensorType::new(T::DTYPE, shape)?, bytemuck::cast_slice(elements))
    }

    /// Returns the shape and the element type.
    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// Returns the element type.
    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    /// Returns the size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.ty.shape
    }

    /// Returns the elements as little-endian bytes.
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.ty.bytes()]
    }

    /// Returns the elements as little-endian bytes that can be changed.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.ty.bytes()]
    }

    /// Returns the elements in row-major order.
    ///
    /// # Panics
    /// Panics if `T` is not the array's element type.
    pub fn as_slice<T: Element>(&self) -> &[T] {
        assert_eq!(T::DTYPE, self.dtype());
        bytemuck::cast_slice(self.bytes())
    }

    /// Returns the elements in row-major order, to be changed.
    ///
    /// # Panics
    /// Panics if `T` is not the array's element type.
    pub fn as_slice_mut<T: Element>(&mut self) -> &mut [T] {
        assert_eq!(T::DTYPE, self.dtype());
        bytemuck::cast_slice_mut(self.bytes_mut())
    }

    /// Returns the element at a row-major position.
    pub fn get(&self, index: usize) -> Scalar {
        match self.dtype() {
            DType::Bool => Scalar::Bool(self.raw::<u8>(index) != 0),
            DType::U8 => Scalar::Int(self.raw::<u8>(index).into()),
            DType::I8 => Scalar::Int(self.raw::<i8>(index).into()),
            DType::U16 => Scalar::Int(self.raw::<u16>(index).into()),
            DType::I16 => Scalar::Int(self.raw::<i16>(index).into()),
            DType::U32 => Scalar::Int(self.raw::<u32>(index).into()),
            DType::I32 => Scalar::Int(self.raw::<i32>(index).into()),
            DType::I64 => Scalar::Int(self.raw(index)),
            DType::F16 => Scalar::Float(self.raw::<f16>(index).into()),
            DType::BF16 => Scalar::Float(self.raw::<bf16>(index).into()),
            DType::F32 => Scalar::Float(self.raw::<f32>(index).into()),
            DType::F64 => Scalar::Float(self.raw(index)),
        }
    }

    /// Stores `value`, cast to the element type, at a row-major position.
    pub fn set(&mut self, index: usize, value: Scalar) {
        match self.dtype() {
            DType::Bool => self.set_raw(index, u8::from(value.to_bool())),
            DType::U8 | DType::I8 => self.set_raw(index, value.to_i64() as u8),
            DType::U16 | DType::I16 => self.set_raw(index, value.to_i64() as u16),
            DType::U32 | DType::I32 => self.set_raw(index, value.to_i64() as u32),
            DType::I64 => self.set_raw(index, value.to_i64()),
            DType::F16 => self.set_raw(index, f16::from_f32(value.to_f64() as f32)),
            DType::BF16 => self.set_raw(index, bf16::from_f32(value.to_f64() as f32)),
            DType::F32 => self.set_raw(index, value.to_f64() as f32),
            DType::F64 => self.set_raw(index, value.to_f64()),
        }
    }

    /// Iterates over the elements in row-major order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Scalar> {
        (0..self.ty.elements()).map(|index| self.get(index))
    }

    /// Converts every element with [`Scalar::to_i64`].
    pub fn to_i64s(&self) -> Vec<i64> {
        self.iter().map(Scalar::to_i64).collect()
    }

    /// Converts every element with [`Scalar::to_f64`].
    pub fn to_f64s(&self) -> Vec<f64> {
        self.iter().map(Scalar::to_f64).collect()
    }

    /// Converts every element to `dtype`, by the rules of [`Scalar::cast`].
    pub fn cast(self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            return self;
        }
        let mut result = Self::zeros(TensorType { dtype, shape: self.ty.shape.clone() });
        // Whole weight files are converted between f32 and the 16-bit floats, so those conversions are vectorised.
        match (self.dtype(), dtype) {
            (DType::F16 | DType::BF16, DType::F32) => {
                widen(self.dtype(), bytemuck::cast_slice(self.bytes()), result.as_slice_mut())
            }
            (DType::F32, DType::F16) => result.as_slice_mut::<f16>().convert_from_f32_slice(self.as_slice()),
            _ => self.iter().enumerate().for_each(|(index, value)| result.set(index, value)),
        }
        result
    }

    /// Copies the elements that `view` selects into a new dense array.
    pub fn select(&self, view: &Layout) -> Self {
        let mut result = Self::zeros(TensorType { dtype: self.dtype(), shape: view.shape.clone() });
        result.copy_from(&Layout::contiguous(&view.shape), self, view);
        result
    }

    /// Copies the elements that `from` selects in `source` to the positions that `to` selects in this array. The two
    /// layouts must have the same shape.
    pub fn copy_from(&mut self, to: &Layout, source: &Self, from: &Layout) {
        match self.dtype().size() {
            1 => copy_strided::<u8>(&mut self.words, to, &source.words, from),
            2 => copy_strided::<u16>(&mut self.words, to, &source.words, from),
            4 => copy_strided::<u32>(&mut self.words, to, &source.words, from),
            _ => copy_strided::<u64>(&mut self.words, to, &source.words, from),
        }
    }

    fn raw<T: bytemuck::Pod>(&self, index: usize) -> T {
        bytemuck::cast_slice(&self.words)[index]
    }

    fn set_raw<T: bytemuck::Pod>(&mut self, index: usize, value: T) {
        bytemuck::cast_slice_mut(&mut self.words)[index] = value;
    }
}

fn copy_strided<T: bytemuck::Pod>(target: &mut [u64], to: &Layout, source: &[u64], from: &Layout) {
    let (target, source): (&mut [T], &[T]) = (bytemuck::cast_slice_mut(target), bytemuck::cast_slice(source));
    update_strided(target, to, source, from, |target, value| *target = value);
}

/// Calls `update` with each element that `to` selects in `target` and the corresponding element that `from` selects in
/// `source`. The two layouts must have the same shape.
pub(crate) fn update_strided<T, S: Copy>(
    target: &mut [T],
    to: &Layout,
    source: &[S],
    from: &Layout,
    update: impl Fn(&mut T, S),
) {
    if to.elements() == 0 {
        return;
    }
    let (mut to, mut from) = (to.clone(), from.clone());
    coalesce(&mut [&mut to, &mut from]);
    // The inner loop runs along the last axis that is reasonably long. With a short one, such as a filter's width, most
    // of the time would go to stepping from row to row.
    let last = (0..to.rank()).rfind(|&axis| to.shape[axis] >= 8).unwrap_or(to.rank() - 1);
    let (len, to_step, from_step) = (to.shape[last], to.strides[last], from.strides[last]);
    (to.shape[last], from.shape[last]) = (1, 1);
    for (to_row, from_row) in to.positions().zip(from.positions()) {
        let (target_row, source_row) = (to_row..to_row + len, from_row..from_row + len);
        match (to_step, from_step) {
            (1, 1) => target[target_row].iter_mut().zip(&source[source_row]).for_each(|(to, &from)| update(to, from)),
            (1, 0) => target[target_row].iter_mut().for_each(|to| update(to, source[from_row])),
            (0, 1) => {
                let total = &mut target[to_row];
                source[source_row].iter().for_each(|&from| update(total, from));
            }
            _ => (0..len as isize).for_each(|i| {
                let value = source[from_row.wrapping_add_signed(i * from_step)];
                update(&mut target[to_row.wrapping_add_signed(i * to_step)], value);
            }),
        }
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.ty)?;
        let mut list = f.debug_list();
        list.entries(self.iter().take(16).map(Scalar::to_f64));
        if self.ty.elements() > 16 { list.finish_non_exhaustive() } else { list.finish() }
    }
}

/// Converts 16-bit floats to f32. `bits` holds f16 if `dtype` is [`DType::F16`], and bf16 otherwise.
#[inline]
pub fn widen(dtype: DType, bits: &[u16], values: &mut [f32]) {
    match dtype {
        DType::F16 => bytemuck::cast_slice::<_, f16>(bits).convert_to_f32_slice(values),
        _ => bytemuck::cast_slice::<_, bf16>(bits).convert_to_f32_slice(values),
    }
}
