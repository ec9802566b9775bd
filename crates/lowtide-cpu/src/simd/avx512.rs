//! Implements the vector traits with AVX-512, in registers of sixteen lanes.

use std::arch::x86_64::*;

use super::{Arithmetic, Rounding, Vector, intrinsics, operators};

#[derive(Clone, Copy)]
pub struct Avx512(__m512);

operators!(Avx512: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl Arithmetic for Avx512 {
    type Mask = __mmask16;

    intrinsics! {
        fn splat(value: f32) -> Self = Self(_mm512_set1_ps(value));
        fn mul_add(self, factor: Self, addend: Self) -> Self = Self(_mm512_fmadd_ps(self.0, factor.0, addend.0));
        fn min(self, other: Self) -> Self = Self(_mm512_min_ps(self.0, other.0));
        fn max(self, other: Self) -> Self = Self(_mm512_max_ps(self.0, other.0));
        fn and(self, other: Self) -> Self = Self(_mm512_and_ps(self.0, other.0));
        fn xor(self, other: Self) -> Self = Self(_mm512_xor_ps(self.0, other.0));
        fn shift_to_exponent(self) -> Self =
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))));
        fn bits_as_number(self) -> Self = Self(_mm512_cvtepi32_ps(_mm512_castps_si512(self.0)));
        fn scale(self, power: Self) -> Self = Self(_mm512_scalef_ps(self.0, power.0));
        fn scale_near(self, power: Self) -> Self = Self(_mm512_scalef_ps(self.0, power.0));
        fn less(self, other: Self) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0);
        fn equal(self, other: Self) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0);
        fn select(mask: __mmask16, if_true: Self, if_false: Self) -> Self =
            Self(_mm512_mask_blend_ps(mask, if_false.0, if_true.0));
    }
}

impl Vector for Avx512 {
    const LANES: usize = 16;
    const PANEL_VECTORS: usize = 4;

    #[inline(always)]
    fn enable<R>(code: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,avx2,fma")]
        #[inline(never)]
        fn enabled<R>(code: impl FnOnce() -> R) -> R {
            code()
        }
        // SAFETY: only `dispatch` names this type, with a `Simd` that proves that the processor has these features.
        unsafe { enabled(code) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: `Vector::load` requires sixteen readable floats, and this instruction needs no alignment.
        unsafe { Self(_mm512_loadu_ps(from)) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: `Vector::store` requires sixteen writable floats, and this instruction needs no alignment.
        unsafe { _mm512_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: `Vector::load_first` requires `count` readable floats, and the masked lanes are not accessed.
        unsafe { Self(_mm512_maskz_loadu_ps(first_lanes(count), from)) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: `Vector::store_first` requires `count` writable floats, and the masked lanes are not accessed.
        unsafe { _mm512_mask_storeu_ps(to, first_lanes(count), self.0) }
    }

    intrinsics! {
        fn sqrt(self) -> Self = Self(_mm512_sqrt_ps(self.0));
        fn round(self, rounding: Rounding) -> Self = Self(match rounding {
            Rounding::Nearest => _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0),
            Rounding::Down => _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(self.0),
            Rounding::Up => _mm512_roundscale_ps::<{ _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC }>(self.0),
            Rounding::TowardsZero => _mm512_roundscale_ps::<{ _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC }>(self.0),
        });
        fn less_equal(self, other: Self) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, other.0);
        fn zip(self, other: Self) -> [Self; 2] = {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [Self(_mm512_permutex2var_ps(self.0, low, other.0)), Self(_mm512_permutex2var_ps(self.0, high, other.0))]
        };
        fn permute(self, indices: Self) -> Self = Self(_mm512_permutexvar_ps(_mm512_castps_si512(indices.0), self.0));
    }
}

/// A mask that selects the first `count` lanes.
#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as __mmask16
}
