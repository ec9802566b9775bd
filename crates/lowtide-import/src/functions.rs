//! Mathematical functions that several frameworks have and the IR lacks, each written once in the IR's primitives.
//!
//! The textbook formulas often overflow, underflow or cancel in an intermediate step. These are arranged so that they
//! stay accurate whenever the final result fits in its element type.

use std::f64::consts::LN_2;

use lowtide_error::Result;
use lowtide_ir::BinaryOp::{Atan2, Or};
use lowtide_ir::UnaryOp::{Abs, Cos, Exp, Expm1, Log, Log1p, Relu, Sign, Sin, Sqrt, Tanh};
use lowtide_ir::{Builder, DType, NodeId};

use crate::formula::{self, Term, widened};

/// Below this, an odd function with a slope of 1 equals its argument, even in f64.
const LINEAR_BELOW: f64 = 1e-9;

pub(crate) fn tan(x: Term<'_>) -> Term<'_> {
    x.apply(Sin) / x.apply(Cos)
}

pub(crate) fn asin(x: Term<'_>) -> Term<'_> {
    x.with(Atan2, cosine_from_sine(x))
}

pub(crate) fn acos(x: Term<'_>) -> Term<'_> {
    cosine_from_sine(x).with(Atan2, x)
}

/// `sqrt(1 - x²)`, factored so that it stays accurate near 1.
fn cosine_from_sine(x: Term<'_>) -> Term<'_> {
    ((-x + 1.0) * (x + 1.0)).apply(Sqrt)
}

/// Computed as `2 sinh(x / 2) cosh(x / 2)`, because `exp(x)` overflows before the result does.
pub(crate) fn sinh(x: Term<'_>) -> Term<'_> {
    let excess = (x.apply(Abs) * 0.5).apply(Expm1);
    let (root, inverse) = (excess + 1.0, x.number(1.0) / (excess + 1.0));
    odd(x, excess * 0.5 * (inverse + 1.0) * (root + inverse))
}

/// Computed from `exp(x / 2)`, because `exp(x)` overflows before the result does.
pub(crate) fn cosh(x: Term<'_>) -> Term<'_> {
    let root = (x.apply(Abs) * 0.5).apply(Exp);
    root * 0.5 * root + x.number(0.5) / (root * root)
}

pub(crate) fn asinh(x: Term<'_>) -> Term<'_> {
    let (size, square) = (x.apply(Abs), x * x);
    odd(x, inverse_hyperbolic(size, size + square / ((square + 1.0).apply(Sqrt) + 1.0)))
}

pub(crate) fn acosh(x: Term<'_>) -> Term<'_> {
    inverse_hyperbolic(x, x - 1.0 + (x - 1.0).apply(Sqrt) * (x + 1.0).apply(Sqrt))
}

pub(crate) fn atanh(x: Term<'_>) -> Term<'_> {
    (x.apply(Log1p) - (-x).apply(Log1p)) * 0.5
}

/// Extends an odd function from its value at `|x|` to `x`. The function must have a slope of 1 at zero.
fn odd<'a>(x: Term<'a>, at_magnitude: Term<'a>) -> Term<'a> {
    x.apply(Abs).below(LINEAR_BELOW).choose(x, at_magnitude * x.apply(Sign))
}

/// The shared end of `asinh` and `acosh`: `log1p(excess)`. For a large `x`, where `excess` may overflow, `log(2x)` is
/// equally accurate and is used instead.
fn inverse_hyperbolic<'a>(x: Term<'a>, excess: Term<'a>) -> Term<'a> {
    x.below(1e9).choose(excess.apply(Log1p), x.apply(Log) + LN_2)
}

/// Computes `sqrt(a² + b²)`. Operands whose squares would overflow or underflow are first scaled by a power of two,
/// which is exact.
pub(crate) fn hypot<'a>(a: Term<'a>, b: Term<'a>) -> Term<'a> {
    let is_infinite = a.apply(Abs).equals(f64::INFINITY).with(Or, b.apply(Abs).equals(f64::INFINITY));
    let [limit, factor] = if a.dtype() == DType::F64 { [400, 700] } else { [50, 100] }.map(|power| 2f64.powi(power));
    let largest = a.apply(Abs).max(b.apply(Abs));
    let if_not_large = largest.below(1.0 / limit).choose(a.number(factor), a.number(1.0));
    let scale = largest.above(limit).choose(a.number(1.0 / factor), if_not_large);
    let (a, b) = (a * scale, b * scale);
    is_infinite.choose(a.number(f64::INFINITY), (a * a + b * b).apply(Sqrt) / scale)
}

pub(crate) fn log_add_exp<'a>(a: Term<'a>, b: Term<'a>) -> Term<'a> {
    // Subtracting two equal infinities would give NaN.
    let gap = a.equals(b).choose(a.number(0.0), (a - b).apply(Abs));
    a.max(b) + (-gap).apply(Exp).apply(Log1p)
}

pub(crate) fn softplus(x: Term<'_>) -> Term<'_> {
    x.apply(Relu) + (-x.apply(Abs)).apply(Exp).apply(Log1p)
}

pub(crate) fn softsign(x: Term<'_>) -> Term<'_> {
    x / (x.apply(Abs) + 1.0)
}

/// Computes `x * tanh(softplus(x))`. The exponential may overflow, since `tanh` gives 1 there in any case.
pub(crate) fn mish(x: Term<'_>) -> Term<'_> {
    x * x.apply(Exp).apply(Log1p).apply(Tanh)
}

/// Computes `alpha * expm1(x * input_scale)` for `x <= 0`, and `x` otherwise.
pub(crate) fn elu(x: Term<'_>, alpha: f64, input_scale: f64) -> Term<'_> {
    x.above(0.0).choose(x, (x * input_scale).apply(Expm1) * alpha)
}

pub(crate) fn selu(x: Term<'_>) -> Term<'_> {
    elu(x, 1.673_263_242_354_377_3, 1.0) * 1.050_700_987_355_480_5
}

/// Converts `x` to `dtype` as the frameworks do on x86 processors. A float is converted to an integer type by way of
/// i32, or of i64 if i32 is too narrow. NaN, and any number outside that intermediate type, becomes its lowest value.
pub(crate) fn cast(builder: &mut Builder, x: NodeId, dtype: DType) -> Result<NodeId> {
    let x = replace_out_of_range(builder, x, dtype)?;
    builder.cast(x, dtype)
}

/// The first step of [`cast`]: replaces the floats that the intermediate integer type cannot hold by its lowest value.
pub(crate) fn replace_out_of_range(builder: &mut Builder, x: NodeId, dtype: DType) -> Result<NodeId> {
    if !(builder.dtype(x).is_float() && dtype.is_integer()) {
        return Ok(x);
    }
    let lowest = if matches!(dtype, DType::I64 | DType::U32) { i64::MIN as f64 } else { i32::MIN.into() };
    formula::evaluate(builder, widened(builder.dtype(x)), [x], |[x]| {
        x.apply(Abs).below(-lowest).choose(x, x.number(lowest))
    })
}
