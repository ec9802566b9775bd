//! Lowers the checks that a TensorFlow model makes on its own values and shapes.

use lowtide_error::{Result, ensure};
use lowtide_ir::{BinaryOp, NodeId, ShapeText, UnaryOp};

use super::call::Call;
use super::{Operator, many, one};
use crate::tensorflow::value::Value;

pub(super) const OPERATORS: &[Operator] = &[
    many("Assert", assert).always_run(),
    one("CheckNumerics", check_numerics).always_run(),
    one("CheckNumericsV2", check_numerics).always_run(),
    one("EnsureShape", ensure_shape),
];

fn assert(c: &mut Call) -> Result<Vec<Value>> {
    let texts =
        c.inputs.iter().filter_map(|input| if let Value::Text(text) = input { Some(text.0.trim()) } else { None });
    // The message cannot include tensor values, so their labels, such as `x (a:0) = `, are dropped too.
    let words: Vec<&str> = texts.filter(|text| !text.is_empty() && !text.ends_with('=')).collect();
    let message = format!("the model's own check failed: {}", words.join(" "));
    c.check(c.input(0)?, message.trim_end_matches([':', ' ']))?;
    Ok(Vec::new())
}

fn check_numerics(c: &mut Call) -> Result<NodeId> {
    let (x, message) = (c.input(0)?, c.node.text_or("message", "")?);
    ensure!(c.builder.dtype(x).is_float(), Input, "it expects floats, but was given {}", c.builder.dtype(x));
    let magnitude = c.builder.unary(UnaryOp::Abs, x)?;
    let is_finite = c.builder.binary(BinaryOp::Less, magnitude, f64::INFINITY)?;
    c.check(is_finite, &format!("the model's own check found NaN or an infinity: {message}"))?;
    Ok(x)
}

fn ensure_shape(c: &mut Call) -> Result<NodeId> {
    let (x, expected) = (c.input(0)?, c.node.shape("shape")?);
    let shape = c.builder.shape(x);
    ensure!(
        expected.is_compatible_with(shape),
        Input,
        "it expects shape {expected}, but was given {}",
        ShapeText(shape)
    );
    Ok(x)
}
