//! Lowers ONNX's sequences and optionals. They are resolved while tracing, and never reach the graph.

use lowtide_error::{Result, ensure};
use lowtide_ir::{Builder, DType, NodeId};

use super::shape::split_into;
use crate::onnx::call::{Call, MAX_SEQUENCE, Value};
use crate::onnx::operator::{Operator, one, value};

pub const OPERATORS: &[Operator] = &[
    value("Identity", |_, c| Ok(c.value(0).clone())),
    value("Optional", |_, c| Ok(c.value(0).clone())).attributes("type"),
    one("OptionalHasElement", |b, c| Ok(b.scalar(DType::Bool, !matches!(c.value(0), Value::Absent)))).shape_only(0),
    value("OptionalGetElement", optional_get_element),
    value("SequenceEmpty", |_, _| Value::sequence(Vec::new())).attributes("dtype"),
    value("SequenceConstruct", |_, c| Value::sequence(c.all_inputs()?)),
    one("SequenceLength", |b, c| Ok(b.scalar(DType::I64, c.sequence(0)?.len() as i64))).shape_only(0),
    one("SequenceAt", |b, c| Ok(c.sequence(0)?[position(b, c, 1, 0)?])).static_inputs(&[1]),
    value("SequenceInsert", insert).static_inputs(&[2]),
    value("SequenceErase", erase).static_inputs(&[1]),
    one("ConcatFromSequence", concat_from_sequence).attributes("axis new_axis"),
    value("SplitToSequence", split_to_sequence).attributes("axis keepdims").static_inputs(&[1]),
];

fn optional_get_element(_: &mut Builder, c: &Call) -> Result<Value> {
    ensure!(!matches!(c.value(0), Value::Absent), Input, "the optional value that it needs was not given");
    Ok(c.value(0).clone())
}

/// The position in the sequence that input `index` gives, by default the last. `extra` positions past the end are valid
/// too, as insertion needs.
fn position(b: &Builder, c: &Call, index: usize, extra: i64) -> Result<usize> {
    let len = c.sequence(0)?.len() as i64;
    let position = c.known_scalar(b, index)?.map_or(len + extra - 1, |position| position.to_i64());
    ensure!((-len..len + extra).contains(&position), Input, "a sequence of {len} has no position {position}");
    Ok(if position < 0 { position + len } else { position } as usize)
}

fn insert(b: &mut Builder, c: &Call) -> Result<Value> {
    let mut tensors = c.sequence(0)?.to_vec();
    tensors.insert(position(b, c, 2, 1)?, c.input(1)?);
    Value::sequence(tensors)
}

fn erase(b: &mut Builder, c: &Call) -> Result<Value> {
    let mut tensors = c.sequence(0)?.to_vec();
    tensors.remove(position(b, c, 1, 0)?);
    Value::sequence(tensors)
}

fn concat_from_sequence(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let tensors = c.sequence(0)?;
    ensure!(!tensors.is_empty(), Input, "the sequence is empty");
    let rank = b.rank(tensors[0]);
    if c.flag("new_axis")? { b.stack(tensors, c.axis(0, rank + 1)?) } else { b.concat(tensors, c.axis(0, rank)?) }
}

fn split_to_sequence(b: &mut Builder, c: &Call) -> Result<Value> {
    let (x, given) = (c.input(0)?, c.optional(1)?);
    let axis = c.axis(0, b.rank(x))?;
    let mut lengths = if given.is_some() { c.known_sizes(b, 1)? } else { vec![1] };
    if given.is_none_or(|lengths| b.rank(lengths) == 0) {
        let (total, each) = (b.shape(x)[axis], lengths[0]);
        ensure!(each > 0, Input, "it cannot split into parts of length 0");
        lengths = (0..total).step_by(each).map(|start| each.min(total - start)).take(MAX_SEQUENCE + 1).collect();
    }
    let mut parts = split_into(b, x, axis, &lengths)?;
    if given.is_none() && c.int("keepdims", 1)? == 0 {
        parts = parts.into_iter().map(|part| b.squeeze(part, &[axis])).collect::<Result<_>>()?;
    }
    Value::sequence(parts)
}
