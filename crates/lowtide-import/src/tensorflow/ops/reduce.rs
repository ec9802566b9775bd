//! Reductions, running sums and the largest elements.

use lowtide_ir::{BinaryOp, DType, NodeId, PadMode, ReduceOp, Result, Scalar, UnaryOp, ensure, resolve_axis};

use super::call::tensors;
use super::{Call, Operator, Value, many, one};
use crate::tensorflow::proto::DataType;

/// `TopKV2` is one pass over its input for each element that it picks.
const MAX_TOP: usize = 256;

pub(super) const OPERATORS: &[Operator] = &[
    one("Mean", |c| reduce(c, ReduceOp::Mean, c.input(0)?)).knowing(&[1]),
    one("Sum", |c| reduce(c, ReduceOp::Sum, c.input(0)?)).knowing(&[1]),
    one("Prod", |c| reduce(c, ReduceOp::Product, c.input(0)?)).knowing(&[1]),
    one("Max", |c| reduce(c, ReduceOp::Max, c.input(0)?)).knowing(&[1]),
    one("Min", |c| reduce(c, ReduceOp::Min, c.input(0)?)).knowing(&[1]),
    one("Any", |c| reduce(c, ReduceOp::Max, c.input(0)?)).knowing(&[1]),
    one("All", |c| reduce(c, ReduceOp::Min, c.input(0)?)).knowing(&[1]),
    one("EuclideanNorm", |c| {
        let squares = c.builder.mul(c.input(0)?, c.input(0)?)?;
        reduce(c, ReduceOp::Sum, squares).and_then(|sum| c.builder.unary(UnaryOp::Sqrt, sum))
    })
    .knowing(&[1]),
    one("ArgMax", |c| position(c, ReduceOp::ArgMax)).knowing(&[1]),
    one("ArgMin", |c| position(c, ReduceOp::ArgMin)).knowing(&[1]),
    one("Cumsum", running_sum).knowing(&[1]),
    many("TopKV2", top).knowing(&[1]).giving(&["values", "indices"]),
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

/// The lowest and highest values of a type.
pub(super) fn extremes(dtype: DType) -> [Scalar; 2] {
    let unused_bits = 64 - 8 * dtype.size();
    match dtype {
        DType::Bool => [false, true].map(Scalar::Bool),
        DType::U8 | DType::U16 | DType::U32 => [0, (u64::MAX >> unused_bits) as i64].map(Scalar::Int),
        _ if dtype.is_float() => [f64::NEG_INFINITY, f64::INFINITY].map(Scalar::Float),
        _ => [i64::MIN >> unused_bits, i64::MAX >> unused_bits].map(Scalar::Int),
    }
}

fn position(c: &mut Call, op: ReduceOp) -> Result<NodeId> {
    let x = c.input(0)?;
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

/// Always sorted, and of equal elements the first comes first.
fn top(c: &mut Call) -> Result<Vec<Value>> {
    let (x, count, mut shape) = (c.input(0)?, c.size(1)?, c.shape(c.input(0)?));
    let (axis, dtype) = (resolve_axis(-1, shape.len())?, c.builder.dtype(x));
    ensure!(count <= shape[axis], Input, "it picks {count} elements from an axis of {}", shape[axis]);
    ensure!(count <= MAX_TOP, Unsupported, "picking {count} elements is over the limit of {MAX_TOP}");
    let positions = c.positions(shape[axis], axis, shape.len())?;
    let (lowest, mut is_free) = (c.builder.scalar(dtype, extremes(dtype)[0]), c.builder.scalar(DType::Bool, true));
    shape[axis] = 0;
    let (mut values, mut indices) =
        (vec![c.builder.full(dtype, &shape, 0.0)?], vec![c.builder.full(DType::I64, &shape, 0.0)?]);
    for _ in 0..count {
        let remaining = c.builder.select(is_free, x, lowest)?;
        let best = c.builder.reduce(ReduceOp::Max, remaining, &[axis], true)?;
        // Searching `remaining` itself would find a taken element again once only the lowest value is left.
        let is_worse = c.builder.binary(BinaryOp::Less, x, best)?;
        let is_candidate = c.builder.binary(BinaryOp::Less, is_worse, is_free)?;
        let index = c.builder.reduce(ReduceOp::ArgMax, is_candidate, &[axis], true)?;
        let is_taken = c.builder.binary(BinaryOp::Equal, positions, index)?;
        is_free = c.builder.binary(BinaryOp::Less, is_taken, is_free)?;
        values.push(best);
        indices.push(index);
    }
    c.work += 32 * count;
    let (values, indices) = (c.builder.concat(&values, axis)?, c.builder.concat(&indices, axis)?);
    Ok(tensors([values, c.builder.cast(indices, c.dtype_or("index_type", DataType::INT32)?)?]))
}
