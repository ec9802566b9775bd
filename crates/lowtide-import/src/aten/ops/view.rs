//! Lowers the views that reshape, reorder or broadcast all elements of a tensor.
//!
//! They go through `Tensors::view`, so that an in-place write to the result reaches the operand.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{DType, Op, ShapeText};

use super::pooling::spatial_rank;
use crate::aten::call::{Call, to_size, wrap_axis};
use crate::aten::entry::{Entry, general};
use crate::aten::tensors::{Tensor, Value};

pub(super) const OPERATORS: &[Entry] = &[
    general("view _unsafe_view", "self size:L", |c| c.ints("size").and_then(|sizes| reshape(c, &sizes, true))),
    general("reshape", "self shape", |c| c.ints("shape").and_then(|sizes| reshape(c, &sizes, false))),
    general("view_as reshape_as", "self other", |c| reshape(c, &signed(&shape_of(c, "other")?), c.name == "view_as")),
    general("flatten ravel", "self start_dim=0 end_dim=-1", flatten),
    general("unflatten", "self dim sizes names=None", unflatten),
    general("squeeze", "self dim=None", |c| {
        let shape = shape_of(c, "self")?;
        let axes = if c.has("dim") { c.axes("dim", shape.len())? } else { (0..shape.len()).collect() };
        let kept = shape.iter().enumerate().filter(|&(axis, &size)| size != 1 || !axes.contains(&axis));
        view(c, Op::Reshape, &kept.map(|(_, &size)| size).collect::<Vec<_>>())
    }),
    general("unsqueeze", "self dim", |c| {
        let mut shape = shape_of(c, "self")?;
        shape.insert(c.axis("dim", shape.len() + 1)?, 1);
        view(c, Op::Reshape, &shape)
    }),
    general("atleast_1d atleast_2d", "self:T", |c| {
        let shape = shape_of(c, "self")?;
        view(c, Op::Reshape, &[vec![1; spatial_rank(c).saturating_sub(shape.len())], shape].concat())
    }),
    general("permute", "self dims", |c| {
        let axes = c.axes("dims", shape_of(c, "self")?.len())?;
        view(c, Op::Permute(axes), &[])
    }),
    general("transpose swapaxes swapdims", "self dim0 dim1", |c| {
        let (first, second) = (c.int("dim0")?, c.int("dim1")?);
        transpose(c, first, second)
    }),
    general("t", "self", |c| transpose(c, 0, -1)),
    general("mT mH adjoint", "self", |c| transpose(c, -2, -1)),
    general("numpy_T matrix_H", "self", |c| view(c, Op::Permute((0..shape_of(c, "self")?.len()).rev().collect()), &[])),
    general("movedim moveaxis", "self source destination", move_axes),
    general("expand broadcast_to", "self size implicit=False", expand),
    general("expand_as", "self other", |c| view(c, Op::Broadcast, &shape_of(c, "other")?)),
    general("broadcast_tensors", "tensors", |c| {
        let nodes = c.nodes("tensors")?;
        let shape =
            nodes.iter().try_fold(Vec::new(), |shape, &node| lowtide_ir::broadcast_shapes(&shape, &c.shape(node)))?;
        c.value("tensors").clone().try_map(&mut |&tensor| c.tensors.view(tensor, Op::Broadcast, &shape))
    }),
    general("meshgrid", "tensors indexing=ij", meshgrid),
];

fn signed(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&size| size as i64).collect()
}

pub(super) fn shape_of(c: &Call, name: &str) -> Result<Vec<usize>> {
    Ok(c.tensors.shape(c.tensor(name)?).to_vec())
}

pub(super) fn axis_and_size(c: &mut Call) -> Result<(usize, usize)> {
    let shape = shape_of(c, "self")?;
    c.axis("dim", shape.len()).map(|axis| (axis, shape[axis]))
}

pub(super) fn view(c: &mut Call, op: Op, shape: &[usize]) -> Result<Value> {
    c.tensors.view(c.tensor("self")?, op, shape).map(Value::Tensor)
}

