//! A small vector trait, with which each kernel is written once and compiled for every instruction set.
//!
//! A kernel is a function that is generic over [`Vector`], and is called through [`dispatch`]. That macro wraps the
//! call in a function with the right `target_feature`. Only code that is inlined into the wrapper gets those features,
//! so generic functions are `#[inline(always)]`, and closures use [`inlined`].
//!
//! Only `dispatch` names the concrete vector types, and it takes a [`Simd`], which proves that the processor has the
//! instructions. That is why vector arithmetic is safe to call.

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
pub mod four;
pub mod loops;
pub mod math;
pub mod portable;

use std::ops::{Add, Div, Mul, Sub};

use lowtide_error::Result;

use crate::isa::Isa;

/// The number of lanes in the widest vector. That many floats also fill one cache line.
pub const MAX_LANES: usize = 16;

/// Proof that this processor supports an instruction set.
#[derive(Clone, Copy, Debug)]
pub struct Simd(Isa);

impl Simd {
    /// Fails if the processor lacks the instruction set. See [`Isa::choose`] for the meaning of `None`.
    pub fn new(asked: Option<Isa>) -> Result<Self> {
        Isa::choose(asked).map(Self)
    }

    pub fn isa(self) -> Isa {
        self.0
    }

    /// The number of floats in a vector.
    pub fn lanes(self) -> usize {
        [4, 8, 16][self.0 as usize]
    }

    /// The width of a panel, which is the number of columns that one tile of a matrix product keeps in registers.
    pub fn panel(self) -> usize {
        [8, 16, 64][self.0 as usize]
    }
}

/// `dispatch!(simd, function(arguments))` calls `function::<V>(arguments)`, compiled for that instruction set.
macro_rules! dispatch {
    ($simd:expr, $function:ident($($argument:expr),* $(,)?)) => {
        match $simd.isa() {
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Isa::Avx512 => $crate::simd::dispatch!(@ $crate::simd::avx512::Avx512, $function($($argument),*)),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Isa::Avx2 => $crate::simd::dispatch!(@ $crate::simd::avx2::Avx2, $function($($argument),*)),
            _ => $crate::simd::dispatch!(@ $crate::simd::portable::Portable, $function($($argument),*)),
        }
    };
    (@ $vector:ty, $function:ident($($argument:expr),*)) => {
        <$vector as $crate::simd::Vector>::enable(#[inline(always)] || $function::<$vector>($($argument),*))
    };
}
pub(crate) use dispatch;

/// Marks a closure as always inlined, so that it is compiled for its caller's instruction set.
macro_rules! inlined {
    (|| $body:expr) => {
        #[inline(always)]
        || $body
    };
    (|$($parameter:pat_param),*| $body:expr) => {
        #[inline(always)]
        |$($parameter),*| $body
    };
}
pub(crate) use inlined;

/// `unroll!(i < N => { ... })` is a loop over `0..N` that is always unrolled, so that arrays indexed by `i` stay in
/// registers. Write `unroll!(long i < N => ...)` for counts from 9 to 19.
macro_rules! unroll {
    ($index:ident < $count:expr => $body:block) => {
        $crate::simd::unroll!(@ $index, $count, $body, 0 1 2 3 4 5 6 7)
    };
    (long $index:ident < $count:expr => $body:block) => {
        $crate::simd::unroll!(@ $index, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18)
    };
    (@ $index:ident, $count:expr, $body:block, $($value:literal)*) => {{
        const { assert!($count <= [$($value),*].len()) };
        $(if const { $value < $count } {
            // A bare literal would make the compiler report indices out of bounds in the copies that never run.
            let $index: usize = std::convert::identity($value);
            $body
        })*
    }};
}
pub(crate) use unroll;

/// Defines safe methods whose bodies are calls to intrinsics that do not access memory.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> $result {
            // SAFETY: only `dispatch` names this type, with a `Simd` that proves that the processor supports it.
            unsafe { $body }
        }
    )*};
}

