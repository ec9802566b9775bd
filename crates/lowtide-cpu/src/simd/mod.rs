//! One small vector trait, so that each kernel is written once and compiled for every instruction set.
//!
//! Generic code is `#[inline(always)]`, closures too, and takes its instruction set from the [`dispatch`] that it is
//! inlined into. Nothing else names a vector type, which is why their arithmetic can be safe functions.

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

/// The lanes of the widest vector, which is also one cache line.
pub const MAX_LANES: usize = 16;

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug)]
pub struct Simd(Isa);

impl Simd {
    pub fn new(asked: Option<Isa>) -> Result<Self> {
        Isa::choose(asked).map(Self)
    }

    pub fn isa(self) -> Isa {
        self.0
    }

    pub fn lanes(self) -> usize {
        [4, 8, 16][self.0 as usize]
    }

    /// The columns that one tile of a matrix product keeps in registers.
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

/// A closure that is compiled as part of its caller, and so for its instruction set.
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

/// A `for` loop over `0..count` that is always unrolled, so that arrays indexed by it stay in registers. Counts
/// over eight need `long`.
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

/// Implements safe methods by intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> $result {
            // SAFETY: only `dispatch` names this type, with a `Simd` that proves that the processor has its instructions.
            unsafe { $body }
        }
    )*};
}

/// Implements the four operators by intrinsics.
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

#[derive(Clone, Copy)]
pub enum Rounding {
    Nearest,
    Down,
    Up,
    TowardsZero,
}

/// What is done to each lane of f32 by itself.
pub trait Arithmetic: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    type Mask: Copy;

    fn splat(value: f32) -> Self;
    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Gives `other` if either is NaN.
    fn min(self, other: Self) -> Self;
    /// Gives `other` if either is NaN.
    fn max(self, other: Self) -> Self;
    fn and(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    /// Moves the lowest nine bits to the place of the sign and exponent.
    fn shift_to_exponent(self) -> Self;
    /// The integer that its bits spell.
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

    /// `self * 2^power`, for whole powers from -252 to 254.
    #[inline(always)]
    fn scale(self, power: Self) -> Self {
        let biased = Self::splat(math::ROUNDER + 127.0);
        let first = power.mul_add(Self::splat(0.5), biased);
        let second = power - (first - biased) + biased;
        self * first.shift_to_exponent() * second.shift_to_exponent()
    }

    /// The same, and cheaper, for powers from -126 to 127. At 128 it may give infinity too early.
    #[inline(always)]
    fn scale_near(self, power: Self) -> Self {
        self * (power + Self::splat(math::ROUNDER + 127.0)).shift_to_exponent()
    }
}

/// A register of f32.
pub trait Vector: Arithmetic {
    const LANES: usize;
    /// [`Simd::panel`], in vectors.
    const PANEL_VECTORS: usize;

    /// Runs `code` in a function of its own that may use this instruction set.
    fn enable<R>(code: impl FnOnce() -> R) -> R;

    /// # Safety
    /// Here and in the other loads and stores, the lanes that are moved must be accessible. Only stores need the
    /// alignment of f32.
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// Fewer than all lanes. The rest are zero.
    unsafe fn load_first(from: *const f32, count: usize) -> Self;
    unsafe fn store_first(self, to: *mut f32, count: usize);

    fn sqrt(self) -> Self;
    fn round(self, rounding: Rounding) -> Self;
    fn less_equal(self, other: Self) -> Self::Mask;
    /// Alternates the lanes of the two.
    fn zip(self, other: Self) -> [Self; 2];
    /// Lane `i` is lane `indices[i]`. The bits of `indices` are integers below `LANES`.
    fn permute(self, indices: Self) -> Self;

    /// `count` lanes, or all if it is more.
    #[inline(always)]
    unsafe fn load_some(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { if count >= Self::LANES { Self::load(from) } else { Self::load_first(from, count) } }
    }

    #[inline(always)]
    unsafe fn store_some(self, to: *mut f32, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { if count >= Self::LANES { self.store(to) } else { self.store_first(to, count) } }
    }

    #[inline(always)]
    fn from_array(lanes: &[f32; MAX_LANES]) -> Self {
        // SAFETY: no vector is longer than the array.
        unsafe { Self::load(lanes.as_ptr()) }
    }

    #[inline(always)]
    fn from_slice(lanes: &[f32]) -> Self {
        // SAFETY: x
        unsafe { Self::load_some(lanes.as_ptr(), lanes.len()) }
    }

    /// Keeps the first `count` lanes, and puts `filler` in the rest.
    #[inline(always)]
    fn keep_first(self, count: usize, filler: Self) -> Self {
        let numbers = Self::from_array(&[0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.]);
        Self::select(numbers.less(Self::splat(count as i32 as f32)), self, filler)
    }

    /// Combines all lanes, in a tree.
    #[inline(always)]
    fn fold(mut self, combine: impl Fn(Self, Self) -> Self) -> f32 {
        for _ in 0..Self::LANES.ilog2() {
            let [low, high] = self.zip(self);
            self = combine(low, high);
        }
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: no vector is longer than the array.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes[0]
    }
}

/// An address in each cache line of some floats.
#[inline(always)]
pub fn lines(first: *const f32, floats: usize) -> impl Iterator<Item = *const f32> {
    (0..floats).step_by(MAX_LANES).map(move |line| first.wrapping_add(line))
}

/// Asks for a line to be brought as far as the second-level cache. Any address will do.
#[inline(always)]
pub fn prefetch_far<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    let _ = address;
}

/// Asks for a line that will be needed soon. Any address will do.
#[inline(always)]
pub fn prefetch_near<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    let _ = address;
}

/// Asks for a line that will be written soon, and takes it from any other core that has it. Any address will do.
#[inline(always)]
pub fn prefetch_owned<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and processors that lack this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
    let _ = address;
}
