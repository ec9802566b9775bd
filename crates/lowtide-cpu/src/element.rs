//! Converts elements between the types that they are stored in and the three types that arithmetic is done in.
//!
//! Widening every type to f32, f64 or i64 means that each operator needs three loops instead of twelve.

use lowtide_ir::{DType, Scalar, bf16, f16};

/// The type that arithmetic is done in. It holds every value of the stored type exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// This class also holds f16, bf16 and bool. Truth values are 0.0 and 1.0.
    F32,
    F64,
    I64,
}

impl Class {
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::F64 => Self::F64,
            _ if dtype.is_integer() => Self::I64,
            _ => Self::F32,
        }
    }

    pub fn dtype(self) -> DType {
        [DType::F32, DType::F64, DType::I64][self as usize]
    }
}

/// The Rust type that stores the elements of a [`DType`].
pub trait Stored: Copy {
    /// The Rust type of its [`Class`].
    type Wide: Stored;

    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
    fn to_scalar(self) -> Scalar;
    /// Converts by the same rules as [`Scalar::cast`].
    fn from_scalar(value: Scalar) -> Self;
}

/// A stored truth value. Unlike `bool` it may hold any byte, since callers' tensors are not validated.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Bool(u8);

macro_rules! stored {
    ($($ty:ty: $wide:ty, $kind:ident, $widen:expr, $narrow:expr, $from_scalar:expr;)*) => {$(
        impl Stored for $ty {
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                ($widen)(self)
            }

            #[inline(always)]
            fn narrow(wide: $wide) -> Self {
                ($narrow)(wide)
            }

            #[inline(always)]
            fn to_scalar(self) -> Scalar {
                Scalar::$kind(self.widen() as _)
            }

            #[inline(always)]
            fn from_scalar(value: Scalar) -> Self {
                Self::narrow($from_scalar(value) as _)
            }
        }
    )*};
}

stored! {
    Bool: f32, Int, |x: Bool| f32::from(x.0 != 0), |x| Bool(u8::from(x != 0.0)), |x: Scalar| u8::from(x.to_bool());
    u8: i64, Int, i64::from, |x| x as u8, Scalar::to_i64;
    i8: i64, Int, i64::from, |x| x as i8, Scalar::to_i64;
    u16: i64, Int, i64::from, |x| x as u16, Scalar::to_i64;
    i16: i64, Int, i64::from, |x| x as i16, Scalar::to_i64;
    u32: i64, Int, i64::from, |x| x as u32, Scalar::to_i64;
    i32: i64, Int, i64::from, |x| x as i32, Scalar::to_i64;
    i64: i64, Int, |x| x, |x| x, Scalar::to_i64;
    f16: f32, Float, f16::to_f32, f16::from_f32, Scalar::to_f64;
    bf16: f32, Float, bf16::to_f32, bf16::from_f32, Scalar::to_f64;
    f32: f32, Float, |x| x, |x| x, Scalar::to_f64;
    f64: f64, Float, |x| x, |x| x, Scalar::to_f64;
}

/// `with_stored!(dtype, T => expression)` evaluates the expression with `T` as the [`Stored`] type of `dtype`.
macro_rules! with_stored {
    ($dtype:expr, $name:ident => $body:expr) => {
        $crate::element::with_stored!(@ $dtype, $name, $body,
            Bool $crate::element::Bool, U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, I64 i64,
            F16 lowtide_ir::f16, BF16 lowtide_ir::bf16, F32 f32, F64 f64)
    };
    (@ $dtype:expr, $name:ident, $body:expr, $($variant:ident $ty:ty),*) => {
        match $dtype {
            $(lowtide_ir::DType::$variant => {
                type $name = $ty;
                $body
            })*
        }
    };
}
pub(crate) use with_stored;

/// An array whose element type is known only at run time. It serves operations that are too rare to be worth compiling
/// for each type.
#[derive(Clone, Copy)]
pub struct Elements {
    pub dtype: DType,
    pub start: *mut u8,
}

impl Elements {
    /// Reads one element.
    ///
    /// # Safety
    /// `start` must point to a readable array of `dtype` with more than `index` elements.
    #[inline]
    pub unsafe fn get(self, index: usize) -> Scalar {
        // SAFETY: `T` stores `dtype`, and the caller guarantees that `index` is within the array.
        with_stored!(self.dtype, T => unsafe { *self.start.cast::<T>().add(index) }.to_scalar())
    }

    /// Converts a value to the element type, and writes it.
    ///
    /// # Safety
    /// `start` must point to a writable array of `dtype` with more than `index` elements, and no other thread may use
    /// that element.
    #[inline]
    pub unsafe fn set(self, index: usize, value: Scalar) {
        // SAFETY: `T` stores `dtype`, and the caller guarantees that `index` is within the array and is not shared.
        with_stored!(self.dtype, T => unsafe { *self.start.cast::<T>().add(index) = T::from_scalar(value) })
    }
}
