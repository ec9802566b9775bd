//! Transcendental functions and activations on vectors.
//!
//! Most reduce the argument to a small range and evaluate a polynomial there. They have no branches: where two ranges
//! need different formulas, both are computed and one is selected. NaN propagates through all of them, and an infinite
//! argument gives the function's limit.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};

use super::Arithmetic;

/// Adding this constant rounds a number below 2²² to an integer, and leaves that integer in the low bits of the sum.
pub const ROUNDER: f32 = (3 << 22) as f32;

/// The largest magnitude for which [`sin`] and [`cos`] are accurate.
pub const MAX_ANGLE: f32 = 6000.0;

/// Below this, `exp` rounds to zero.
const EXP_FLOOR: f32 = -104.0;

/// A minimax polynomial for `exp` from `-ln(2) / 2` to `ln(2) / 2`. Its relative error is 1e-7.
const EXP: [f32; 6] = [1.0, 0.9999997, 0.4999915, 0.16667636, 0.041897938, 0.008290309];
/// The same polynomial, rescaled to give `2^x` from -1/2 to 1/2.
const EXP2: [f32; 6] = {
    let (mut scaled, mut power, mut degree) = (EXP, 1.0, 0);
    while degree < EXP.len() {
        scaled[degree] *= power;
        (power, degree) = (power * LN_2, degree + 1);
    }
    scaled
};
/// Beyond this point, the upper tail of the standard normal distribution is subnormal.
const TAIL_END: f32 = 12.9;
/// A minimax polynomial for `log2` of that tail on `0..TAIL_END`. The tail that it gives has an absolute error below
/// 7e-8, and a relative error below 4e-4.
const LOG2_TAIL: [f32; 12] = [
    -1.0,
    -1.1511103,
    -0.4591544,
    -0.05267432,
    0.007322275,
    -0.00031978168,
    -0.000125661,
    3.344849e-5,
    -4.094647e-6,
    2.8260433e-7,
    -1.0547123e-8,
    1.6567059e-10,
];
/// A minimax polynomial in `x / (x + 2.5)` for `erfc(x) * exp(x²) * (1 + x / 2.5)` on `0..10.1`. Its error is below
/// 7e-8.
const SCALED_ERFC: [f32; 9] =
    [1.0, -1.8209555, 1.6083857, -0.47041446, -0.24557771, 0.047955364, 0.2526682, -0.18690552, 0.04047636];

/// Evaluates a polynomial by Horner's rule. The coefficients start with the constant term.
#[inline(always)]
fn polynomial<V: Arithmetic, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = V::splat(coefficients[N - 1]);
    for degree in (0..N - 1).rev() {
        sum = sum.mul_add(x, V::splat(coefficients[degree]));
    }
    sum
}

#[inline(always)]
pub fn clamp<V: Arithmetic>(x: V, low: f32, high: f32) -> V {
    V::splat(high).min(V::splat(low).max(x))
}

/// The maximum, or NaN if either value is NaN.
#[inline(always)]
pub fn larger<V: Arithmetic>(a: V, b: V) -> V {
    V::select(a.equal(a), a.max(b), a)
}

/// The minimum, or NaN if either value is NaN.
#[inline(always)]
pub fn smaller<V: Arithmetic>(a: V, b: V) -> V {
    V::select(a.equal(a), a.min(b), a)
}

/// Computes `x - power * ln(2)` accurately, by Cody and Waite's argument reduction.
#[inline(always)]
fn reduce_by_ln_2<V: Arithmetic>(x: V, power: V) -> V {
    // `ln(2)` is split in two. The high part has so few bits that its product with `power` is exact.
    const HIGH: f32 = 355.0 / 512.0;
    const LOW: f32 = (std::f64::consts::LN_2 - HIGH as f64) as f32;
    power.mul_add(V::splat(-LOW), power.mul_add(V::splat(-HIGH), x))
}

/// Returns `(m, n)` such that `exp(x) = m * 2^n` and `m` is near 1. `x` must be from -104 to 89.
#[inline(always)]
fn exp_parts<V: Arithmetic>(x: V) -> (V, V) {
    let power = x.mul_add(V::splat(LOG2_E), V::splat(ROUNDER)) - V::splat(ROUNDER);
    (polynomial(reduce_by_ln_2(x, power), EXP), power)
}

/// A cheaper `exp` for `x` from -87 to 89. It may overflow from 88.4 on, slightly before the exact result does.
#[inline(always)]
fn exp_near<V: Arithmetic>(x: V) -> V {
    let (fraction, power) = exp_parts(x);
    fraction.scale_near(power)
}

