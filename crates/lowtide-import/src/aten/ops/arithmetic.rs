//! Lowers PyTorch's elementwise operators of several operands: arithmetic, comparisons and selection.
//!
//! The operands are first converted to a common type, by PyTorch's rules of promotion.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::BinaryOp::{self, And, Equal, Less, LessEqual, Max, Min, Or, Pow, Xor};
use lowtide_ir::UnaryOp::{Abs, Log, Not, Rsqrt, Sqrt, Trunc};
use lowtide_ir::{Builder, DType, NodeId};

use crate::aten::call::Call;
use crate::aten::dtype::floating;
use crate::aten::entry::{Entry, out_of_place, pointwise};
use crate::aten::tensors::Value;
use crate::functions;

const PAIR: [&str; 2] = ["self", "other"];

pub(super) const OPERATORS: &[Entry] = &[
    pointwise("add", "self other alpha=1", |c| match c.promoted(&PAIR) {
        DType::Bool => {
            c.formula_of(DType::Bool, ["self", "other", "alpha"], |[a, b, alpha]| a.with(Or, b.with(And, alpha)))
        }
        dtype => c.formula_of(dtype, ["self", "other", "alpha"], |[a, b, alpha]| a + b * alpha),
    }),
    pointwise("sub subtract", "self other alpha=1", |c| {
        c.formula_of(c.promoted(&PAIR), ["self", "other", "alpha"], |[a, b, alpha]| a - b * alpha)
    }),
    pointwise("rsub", "self other alpha=1", |c| {
        c.formula_of(c.promoted(&PAIR), ["self", "other", "alpha"], |[a, b, alpha]| b - a * alpha)
    }),
    pointwise("mul multiply", "self other", |c| match c.promoted(&PAIR) {
        DType::Bool => binary(c, And),
        dtype => c.formula_of(dtype, PAIR, |[a, b]| a * b),
    }),
    pointwise("div divide true_divide", "self other rounding_mode:s=None", divide),
    pointwise("floor_divide", "self other", |c| combine(c, Builder::floor_div)),
    pointwise("remainder", "self other", |c| combine(c, Builder::floor_rem)),
    pointwise("fmod", "self other", |c| binary(c, BinaryOp::Rem)),
    pointwise("pow", "self exponent", power),
    pointwise("atan2 arctan2", "self other", |c| {
        c.formula_of(floating(c.promoted(&PAIR)), PAIR, |[a, b]| a.with(BinaryOp::Atan2, b))
    }),
    pointwise("hypot", "self other", |c| {
        c.formula_of(floating(c.promoted(&PAIR)), PAIR, |[a, b]| functions::hypot(a, b))
    }),
    pointwise("xlogy", "self other", |c| {
        c.formula_of(floating(c.promoted(&PAIR)), PAIR, |[a, b]| {
            a.equals(0.0).with(And, b.equals(b)).choose(a.number(0.0), a * b.apply(Log))
        })
    }),
    pointwise("logaddexp", "self other", |c| {
        c.formula_of(floating(c.promoted(&PAIR)), PAIR, |[a, b]| functions::log_add_exp(a, b))
    }),
    pointwise("maximum max", "self other:T", |c| binary(c, Max)),
    pointwise("minimum min", "self other:T", |c| binary(c, Min)),
    pointwise("clamp clip", "self min=None max=None", clamp),
    pointwise("clamp_min", "self min", clamp),
    pointwise("clamp_max", "self max", clamp),
    pointwise("lerp", "self end weight", |c| {
        c.formula_of(c.promoted(&["self", "end"]), ["self", "end", "weight"], |[start, end, weight]| {
            // Interpolating from the nearer end makes the result exact at both ends.
            let gap = end - start;
            weight.apply(Abs).below(0.5).choose(start + weight * gap, end + (weight - 1.0) * gap)
        })
    }),
    pointwise("addcmul", "self tensor1 tensor2 value=1", |c| {
        let names = ["self", "tensor1", "tensor2", "value"];
        c.formula_of(c.promoted(&names[..3]), names, |[x, a, b, value]| x + a * value * b)
    }),
    pointwise("addcdiv", "self tensor1 tensor2 value=1", |c| {
        let names = ["self", "tensor1", "tensor2", "value"];
        ensure!(c.promoted(&names[1..3]).is_float(), Input, "integers cannot be divided by this operator");
        c.formula_of(c.promoted(&names[..3]), names, |[x, a, b, value]| x + a * value / b)
    }),
    pointwise("eq", "self other", |c| binary(c, Equal)),
    pointwise("ne not_equal", "self other", |c| binary(c, Equal).and_then(|equal| c.builder().unary(Not, equal))),
    pointwise("lt less", "self other", |c| binary(c, Less)),
    pointwise("le less_equal", "self other", |c| binary(c, LessEqual)),
    pointwise("gt greater", "self other", |c| combine(c, |builder, a, b| builder.binary(Less, b, a))),
    pointwise("ge greater_equal", "self other", |c| combine(c, |builder, a, b| builder.binary(LessEqual, b, a))),
    pointwise("bitwise_and __and__", "self other", |c| binary(c, And)),
    pointwise("bitwise_or __or__", "self other", |c| binary(c, Or)),
    pointwise("bitwise_xor __xor__", "self other", |c| binary(c, Xor)),
    pointwise("logical_and", "self other", |c| c.formula_of(DType::Bool, PAIR, |[a, b]| a.with(And, b))),
    pointwise("logical_or", "self other", |c| c.formula_of(DType::Bool, PAIR, |[a, b]| a.with(Or, b))),
    pointwise("logical_xor", "self other", |c| c.formula_of(DType::Bool, PAIR, |[a, b]| a.with(Xor, b))),
    pointwise("where", "condition self other", |c| {
        let dtype = c.promoted(&PAIR);
        let (condition, a, b) =
            (c.operand("condition", DType::Bool)?, c.operand("self", dtype)?, c.operand("other", dtype)?);
        c.builder().select(condition, a, b)
    }),
    out_of_place("masked_fill", "self mask value", |c| {
        let x = c.node("self")?;
        let (mask, value) = (c.operand("mask", DType::Bool)?, c.operand("value", c.dtype(x))?);
        c.builder().select(mask, value, x)
    }),
];

