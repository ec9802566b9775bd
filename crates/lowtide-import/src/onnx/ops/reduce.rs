//! Lowers ONNX's reductions, cumulative sums and products, and top-k.

use lowtide_error::{Result, ensure};
use lowtide_ir::BinaryOp::Less;
use lowtide_ir::ReduceOp::{self, ArgMax, ArgMin, Max, Mean, Min, Product, Sum};
use lowtide_ir::UnaryOp::{Abs, Exp, Log, Sqrt};
use lowtide_ir::{Builder, DType, NodeId, PadMode, Scalar, resolve_axis};

use super::common::{affine, keep_where};
use crate::onnx::call::{Call, missing, resolve_axes, single, size};
use crate::onnx::operator::{Operator, many, one};
use crate::{formula, functions, selection};

/// Top-k makes a pass over its input for each result.
const MAX_TOP_K: usize = 1024;

const fn reduction(name: &'static str, lower: fn(&mut Builder, &Call) -> Result<NodeId>) -> Operator {
    one(name, lower).attributes("axes keepdims noop_with_empty_axes").static_inputs(&[1])
}

pub const OPERATORS: &[Operator] = &[
    reduction("ReduceSum", |b, c| reduce(b, c, Sum, c.input(0)?)),
    reduction("ReduceProd", |b, c| reduce(b, c, Product, c.input(0)?)),
    reduction("ReduceMax", |b, c| reduce(b, c, Max, c.input(0)?)),
    reduction("ReduceMin", |b, c| reduce(b, c, Min, c.input(0)?)),
    reduction("ReduceMean", |b, c| in_floats(b, c, |b, x| reduce(b, c, Mean, x))),
    reduction("ReduceL1", |b, c| b.unary(Abs, c.input(0)?).and_then(|x| reduce(b, c, Sum, x))),
    reduction("ReduceSumSquare", |b, c| sum_square(b, c, c.input(0)?)).widened(),
    reduction("ReduceL2", |b, c| in_floats(b, c, |b, x| sum_square(b, c, x).and_then(|x| b.unary(Sqrt, x)))).widened(),
    reduction("ReduceLogSum", |b, c| in_floats(b, c, |b, x| reduce(b, c, Sum, x).and_then(|x| b.unary(Log, x))))
        .widened(),
    reduction("ReduceLogSumExp", |b, c| in_floats(b, c, |b, x| log_sum_exp(b, c, x))).widened(),
    one("ArgMax", |b, c| arg(b, c, ArgMax)).attributes("axis keepdims select_last_index"),
    one("ArgMin", |b, c| arg(b, c, ArgMin)).attributes("axis keepdims select_last_index"),
    one("CumSum", |b, c| cumulative(b, c, Sum)).attributes("exclusive reverse").static_inputs(&[1]),
    one("CumProd", |b, c| cumulative(b, c, Product)).attributes("exclusive reverse").static_inputs(&[1]).widened(),
    one("LogCumSumExp", log_cum_sum_exp).attributes("axis").widened(),
    // Results are always sorted, which `sorted = 0` allows.
    many("TopK", top_k).attributes("axis k largest sorted").static_inputs(&[1]),
];

/// The value that leaves a reduction unchanged.
pub fn identity(op: ReduceOp, dtype: DType) -> Scalar {
    let [lowest, highest] = selection::extremes(dtype);
    match op {
        Max | ArgMax => lowest,
        Min | ArgMin => highest,
        Product => Scalar::Int(1),
        Sum | Mean => Scalar::Int(0),
    }
}

fn axes(b: &Builder, c: &Call, x: NodeId) -> Result<Vec<usize>> {
    let axes = c.ints_or_input(b, "axes", 1)?.unwrap_or_default();
    if axes.is_empty() && !c.flag("noop_with_empty_axes")? {
        return Ok((0..b.rank(x)).collect());
    }
    resolve_axes(&axes, b.rank(x))
}

fn reduce(b: &mut Builder, c: &Call, op: ReduceOp, x: NodeId) -> Result<NodeId> {
    reduce_over(b, op, x, &axes(b, c, x)?, c.int("keepdims", 1)? != 0)
}

/// Reduces `axes`. In ONNX the maximum or minimum of an empty tensor is the reduction's identity, and not an error.
fn reduce_over(b: &mut Builder, op: ReduceOp, mut x: NodeId, axes: &[usize], keep_axes: bool) -> Result<NodeId> {
    if matches!(op, Max | Min) && b.ty(x).elements() == 0 {
        let shape: Vec<_> =
            (0..b.rank(x)).map(|axis| if axes.contains(&axis) { 1 } else { b.shape(x)[axis] }).collect();
        x = b.full(b.dtype(x), &shape, identity(op, b.dtype(x)))?;
    }
    b.reduce(op, x, axes, keep_axes)
}

