//! Lowers reductions, norms, cumulative sums and sorting.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::BinaryOp::Pow;
use lowtide_ir::ReduceOp::{self, ArgMax, ArgMin, Max, Mean, Min, Product, Sum};
use lowtide_ir::UnaryOp::{Abs, Exp, Log, Sqrt};
use lowtide_ir::{Builder, DType, NodeId};

use crate::aten::call::{Call, wrap_axis};
use crate::aten::dtype::floating;
use crate::aten::entry::{Entry, contiguous, general};
use crate::aten::tensors::Value;
use crate::formula::Term;
use crate::selection;

const OVER_AXES: &str = "self dim=None keepdim=False dtype=None";
const VARIANCE: &str = "self dim=None unbiased:b=None keepdim=False correction=None";
/// Sorting makes one pass over the axis for each element of the result, so their number is limited.
const MAX_SORTED: usize = 1024;

pub(super) const OPERATORS: &[Entry] = &[
    contiguous("sum", OVER_AXES, |c| accumulate(c, Sum)),
    contiguous("prod", OVER_AXES, |c| accumulate(c, Product)),
    contiguous("mean", OVER_AXES, |c| c.dtype_or(c.promoted(&["self"])).and_then(|dtype| reduce(c, Mean, dtype))),
    contiguous("amax", OVER_AXES, |c| reduce(c, Max, c.promoted(&["self"]))),
    contiguous("amin", OVER_AXES, |c| reduce(c, Min, c.promoted(&["self"]))),
    contiguous("max", "self", |c| reduce(c, Max, c.promoted(&["self"]))),
    contiguous("min", "self", |c| reduce(c, Min, c.promoted(&["self"]))),
    general("max", "self dim:i keepdim=False", |c| with_index(c, Max, ArgMax)),
    general("min", "self dim:i keepdim=False", |c| with_index(c, Min, ArgMin)),
    contiguous("argmax", "self dim=None keepdim=False", |c| index_of(c, ArgMax)),
    contiguous("argmin", "self dim=None keepdim=False", |c| index_of(c, ArgMin)),
    contiguous("any", "self dim=None keepdim=False", |c| any_or_all(c, Max)),
    contiguous("all", "self dim=None keepdim=False", |c| any_or_all(c, Min)),
    contiguous("count_nonzero", "self dim=None", |c| {
        over_axes(c, DType::Bool, |x, axes| x.cast(DType::I64).reduce(Sum, axes))
    }),
    contiguous("logsumexp special_logsumexp", "self dim keepdim=False", |c| {
        over_axes(c, floating(c.promoted(&["self"])), |x, axes| {
            let largest = x.reduce(Max, axes);
            let shift = largest.apply(Abs).equals(f64::INFINITY).choose(x.number(0.0), largest);
            (x - shift).apply(Exp).reduce(Sum, axes).apply(Log) + shift
        })
    }),
    contiguous("var std", "self unbiased:b", variance),
    contiguous("var std", VARIANCE, variance),
    general("var_mean std_mean", "self unbiased:b", variance_and_mean),
    general("var_mean std_mean", VARIANCE, variance_and_mean),
    contiguous("norm linalg_vector_norm", "self p=2 dim=None keepdim=False dtype=None", norm),
    contiguous("frobenius_norm", "self dim=None keepdim=False", norm),
    contiguous("linalg_norm", "self p=None dim=None keepdim=False dtype=None", |c| {
        let is_vector = axes(c)?.len() == 1 && !matches!(c.value("p"), Value::Str(_));
        let is_frobenius = !c.has("p") || *c.value("p") == Value::Str("fro".into());
        ensure!(is_vector || is_frobenius, Unsupported, "of the matrix norms, only the Frobenius norm is supported");
        norm(c)
    }),
    contiguous("cosine_similarity", "x1 x2 dim=1 eps=1e-8", cosine_similarity),
    contiguous("pairwise_distance", "x1 x2 p=2 eps=1e-6 keepdim=False", |c| {
        let dtype = floating(c.promoted(&["x1", "x2"]));
        let gap = c.formula_of(dtype, ["x1", "x2", "eps"], |[a, b, epsilon]| a - b + epsilon)?;
        let keep = c.flag("keepdim")?;
        vector_norm_of_rows(c, gap, keep)
    }),
    contiguous("cdist _cdist_forward", "x1 x2 p=2 compute_mode=None", |c| {
        let (left, right) = (c.node("x1")?, c.node("x2")?);
        let b = c.builder();
        let (left, right) =
            (b.unsqueeze(left, b.rank(left).saturating_sub(1))?, b.unsqueeze(right, b.rank(right).saturating_sub(2))?);
        let gaps = b.sub(left, right)?;
        vector_norm_of_rows(c, gaps, false)
    }),
    contiguous("cumsum", "self dim dtype=None", |c| {
        let x = accumulator(c).and_then(|dtype| c.operand("self", dtype))?;
        let axis = wrap_axis(c.int("dim")?, c.rank(x))?;
        if c.rank(x) == 0 { Ok(x) } else { c.builder().cumsum(x, axis) }
    }),
    general("topk", "self k dim=-1 descending=True sorted=True", |c| sort(c).map(|pair| c.tuple_result(&pair))),
    general("sort", "self:T dim:i=-1 descending=False stable=False", |c| sort(c).map(|pair| c.tuple_result(&pair))),
    contiguous("argsort", "self dim:i=-1 descending=False stable=False", |c| Ok(sort(c)?[1])),
];

