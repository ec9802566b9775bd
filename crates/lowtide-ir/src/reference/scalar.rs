//! Reference implementations of the elementwise operators, on single elements.
//!
//! Floats are computed in f64 and integers in i64. The caller rounds or wraps the result to the tensor's element type.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use lowtide_error::{Result, bail, ensure};

use crate::op::{BinaryOp, UnaryOp};
use crate::types::Scalar;

/// Applies `op` to one element.
pub fn unary(op: UnaryOp, value: Scalar) -> Scalar {
    match (op, value) {
        (UnaryOp::Not, Scalar::Bool(x)) => Scalar::Bool(!x),
        (UnaryOp::Not, Scalar::Int(x)) => Scalar::Int(!x),
        (UnaryOp::Neg, Scalar::Int(x)) => Scalar::Int(x.wrapping_neg()),
        (UnaryOp::Abs, Scalar::Int(x)) => Scalar::Int(x.wrapping_abs()),
        (UnaryOp::Sign, Scalar::Int(x)) => Scalar::Int(x.signum()),
        (UnaryOp::Relu, Scalar::Int(x)) => Scalar::Int(x.max(0)),
        _ => Scalar::Float(unary_float(op, value.to_f64())),
    }
}

fn unary_float(op: UnaryOp, x: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let hard_sigmoid = |x: f64| (x / 6.0 + 0.5).clamp(0.0, 1.0);
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Abs => x.abs(),
        UnaryOp::Sign if x.is_nan() => x,
        UnaryOp::Sign => f64::from(i8::from(x > 0.0) - i8::from(x < 0.0)),
        UnaryOp::Relu => x.clamp(0.0, f64::INFINITY),
        UnaryOp::Not => f64::from(u8::from(x == 0.0)),
        UnaryOp::Floor => x.floor(),
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Trunc => x.trunc(),
        UnaryOp::Round => x.round_ties_even(),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Rsqrt => 1.0 / x.sqrt(),
        UnaryOp::Exp => x.exp(),
        UnaryOp::Expm1 => x.exp_m1(),
        UnaryOp::Log => x.ln(),
        UnaryOp::Log1p => x.ln_1p(),
        UnaryOp::Sin => x.sin(),
        UnaryOp::Cos => x.cos(),
        UnaryOp::Tanh => x.tanh(),
        UnaryOp::Erf => libm::erf(x),
        UnaryOp::Erfc => libm::erfc(x),
        UnaryOp::Sigmoid => sigmoid(x),
        UnaryOp::Silu => x * sigmoid(x),
        // The textbook forms use `1 + erf` and `1 + tanh`, which lose all precision by cancellation for negative
        // arguments.
        UnaryOp::Gelu => 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2),
        UnaryOp::GeluTanh => x * sigmoid(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x)),
        UnaryOp::HardSigmoid => hard_sigmoid(x),
        UnaryOp::HardSwish => x * hard_sigmoid(x),
    }
}

/// Applies `op` to two elements of the same class. It fails on an integer division by zero.
pub fn binary(op: BinaryOp, a: Scalar, b: Scalar) -> Result<Scalar> {
    if matches!(a, Scalar::Float(_)) {
        binary_float(op, a.to_f64(), b.to_f64())
    } else {
        binary_int(op, a.to_i64(), b.to_i64())
    }
}

fn binary_float(op: BinaryOp, a: f64, b: f64) -> Result<Scalar> {
    Ok(Scalar::Float(match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Rem => a % b,
        BinaryOp::Pow => a.powf(b),
        BinaryOp::Atan2 => a.atan2(b),
        BinaryOp::PRelu if a > 0.0 => a,
        BinaryOp::PRelu => a * b,
        BinaryOp::Min | BinaryOp::Max if a.is_nan() || b.is_nan() => f64::NAN,
        BinaryOp::Min => a.min(b),
        BinaryOp::Max => a.max(b),
        BinaryOp::Equal => return Ok(Scalar::Bool(a == b)),
        BinaryOp::Less => return Ok(Scalar::Bool(a < b)),
        BinaryOp::LessEqual => return Ok(Scalar::Bool(a <= b)),
        BinaryOp::And | BinaryOp::Or | BinaryOp::Xor => bail!(Internal, "{op:?} is not defined on floats"),
    }))
}

fn binary_int(op: BinaryOp, a: i64, b: i64) -> Result<Scalar> {
    ensure!(b != 0 || !matches!(op, BinaryOp::Div | BinaryOp::Rem), Input, "an integer is divided by zero");
    Ok(Scalar::Int(match op {
        BinaryOp::Add => a.wrapping_add(b),
        BinaryOp::Sub => a.wrapping_sub(b),
        BinaryOp::Mul => a.wrapping_mul(b),
        BinaryOp::Div => a.wrapping_div(b),
        BinaryOp::Rem => a.wrapping_rem(b),
        BinaryOp::Pow if b < 0 && a.unsigned_abs() != 1 => 0,
        BinaryOp::Pow => (0..64).rev().fold(1i64, |power, bit| {
            power.wrapping_mul(power).wrapping_mul(if b.unsigned_abs() >> bit & 1 == 1 { a } else { 1 })
        }),
        BinaryOp::Min => a.min(b),
        BinaryOp::Max => a.max(b),
        BinaryOp::Equal => return Ok(Scalar::Bool(a == b)),
        BinaryOp::Less => return Ok(Scalar::Bool(a < b)),
        BinaryOp::LessEqual => return Ok(Scalar::Bool(a <= b)),
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        BinaryOp::Atan2 | BinaryOp::PRelu => bail!(Internal, "{op:?} is not defined on integers"),
    }))
}