/// Runs `apply` on input 0. An integer tensor is converted to f64 and back.
fn in_floats(b: &mut Builder, c: &Call, apply: impl Fn(&mut Builder, NodeId) -> Result<NodeId>) -> Result<NodeId> {
    let dtype = b.dtype(c.input(0)?);
    let x = b.cast(c.input(0)?, if dtype.is_float() { dtype } else { DType::F64 })?;
    let result = apply(b, x)?;
    b.cast(result, dtype)
}

fn sum_square(b: &mut Builder, c: &Call, x: NodeId) -> Result<NodeId> {
    let squares = b.mul(x, x)?;
    reduce(b, c, Sum, squares)
}

fn log_sum_exp(b: &mut Builder, c: &Call, x: NodeId) -> Result<NodeId> {
    let largest = reduce_over(b, Max, x, &axes(b, c, x)?, true)?;
    let magnitude = b.unary(Abs, largest)?;
    let is_finite = b.binary(Less, magnitude, f64::INFINITY)?;
    let shift = keep_where(b, is_finite, largest, 0.0)?;
    let shifted = b.sub(x, shift)?;
    let terms = b.unary(Exp, shifted)?;
    let total = reduce(b, c, Sum, terms)?;
    let shape = b.shape(total).to_vec();
    let (logarithm, shift) = (b.unary(Log, total)?, b.reshape(shift, &shape)?);
    b.add(logarithm, shift)
}

fn arg(b: &mut Builder, c: &Call, op: ReduceOp) -> Result<NodeId> {
    let (x, keep_axis) = (c.input(0)?, c.int("keepdims", 1)? != 0);
    let axis = c.axis(0, b.rank(x))?;
    if !c.flag("select_last_index")? {
        return b.reduce(op, x, &[axis], keep_axis);
    }
    let (last, flipped) = (b.shape(x)[axis] as i64 - 1, b.flip(x, axis)?);
    let from_end = b.reduce(op, flipped, &[axis], keep_axis)?;
    affine(b, from_end, -1i64, last)
}

/// Moves the elements along `axis` forward by `places`, and fills the gap with `filler`.
fn shift(b: &mut Builder, x: NodeId, axis: usize, places: usize, filler: Scalar) -> Result<NodeId> {
    let mut amounts = vec![[0, 0]; b.rank(x)];
    amounts[axis] = [places as i64, -(places as i64)];
    b.pad(x, &amounts, PadMode::Constant(filler))
}

/// An inclusive prefix scan with `combine`, in a logarithmic number of passes (Hillis and Steele's method).
fn prefix_scan(
    b: &mut Builder,
    x: NodeId,
    axis: usize,
    identity: Scalar,
    combine: fn(&mut Builder, NodeId, NodeId) -> Result<NodeId>,
) -> Result<NodeId> {
    (0..b.shape(x)[axis].next_power_of_two().ilog2()).try_fold(x, |x, pass| {
        let earlier = shift(b, x, axis, 1 << pass, identity)?;
        combine(b, x, earlier)
    })
}

fn cumulative(b: &mut Builder, c: &Call, op: ReduceOp) -> Result<NodeId> {
    let mut x = c.input(0)?;
    let (axis, identity) = (resolve_axis(single(&c.known(b, 1)?)?.to_i64(), b.rank(x))?, identity(op, b.dtype(x)));
    let turn = |b: &mut Builder, x| if c.flag("reverse")? { b.flip(x, axis) } else { Ok(x) };
    x = turn(b, x)?;
    if c.flag("exclusive")? {
        x = shift(b, x, axis, 1, identity)?;
    }
    let totals = if op == Sum { b.cumsum(x, axis)? } else { prefix_scan(b, x, axis, identity, |b, x, y| b.mul(x, y))? };
    turn(b, totals)
}

fn log_cum_sum_exp(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let x = c.input(0)?;
    prefix_scan(b, x, c.axis(0, b.rank(x))?, f64::NEG_INFINITY.into(), |b, x, y| {
        formula::evaluate(b, b.dtype(x), [x, y], |[x, y]| functions::log_add_exp(x, y))
    })
}

fn top_k(b: &mut Builder, c: &Call) -> Result<Vec<NodeId>> {
    let x = c.input(0)?;
    let k = size(c.known_scalar(b, 1)?.map(Scalar::to_i64).or(c.maybe_int("k")?).ok_or_else(|| missing("k"))?)?;
    let (axis, descending) = (c.axis(-1, b.rank(x))?, c.int("largest", 1)? != 0);
    ensure!(k <= b.shape(x)[axis], Input, "axis {axis} of {} has fewer than {k} elements", b.ty(x));
    ensure!(k <= MAX_TOP_K, Unsupported, "it takes {k} elements; the limit is {MAX_TOP_K}");
    selection::top_k(b, x, axis, k, descending).map(Vec::from)
}
