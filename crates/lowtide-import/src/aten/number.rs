//! Python's arithmetic on plain numbers, which is how PyTorch programs compute shapes.
//!
//! It is evaluated while tracing, and adds nothing to the graph.

use std::cmp::Ordering;

use lowtide_error::{Result, ensure, error};
use lowtide_ir::Scalar::{self, Bool, Float, Int};
use lowtide_ir::Tree;

/// An operator on numbers. It returns `None` if it is not defined for these operands.
pub(crate) type Arithmetic = fn(&[Scalar]) -> Option<Result<Scalar>>;

pub(crate) fn to_value<T>(number: Scalar) -> Tree<T> {
    match number {
        Bool(value) => Tree::Bool(value),
        Int(value) => Tree::Int(value),
        Float(value) => Tree::Float(value),
    }
}

pub(crate) fn from_value<T>(value: &Tree<T>) -> Option<Scalar> {
    match *value {
        Tree::Bool(value) => Some(Bool(value)),
        Tree::Int(value) => Some(Int(value)),
        Tree::Float(value) => Some(Float(value)),
        _ => None,
    }
}

/// Looks up an operator of TorchScript, `operator`, `math` or `torch.sym_*` by its name without a namespace.
pub(crate) fn find(name: &str) -> Option<Arithmetic> {
    Some(match name {
        "add" => |n| binary(n, i64::checked_add, |a, b| a + b),
        "sub" => |n| binary(n, i64::checked_sub, |a, b| a - b),
        "mul" => |n| binary(n, i64::checked_mul, |a, b| a * b),
        "div" | "truediv" => |n| floats(n, |[a, b]| a / b),
        "floordiv" => |n| binary(n, |a, b| a.checked_sub(modulo(a, b)?)?.checked_div(b), |a, b| (a / b).floor()),
        "remainder" | "mod" => |n| binary(n, modulo, float_modulo),
        "fmod" => |n| floats(n, |[a, b]| a % b),
        "pow" => |n| floats(n, |[a, b]| a.powf(b)),
        // TorchScript's `pow` always gives a float, but Python's gives an integer for integers.
        "python_pow" => |n| binary(n, |a, b| a.checked_pow(b.try_into().ok()?), f64::powf),
        "max" | "sym_max" => |n| binary(n, |a, b| Some(a.max(b)), f64::max),
        "min" | "sym_min" => |n| binary(n, |a, b| Some(a.min(b)), f64::min),
        "__lshift__" | "lshift" => |n| binary(n, |a, b| a.checked_shl(b.try_into().ok()?), |_, _| f64::NAN),
        "__rshift__" | "rshift" => |n| binary(n, |a, b| a.checked_shr(b.try_into().ok()?), |_, _| f64::NAN),
        "__and__" | "and_" => |n| bitwise(n, |a, b| a & b),
        "__or__" | "or_" => |n| bitwise(n, |a, b| a | b),
        "__xor__" => |n| bitwise(n, |a, b| a ^ b),
        "eq" => |n| compare(n, |order| order == Some(Ordering::Equal)),
        "ne" => |n| compare(n, |order| order != Some(Ordering::Equal)),
        "lt" => |n| compare(n, |order| order.is_some_and(Ordering::is_lt)),
        "le" => |n| compare(n, |order| order.is_some_and(Ordering::is_le)),
        "gt" => |n| compare(n, |order| order.is_some_and(Ordering::is_gt)),
        "ge" => |n| compare(n, |order| order.is_some_and(Ordering::is_ge)),
        "neg" => |n| unary(n, |x| if let Float(x) = x { Float(-x) } else { Int(x.to_i64().wrapping_neg()) }),
        "abs" => |n| unary(n, |x| if let Float(x) = x { Float(x.abs()) } else { Int(x.to_i64().wrapping_abs()) }),
        "pos" => |n| unary(n, |x| x),
        "__not__" | "sym_not" => |n| unary(n, |x| Bool(!x.to_bool())),
        "Bool" => |n| unary(n, |x| Bool(x.to_bool())),
        "Int" | "sym_int" | "trunc" => |n| to_integer(n, f64::trunc),
        "floor" => |n| to_integer(n, f64::floor),
        "ceil" => |n| to_integer(n, f64::ceil),
        "Float" | "sym_float" => |n| floats(n, |[x]| x),
        "round" => |n| floats(n, |[x]| x.round_ties_even()),
        "fabs" => |n| floats(n, |[x]| x.abs()),
        "sqrt" | "_sym_sqrt" => |n| floats(n, |[x]| x.sqrt()),
        "exp" => |n| floats(n, |[x]| x.exp()),
        "log" => |n| floats(n, |[x]| x.ln()).or_else(|| floats(n, |[x, base]| x.ln() / base.ln())),
        "log10" => |n| floats(n, |[x]| x.log10()),
        "log1p" => |n| floats(n, |[x]| x.ln_1p()),
        "sin" => |n| floats(n, |[x]| x.sin()),
        "cos" => |n| floats(n, |[x]| x.cos()),
        "tan" => |n| floats(n, |[x]| x.tan()),
        "tanh" => |n| floats(n, |[x]| x.tanh()),
        "isnan" => |n| unary(n, |x| Bool(x.to_f64().is_nan())),
        "isinf" => |n| unary(n, |x| Bool(x.to_f64().is_infinite())),
        "__round_to_zero_floordiv" => |n| binary(n, i64::checked_div, |a, b| (a / b).trunc()),
        "__range_length" => |n| match *n {
            [Int(start), Int(end), Int(step)] => Some(checked(range_length(start, end, step))),
            _ => None,
        },
        "__derive_index" => |n| match *n {
            [Int(index), Int(start), Int(step)] => {
                Some(checked(index.checked_mul(step).and_then(|n| n.checked_add(start))))
            }
            _ => None,
        },
        _ => return None,
    })
}

