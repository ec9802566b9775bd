//! Four vectors that go through a formula together, for instruction-level parallelism.
//!
//! A polynomial is a long chain of dependent operations, and the processor cannot look far enough ahead to overlap one
//! chain with the next. Interleaving four chains keeps its arithmetic units busy.

use std::ops::{Add, Div, Mul, Sub};

use super::Arithmetic;

/// Four vectors that act as one wide vector.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Four<V>(pub [V; 4]);

/// `each!(i => expression)` builds an array of the expression's values for `i` from 0 to 3.
macro_rules! each {
    ($index:ident => $value:expr) => {
        $crate::simd::four::each!($index => $value; 0 1 2 3)
    };
    ($index:ident => $value:expr; $($number:literal)*) => {
        [$({
            let $index: usize = $number;
            $value
        }),*]
    };
}
pub(crate) use each;

macro_rules! methods {
    ($($name:ident($($other:ident),*))*) => {$(
        #[inline(always)]
        fn $name(self $(, $other: Self)*) -> Self {
            Self(each!(i => self.0[i].$name($($other.0[i]),*)))
        }
    )*};
}

macro_rules! operators {
    ($($operator:ident $name:ident),*) => {$(
        impl<V: Arithmetic> $operator for Four<V> {
            type Output = Self;
            methods!($name(other));
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl<V: Arithmetic> Arithmetic for Four<V> {
    type Mask = [V::Mask; 4];

    methods! {
        mul_add(factor, addend) min(other) max(other) and(other) xor(other) shift_to_exponent()
        bits_as_number() scale(power) scale_near(power)
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([V::splat(value); 4])
    }

    #[inline(always)]
    fn less(self, other: Self) -> Self::Mask {
        each!(i => self.0[i].less(other.0[i]))
    }

    #[inline(always)]
    fn equal(self, other: Self) -> Self::Mask {
        each!(i => self.0[i].equal(other.0[i]))
    }

    #[inline(always)]
    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self {
        Self(each!(i => V::select(mask[i], if_true.0[i], if_false.0[i])))
    }
}
