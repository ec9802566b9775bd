//! Lowers PyTorch's activation functions, softmax and dropout.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::UnaryOp::{self, Abs, Exp, Log1p, Relu, Sigmoid};
use lowtide_ir::{BinaryOp, NodeId, ReduceOp, Span};

use super::math::{float_unary, unary};
use crate::aten::call::{Call, wrap_axis};
use crate::aten::entry::{Entry, contiguous, general, out_of_place, pointwise};
use crate::aten::refusal::EXPORT_IN_EVAL_MODE;
use crate::aten::tensors::Value;
use crate::functions::{self, elu};

pub(super) const OPERATORS: &[Entry] = &[
    pointwise("relu", "self", |c| unary(c, Relu)),
    pointwise("sigmoid special_expit", "self", |c| float_unary(c, Sigmoid)),
    pointwise("silu", "self", |c| unary(c, UnaryOp::Silu)),
    pointwise("hardsigmoid", "self", |c| unary(c, UnaryOp::HardSigmoid)),
    pointwise("hardswish", "self", |c| unary(c, UnaryOp::HardSwish)),
    pointwise("gelu", "self approximate:s=none", |c| match c.text("approximate")?.as_str() {
        "none" => unary(c, UnaryOp::Gelu),
        "tanh" => unary(c, UnaryOp::GeluTanh),
        other => bail!(Unsupported, "the approximation `{other}` is not known"),
    }),
    pointwise("relu6", "self", |c| clamp(c, 0.0, 6.0)),
    pointwise("hardtanh", "self min_val=-1 max_val=1", |c| {
        let (low, high) = (c.float("min_val")?, c.float("max_val")?);
        clamp(c, low, high)
    }),
    pointwise("leaky_relu", "self negative_slope=0.01", |c| {
        let slope = c.float("negative_slope")?;
        c.float_formula(|x| x.with(BinaryOp::PRelu, slope))
    }),
    pointwise("rrelu", "self lower=0.125 upper=0.3333333333333333 training=False generator=None", |c| {
        ensure!(!c.flag("training")?, Unsupported, "the model was saved in training mode. {EXPORT_IN_EVAL_MODE}");
        let slope = (c.float("lower")? + c.float("upper")?) / 2.0;
        c.float_formula(|x| x.with(BinaryOp::PRelu, slope))
    }),
    pointwise("prelu", "self weight", prelu),
    pointwise("_prelu_kernel", "self weight", |c| {
        let (x, slopes) = (c.node("self")?, c.node("weight")?);
        c.builder().binary(BinaryOp::PRelu, x, slopes)
    }),
    pointwise("elu", "self alpha=1 scale=1 input_scale=1", |c| {
        let (alpha, scale, input_scale) = (c.float("alpha")?, c.float("scale")?, c.float("input_scale")?);
        c.float_formula(|x| elu(x, alpha, input_scale) * scale)
    }),
    pointwise("selu", "self", |c| c.float_formula(functions::selu)),
    pointwise("celu", "self alpha=1", |c| {
        let alpha = c.float("alpha")?;
        c.float_formula(|x| elu(x, alpha, 1.0 / alpha))
    }),
    pointwise("softplus", "self beta=1 threshold=20", |c| {
        let (beta, threshold) = (c.float("beta")?, c.float("threshold")?);
        c.float_formula(|x| (x * beta).above(threshold).choose(x, functions::softplus(x * beta) / beta))
    }),
    pointwise("mish", "self", |c| c.float_formula(functions::mish)),
    pointwise("log_sigmoid", "self", |c| c.float_formula(|x| x.min(0.0) - (-x.apply(Abs)).apply(Exp).apply(Log1p))),
    pointwise("threshold", "self threshold value", |c| {
        c.formula_of(c.promoted(&["self"]), ["self", "threshold", "value"], |[x, threshold, value]| {
            x.with(BinaryOp::LessEqual, threshold).choose(value, x)
        })
    }),
    pointwise("hardshrink", "self lambd=0.5", |c| {
        let limit = c.float("lambd")?;
        c.float_formula(|x| x.apply(Abs).with(BinaryOp::LessEqual, limit).choose(x.number(0.0), x))
    }),
    pointwise("softshrink", "self lambd=0.5", |c| {
        let limit = c.float("lambd")?;
        c.float_formula(|x| x - x.max(-limit).min(limit))
    }),
    out_of_place("glu", "self dim=-1", glu),
    contiguous("softmax special_softmax", "self dim dtype=None", |c| softmax(c, false)),
    contiguous("log_softmax special_log_softmax", "self dim dtype=None", |c| softmax(c, true)),
    contiguous("_softmax", "self dim half_to_float", |c| softmax(c, false)),
    contiguous("_log_softmax", "self dim half_to_float", |c| softmax(c, true)),
    contiguous("_safe_softmax", "self dim dtype=None", safe_softmax),
    general("dropout feature_dropout alpha_dropout feature_alpha_dropout", "self p train", dropout),
    general("native_dropout", "self p train", |c| {
        ensure!(c.has("train"), Unsupported, "the model was saved in training mode. {EXPORT_IN_EVAL_MODE}");
        dropout(c)?;
        let x = c.node("self")?;
        let shape = c.shape(x);
        let kept = c.builder().full(lowtide_ir::DType::Bool, &shape, true)?;
        Ok(c.tuple_result(&[x, kept]))
    }),
];

