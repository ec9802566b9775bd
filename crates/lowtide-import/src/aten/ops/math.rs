//! Lowers the elementwise mathematical functions of one tensor.

use std::f64::consts::{LN_2, LN_10, PI};

use lowtide_error::Result;
use lowtide_ir::BinaryOp::{And, Atan2, Or, Pow};
use lowtide_ir::UnaryOp::{self, Abs, Cos, Erf, Erfc, Exp, Expm1, Log, Log1p, Not, Round, Sign, Sin, Sqrt, Trunc};
use lowtide_ir::{DType, NodeId};

use crate::aten::call::Call;
use crate::aten::dtype::floating;
use crate::aten::entry::{Entry, pointwise};
use crate::formula::Term;
use crate::functions;

pub(super) const OPERATORS: &[Entry] = &[
    pointwise("neg negative", "self", |c| unary(c, UnaryOp::Neg)),
    pointwise("abs absolute prim::abs", "self", |c| unary(c, Abs)),
    pointwise("sign sgn", "self", sign),
    pointwise("bitwise_not", "self", |c| unary(c, Not)),
    pointwise("logical_not", "self", |c| c.formula_of(DType::Bool, ["self"], |[x]| x.apply(Not))),
    pointwise("floor", "self", |c| round(c, UnaryOp::Floor)),
    pointwise("ceil", "self", |c| round(c, UnaryOp::Ceil)),
    pointwise("trunc fix", "self", |c| round(c, Trunc)),
    pointwise("round", "self", |c| round(c, Round)),
    pointwise("round", "self decimals", |c| {
        let decimals = c.float("decimals")?;
        let power = 10f64.powf(decimals.abs());
        c.float_formula(|x| {
            if decimals < 0.0 { (x / power).apply(Round) * power } else { (x * power).apply(Round) / power }
        })
    }),
    pointwise("frac", "self", |c| c.float_formula(|x| x - x.apply(Trunc))),
    pointwise("square", "self", |c| c.formula_of(c.promoted(&["self"]), ["self"], |[x]| x * x)),
    pointwise("reciprocal", "self", |c| c.float_formula(|x| x.number(1.0) / x)),
    pointwise("sqrt", "self", |c| float_unary(c, Sqrt)),
    pointwise("rsqrt", "self", |c| float_unary(c, UnaryOp::Rsqrt)),
    pointwise("exp", "self", |c| float_unary(c, Exp)),
    pointwise("exp2 special_exp2", "self", |c| c.float_formula(|x| x.number(2.0).with(Pow, x))),
    pointwise("expm1 special_expm1", "self", |c| float_unary(c, Expm1)),
    pointwise("log", "self", |c| float_unary(c, Log)),
    pointwise("log1p special_log1p", "self", |c| float_unary(c, Log1p)),
    pointwise("log2", "self", |c| c.float_formula(|x| logarithm(x, 2.0, LN_2))),
    pointwise("log10", "self", |c| c.float_formula(|x| logarithm(x, 10.0, LN_10))),
    pointwise("logit special_logit", "self eps=None", |c| {
        let margin = c.optional("eps", Call::float)?;
        c.float_formula(|x| {
            let x = margin.map_or(x, |margin| x.max(margin).min(1.0 - margin));
            (x / (-x + 1.0)).apply(Log)
        })
    }),
    pointwise("erf special_erf", "self", |c| float_unary(c, Erf)),
    pointwise("erfc special_erfc", "self", |c| float_unary(c, Erfc)),
    pointwise("sin", "self", |c| float_unary(c, Sin)),
    pointwise("cos", "self", |c| float_unary(c, Cos)),
    pointwise("tan", "self", |c| c.float_formula(functions::tan)),
    pointwise("asin arcsin", "self", |c| c.float_formula(functions::asin)),
    pointwise("acos arccos", "self", |c| c.float_formula(functions::acos)),
    pointwise("atan arctan", "self", |c| c.float_formula(|x| x.with(Atan2, 1.0))),
    pointwise("tanh", "self", |c| float_unary(c, UnaryOp::Tanh)),
    pointwise("sinh", "self", |c| c.float_formula(functions::sinh)),
    pointwise("cosh", "self", |c| c.float_formula(functions::cosh)),
    pointwise("atanh arctanh", "self", |c| c.float_formula(functions::atanh)),
    pointwise("asinh arcsinh", "self", |c| c.float_formula(functions::asinh)),
    pointwise("acosh arccosh", "self", |c| c.float_formula(functions::acosh)),
    pointwise("sinc special_sinc", "self", |c| {
        c.float_formula(|x| x.equals(0.0).choose(x.number(1.0), (x * PI).apply(Sin) / (x * PI)))
    }),
    pointwise("deg2rad", "self", |c| c.float_formula(|x| x * (PI / 180.0))),
    pointwise("rad2deg", "self", |c| c.float_formula(|x| x * (180.0 / PI))),
    pointwise("isnan", "self", |c| c.float_formula(|x| x.is_nan())),
    pointwise("isinf", "self", |c| c.float_formula(|x| x.apply(Abs).equals(f64::INFINITY))),
    pointwise("isposinf", "self", |c| c.float_formula(|x| x.equals(f64::INFINITY))),
    pointwise("isneginf", "self", |c| c.float_formula(|x| x.equals(f64::NEG_INFINITY))),
    pointwise("isfinite", "self", |c| c.float_formula(|x| x.apply(Abs).below(f64::INFINITY))),
    pointwise("signbit", "self", |c| c.float_formula(|x| x.below(0.0).with(Or, (x.number(1.0) / x).below(0.0)))),
    pointwise("nan_to_num", "self nan=None posinf=None neginf=None", nan_to_num),
];

