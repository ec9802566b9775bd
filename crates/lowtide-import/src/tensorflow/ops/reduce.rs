//! Lowers TensorFlow's reductions, cumulative sums and top-k.

use lowtide_error::{Result, ensure};
use lowtide_ir::{BinaryOp, DType, NodeId, PadMode, ReduceOp, Scalar, UnaryOp, resolve_axis};

use super::call::{Call, tensors};
use super::{Operator, many, one};
use crate::selection::{extremes, top_k};
use crate::tensorflow::proto::DataType;
use crate::tensorflow::value::Value;

/// `TopKV2` is one pass over its input for each element that it picks.
const MAX_TOP: usize = 256;

pub(super) const OPERATORS: &[Operator] = &[
    one("Mean", |c| reduce(c, ReduceOp::Mean, c.input(0)?)).static_inputs(&[1]),
    one("Sum", |c| reduce(c, ReduceOp::Sum, c.input(0)?)).static_inputs(&[1]),
    one("Prod", |c| reduce(c, ReduceOp::Product, c.input(0)?)).static_inputs(&[1]),
    one("Max", |c| reduce(c, ReduceOp::Max, c.input(0)?)).static_inputs(&[1]),
    one("Min", |c| reduce(c, ReduceOp::Min, c.input(0)?)).static_inputs(&[1]),
    one("Any", |c| reduce(c, ReduceOp::Max, c.input(0)?)).static_inputs(&[1]),
    one("All", |c| reduce(c, ReduceOp::Min, c.input(0)?)).static_inputs(&[1]),
    one("EuclideanNorm", |c| {
        let squares = c.builder.mul(c.input(0)?, c.input(0)?)?;
        reduce(c, ReduceOp::Sum, squares).and_then(|sum| c.builder.unary(UnaryOp::Sqrt, sum))
    })
    .static_inputs(&[1]),
    one("ArgMax", |c| position(c, ReduceOp::ArgMax)).static_inputs(&[1]),
    one("ArgMin", |c| position(c, ReduceOp::ArgMin)).static_inputs(&[1]),
    one("Cumsum", running_sum).static_inputs(&[1]),
    many("TopKV2", top).static_inputs(&[1]).outputs(&["values", "indices"]),
];

fn reduce(c: &mut Call, op: ReduceOp, x: NodeId) -> Result<NodeId> {
    let (axes, keep_axes, dtype) = (c.axes(1, x)?, c.node.flag("keep_dims")?, c.builder.dtype(x));
    let count = axes.iter().fold(1, |count: usize, &axis| count.saturating_mul(c.builder.shape(x)[axis]));
    match op {
        ReduceOp::Mean if dtype.is_integer() => {
            let wide = c.builder.cast(x, DType::I64)?;
            let sum = c.builder.reduce(ReduceOp::Sum, wide, &axes, keep_axes)?;
            let mean = c.builder.div(sum, count.max(1) as i64)?;
            c.builder.cast(mean, dtype)
        }
        ReduceOp::Max | ReduceOp::Min if count == 0 && dtype != DType::Bool => {
            let zeros = c.builder.reduce(ReduceOp::Sum, x, &axes, keep_axes)?;
            let [lowest, highest] = extremes(dtype);
            c.builder.full(dtype, &c.shape(zeros), if op == ReduceOp::Max { lowest } else { highest })
        }
        _ => c.builder.reduce(op, x, &axes, keep_axes),
    }
}

/// Lowers `ArgMax` and `ArgMin`. Unlike the other frameworks, TensorFlow ignores NaN in them.
fn position(c: &mut Call, op: ReduceOp) -> Result<NodeId> {
    let mut x = c.input(0)?;
    if c.builder.dtype(x).is_float() {
        let worst = c.number_like(x, if op == ReduceOp::ArgMax { f64::NEG_INFINITY } else { f64::INFINITY });
        let is_number = c.builder.binary(BinaryOp::Equal, x, x)?;
        x = c.builder.select(is_number, x, worst)?;
    }
    let position = c.builder.reduce(op, x, &[c.axis(1, x)?], false)?;
    c.builder.cast(position, c.dtype_or("output_type", DataType::INT64)?)
}

fn running_sum(c: &mut Call) -> Result<NodeId> {
    let mut x = c.input(0)?;
    let (axis, is_reversed) = (c.axis(1, x)?, c.node.flag("reverse")?);
    if is_reversed {
        x = c.builder.flip(x, axis)?;
    }
    if c.node.flag("exclusive")? {
        let mut shift = vec![[0, 0]; c.builder.rank(x)];
        shift[axis] = [1, -1];
        x = c.builder.pad(x, &shift, PadMode::Constant(Scalar::Int(0)))?;
    }
    let sums = c.builder.cumsum(x, axis)?;
    if is_reversed { c.builder.flip(sums, axis) } else { Ok(sums) }
}

/// Lowers `TopKV2`, whose result is always sorted here. TensorFlow puts NaN in an arbitrary place, so lowtide treats it
/// as the largest value, as it does for the other frameworks.
fn top(c: &mut Call) -> Result<Vec<Value>> {
    let (x, count, shape) = (c.input(0)?, c.size(1)?, c.shape(c.input(0)?));
    let axis = resolve_axis(-1, shape.len())?;
    ensure!(count <= shape[axis], Input, "it picks {count} elements from an axis of {}", shape[axis]);
    ensure!(count <= MAX_TOP, Unsupported, "picking {count} elements is over the limit of {MAX_TOP}");
    c.work += 32 * count;
    let [values, indices] = top_k(c.builder, x, axis, count, true)?;
    Ok(tensors([values, c.builder.cast(indices, c.dtype_or("index_type", DataType::INT32)?)?]))
}