fn clamp(c: &mut Call, low: f64, high: f64) -> Result<NodeId> {
    let x = c.node("self")?;
    c.builder().clamp(x, low, high)
}

fn prelu(c: &mut Call) -> Result<NodeId> {
    let (x, slopes) = (c.node("self")?, c.node("weight")?);
    let b = c.builder();
    let slopes = if b.ty(slopes).elements() == 1 { b.reshape(slopes, &[])? } else { b.along_axis(slopes, x, 1)? };
    b.binary(BinaryOp::PRelu, x, slopes)
}

fn glu(c: &mut Call) -> Result<NodeId> {
    let x = c.node("self")?;
    let axis = c.axis("dim", c.rank(x))?;
    let size = c.shape(x)[axis];
    ensure!(size.is_multiple_of(2), Input, "axis {axis} has size {size}, which cannot be halved");
    let values = c.builder().slice(x, axis, Span::new(0, size / 2))?;
    let gates = c.builder().slice(x, axis, Span::new(size / 2, size / 2))?;
    c.formula(c.dtype(x), [values, gates], |[values, gates]| values * gates.apply(Sigmoid))
}

fn softmax(c: &mut Call, log: bool) -> Result<NodeId> {
    let own = if c.flag("half_to_float")? { lowtide_ir::DType::F32 } else { c.promoted(&["self"]) };
    let dtype = c.dtype_or(own)?;
    let x = c.operand("self", dtype)?;
    let (shape, axis) = (c.shape(x), wrap_axis(c.int("dim")?, c.rank(x))?);
    let b = c.builder();
    let rows = if shape.is_empty() { b.unsqueeze(x, 0)? } else { x };
    let rows = b.softmax(rows, axis, log)?;
    b.reshape(rows, &shape)
}

/// A softmax that gives zeros instead of NaN for a row that is all negative infinity.
fn safe_softmax(c: &mut Call) -> Result<NodeId> {
    let (x, weights) = (c.node("self")?, softmax(c, false)?);
    let axis = c.axis("dim", c.rank(x))?;
    c.formula(c.dtype(weights), [x, weights], |[x, weights]| {
        x.reduce(ReduceOp::Max, &[axis]).equals(f64::NEG_INFINITY).choose(x.number(0.0), weights)
    })
}

fn dropout(c: &mut Call) -> Result<Value> {
    ensure!(
        !c.flag("train")? || c.float("p")? == 0.0,
        Unsupported,
        "the model was saved in training mode, so it drops values at random. {EXPORT_IN_EVAL_MODE}"
    );
    Ok(c.value("self").clone())
}
