//! Lowers ONNX's activation functions, softmax and dropout.

use lowtide_error::{Result, ensure};
use lowtide_ir::BinaryOp::{Equal, Less, PRelu};
use lowtide_ir::UnaryOp::{self, Relu, Sigmoid, Tanh};
use lowtide_ir::{Builder, DType, NodeId, ReduceOp};

use super::common::{affine, full_like, iota, keep_where};
use crate::onnx::call::Call;
use crate::onnx::operator::{Operator, many, one};
use crate::{formula, functions};

pub const OPERATORS: &[Operator] = &[
    one("Relu", |b, c| b.unary(Relu, c.input(0)?)),
    one("Sigmoid", |b, c| b.unary(Sigmoid, c.input(0)?)),
    one("Tanh", |b, c| b.unary(Tanh, c.input(0)?)),
    one("HardSwish", |b, c| b.unary(UnaryOp::HardSwish, c.input(0)?)),
    one("PRelu", |b, c| b.binary(PRelu, c.input(0)?, c.input(1)?)),
    one("LeakyRelu", |b, c| b.binary(PRelu, c.input(0)?, c.float("alpha", 0.01)?)).attributes("alpha").widened(),
    one("HardSigmoid", |b, c| hard_sigmoid(b, c.input(0)?, c.float("alpha", 0.2)?, c.float("beta", 0.5)?))
        .attributes("alpha beta")
        .widened(),
    one("ThresholdedRelu", |b, c| thresholded_relu(b, c.input(0)?, c.float("alpha", 1.0)?))
        .attributes("alpha")
        .widened(),
    one("Elu", |b, c| elu(b, c.input(0)?, c.float("alpha", 1.0)?, 1.0)).attributes("alpha").widened(),
    one("Celu", |b, c| elu(b, c.input(0)?, c.float("alpha", 1.0)?, c.float("alpha", 1.0)?))
        .attributes("alpha")
        .widened(),
    one("Selu", selu).attributes("alpha gamma").widened(),
    one("Softplus", |b, c| formula::map(b, c.input(0)?, functions::softplus)),
    one("Softsign", |b, c| formula::map(b, c.input(0)?, functions::softsign)),
    one("Mish", |b, c| formula::map(b, c.input(0)?, functions::mish)),
    one("Shrink", shrink).attributes("bias lambd").widened(),
    one("Gelu", gelu).attributes("approximate"),
    one("GeGLU", |b, c| gelu(b, c).and_then(|gate| b.mul(gate, c.input(1)?))).attributes("approximate").widened(),
    one("Swish", |b, c| swish(b, c, 1.0)).attributes("alpha").widened(),
    one("SwiGLU", |b, c| swish(b, c, 1.0).and_then(|gate| b.mul(gate, c.input(1)?))).attributes("alpha").widened(),
    one("Softmax", |b, c| along_rows(b, c, |b, x, axis| b.softmax(x, axis, false))).attributes("axis"),
    one("LogSoftmax", |b, c| along_rows(b, c, |b, x, axis| b.softmax(x, axis, true))).attributes("axis"),
    one("Hardmax", |b, c| along_rows(b, c, hardmax)).attributes("axis"),
    many("Dropout", dropout).attributes("ratio seed").static_inputs(&[1, 2]),
];

pub fn hard_sigmoid(b: &mut Builder, x: NodeId, alpha: f64, beta: f64) -> Result<NodeId> {
    if alpha as f32 == 1.0 / 6.0 && beta == 0.5 {
        return b.unary(UnaryOp::HardSigmoid, x);
    }
    let line = affine(b, x, alpha, beta)?;
    b.clamp(line, 0.0, 1.0)
}

pub fn thresholded_relu(b: &mut Builder, x: NodeId, threshold: f64) -> Result<NodeId> {
    let threshold = b.scalar(b.dtype(x), threshold);
    let passes = b.binary(Less, threshold, x)?;
    keep_where(b, passes, x, 0.0)
}

/// Computes `alpha * expm1(x / width)` below zero, and `x` above it.
pub fn elu(b: &mut Builder, x: NodeId, alpha: f64, width: f64) -> Result<NodeId> {
    formula::map(b, x, |x| functions::elu(x, alpha, 1.0 / width))
}

fn selu(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let curve = elu(b, c.input(0)?, c.float("alpha", 1.673_263_2)?, 1.0)?;
    b.mul(curve, c.float("gamma", 1.050_701)?)
}

fn shrink(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (dtype, bias, limit) = (b.dtype(c.input(0)?), c.float("bias", 0.0)?, c.float("lambd", 0.5)?);
    let x = b.cast(c.input(0)?, if dtype.is_float() { dtype } else { DType::F64 })?;
    let shrunk =
        formula::map(b, x, |x| x.below(-limit).choose(x + bias, x.above(limit).choose(x - bias, x.number(0.0))))?;
    b.cast(shrunk, dtype)
}

fn gelu(b: &mut Builder, c: &Call) -> Result<NodeId> {
    b.unary(c.choice("approximate", &[("none", UnaryOp::Gelu), ("tanh", UnaryOp::GeluTanh)])?, c.input(0)?)
}

/// Computes `x * sigmoid(alpha * x)`.
pub fn swish(b: &mut Builder, c: &Call, default_alpha: f32) -> Result<NodeId> {
    let (x, alpha) = (c.input(0)?, c.float("alpha", default_alpha)?);
    if alpha == 1.0 {
        return b.unary(UnaryOp::Silu, x);
    }
    let scaled = b.mul(x, alpha)?;
    let gate = b.unary(Sigmoid, scaled)?;
    b.mul(x, gate)
}

/// Runs `apply` along the `axis` attribute. Before opset 13, all axes from `axis` on are flattened into one row first.
fn along_rows(b: &mut Builder, c: &Call, apply: fn(&mut Builder, NodeId, usize) -> Result<NodeId>) -> Result<NodeId> {
    let x = c.input(0)?;
    let shape = b.shape(x).to_vec();
    if c.opset >= 13 {
        return apply(b, x, c.axis(-1, shape.len())?);
    }
    let axis = c.axis(1, shape.len())?;
    let rows = b.reshape(x, &[&shape[..axis], &[shape[axis..].iter().product()]].concat())?;
    let rows = apply(b, rows, axis)?;
    b.reshape(rows, &shape)
}

fn hardmax(b: &mut Builder, x: NodeId, axis: usize) -> Result<NodeId> {
    if b.ty(x).elements() == 0 {
        return Ok(x);
    }
    let (size, trailing) = (b.shape(x)[axis], b.rank(x) - axis - 1);
    let (winner, positions) = (b.reduce(ReduceOp::ArgMax, x, &[axis], true)?, iota(b, size, trailing)?);
    let wins = b.binary(Equal, winner, positions)?;
    b.cast(wins, b.dtype(x))
}

fn dropout(b: &mut Builder, c: &Call) -> Result<Vec<NodeId>> {
    let x = c.input(0)?;
    if c.known_scalar(b, 2)?.is_some_and(|training| training.to_bool()) {
        let drops = c.known_scalar(b, 1)?.is_none_or(|ratio| ratio.to_bool());
        ensure!(!drops, Unsupported, "it is in training mode, which is random. Export the model in evaluation mode");
    }
    Ok(vec![x, full_like(b, x, if c.opset < 10 { b.dtype(x) } else { DType::Bool }, true)?])
}
