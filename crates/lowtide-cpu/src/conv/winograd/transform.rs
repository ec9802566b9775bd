//! Winograd's transforms along one axis, for a filter of three taps. `N` inputs give `N - 2` outputs with `N`
//! multiplications.
//!
//! The taps and the inputs are treated as polynomials, and are evaluated at 0, ±1 and infinity (for `N` = 4), or at 0,
//! ±`A`, ±`B` and infinity (for `N` = 6). All the divisions of the interpolation are in [`outputs`], which runs least
//! often. The arrays always have the size for `N` = 6, and the spare entries hold arbitrary values.

use crate::simd::Vector;

pub const MAX_POINTS: usize = 6;

// These points give less rounding error than the usual 1 and 2, and all their products are exact in f32.
const A: f32 = 0.625;
const B: f32 = 1.5;

/// Computes `x * factor + addend`.
#[inline(always)]
fn times<V: Vector>(x: V, factor: f32, addend: V) -> V {
    x.mul_add(V::splat(factor), addend)
}

/// Transforms three weights into their values at `N` points.
#[inline(always)]
pub fn taps<V: Vector, const N: usize>([g0, g1, g2]: [V; 3]) -> [V; MAX_POINTS] {
    if N == 4 {
        let even = g0 + g2;
        return [g0, even + g1, even - g1, g2, g2, g2];
    }
    let (at_a, at_b) = (times(g2, A * A, g0), times(g2, B * B, g0));
    [g0, times(g1, A, at_a), times(g1, -A, at_a), times(g1, B, at_b), times(g1, -B, at_b), g2]
}

/// Transforms `N` inputs into their values at `N` points.
#[inline(always)]
pub fn inputs<V: Vector, const N: usize>([d0, d1, d2, d3, d4, d5]: [V; MAX_POINTS]) -> [V; MAX_POINTS] {
    if N == 4 {
        return [d0 - d2, d2 + d1, d2 - d1, d3 - d1, d0, d0];
    }
    let (even_a, odd_a) = (times(d2, -B * B, d4), times(d1, -B * B, d3));
    let (even_b, odd_b) = (times(d2, -A * A, d4), times(d1, -A * A, d3));
    [
        times(d0, A * A * B * B, times(d2, -A * A - B * B, d4)),
        times(odd_a, A, even_a),
        times(odd_a, -A, even_a),
        times(odd_b, B, even_b),
        times(odd_b, -B, even_b),
        times(d1, A * A * B * B, times(d3, -A * A - B * B, d5)),
    ]
}

/// Transforms the sums at `N` points into `N - 2` outputs.
#[inline(always)]
pub fn outputs<V: Vector, const N: usize>([m0, m1, m2, m3, m4, m5]: [V; MAX_POINTS]) -> [V; MAX_POINTS - 2] {
    if N == 4 {
        return [times(m1 + m2, 0.5, m0), times(m1 - m2, 0.5, m3), m0, m0];
    }
    const AT_0: f32 = 1.0 / (A * A * B * B);
    const AT_A: f32 = 1.0 / (2.0 * A * A * (A * A - B * B));
    const AT_B: f32 = 1.0 / (2.0 * B * B * (B * B - A * A));
    let (even_a, odd_a, even_b, odd_b) = (m1 + m2, m1 - m2, m3 + m4, m3 - m4);
    [
        times(even_a, AT_A, times(even_b, AT_B, m0 * V::splat(AT_0))),
        times(odd_a, AT_A * A, odd_b * V::splat(AT_B * B)),
        times(even_a, AT_A * A * A, even_b * V::splat(AT_B * B * B)),
        times(odd_a, AT_A * A * A * A, times(odd_b, AT_B * B * B * B, m5)),
    ]
}