/// The exponential function. Results that round to zero are selected instead of computed, because underflow is slow.
#[inline(always)]
pub fn exp<V: Arithmetic>(x: V) -> V {
    let vanishes = x.less(V::splat(EXP_FLOOR));
    let (fraction, power) = exp_parts(V::select(vanishes, V::zero(), V::splat(89.0).min(x)));
    V::select(vanishes, V::zero(), fraction.scale(power))
}

#[inline(always)]
pub fn expm1<V: Arithmetic>(x: V) -> V {
    let series = [1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0, 1.0 / 40320.0];
    let (fraction, power) = exp_parts(clamp(x, -30.0, 89.0));
    V::select(x.abs().less(V::splat(0.5)), x * polynomial(x, series), fraction.scale(power) - V::splat(1.0))
}

#[inline(always)]
pub fn log<V: Arithmetic>(x: V) -> V {
    const TWO_POW_23: f32 = (1 << 23) as f32;
    let (one, infinity) = (V::splat(1.0), V::splat(f32::INFINITY));
    let is_subnormal = x.less(V::splat(f32::MIN_POSITIVE));
    let normal = V::select(is_subnormal, x * V::splat(TWO_POW_23), x);
    let exponent = normal.and(infinity);
    let bias = V::select(is_subnormal, V::splat(-150.0), V::splat(-127.0));
    let (fraction, power) =
        (normal.xor(exponent).xor(one), exponent.bits_as_number().mul_add(V::splat(1.0 / TWO_POW_23), bias));
    // The fraction is scaled to lie around 1. Its logarithm is then `2 * atanh(ratio)`, whose series converges fast.
    let is_high = V::splat(SQRT_2).less(fraction);
    let (centre, power) = (V::select(is_high, V::splat(2.0), one), V::select(is_high, power + one, power));
    let ratio = (fraction - centre) / (fraction + centre);
    let usual = power.mul_add(V::splat(LN_2), ratio * polynomial(ratio * ratio, [2.0, 2.0 / 3.0, 0.4, 2.0 / 7.0]));
    let at_most_zero = V::select(x.equal(V::zero()), infinity.negate(), V::splat(f32::NAN));
    V::select(V::zero().less(x), V::select(x.less(infinity), usual, x), at_most_zero)
}

#[inline(always)]
pub fn log1p<V: Arithmetic>(x: V) -> V {
    let sum = V::splat(1.0) + x;
    // This corrects the logarithm for the rounding error in `sum`. It is NaN where the logarithm is infinite, and is
    // then left out.
    let lost = (x - (sum - V::splat(1.0))) / sum;
    keep_zero(x, log(sum) + V::select(lost.equal(lost), lost, V::zero()))
}

/// Returns `x` where it is zero, which preserves the sign of zero, and `value` elsewhere.
#[inline(always)]
fn keep_zero<V: Arithmetic>(x: V, value: V) -> V {
    V::select(x.equal(V::zero()), x, value)
}

/// Computes `sin(x + more * π/2)`, where `more` is a whole number.
#[inline(always)]
fn shifted_sine<V: Arithmetic>(x: V, more: f32) -> V {
    // π/2 is split in four. The first three parts have so few bits that their products with `quarters` are exact.
    const PARTS: [f32; 4] =
        [3217.0 / 2048.0, -1196.0 / (1u64 << 28) as f32, 1091.0 / (1u64 << 40) as f32, -1.6513996e-13];
    let (quarters, mut rest) = (x.mul_add(V::splat(FRAC_2_PI), V::splat(ROUNDER)) - V::splat(ROUNDER), x);
    for part in PARTS {
        rest = quarters.mul_add(V::splat(-part), rest);
    }
    let (quarters, square) = (quarters + V::splat(more), rest * rest);
    let sine = rest * polynomial(square, [1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0]);
    let cosine = polynomial(square, [1.0, -1.0 / 2.0, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40320.0]);
    let is_odd = V::splat(1.0).xor(bit_as_sign(quarters, 0)).less(V::zero());
    V::select(is_odd, cosine, sine).xor(bit_as_sign(quarters, 1))
}

/// Returns -0.0 where the given bit of a small whole number is set, and 0.0 where it is clear.
#[inline(always)]
fn bit_as_sign<V: Arithmetic>(number: V, bit: u32) -> V {
    number.mul_add(V::splat((256 >> bit) as f32), V::splat(ROUNDER)).shift_to_exponent().and(V::splat(-0.0))
}

#[inline(always)]
pub fn sin<V: Arithmetic>(x: V) -> V {
    keep_zero(x, shifted_sine(x, 0.0))
}

#[inline(always)]
pub fn cos<V: Arithmetic>(x: V) -> V {
    shifted_sine(x, 1.0)
}

