//! Lowers the ONNX operators that make a tensor from numbers or from a shape.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::BinaryOp::{Equal, Less};
use lowtide_ir::{Array, Builder, DType, Layout, NodeId, Scalar, Span};

use super::common::iota;
use crate::onnx::call::{Call, missing, single, size};
use crate::onnx::model::Attribute;
use crate::onnx::operator::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("Constant", constant).attributes("value value_float value_floats value_int value_ints"),
    one("ConstantOfShape", constant_of_shape).attributes("value").static_inputs(&[0]),
    one("Shape", shape).attributes("start end").shape_only(0),
    one("Size", |b, c| Ok(b.scalar(DType::I64, b.ty(c.input(0)?).elements() as i64))).shape_only(0),
    // Each element is computed in f64 and rounded once, which is at least as exact as any `stash_type`.
    one("Range", range).attributes("stash_type").static_inputs(&[0, 1, 2]),
    one("EyeLike", eye_like).attributes("dtype k").shape_only(0),
    one("OneHot", one_hot).attributes("axis").static_inputs(&[1]),
    one("NonZero", non_zero).constant_only(0),
];

fn constant(b: &mut Builder, c: &Call) -> Result<NodeId> {
    Ok(match c.attributes.iter().find(|(name, _)| name.starts_with("value")).map(|(_, attribute)| attribute) {
        Some(Attribute::Tensor(tensor)) => b.constant(tensor.clone()?),
        Some(Attribute::Float(value)) => b.scalar(DType::F32, f64::from(*value)),
        Some(Attribute::Int(value)) => b.scalar(DType::I64, *value),
        Some(Attribute::Floats(values)) => b.literal(Array::from_slice(&[values.len()], values)?),
        Some(Attribute::Ints(values)) => b.literal(Array::from_slice(&[values.len()], values)?),
        _ => return Err(missing("value")),
    })
}

fn constant_of_shape(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let value = if c.attribute("value").is_some() { constant(b, c)? } else { b.scalar(DType::F32, 0.0) };
    let value = b.reshape(value, &[])?;
    b.broadcast(value, &c.known_sizes(b, 0)?)
}

fn shape(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let shape = b.shape(c.input(0)?).to_vec();
    let span = Span::python(shape.len(), c.maybe_int("start")?, c.maybe_int("end")?, 1)?;
    b.tabulate(DType::I64, &[span.len], |index| Scalar::Int(shape[span.start + index] as i64))
}

fn range(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (start, limit, step) = (single(&c.known(b, 0)?)?, single(&c.known(b, 1)?)?, single(&c.known(b, 2)?)?);
    let dtype = b.dtype(c.input(0)?);
    if dtype.is_float() {
        let (start, limit, step) = (start.to_f64(), limit.to_f64(), step.to_f64());
        // ONNX Runtime takes the difference in the element type, and that can change the count.
        let distance = Scalar::Float(limit - start).cast(if dtype == DType::F32 { dtype } else { DType::F64 }).to_f64();
        let count = (distance / step).ceil();
        ensure!(count.is_finite(), Input, "a range from {start} to {limit} by {step} does not end");
        let element = move |index| Scalar::Float(start + index as f64 * step);
        return b.formula(dtype, &[count as usize], [start, step].map(f64::to_bits), element);
    }
    let [start, limit, step] = [start, limit, step].map(|value| i128::from(value.to_i64()));
    ensure!(step != 0, Input, "a range has step 0");
    let count = (((limit - start) * step.signum()).max(0) as u128).div_ceil(step.unsigned_abs());
    b.formula(dtype, &[count as usize], (start, step), move |index| Scalar::Int((start + index as i128 * step) as i64))
}

/// For each element of a matrix, its column minus its row.
pub fn diagonal_numbers(b: &mut Builder, x: NodeId) -> Result<NodeId> {
    let &[.., rows, columns] = b.shape(x) else { bail!(Input, "it expects a matrix, but was given {}", b.ty(x)) };
    let (rows, columns) = (iota(b, rows, 1)?, iota(b, columns, 0)?);
    b.sub(columns, rows)
}

fn eye_like(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let diagonals = diagonal_numbers(b, c.input(0)?)?;
    let is_chosen = b.binary(Equal, diagonals, c.int("k", 0)?)?;
    b.cast(is_chosen, c.dtype("dtype")?.unwrap_or(b.dtype(c.input(0)?)))
}

fn one_hot(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (indices, depth) = (b.cast(c.input(0)?, DType::I64)?, size(single(&c.known(b, 1)?)?.to_i64())?);
    let (rank, values) = (b.rank(indices), b.reshape(c.input(2)?, &[2])?);
    let axis = c.axis(-1, rank + 1)?;
    let (is_negative, wrapped) = (b.binary(Less, indices, 0i64)?, b.add(indices, depth as i64)?);
    let indices = b.select(is_negative, wrapped, indices)?;
    let (indices, classes) = (b.unsqueeze(indices, axis)?, iota(b, depth, rank - axis)?);
    let is_hot = b.binary(Equal, indices, classes)?;
    let (off, on) = (b.slice(values, 0, Span::new(0, 1))?, b.slice(values, 0, Span::new(1, 1))?);
    b.select(is_hot, on, off)
}

/// Lowers `NonZero` on a constant. Old exporters use it to write `arange`.
fn non_zero(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let values = c.known(b, 0)?;
    let found: Vec<usize> = (0..values.ty().elements()).filter(|&index| values.get(index).to_bool()).collect();
    let layout = Layout::contiguous(if values.shape().is_empty() { &[1] } else { values.shape() });
    b.tabulate(DType::I64, &[layout.rank(), found.len()], |index| {
        let (axis, position) = (index / found.len(), found[index % found.len()]);
        Scalar::Int((position / layout.strides[axis] as usize % layout.shape[axis]) as i64)
    })
}
