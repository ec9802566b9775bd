//! Lowers ONNX's elementwise arithmetic, comparisons and casts.

use lowtide_error::{Result, ensure};
use lowtide_ir::BinaryOp::{self, Add, And, Atan2, Div, Equal, Less, LessEqual, Max, Min, Mul, Or, Pow, Rem, Sub, Xor};
use lowtide_ir::UnaryOp::{self, Abs, Cos, Exp, Expm1, Log, Log1p, Neg, Not, Sign, Sin, Sqrt};
use lowtide_ir::{Builder, DType, NodeId};

use super::common::{full_like, is_between, keep_where, not_equal};
use crate::onnx::call::{Call, missing};
use crate::onnx::operator::{Operator, one};
use crate::{formula, functions};

pub const OPERATORS: &[Operator] = &[
    one("Abs", |b, c| b.unary(Abs, c.input(0)?)),
    one("Neg", |b, c| b.unary(Neg, c.input(0)?)),
    one("Sign", |b, c| b.unary(Sign, c.input(0)?)),
    one("Floor", |b, c| b.unary(UnaryOp::Floor, c.input(0)?)),
    one("Ceil", |b, c| b.unary(UnaryOp::Ceil, c.input(0)?)),
    one("Round", |b, c| b.unary(UnaryOp::Round, c.input(0)?)),
    one("Sqrt", |b, c| b.unary(Sqrt, c.input(0)?)),
    one("Exp", |b, c| b.unary(Exp, c.input(0)?)),
    one("Expm1", |b, c| b.unary(Expm1, c.input(0)?)),
    one("Log", |b, c| b.unary(Log, c.input(0)?)),
    one("Log1p", |b, c| b.unary(Log1p, c.input(0)?)),
    one("Erf", |b, c| b.unary(UnaryOp::Erf, c.input(0)?)),
    one("Sin", |b, c| b.unary(Sin, c.input(0)?)),
    one("Cos", |b, c| b.unary(Cos, c.input(0)?)),
    one("Not", |b, c| b.unary(Not, c.input(0)?)),
    one("BitwiseNot", |b, c| b.unary(Not, c.input(0)?)),
    one("Reciprocal", reciprocal),
    one("Tan", |b, c| formula::map(b, c.input(0)?, functions::tan)),
    one("Asin", |b, c| formula::map(b, c.input(0)?, functions::asin)),
    one("Acos", |b, c| formula::map(b, c.input(0)?, functions::acos)),
    one("Atan", |b, c| b.binary(Atan2, c.input(0)?, 1.0)),
    one("Sinh", |b, c| formula::map(b, c.input(0)?, functions::sinh)),
    one("Cosh", |b, c| formula::map(b, c.input(0)?, functions::cosh)),
    one("Atanh", |b, c| formula::map(b, c.input(0)?, functions::atanh)),
    one("Asinh", |b, c| formula::map(b, c.input(0)?, functions::asinh)),
    one("Acosh", |b, c| formula::map(b, c.input(0)?, functions::acosh)),
    one("IsNaN", |b, c| not_equal(b, c.input(0)?, c.input(0)?)),
    one("IsInf", is_inf).attributes("detect_negative detect_positive"),
    one("Add", |b, c| binary(b, c, Add)),
    one("Sub", |b, c| binary(b, c, Sub)),
    one("Mul", |b, c| binary(b, c, Mul)),
    one("Div", |b, c| binary(b, c, Div)),
    one("Mod", modulo).attributes("fmod"),
    one("Pow", pow).widened(),
    one("And", |b, c| binary(b, c, And)),
    one("Or", |b, c| binary(b, c, Or)),
    one("Xor", |b, c| binary(b, c, Xor)),
    one("BitwiseAnd", |b, c| binary(b, c, And)),
    one("BitwiseOr", |b, c| binary(b, c, Or)),
    one("BitwiseXor", |b, c| binary(b, c, Xor)),
    one("BitShift", bit_shift).attributes("direction"),
    one("Equal", |b, c| binary(b, c, Equal)),
    one("Less", |b, c| binary(b, c, Less)),
    one("LessOrEqual", |b, c| binary(b, c, LessEqual)),
    one("Greater", |b, c| b.binary(Less, c.input(1)?, c.input(0)?)),
    one("GreaterOrEqual", |b, c| b.binary(LessEqual, c.input(1)?, c.input(0)?)),
    one("Max", |b, c| fold(b, c, Max)),
    one("Min", |b, c| fold(b, c, Min)),
    one("Sum", |b, c| fold(b, c, Add)).widened(),
    one("Mean", |b, c| fold(b, c, Add).and_then(|sum| b.div(sum, c.inputs.len() as i64))).widened(),
    one("Clip", clip).attributes("min max"),
    one("Where", |b, c| b.select(c.input(0)?, c.input(1)?, c.input(2)?)),
    // The other attributes concern 8-bit floats only.
    one("Cast", |b, c| functions::cast(b, c.input(0)?, c.dtype("to")?.ok_or_else(|| missing("to"))?))
        .attributes("to saturate round_mode"),
    one("CastLike", |b, c| functions::cast(b, c.input(0)?, b.dtype(c.input(1)?)))
        .attributes("saturate round_mode")
        .shape_only(1),
];

