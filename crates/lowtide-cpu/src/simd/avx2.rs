//! Implements the vector traits with AVX2 and FMA, in registers of eight lanes.

use std::arch::x86_64::*;

use super::{Arithmetic, Rounding, Vector, intrinsics, operators};

#[derive(Clone, Copy)]
pub struct Avx2(__m256);

operators!(Avx2: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

impl Arithmetic for Avx2 {
    type Mask = __m256;

    intrinsics! {
        fn splat(value: f32) -> Self = Self(_mm256_set1_ps(value));
        fn mul_add(self, factor: Self, addend: Self) -> Self = Self(_mm256_fmadd_ps(self.0, factor.0, addend.0));
        fn min(self, other: Self) -> Self = Self(_mm256_min_ps(self.0, other.0));
        fn max(self, other: Self) -> Self = Self(_mm256_max_ps(self.0, other.0));
        fn and(self, other: Self) -> Self = Self(_mm256_and_ps(self.0, other.0));
        fn xor(self, other: Self) -> Self = Self(_mm256_xor_ps(self.0, other.0));
        fn shift_to_exponent(self) -> Self =
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))));
        fn bits_as_number(self) -> Self = Self(_mm256_cvtepi32_ps(_mm256_castps_si256(self.0)));
        fn less(self, other: Self) -> __m256 = _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0);
        fn equal(self, other: Self) -> __m256 = _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0);
        fn select(mask: __m256, if_true: Self, if_false: Self) -> Self =
            Self(_mm256_blendv_ps(if_false.0, if_true.0, mask));
    }
}

impl Vector for Avx2 {
    const LANES: usize = 8;
    const PANEL_VECTORS: usize = 2;

    #[inline(always)]
    fn enable<R>(code: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma")]
        #[inline(never)]
        fn enabled<R>(code: impl FnOnce() -> R) -> R {
            code()
        }
        // SAFETY: only `dispatch` names this type, with a `Simd` that proves that the processor has these features.
        unsafe { enabled(code) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: `Vector::load` requires eight readable floats, and this instruction needs no alignment.
        unsafe { Self(_mm256_loadu_ps(from)) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: `Vector::store` requires eight writable floats, and this instruction needs no alignment.
        unsafe { _mm256_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: `Vector::load_first` requires `count` readable floats, and the masked lanes are not accessed.
        unsafe { Self(_mm256_maskload_ps(from, first_lanes(count))) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: `Vector::store_first` requires that `count` is below 8 and that so many floats are writable.
        unsafe { store_in_pieces(self.0, to, count) }
    }

    intrinsics! {
        fn sqrt(self) -> Self = Self(_mm256_sqrt_ps(self.0));
        fn round(self, rounding: Rounding) -> Self = Self(match rounding {
            Rounding::Nearest => _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0),
            Rounding::Down => _mm256_round_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(self.0),
            Rounding::Up => _mm256_round_ps::<{ _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC }>(self.0),
            Rounding::TowardsZero => _mm256_round_ps::<{ _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC }>(self.0),
        });
        fn less_equal(self, other: Self) -> __m256 = _mm256_cmp_ps::<_CMP_LE_OQ>(self.0, other.0);
        fn zip(self, other: Self) -> [Self; 2] = {
            let (low, high) = (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            [Self(_mm256_permute2f128_ps::<0x20>(low, high)), Self(_mm256_permute2f128_ps::<0x31>(low, high))]
        };
        fn permute(self, indices: Self) -> Self = Self(_mm256_permutevar8x32_ps(self.0, _mm256_castps_si256(indices.0)));
    }
}

intrinsics! {
    fn first_lanes(count: usize) -> __m256i =
        _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

/// Stores the first `count` lanes with plain stores of four, two and one. A masked store takes tens of cycles on AMD's
/// processors.
///
/// # Safety
/// `count` must be less than 8, and `to` must be writable for `count` floats.
#[inline(always)]
unsafe fn store_in_pieces(vector: __m256, mut to: *mut f32, count: usize) {
    // SAFETY: the stores follow the bits of `count`, so together they write exactly the `count` floats that the caller
    // provides.
    unsafe {
        let mut rest = _mm256_castps256_ps128(vector);
        if count & 4 != 0 {
            _mm_storeu_ps(to, rest);
            (to, rest) = (to.add(4), _mm256_extractf128_ps::<1>(vector));
        }
        if count & 2 != 0 {
            _mm_storeu_si64(to.cast(), _mm_castps_si128(rest));
            (to, rest) = (to.add(2), _mm_movehl_ps(rest, rest));
        }
        if count & 1 != 0 {
            _mm_store_ss(to, rest);
        }
    }
}