/// Promotes `self` and `other` to their common type, and passes them to `build`.
fn combine(c: &mut Call, build: impl FnOnce(&mut Builder, NodeId, NodeId) -> Result<NodeId>) -> Result<NodeId> {
    let dtype = c.promoted(&PAIR);
    let (a, b) = (c.operand("self", dtype)?, c.operand("other", dtype)?);
    build(c.builder(), a, b)
}

fn binary(c: &mut Call, op: BinaryOp) -> Result<NodeId> {
    combine(c, |builder, a, b| builder.binary(op, a, b))
}

fn divide(c: &mut Call) -> Result<NodeId> {
    let dtype = c.promoted(&PAIR);
    match c.text("rounding_mode")?.as_str() {
        "" => c.formula_of(floating(dtype), PAIR, |[a, b]| a / b),
        "floor" => combine(c, Builder::floor_div),
        "trunc" => c.formula_of(dtype, PAIR, |[a, b]| if dtype.is_float() { (a / b).apply(Trunc) } else { a / b }),
        other => bail!(Unsupported, "the rounding mode `{other}` is not known"),
    }
}

fn power(c: &mut Call) -> Result<NodeId> {
    let names = ["self", "exponent"];
    let dtype = c.promoted(&names);
    let is_number = !matches!(c.value("exponent"), Value::Tensor(_));
    let exponent = if is_number && dtype.is_float() { Some(c.float("exponent")?) } else { None };
    ensure!(
        !is_number || dtype.is_float() || c.int("exponent")? >= 0,
        Input,
        "an integer cannot be raised to a negative power. Convert it to a float first"
    );
    c.formula_of(dtype, names, |[x, power]| match exponent {
        Some(0.5) => x.apply(Sqrt),
        Some(-0.5) => x.apply(Rsqrt),
        Some(-1.0) => x.number(1.0) / x,
        _ => x.with(Pow, power),
    })
}

fn clamp(c: &mut Call) -> Result<NodeId> {
    let dtype = c.promoted(&["self", "min", "max"]);
    let mut x = c.operand("self", dtype)?;
    for (name, op) in [("min", Max), ("max", Min)] {
        if c.has(name) {
            let bound = c.operand(name, dtype)?;
            x = c.builder().binary(op, x, bound)?;
        }
    }
    Ok(x)
}