fn binary(b: &mut Builder, c: &Call, op: BinaryOp) -> Result<NodeId> {
    b.binary(op, c.input(0)?, c.input(1)?)
}

fn fold(b: &mut Builder, c: &Call, op: BinaryOp) -> Result<NodeId> {
    (1..c.inputs.len()).try_fold(c.input(0)?, |total, index| b.binary(op, total, c.input(index)?))
}

fn reciprocal(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let x = c.input(0)?;
    let one = b.scalar(b.dtype(x), 1.0);
    b.div(one, x)
}

fn is_inf(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let x = c.input(0)?;
    ensure!(b.dtype(x).is_float(), Input, "it expects floats, but was given {}", b.dtype(x));
    match (c.int("detect_negative", 1)? != 0, c.int("detect_positive", 1)? != 0) {
        (true, true) => b.unary(Abs, x).and_then(|magnitude| b.binary(Equal, magnitude, f64::INFINITY)),
        (true, false) => b.binary(Equal, x, f64::NEG_INFINITY),
        (false, true) => b.binary(Equal, x, f64::INFINITY),
        (false, false) => full_like(b, x, DType::Bool, false),
    }
}

fn modulo(b: &mut Builder, c: &Call) -> Result<NodeId> {
    if c.flag("fmod")? { binary(b, c, Rem) } else { b.floor_rem(c.input(0)?, c.input(1)?) }
}

/// The exponent's type may differ from the base's. The result has the base's type.
fn pow(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let [base, exponent] = c.first()?;
    let dtype = b.dtype(base);
    let common = match (dtype.is_float(), b.dtype(exponent).is_float()) {
        (true, _) => dtype,
        (false, true) => DType::F64,
        (false, false) => DType::I64,
    };
    let (base, exponent) = (b.cast(base, common)?, b.cast(exponent, common)?);
    let power = b.binary(Pow, base, exponent)?;
    b.cast(power, dtype)
}

/// Shifts by multiplying or dividing by a power of two. A shift that is out of range gives 0, or -1 if it shifts a
/// negative number to the right.
fn bit_shift(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let dtype = b.dtype(c.input(0)?);
    ensure!(dtype.is_integer(), Input, "it expects integers, but was given {dtype}");
    let is_left = c.choice("direction", &[("LEFT", true), ("RIGHT", false)])?;
    let (x, places) = (b.cast(c.input(0)?, DType::I64)?, b.cast(c.input(1)?, DType::I64)?);
    let most = if is_left { 63 } else { 62 };
    let (two, bounded) = (b.scalar(DType::I64, 2i64), b.clamp(places, 0i64, most)?);
    let (power, in_range) = (b.binary(Pow, two, bounded)?, is_between(b, places, 0, most)?);
    let shifted = if is_left {
        let product = b.mul(x, power)?;
        keep_where(b, in_range, product, 0i64)?
    } else {
        // Clearing the low bits first makes the division exact, so that negative numbers round down as a shift does.
        let high_bits = b.unary(Neg, power)?;
        let multiple = b.binary(And, x, high_bits)?;
        let (quotient, sign) = (b.div(multiple, power)?, b.clamp(x, -1i64, 0i64)?);
        b.select(in_range, quotient, sign)?
    };
    b.cast(shifted, dtype)
}

fn clip(b: &mut Builder, c: &Call) -> Result<NodeId> {
    [(Max, "min", 1), (Min, "max", 2)].into_iter().try_fold(c.input(0)?, |x, (op, name, index)| {
        match (c.optional(index)?, c.attribute(name)) {
            (Some(bound), _) => b.reshape(bound, &[]).and_then(|bound| b.binary(op, x, bound)),
            (None, Some(_)) => b.binary(op, x, c.float(name, 0.0)?),
            (None, None) => Ok(x),
        }
    })
}