pub(super) fn unary(c: &mut Call, op: UnaryOp) -> Result<NodeId> {
    let x = c.node("self")?;
    c.builder().unary(op, x)
}

/// Applies `op` to `self`, after converting an integer tensor to f32.
pub(super) fn float_unary(c: &mut Call, op: UnaryOp) -> Result<NodeId> {
    let x = c.operand("self", floating(c.promoted(&["self"])))?;
    c.builder().unary(op, x)
}

fn round(c: &mut Call, op: UnaryOp) -> Result<NodeId> {
    if c.promoted(&["self"]).is_float() { unary(c, op) } else { c.node("self") }
}

/// A logarithm that is exact at powers of `base`. Models often round the result, as in `floor(log2(x))`, and an error
/// in the last bit would then change it by one.
fn logarithm(x: Term<'_>, base: f64, log_of_base: f64) -> Term<'_> {
    let estimate = x.apply(Log) / log_of_base;
    let whole = estimate.apply(Round);
    // A subnormal number is so coarse that it can equal the rounded power without being near it.
    let is_near = (estimate - whole).apply(Abs).below(1e-4);
    x.number(base).with(Pow, whole).equals(x).with(And, is_near).choose(whole, estimate)
}

/// Unlike the other frameworks, PyTorch gives 0 for NaN.
fn sign(c: &mut Call) -> Result<NodeId> {
    match c.promoted(&["self"]) {
        DType::Bool => c.node("self"),
        dtype => c.formula_of(dtype, ["self"], |[x]| x.equals(x).choose(x.apply(Sign), x.number(0.0))),
    }
}

fn nan_to_num(c: &mut Call) -> Result<NodeId> {
    let largest = match c.promoted(&["self"]) {
        DType::F16 => lowtide_ir::f16::MAX.to_f64(),
        DType::BF16 => lowtide_ir::bf16::MAX.to_f64(),
        DType::F32 => f32::MAX.into(),
        DType::F64 => f64::MAX,
        _ => return c.node("self"),
    };
    let nan = c.optional("nan", Call::float)?.unwrap_or(0.0);
    let high = c.optional("posinf", Call::float)?.unwrap_or(largest);
    let low = c.optional("neginf", Call::float)?.unwrap_or(-largest);
    c.float_formula(|x| {
        let bounded = x.equals(f64::NEG_INFINITY).choose(x.number(low), x);
        x.is_nan().choose(x.number(nan), x.equals(f64::INFINITY).choose(x.number(high), bounded))
    })
}