/// Lowers `view` and `reshape`. The latter returns a view where the strides allow it, and otherwise a copy.
fn reshape(c: &mut Call, sizes: &[i64], always_view: bool) -> Result<Value> {
    let (source, x) = (c.tensor("self")?, c.node("self")?);
    let y = c.builder().reshape_inferring(x, sizes)?;
    let shape = c.shape(y);
    let is_view = c.tensors.layout(source).map(|layout| layout.reshaped(&shape).is_some());
    match is_view {
        Some(false) if !always_view => Ok(c.contiguous_result(y)),
        None if !always_view && !only_splits(&c.shape(x), &shape) => {
            Ok(Value::Tensor(c.tensors.possible_alias(source, y, None)))
        }
        _ => view(c, Op::Reshape, &shape),
    }
}

/// Whether reshaping `from` to `to` only splits axes. Such a reshape is a view for any strides.
fn only_splits(from: &[usize], to: &[usize]) -> bool {
    let ends = |shape: &[usize]| (0..=shape.len()).map(|axis| shape[..axis].iter().product()).collect::<Vec<usize>>();
    ends(from).iter().all(|end| ends(to).contains(end))
}

fn flatten(c: &mut Call) -> Result<Value> {
    let mut shape = signed(&shape_of(c, "self")?);
    shape.extend(shape.is_empty().then_some(1));
    let (first, last) = (c.axis("start_dim", shape.len())?, c.axis("end_dim", shape.len())?);
    ensure!(first <= last, Input, "axes {first} to {last} cannot be flattened");
    reshape(c, &[&shape[..first], &[shape[first..=last].iter().product()], &shape[last + 1..]].concat(), false)
}

fn unflatten(c: &mut Call) -> Result<Value> {
    let (shape, (axis, size), sizes) = (shape_of(c, "self")?, axis_and_size(c)?, c.ints("sizes")?);
    let line = c.builder().full(DType::Bool, &[size], false)?;
    let parts = c.builder().reshape_inferring(line, &sizes)?;
    view(c, Op::Reshape, &[&shape[..axis], &c.shape(parts), &shape[axis + 1..]].concat())
}

fn transpose(c: &mut Call, first: i64, second: i64) -> Result<Value> {
    let rank = shape_of(c, "self")?.len();
    let (first, second) = (wrap_axis(first, rank)?, wrap_axis(second, rank)?);
    let swapped = |axis| {
        if axis == first {
            second
        } else if axis == second {
            first
        } else {
            axis
        }
    };
    view(c, Op::Permute((0..rank).map(swapped).collect()), &[])
}

fn move_axes(c: &mut Call) -> Result<Value> {
    let rank = shape_of(c, "self")?.len();
    let (sources, targets) = (c.axes("source", rank)?, c.axes("destination", rank)?);
    let mut others = (0..rank).filter(|axis| !sources.contains(axis));
    let source = |axis| {
        targets.iter().position(|&target| target == axis).map_or_else(|| others.next(), |n| sources.get(n).copied())
    };
    view(c, Op::Permute((0..rank).filter_map(source).collect()), &[])
}

fn expand(c: &mut Call) -> Result<Value> {
    let (shape, sizes) = (shape_of(c, "self")?, c.ints("size")?);
    let Some(added) = sizes.len().checked_sub(shape.len()) else {
        bail!(Input, "shape {} cannot be expanded to {sizes:?}", ShapeText(&shape));
    };
    let size = |(axis, &size): (usize, &i64)| {
        if size == -1 && axis >= added { Ok(shape[axis - added]) } else { to_size("size", size) }
    };
    view(c, Op::Broadcast, &sizes.iter().enumerate().map(size).collect::<Result<Vec<_>>>()?)
}

fn meshgrid(c: &mut Call) -> Result<Value> {
    let mut lines: Vec<Tensor> = c.value("tensors").tensors().into_iter().copied().collect();
    let cartesian = c.text("indexing")? == "xy" && lines.len() > 1;
    if cartesian {
        lines.swap(0, 1);
    }
    let shape: Vec<usize> = lines.iter().map(|&line| c.tensors.shape(line).iter().product()).collect();
    let mut grids = Vec::new();
    for (axis, &line) in lines.iter().enumerate() {
        let along: Vec<usize> = (0..shape.len()).map(|i| if i == axis { shape[i] } else { 1 }).collect();
        let line = c.tensors.view(line, Op::Reshape, &along)?;
        grids.push(Value::Tensor(c.tensors.view(line, Op::Broadcast, &shape)?));
    }
    if cartesian {
        grids.swap(0, 1);
    }
    Ok(Value::List(grids))
}