/// The axes in the `dim` argument. `None` or an empty list means all axes.
fn axes(c: &mut Call) -> Result<Vec<usize>> {
    let rank = c.tensors.shape(c.tensor("self")?).len();
    let axes = c.axes("dim", rank)?;
    Ok(if axes.is_empty() || rank == 0 { (0..rank).collect() } else { axes })
}

fn reduce(c: &mut Call, op: ReduceOp, dtype: DType) -> Result<NodeId> {
    let (x, axes, keep) = (c.operand("self", dtype)?, axes(c)?, c.flag("keepdim")?);
    c.builder().reduce(op, x, &axes, keep)
}

/// Evaluates a `formula` that reduces the `dim` axes to size 1, and then drops them unless `keepdim` is set.
fn over_axes(
    c: &mut Call,
    dtype: DType,
    formula: impl for<'a> FnOnce(Term<'a>, &[usize]) -> Term<'a>,
) -> Result<NodeId> {
    let axes = axes(c)?;
    let y = c.formula_of(dtype, ["self"], |[x]| formula(x, &axes))?;
    if c.flag("keepdim")? { Ok(y) } else { c.builder().squeeze(y, &axes) }
}

/// The type that sums and products are computed in. Integers and bools use i64, unless `dtype` says otherwise.
fn accumulator(c: &mut Call) -> Result<DType> {
    let own = c.promoted(&["self"]);
    c.dtype_or(if own.is_float() { own } else { DType::I64 })
}

fn accumulate(c: &mut Call, op: ReduceOp) -> Result<NodeId> {
    accumulator(c).and_then(|dtype| reduce(c, op, dtype))
}

fn any_or_all(c: &mut Call, op: ReduceOp) -> Result<NodeId> {
    // For `any` and `all`, unlike the other reductions, an empty list means no axes.
    let y = if c.has("dim") && c.items("dim").is_empty() {
        c.operand("self", DType::Bool)
    } else {
        reduce(c, op, DType::Bool)
    }?;
    if c.promoted(&["self"]) == DType::U8 { c.builder().cast(y, DType::U8) } else { Ok(y) }
}

fn index_of(c: &mut Call, op: ReduceOp) -> Result<NodeId> {
    let x = c.node("self")?;
    if c.has("dim") && c.rank(x) > 0 {
        return reduce(c, op, c.dtype(x));
    }
    let shape = vec![1; if c.flag("keepdim")? { c.rank(x) } else { 0 }];
    let b = c.builder();
    let flat = b.reshape(x, &[b.ty(x).elements()])?;
    let index = b.reduce(op, flat, &[0], false)?;
    b.reshape(index, &shape)
}

