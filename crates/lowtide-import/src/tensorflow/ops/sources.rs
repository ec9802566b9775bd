//! Lowers constants, variables, generated tensors, and nodes that have no output.
//!
//! A variable is lowered as a constant, because it was given a `value` attribute when the file was opened.

use std::rc::Rc;

use lowtide_error::{Result, bail, ensure, error};
use lowtide_ir::{DType, NodeId, Scalar};

use super::call::Call;
use super::{Operator, many, one};
use crate::tensorflow::proto::Tensor;
use crate::tensorflow::value::Value;

pub(super) const OPERATORS: &[Operator] = &[
    many("Const", constant),
    many("VarHandleOp", constant),
    many("VariableV2", constant),
    many("Variable", constant),
    many("NoOp", |_| Ok(Vec::new())),
    many("PrintV2", |_| Ok(Vec::new())),
    many("OptionalNone", for_gradients),
    many("OptionalFromValue", for_gradients),
    one("Placeholder", |_| bail!(Input, "the placeholder is not given a value")),
    one("VarIsInitializedOp", |c| Ok(c.builder.scalar(DType::Bool, true))).reading_shapes_only(),
    one("Fill", fill).static_inputs(&[0]),
    one("ZerosLike", |c| filled_like(c, 0.0)).reading_shapes_only(),
    one("OnesLike", |c| filled_like(c, 1.0)).reading_shapes_only(),
    one("Range", range).static_inputs(&[0, 1, 2]),
    one("LinSpace", linear_space).static_inputs(&[0, 1, 2]),
];

fn constant(c: &mut Call) -> Result<Vec<Value>> {
    let tensor = c.node.tensor("value")?;
    Ok(vec![match (tensor.add_to(c.builder).map_err(|error| error.at(c.node)), tensor) {
        (Ok(id), _) => Value::Tensor(id),
        (Err(error), Tensor::Strings(texts)) if texts.len() == 1 => Value::Text(Rc::new((texts[0].clone(), error))),
        (Err(error), _) => Value::Unavailable(Rc::new(error)),
    }])
}

/// Lowers the optional values in which a branch saves what its gradient would need. Inference never reads them.
fn for_gradients(c: &mut Call) -> Result<Vec<Value>> {
    Ok(vec![Value::Unavailable(Rc::new(error!(Unsupported, "{} gives an optional value", c.node)))])
}

fn fill(c: &mut Call) -> Result<NodeId> {
    let value = c.builder.reshape(c.input(1)?, &[])?;
    c.builder.broadcast(value, &c.sizes(0)?)
}

fn filled_like(c: &mut Call, value: f64) -> Result<NodeId> {
    let ty = c.builder.ty(c.input(0)?).clone();
    c.builder.full(ty.dtype, &ty.shape, value)
}

fn range(c: &mut Call) -> Result<NodeId> {
    let (dtype, bounds) = (c.builder.dtype(c.input(0)?), [c.number(0)?, c.number(1)?, c.number(2)?]);
    let [start, limit, step] = bounds.map(Scalar::to_f64);
    ensure!(step != 0.0 && (limit - start) / step >= 0.0, Input, "{start} never reaches {limit} in steps of {step}");
    if dtype.is_float() {
        // Rounded as TensorFlow rounds, since that decides whether the limit itself is reached.
        let round = move |value: f64| Scalar::Float(value).cast(dtype).to_f64();
        let count = round(round(limit - start) / step).ceil() as usize;
        let element = move |index| Scalar::Float(start + round(index as f64 * step));
        return c.builder.formula(dtype, &[count], [start, step].map(f64::to_bits), element);
    }
    let [start, limit, step] = bounds.map(Scalar::to_i64);
    let count = limit.abs_diff(start).div_ceil(step.unsigned_abs().max(1)) as usize;
    let element = move |index| Scalar::Int(start.wrapping_add(step.wrapping_mul(index as i64)));
    c.builder.formula(dtype, &[count], (start, step), element)
}

fn linear_space(c: &mut Call) -> Result<NodeId> {
    let (start, stop, count) = (c.number(0)?.to_f64(), c.number(1)?.to_f64(), c.size(2)?);
    let step = (stop - start) / count.saturating_sub(1).max(1) as f64;
    let (dtype, element) = (c.builder.dtype(c.input(0)?), move |index| Scalar::Float(start + index as f64 * step));
    c.builder.formula(dtype, &[count], [start, step].map(f64::to_bits), element)
}