/// Implements arithmetic operators with one intrinsic each.
#[cfg(target_arch = "x86_64")]
macro_rules! operators {
    ($vector:ty: $($operator:ident $name:ident $intrinsic:ident),*) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;
            intrinsics! { fn $name(self, other: Self) -> Self = Self($intrinsic(self.0, other.0)); }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use {intrinsics, operators};

/// The direction in which [`Vector::round`] rounds. `Nearest` breaks ties towards the even number.
#[derive(Clone, Copy)]
pub enum Rounding {
    Nearest,
    Down,
    Up,
    TowardsZero,
}

/// Operations that treat each f32 lane independently.
pub trait Arithmetic: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    /// The result of a comparison, with one truth value for each lane.
    type Mask: Copy;

    /// Puts `value` in every lane.
    fn splat(value: f32) -> Self;
    /// Computes `self * factor + addend`, with a single rounding where the instruction set has FMA.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The smaller value, or `other` if either is NaN.
    fn min(self, other: Self) -> Self;
    /// The larger value, or `other` if either is NaN.
    fn max(self, other: Self) -> Self;
    fn and(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    /// Shifts the bits left by 23, which moves the lowest nine into the sign and the exponent.
    fn shift_to_exponent(self) -> Self;
    /// Reads the bits as an i32, and converts that integer to f32.
    fn bits_as_number(self) -> Self;

    fn less(self, other: Self) -> Self::Mask;
    fn equal(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self;

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.and(Self::splat(f32::from_bits(!0 >> 1)))
    }

    #[inline(always)]
    fn negate(self) -> Self {
        self.xor(Self::splat(-0.0))
    }

    /// Computes `self * 2^power`, for whole powers from -252 to 254.
    #[inline(always)]
    fn scale(self, power: Self) -> Self {
        let biased = Self::splat(math::ROUNDER + 127.0);
        let first = power.mul_add(Self::splat(0.5), biased);
        let second = power - (first - biased) + biased;
        self * first.shift_to_exponent() * second.shift_to_exponent()
    }

    /// A cheaper [`Arithmetic::scale`], for powers from -126 to 127. At 128 it may overflow to infinity although the
    /// exact result is finite.
    #[inline(always)]
    fn scale_near(self, power: Self) -> Self {
        self * (power + Self::splat(math::ROUNDER + 127.0)).shift_to_exponent()
    }
}

/// A SIMD register of f32, with loads, stores and operations that move values between lanes.
pub trait Vector: Arithmetic {
    const LANES: usize;
    /// The width of a panel ([`Simd::panel`]), counted in vectors.
    const PANEL_VECTORS: usize;

    /// Runs `code` in a separate function that is compiled for this instruction set. Kernels also use it to keep a
    /// large loop out of its caller, so that each gets its own register allocation.
    fn enable<R>(code: impl FnOnce() -> R) -> R;

    /// Loads a whole vector.
    ///
    /// # Safety
    /// `from` must be readable for `LANES` floats. It need not be aligned.
    unsafe fn load(from: *const f32) -> Self;
    /// Stores a whole vector.
    ///
    /// # Safety
    /// `to` must be writable for `LANES` floats, and aligned for f32.
    unsafe fn store(self, to: *mut f32);
    /// Loads the first `count` lanes, and sets the others to zero.
    ///
    /// # Safety
    /// `count` must be less than `LANES`, and `from` must be readable for `count` floats. It need not be aligned.
    unsafe fn load_first(from: *const f32, count: usize) -> Self;
    /// Stores the first `count` lanes.
    ///
    /// # Safety
    /// `count` must be less than `LANES`, and `to` must be writable for `count` floats and aligned for f32.
    unsafe fn store_first(self, to: *mut f32, count: usize);

    fn sqrt(self) -> Self;
    fn round(self, rounding: Rounding) -> Self;
    fn less_equal(self, other: Self) -> Self::Mask;
    /// Interleaves the lanes of the two vectors, giving `a0 b0 a1 b1` and so on.
    fn zip(self, other: Self) -> [Self; 2];
    /// Sets lane `i` to lane `indices[i]` of `self`. Each lane of `indices` holds the bits of an integer below `LANES`.
    fn permute(self, indices: Self) -> Self;

    /// Loads `min(count, LANES)` lanes, and sets the others to zero.
    ///
    /// # Safety
    /// `from` must be readable for that many floats. It need not be aligned.
    #[inline(always)]
    unsafe fn load_some(from: *const f32, count: usize) -> Self {
        // SAFETY: either branch reads `min(count, LANES)` floats, which the caller guarantees to be readable.
        unsafe { if count >= Self::LANES { Self::load(from) } else { Self::load_first(from, count) } }
    }

    /// Stores `min(count, LANES)` lanes.
    ///
    /// # Safety
    /// `to` must be writable for that many floats, and aligned for f32.
    #[inline(always)]
    unsafe fn store_some(self, to: *mut f32, count: usize) {
        // SAFETY: either branch writes `min(count, LANES)` floats, which the caller guarantees to be writable.
        unsafe { if count >= Self::LANES { self.store(to) } else { self.store_first(to, count) } }
    }

    /// Loads the first `LANES` elements of an array.
    #[inline(always)]
    fn from_array(lanes: &[f32; MAX_LANES]) -> Self {
        // SAFETY: the array has `MAX_LANES` floats, and no vector has more lanes than that.
        unsafe { Self::load(lanes.as_ptr()) }
    }

    /// Loads as much of a slice as fits in a vector, and sets any other lanes to zero.
    #[inline(always)]
    fn from_slice(lanes: &[f32]) -> Self {
        // SAFETY: `load_some` reads no more floats than the slice has.
        unsafe { Self::load_some(lanes.as_ptr(), lanes.len()) }
    }

    /// Keeps the first `count` lanes, and puts `filler` in the rest.
    #[inline(always)]
    fn keep_first(self, count: usize, filler: Self) -> Self {
        let numbers = Self::from_array(&[0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.]);
        Self::select(numbers.less(Self::splat(count as i32 as f32)), self, filler)
    }

    /// Reduces all the lanes to one value by combining them in pairs.
    #[inline(always)]
    fn fold(mut self, combine: impl Fn(Self, Self) -> Self) -> f32 {
        for _ in 0..Self::LANES.ilog2() {
            let [low, high] = self.zip(self);
            self = combine(low, high);
        }
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the array has `MAX_LANES` floats, and no vector has more lanes than that.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes[0]
    }
}

/// Yields addresses one cache line apart that cover `floats` elements, for prefetching.
#[inline(always)]
pub fn lines(first: *const f32, floats: usize) -> impl Iterator<Item = *const f32> {
    (0..floats).step_by(MAX_LANES).map(move |line| first.wrapping_add(line))
}

/// Prefetches a cache line into the second-level cache. The address need not be valid.
#[inline(always)]
pub fn prefetch_far<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint, and does not fault at any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    let _ = address;
}

/// Prefetches a cache line into the first-level cache. The address need not be valid.
#[inline(always)]
pub fn prefetch_near<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint, and does not fault at any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    let _ = address;
}

/// Prefetches a cache line for writing, which takes it from any other core's cache. The address need not be valid.
#[inline(always)]
pub fn prefetch_owned<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch does not fault at any address, and processors without `prefetchw` treat it as a no-op.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
    let _ = address;
}