fn with_index(c: &mut Call, value: ReduceOp, index: ReduceOp) -> Result<Value> {
    let pair = [reduce(c, value, c.promoted(&["self"]))?, index_of(c, index)?];
    Ok(c.tuple_result(&pair))
}

fn variance(c: &mut Call) -> Result<NodeId> {
    let correction = match c.optional("correction", Call::float)? {
        Some(correction) => correction,
        None => c.optional("unbiased", Call::float)?.unwrap_or(1.0),
    };
    let (x, root) = (c.node("self")?, c.name.starts_with("std"));
    let statistic = if root { Builder::standard_deviation } else { Builder::variance };
    over_axes(c, c.dtype(x), |x, axes| x.then(|b, x| statistic(b, x, axes, correction)))
}

fn variance_and_mean(c: &mut Call) -> Result<Value> {
    let pair = [variance(c)?, reduce(c, Mean, c.promoted(&["self"]))?];
    Ok(c.tuple_result(&pair))
}

fn norm(c: &mut Call) -> Result<NodeId> {
    let order = if matches!(c.value("p"), Value::None | Value::Str(_)) { 2.0 } else { c.float("p")? };
    let dtype = c.dtype_or(c.promoted(&["self"]))?;
    over_axes(c, dtype, |x, axes| vector_norm(x, order, axes))
}

/// The vector norm of the given `order` over `axes`.
fn vector_norm<'a>(x: Term<'a>, order: f64, axes: &[usize]) -> Term<'a> {
    match order {
        2.0 => (x * x).reduce(Sum, axes).apply(Sqrt),
        0.0 => x.equals(0.0).choose(x.number(0.0), x.number(1.0)).reduce(Sum, axes),
        f64::INFINITY => x.apply(Abs).reduce(Max, axes),
        f64::NEG_INFINITY => x.apply(Abs).reduce(Min, axes),
        _ => x.apply(Abs).with(Pow, order).reduce(Sum, axes).with(Pow, 1.0 / order),
    }
}

fn vector_norm_of_rows(c: &mut Call, x: NodeId, keep_axis: bool) -> Result<NodeId> {
    let (order, last) = (c.float("p")?, [c.rank(x).saturating_sub(1)]);
    let y = c.formula(c.dtype(x), [x], |[x]| vector_norm(x, order, &last))?;
    if keep_axis { Ok(y) } else { c.builder().squeeze(y, &last) }
}

fn cosine_similarity(c: &mut Call) -> Result<NodeId> {
    let (left, right, epsilon) = (c.node("x1")?, c.node("x2")?, c.float("eps")?);
    let shape = lowtide_ir::broadcast_shapes(&c.shape(left), &c.shape(right))?;
    let axis = [c.axis("dim", shape.len())?];
    let operands = [c.builder().broadcast(left, &shape)?, c.builder().broadcast(right, &shape)?];
    let y = c.formula(floating(c.promoted(&["x1", "x2"])), operands, |pair| {
        let [left, right] = pair.map(|x| x / vector_norm(x, 2.0, &axis).max(epsilon));
        (left * right).reduce(Sum, &axis)
    })?;
    c.builder().squeeze(y, &axis)
}

fn sort(c: &mut Call) -> Result<[NodeId; 2]> {
    let (x, descending) = (c.node("self")?, c.flag("descending")?);
    let axis = c.axis("dim", c.rank(x))?;
    let size = c.shape(x)[axis];
    let count = c.optional("k", Call::size)?.unwrap_or(size);
    ensure!((1..=size).contains(&count), Input, "{count} elements cannot be taken from an axis of {size}");
    if count > MAX_SORTED {
        bail!(
            Unsupported,
            "sorting {count} elements is over the limit of {MAX_SORTED}. Sort the model's results instead"
        );
    }
    selection::top_k(c.builder(), x, axis, count, descending)
}
