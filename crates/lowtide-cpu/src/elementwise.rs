//! Vector loops that apply one operator to runs of f32. Truth values are represented as 0.0 and 1.0.
//!
//! Operands are contiguous along a row, and the loops go through each row a vector at a time. Long formulas take four
//! vectors at a time (see [`Four`]).

use lowtide_ir::{BinaryOp, UnaryOp};

use crate::copy::convert;
use crate::matrix::Matrix;
use crate::simd::four::{self, Four};
use crate::simd::loops::{fold, map};
use crate::simd::{Rounding, Simd, Vector, dispatch, inlined, math, unroll};

/// Applies `op` to each element of a matrix.
///
/// # Safety
/// Both matrices must have contiguous rows. `source` must be readable and `target` writable over `extent`. They may be
/// the same matrix, but must not overlap in any other way.
pub unsafe fn unary(simd: Simd, op: UnaryOp, source: Matrix<f32>, target: Matrix<f32>, extent: [usize; 2]) {
    // SAFETY: the matrices and the extent are passed on unchanged, to a function with the same requirements.
    unsafe { dispatch!(simd, vector_unary(op, source, target, extent)) }
}

/// Applies `op` to `len` pairs of elements.
///
/// # Safety
/// `a` and `b` must be readable, and `target` writable, for `len` floats. The target may equal a source, but must not
/// overlap one in any other way.
pub unsafe fn binary(simd: Simd, op: BinaryOp, [a, b]: [*const f32; 2], target: *mut f32, len: usize) {
    let function: fn(f32, f32) -> f32 = match op {
        BinaryOp::Rem => |a, b| a % b,
        BinaryOp::Pow => f32::powf,
        BinaryOp::Atan2 => f32::atan2,
        // SAFETY: the pointers and `len` are passed on unchanged, to a function with the same requirements.
        _ => return unsafe { dispatch!(simd, vector_binary(op, [a, b], target, len)) },
    };
    // SAFETY: `index < len`, and the caller guarantees `len` floats at all three pointers.
    (0..len).for_each(|index| unsafe { *target.add(index) = function(*a.add(index), *b.add(index)) });
}

/// Chooses between two values. The sources are the condition, the value if it is true, and the value if it is false.
///
/// # Safety
/// The requirements of [`binary`] apply to all three sources and the target.
pub unsafe fn select(simd: Simd, sources: [*const f32; 3], target: *mut f32, len: usize) {
    // SAFETY: the pointers and `len` are passed on unchanged, to a function with the same requirements.
    unsafe { dispatch!(simd, vector_select(sources, target, len)) }
}

#[inline(always)]
fn mask_to_float<V: Vector>(mask: V::Mask) -> V {
    V::select(mask, V::splat(1.0), V::zero())
}

/// The body of [`unary`] for one instruction set.
///
/// # Safety
/// The requirements of [`unary`] apply.
#[inline(always)]
unsafe fn vector_unary<V: Vector>(op: UnaryOp, source: Matrix<f32>, target: Matrix<f32>, [rows, len]: [usize; 2]) {
    macro_rules! each {
        ($x:ident => $value:expr) => {
            for row in 0..rows {
                // SAFETY: `row < rows`, and the caller guarantees `len` floats in each row of both matrices.
                unsafe { map!(V, [$x] = [source.at(row, 0)], target.at(row, 0), len => $value) }
            }
        };
    }
    macro_rules! in_fours {
        ($function:path) => {
            // SAFETY: the caller guarantees both matrices over `[rows, len]`, with contiguous rows.
            V::enable(inlined!(|| unsafe {
                map_in_fours::<V>(source, target, [rows, len], inlined!(|x| $function(x)))
            }))
        };
    }
    match op {
        UnaryOp::Neg => each!(x => x.negate()),
        UnaryOp::Abs => each!(x => x.abs()),
        UnaryOp::Sign => {
            each!(x => V::select(x.equal(x), mask_to_float::<V>(V::zero().less(x)) - mask_to_float(x.less(V::zero())), x));
        }
        UnaryOp::Relu => each!(x => V::zero().max(x)),
        UnaryOp::Not => each!(x => mask_to_float::<V>(x.equal(V::zero()))),
        UnaryOp::Floor => each!(x => x.round(Rounding::Down)),
        UnaryOp::Ceil => each!(x => x.round(Rounding::Up)),
        UnaryOp::Trunc => each!(x => x.round(Rounding::TowardsZero)),
        UnaryOp::Round => each!(x => x.round(Rounding::Nearest)),
        UnaryOp::Sqrt => each!(x => x.sqrt()),
        UnaryOp::Rsqrt => each!(x => V::splat(1.0) / x.sqrt()),
        UnaryOp::Exp => in_fours!(math::exp),
        UnaryOp::Tanh => in_fours!(math::tanh),
        UnaryOp::Erf => in_fours!(math::erf),
        UnaryOp::Erfc => in_fours!(math::erfc),
        UnaryOp::Sigmoid => in_fours!(math::sigmoid),
        UnaryOp::Silu => in_fours!(math::silu),
        UnaryOp::Gelu => in_fours!(math::gelu),
        UnaryOp::GeluTanh => in_fours!(math::gelu_tanh),
        UnaryOp::HardSigmoid => each!(x => math::hard_sigmoid(x)),
        UnaryOp::HardSwish => each!(x => x * math::hard_sigmoid(x)),
        UnaryOp::Expm1 => in_fours!(math::expm1),
        UnaryOp::Log => in_fours!(math::log),
        UnaryOp::Log1p => in_fours!(math::log1p),
        // SAFETY: the caller guarantees both matrices over `[rows, len]`, and that they are equal or disjoint.
        UnaryOp::Sin | UnaryOp::Cos if unsafe { has_huge_angle::<V>(source, [rows, len]) } => unsafe {
            convert(source, target, [rows, len], if op == UnaryOp::Sin { f32::sin } else { f32::cos });
        },
        UnaryOp::Sin => in_fours!(math::sin),
        UnaryOp::Cos => in_fours!(math::cos),
    }
}