fn checked(result: Option<i64>) -> Result<Scalar> {
    result.map(Int).ok_or_else(|| error!(Input, "an integer overflows or is divided by zero"))
}

fn modulo(a: i64, b: i64) -> Option<i64> {
    a.checked_rem(b).map(|rest| if rest != 0 && (rest < 0) != (b < 0) { rest + b } else { rest })
}

fn float_modulo(a: f64, b: f64) -> f64 {
    let rest = a % b;
    if rest != 0.0 && (rest < 0.0) != (b < 0.0) { rest + b } else { rest }
}

fn range_length(start: i64, end: i64, step: i64) -> Option<i64> {
    let distance = end.checked_sub(start)?.checked_mul(step.signum())?.max(0) as u64;
    (step != 0).then(|| distance.div_ceil(step.unsigned_abs()) as i64)
}

fn unary(operands: &[Scalar], apply: fn(Scalar) -> Scalar) -> Option<Result<Scalar>> {
    if let [x] = *operands { Some(Ok(apply(x))) } else { None }
}

fn to_integer(operands: &[Scalar], round: fn(f64) -> f64) -> Option<Result<Scalar>> {
    let convert = |x: f64| {
        ensure!(x.is_finite(), Input, "{x} cannot be converted to an integer");
        Ok(Int(round(x) as i64))
    };
    if let [Float(x)] = *operands { Some(convert(x)) } else { unary(operands, |x| Int(x.to_i64())) }
}

fn floats<const N: usize>(operands: &[Scalar], apply: fn([f64; N]) -> f64) -> Option<Result<Scalar>> {
    let operands: [Scalar; N] = operands.try_into().ok()?;
    Some(Ok(Float(apply(operands.map(Scalar::to_f64)))))
}

fn binary(
    operands: &[Scalar],
    ints: fn(i64, i64) -> Option<i64>,
    floats: fn(f64, f64) -> f64,
) -> Option<Result<Scalar>> {
    match *operands {
        [a @ Float(_), b] | [a, b @ Float(_)] => Some(Ok(Float(floats(a.to_f64(), b.to_f64())))),
        [a, b] => Some(checked(ints(a.to_i64(), b.to_i64()))),
        _ => None,
    }
}

fn bitwise(operands: &[Scalar], apply: fn(i64, i64) -> i64) -> Option<Result<Scalar>> {
    match *operands {
        [Bool(a), Bool(b)] => Some(Ok(Bool(apply(a.into(), b.into()) != 0))),
        [a, b] => Some(Ok(Int(apply(a.to_i64(), b.to_i64())))),
        _ => None,
    }
}

fn compare(operands: &[Scalar], holds: fn(Option<Ordering>) -> bool) -> Option<Result<Scalar>> {
    match *operands {
        [Int(a), Int(b)] => Some(Ok(Bool(holds(Some(a.cmp(&b)))))),
        [a, b] => Some(Ok(Bool(holds(a.to_f64().partial_cmp(&b.to_f64()))))),
        _ => None,
    }
}
