//! Implements the vector traits in plain Rust with four lanes, which the compiler turns into SSE2 or NEON.

use super::four::each;
use super::{Arithmetic, Rounding, Vector};

#[derive(Clone, Copy)]
#[repr(align(16))]
pub struct Portable([f32; 4]);

/// Defines methods by the value of each lane.
macro_rules! lanewise {
    ($(fn $name:ident($($parameters:tt)*) = $lane:ident => $value:expr;)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> Self {
            Self(each!($lane => $value))
        }
    )*};
}

macro_rules! operators {
    ($($operator:ident $name:ident $symbol:tt),*) => {$(
        impl std::ops::$operator for Portable {
            type Output = Self;
            lanewise! { fn $name(self, other: Self) = i => self.0[i] $symbol other.0[i]; }
        }
    )*};
}
operators!(Add add +, Sub sub -, Mul mul *, Div div /);

impl Arithmetic for Portable {
    type Mask = [bool; 4];

    lanewise! {
        fn splat(value: f32) = _i => value;
        fn mul_add(self, factor: Self, addend: Self) = i => {
            // Where FMA is not a baseline instruction, `mul_add` would call a slow library function.
            if cfg!(target_arch = "aarch64") {
                self.0[i].mul_add(factor.0[i], addend.0[i])
            } else {
                self.0[i] * factor.0[i] + addend.0[i]
            }
        };
        fn min(self, other: Self) = i => if self.0[i] < other.0[i] { self.0[i] } else { other.0[i] };
        fn max(self, other: Self) = i => if self.0[i] > other.0[i] { self.0[i] } else { other.0[i] };
        fn and(self, other: Self) = i => f32::from_bits(self.0[i].to_bits() & other.0[i].to_bits());
        fn xor(self, other: Self) = i => f32::from_bits(self.0[i].to_bits() ^ other.0[i].to_bits());
        fn shift_to_exponent(self) = i => f32::from_bits(self.0[i].to_bits() << 23);
        fn bits_as_number(self) = i => self.0[i].to_bits() as i32 as f32;
        fn select(mask: [bool; 4], if_true: Self, if_false: Self) = i => if mask[i] { if_true.0[i] } else { if_false.0[i] };
    }

    #[inline(always)]
    fn less(self, other: Self) -> [bool; 4] {
        each!(i => self.0[i] < other.0[i])
    }

    #[inline(always)]
    fn equal(self, other: Self) -> [bool; 4] {
        each!(i => self.0[i] == other.0[i])
    }
}

impl Vector for Portable {
    const LANES: usize = 4;
    const PANEL_VECTORS: usize = 2;

    #[inline(never)]
    fn enable<R>(code: impl FnOnce() -> R) -> R {
        code()
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: `Vector::load` requires four readable floats.
        Self(unsafe { from.cast::<[f32; 4]>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: `Vector::store` requires four writable floats that are aligned for f32, as the array is.
        unsafe { to.cast::<[f32; 4]>().write(self.0) }
    }

    #[inline(never)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: `i < count`, and `Vector::load_first` requires `count` readable floats.
        Self(each!(i => if i < count { unsafe { from.add(i).read_unaligned() } } else { 0.0 }))
    }

    #[inline(never)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: `i < count`, and `Vector::store_first` requires `count` writable, aligned floats.
        each!(i => if i < count { unsafe { *to.add(i) = self.0[i] } });
    }

    lanewise! {
        fn sqrt(self) = i => self.0[i].sqrt();
        fn round(self, rounding: Rounding) = i => match rounding {
            Rounding::Nearest => self.0[i].round_ties_even(),
            Rounding::Down => self.0[i].floor(),
            Rounding::Up => self.0[i].ceil(),
            Rounding::TowardsZero => self.0[i].trunc(),
        };
        fn permute(self, indices: Self) = i => self.0[indices.0[i].to_bits() as usize % 4];
    }

    #[inline(always)]
    fn less_equal(self, other: Self) -> [bool; 4] {
        each!(i => self.0[i] <= other.0[i])
    }

    #[inline(always)]
    fn zip(self, other: Self) -> [Self; 2] {
        let (a, b) = (self.0, other.0);
        [Self([a[0], b[0], a[1], b[1]]), Self([a[2], b[2], a[3], b[3]])]
    }
}