/// Whether any angle is NaN or too large for the vector code. Such blocks are left to the C library.
///
/// # Safety
/// `angles` must have `rows` rows of `len` contiguous, readable floats.
#[inline(always)]
unsafe fn has_huge_angle<V: Vector>(angles: Matrix<f32>, [rows, len]: [usize; 2]) -> bool {
    let mut is_huge = false;
    for row in 0..rows {
        // SAFETY: `row < rows`, and `fold` keeps `at + lanes` within the row's `len` floats.
        let largest = unsafe {
            fold(len, 0.0, inlined!(|at, lanes| V::load_some(angles.at(row, at), lanes).abs()), math::larger)
        };
        is_huge |= largest.is_nan() || largest > math::MAX_ANGLE;
    }
    is_huge
}

/// Applies a long formula to four vectors at a time. They are neighbours in a row if the rows are long enough, and
/// otherwise come from four different rows.
///
/// # Safety
/// The requirements of [`unary`] apply.
#[inline(always)]
unsafe fn map_in_fours<V: Vector>(
    source: Matrix<f32>,
    target: Matrix<f32>,
    [rows, len]: [usize; 2],
    function: impl Fn(Four<V>) -> Four<V>,
) {
    let is_narrow = len < 4 * V::LANES;
    let (down, across) = if is_narrow { (1, 0) } else { (0, V::LANES) };
    for row in (0..rows).step_by(1 + 3 * down) {
        // Where fewer than four rows remain, the last one is repeated.
        let members = four::each!(i => (row + i * down).min(rows - 1));
        let from = four::each!(i => source.at(members[i], i * across));
        let to = four::each!(i => target.at(members[i], i * across));
        let (step, mut at) = (V::LANES + 3 * across, 0);
        // SAFETY: `members` are below `rows`, and both branches stop at `len`. All four vectors are loaded before any
        // is stored, so a repeated row is right even when the target is the source.
        unsafe {
            while at + step <= len {
                let results = function(Four(four::each!(i => V::load(from[i].add(at)))));
                unroll!(i < 4 => { results.0[i].store(to[i].add(at)) });
                at += step;
            }
            if at < len {
                let lanes = four::each!(i => (len - at).saturating_sub(i * across));
                let results = function(Four(four::each!(i => V::load_some(from[i].wrapping_add(at), lanes[i]))));
                unroll!(i < 4 => { results.0[i].store_some(to[i].wrapping_add(at), lanes[i]) });
            }
        }
    }
}

/// The body of [`binary`] for one instruction set.
///
/// # Safety
/// The requirements of [`binary`] apply.
#[inline(always)]
unsafe fn vector_binary<V: Vector>(op: BinaryOp, sources: [*const f32; 2], target: *mut f32, len: usize) {
    macro_rules! each {
        ($a:ident, $b:ident => $value:expr) => {
            // SAFETY: the caller guarantees `len` floats at both sources and at the target.
            unsafe { map!(V, [$a, $b] = sources, target, len => $value) }
        };
    }
    match op {
        BinaryOp::Add => each!(a, b => a + b),
        BinaryOp::Sub => each!(a, b => a - b),
        BinaryOp::Mul | BinaryOp::And => each!(a, b => a * b),
        BinaryOp::Div => each!(a, b => a / b),
        BinaryOp::PRelu => each!(a, b => math::prelu(a, b)),
        BinaryOp::Min => each!(a, b => math::smaller(a, b)),
        BinaryOp::Max | BinaryOp::Or => each!(a, b => math::larger(a, b)),
        BinaryOp::Equal => each!(a, b => mask_to_float::<V>(a.equal(b))),
        BinaryOp::Less => each!(a, b => mask_to_float::<V>(a.less(b))),
        BinaryOp::LessEqual => each!(a, b => mask_to_float::<V>(a.less_equal(b))),
        BinaryOp::Xor => each!(a, b => a.xor(b)),
        BinaryOp::Rem | BinaryOp::Pow | BinaryOp::Atan2 => unreachable!("{op:?} is left to the C library"),
    }
}

/// The body of [`select`] for one instruction set.
///
/// # Safety
/// The requirements of [`select`] apply.
#[inline(always)]
unsafe fn vector_select<V: Vector>(sources: [*const f32; 3], target: *mut f32, len: usize) {
    // SAFETY: the caller guarantees `len` floats at all three sources and at the target.
    unsafe { map!(V, [condition, a, b] = sources, target, len => V::select(condition.equal(V::zero()), b, a)) }
}
