//! Recognises activations that an exporter wrote out in arithmetic, and replaces each by one operator.
//!
//! Exporters associate and factor the same formula in many ways, so matching its structure would miss some. Instead, a
//! small expression of one tensor is evaluated at a set of probe values, and compared with each known activation. Few
//! operators are allowed in the expression, so one that agrees at every probe is the same function.

use std::collections::BTreeSet;

use lowtide_error::Result;
use lowtide_ir::{BinaryOp, Builder, DType, NodeId, Op, Scalar, UnaryOp, evaluate};

use super::number;

const ACTIVATIONS: [UnaryOp; 5] =
    [UnaryOp::Silu, UnaryOp::Gelu, UnaryOp::GeluTanh, UnaryOp::HardSigmoid, UnaryOp::HardSwish];

const MAX_NODES: usize = 12;

/// The difference that rounding a formula's constants to f32 can cause. The exact GELU and its tanh approximation
/// differ by a thousand times this.
const TOLERANCE: f64 = 3e-7;

/// Replaces the expression that ends at `id`, if it computes a known activation of one tensor.
pub fn recognise(builder: &mut Builder, id: NodeId) -> Result<Option<NodeId>> {
    if builder.dtype(id) != DType::F32 || builder.node(id).constant.is_some() {
        return Ok(None);
    }
    // The expression grows backwards from `id`, taking the latest node first. Whenever the frontier is a single node,
    // the body is a function of that node alone.
    let (mut body, mut frontier) = (Vec::new(), BTreeSet::from([id]));
    while let Some(latest) =
        frontier.pop_last().filter(|&node| body.len() < MAX_NODES && is_allowed(&builder.node(node).op))
    {
        body.push(latest);
        frontier.extend(builder.node(latest).operands.iter().filter(|&&operand| number(builder, operand).is_none()));
        let (Some(&x), 1, 2..) = (frontier.first(), frontier.len(), body.len()) else { continue };
        let agrees = |activation: &UnaryOp| {
            probes().all(|probe| {
                let expected = evaluate::unary(*activation, probe.into()).to_f64();
                let scale = if *activation == UnaryOp::HardSigmoid { 1.0 } else { expected.abs().max(1.0) };
                let value = value_at(builder, &body, probe);
                // Where the activation has saturated, the values must agree exactly. A tiny difference there is a
                // deliberate epsilon, which protects a later logarithm or division.
                let is_saturated = probe.abs() >= 1e5 && expected.abs() <= 1.0;
                if is_saturated {
                    value as f32 == expected as f32
                } else {
                    (value - expected).abs() <= TOLERANCE * scale
                }
            })
        };
        if let Some(activation) = ACTIVATIONS.into_iter().find(agrees) {
            let (result, shape) = (builder.unary(activation, x)?, builder.shape(id).to_vec());
            return builder.reshape(result, &shape).map(Some);
        }
    }
    Ok(None)
}

fn is_allowed(op: &Op) -> bool {
    use {BinaryOp::*, UnaryOp::*};
    matches!(
        op,
        Op::Binary(Add | Sub | Mul | Div | Pow | Min | Max)
            | Op::Unary(Neg | Relu | Erf | Erfc | Tanh | Sigmoid | HardSigmoid)
    )
}

/// Returns the probe values. They are dense where the activations curve, and extend to the ends of f32's range, where
/// an extra clamp would show.
fn probes() -> impl Iterator<Item = f64> {
    let near = (1..=24).map(|step| f64::from(step) * 0.27).chain([1e-3, 0.05, 3.0, 10.0, 100.0, 1e5, 1e12, 3e38]);
    near.flat_map(|probe| [probe, -probe])
}

/// Evaluates `body`, which lists its result first, with `x` as the value of the one tensor that it reads.
fn value_at(builder: &Builder, body: &[NodeId], x: f64) -> f64 {
    let mut values = [0.0; MAX_NODES];
    for (index, &id) in body.iter().enumerate().rev() {
        let node = builder.node(id);
        let operand = |which: usize| {
            let id = node.operands[which];
            let computed = body.iter().position(|&member| member == id).map(|at| values[at]);
            Scalar::Float(computed.or_else(|| number(builder, id)).unwrap_or(x))
        };
        values[index] = match node.op {
            Op::Unary(op) => evaluate::unary(op, operand(0)).to_f64(),
            Op::Binary(op) => evaluate::binary(op, operand(0), operand(1)).map_or(f64::NAN, Scalar::to_f64),
            _ => f64::NAN,
        };
    }
    values[0]
}