/// A fast `exp` for `x <= 0`, which gives zero below `floor`. The floor must be about -87 or more. The relative error
/// grows with the magnitude of `x`, to 4e-6 at -87.
#[inline(always)]
pub fn exp_nonpositive<V: Arithmetic>(x: V, floor: f32) -> V {
    let log = V::splat(floor).max(x) * V::splat(LOG2_E);
    let power = log + V::splat(ROUNDER) - V::splat(ROUNDER);
    V::select(x.less(V::splat(floor)), V::zero(), polynomial(log - power, EXP2).scale_near(power))
}

/// Computes `1 + exp(-x)`.
#[inline(always)]
fn sigmoid_denominator<V: Arithmetic>(x: V) -> V {
    // The exponential is split into a number near 2 and half the usual power of two, which is finite even at 89.
    const DOUBLED: [f32; 6] = [2.0 * EXP[0], 2.0 * EXP[1], 2.0 * EXP[2], 2.0 * EXP[3], 2.0 * EXP[4], 2.0 * EXP[5]];
    let (x, bias) = (clamp(x.negate(), -30.0, 89.0), V::splat(ROUNDER + 126.0));
    let biased = x.mul_add(V::splat(LOG2_E), bias);
    polynomial(reduce_by_ln_2(x, biased - bias), DOUBLED).mul_add(biased.shift_to_exponent(), V::splat(1.0))
}

#[inline(always)]
pub fn sigmoid<V: Arithmetic>(x: V) -> V {
    V::splat(1.0) / sigmoid_denominator(x)
}

#[inline(always)]
pub fn silu<V: Arithmetic>(x: V) -> V {
    x / sigmoid_denominator(x)
}

/// Evaluates an odd function. It uses the series where `|x|` is below `limit`. Elsewhere it gives `at_magnitude`, the
/// function's value at `|x|`, the sign of `x`.
#[inline(always)]
fn odd<V: Arithmetic, const N: usize>(x: V, limit: f32, series: [f32; N], at_magnitude: V) -> V {
    let far = at_magnitude.xor(x.and(V::splat(-0.0)));
    V::select(x.abs().less(V::splat(limit)), x * polynomial(x * x, series), far)
}

#[inline(always)]
pub fn tanh<V: Arithmetic>(x: V) -> V {
    let (one, decay) = (V::splat(1.0), exp_near(V::splat(-30.0).max(x.abs() * V::splat(-2.0))));
    odd(x, 0.3, [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0], (one - decay) / (one + decay))
}

/// The probability that a standard normal variable exceeds `x`, for `x >= 0`.
#[inline(always)]
fn normal_tail<V: Arithmetic>(x: V) -> V {
    let end = V::splat(TAIL_END);
    let log = polynomial(end.min(x), LOG2_TAIL);
    let power = log + V::splat(ROUNDER) - V::splat(ROUNDER);
    V::select(end.less(x), V::zero(), polynomial(log - power, EXP2).scale_near(power))
}

#[inline(always)]
pub fn erf<V: Arithmetic>(x: V) -> V {
    const FIRST: f32 = FRAC_2_SQRT_PI;
    let series = [FIRST, -FIRST / 3.0, FIRST / 10.0, -FIRST / 42.0, FIRST / 216.0, -FIRST / 1320.0];
    odd(x, 0.5, series, normal_tail(x.abs() * V::splat(SQRT_2)).mul_add(V::splat(-2.0), V::splat(1.0)))
}

#[inline(always)]
pub fn erfc<V: Arithmetic>(x: V) -> V {
    let size = V::splat(10.2).min(x.abs());
    // Rounding `x²` would cost six bits of the result. So `x` is split, and its top twelve bits are squared exactly.
    let high = size.and(V::splat(f32::from_bits(!0 << 12)));
    let inverse = V::splat(1.0) / (size + V::splat(2.5));
    let scaled = polynomial(size * inverse, SCALED_ERFC) * inverse * V::splat(2.5);
    let tail = scaled * exp_near((high - size) * (high + size)) * exp((high * high).negate());
    V::select(x.less(V::zero()), V::splat(2.0) - tail, tail)
}

#[inline(always)]
pub fn gelu<V: Arithmetic>(x: V) -> V {
    let tail = normal_tail(x.abs());
    x * V::select(x.less(V::zero()), tail, V::splat(1.0) - tail)
}

#[inline(always)]
pub fn gelu_tanh<V: Arithmetic>(x: V) -> V {
    // `(1 + tanh(y)) / 2` is `sigmoid(2y)`.
    const SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    x / sigmoid_denominator(x * polynomial(x * x, [SLOPE, SLOPE * 0.044715]))
}

#[inline(always)]
pub fn hard_sigmoid<V: Arithmetic>(x: V) -> V {
    clamp(x + V::splat(3.0), 0.0, 6.0) * V::splat(1.0 / 6.0)
}

#[inline(always)]
pub fn prelu<V: Arithmetic>(x: V, slope: V) -> V {
    V::select(V::zero().less(x), x, x * slope)
}
