//! Lowers the operators that write elements by index.
//!
//! The IR has no scatter primitive. Constant indices are inverted into a gather while tracing. Indices that depend on
//! the inputs are compared with every position, in one pass for each index.

use lowtide_error::{Result, ensure};
use lowtide_ir::{Builder, DType, NodeId, Scalar, ShapeText, Span};

use super::convert::broadcast_for_assignment;
use super::indexing::{advanced_indices, index, matches_position};
use super::slicing::{select_index, slice_span};
use crate::aten::call::Call;
use crate::aten::entry::{Entry, out_of_place};
use crate::aten::tensors::{Value, replace_slice};

/// Writes that may hit the same element are made in separate passes over the tensor. This limits their number.
const MAX_PASSES: usize = 256;

pub(super) const OPERATORS: &[Entry] = &[
    out_of_place("slice_scatter", "self src dim=0 start=None end=None step=1", |c| {
        let (x, (axis, span)) = (c.node("self")?, slice_span(c)?);
        let patch = c.operand("src", c.dtype(x))?;
        replace_slice(c.builder(), x, axis, span, patch)
    }),
    out_of_place("select_scatter", "self src dim index", |c| {
        let (x, (axis, index)) = (c.node("self")?, select_index(c)?);
        let patch = c.operand("src", c.dtype(x))?;
        let patch = c.builder().unsqueeze(patch, axis)?;
        replace_slice(c.builder(), x, axis, Span::new(index, 1), patch)
    }),
    out_of_place(
        "index_put _unsafe_index_put _index_put_impl",
        "self indices:L values accumulate=False unsafe=False",
        index_put,
    ),
    out_of_place("index_copy index_fill", "self dim index values", |c| put_along_axis(c, false)),
    out_of_place("index_add", "self dim index values alpha=1", |c| put_along_axis(c, true)),
    out_of_place("masked_scatter", "self mask source", masked_scatter),
    out_of_place("scatter", "self dim index values", |c| scatter(c, false)),
    out_of_place("scatter_add", "self dim index values", |c| scatter(c, true)),
];

fn index_put(c: &mut Call) -> Result<NodeId> {
    let (x, accumulate) = (c.node("self")?, c.flag("accumulate")?);
    let values = c.operand("values", c.dtype(x))?;
    if let Some(mask) = single_mask(c, x)?.filter(|_| c.shape(values).iter().all(|&size| size == 1)) {
        let b = c.builder();
        let value = b.reshape(values, &[])?;
        let value = if accumulate { b.add(x, value)? } else { value };
        return b.select(mask, value, x);
    }
    let indices = advanced_indices(c, x)?;
    put(c, x, &indices, values, accumulate)
}

/// If the indices are a single boolean mask, as in `x[:, mask] = number`, returns it shaped to broadcast against `x`.
/// That case is a `select`, so the mask may depend on the inputs.
fn single_mask(c: &mut Call, x: NodeId) -> Result<Option<NodeId>> {
    let items = c.items("indices");
    let given: Vec<_> = items.iter().enumerate().filter(|(_, item)| **item != Value::None).collect();
    let [(axis, &Value::Tensor(mask))] = given[..] else { return Ok(None) };
    let (mut shape, target) = (c.tensors.shape(mask).to_vec(), c.shape(x));
    if c.tensors.dtype(mask) != DType::Bool || !target.get(axis..).is_some_and(|rest| rest.starts_with(&shape)) {
        return Ok(None);
    }
    shape.resize(target.len() - axis, 1);
    let mask = c.tensors.read(mask)?;
    c.builder().reshape(mask, &shape).map(Some)
}

fn put_along_axis(c: &mut Call, accumulate: bool) -> Result<NodeId> {
    let (x, indices) = (c.node("self")?, c.node("index")?);
    let (axis, values) = (c.axis("dim", c.rank(x))?, c.operand("values", c.dtype(x))?);
    let values = c.optional("alpha", Call::scalar)?.map_or(Ok(values), |alpha| c.builder().mul(values, alpha))?;
    let indices = c.builder().reshape_inferring(indices, &[-1])?;
    put(c, x, &[(axis, indices)], values, accumulate)
}

/// Computes `x[indices] = values` for constant indices.
fn put(c: &mut Call, x: NodeId, indices: &[(usize, NodeId)], values: NodeId, accumulate: bool) -> Result<NodeId> {
    let shape = c.shape(x);
    let positions = c.builder().tabulate(DType::I32, &shape, |n| Scalar::Int(n as i64))?;
    let targets = index(c.builder(), positions, indices)?;
    let values = broadcast_for_assignment(c, values, &c.shape(targets))?;
    put_at(c, x, targets, values, accumulate)
}

/// Writes each of `values` at the row-major position that the constant `targets` gives for it.
///
/// The table of targets is inverted, so that each element gathers its new value. When accumulating, each further write
/// to the same element needs another pass.
fn put_at(c: &mut Call, x: NodeId, targets: NodeId, values: NodeId, accumulate: bool) -> Result<NodeId> {
    let (shape, targets) = (c.shape(x), c.known(targets, "the place of a write")?);
    let b = c.builder();
    let values = b.reshape(values, &[targets.ty().elements()])?;
    let mut pending: Vec<(usize, i32)> = targets.iter().map(|target| target.to_i64() as usize).zip(0..).collect();
    let mut y = x;
    for _ in 0..MAX_PASSES {
        if pending.is_empty() {
            return Ok(y);
        }
        let mut sources = vec![-1; b.ty(x).elements()];
        pending.retain(|&(target, source)| {
            let waits = accumulate && sources[target] >= 0;
            sources[target] = if waits { sources[target] } else { source };
            waits
        });
        let written = b.tabulate(DType::Bool, &shape, |n| (sources[n] >= 0).into())?;
        let sources = b.tabulate(DType::I32, &shape, |n| Scalar::Int(sources[n].max(0).into()))?;
        let moved = b.gather(values, sources, 0, false)?;
        y = write_where(b, y, written, moved, accumulate)?;
    }
    lowtide_error::bail!(Unsupported, "an element is added to more than {MAX_PASSES} times")
}

fn write_where(b: &mut Builder, x: NodeId, mask: NodeId, values: NodeId, accumulate: bool) -> Result<NodeId> {
    let values = if accumulate { b.add(x, values)? } else { values };
    b.select(mask, values, x)
}

fn scatter(c: &mut Call, accumulate: bool) -> Result<NodeId> {
    let (mut x, indices) = (c.node("self")?, c.node("index")?);
    let (shape, picked) = (c.shape(x), c.shape(indices));
    let (axis, mut values) = (c.axis("dim", shape.len())?, c.operand("values", c.dtype(x))?);
    let b = c.builder();
    for (along, &size) in picked.iter().enumerate().take(b.rank(values)) {
        values = b.slice(values, along, Span::new(0, size))?;
    }
    let values = b.broadcast(values, &picked)?;
    if b.node(indices).constant.is_some() {
        let positions = b.tabulate(DType::I32, &shape, |n| Scalar::Int(n as i64))?;
        let targets = b.gather_elements(positions, indices, axis, false)?;
        return put_at(c, x, targets, values, accumulate);
    }
    let spans_others = picked.len() == shape.len() && (0..shape.len()).all(|i| i == axis || picked[i] == shape[i]);
    ensure!(
        spans_others && picked[axis] <= MAX_PASSES,
        Unsupported,
        "indices that depend on the inputs must span the other axes and have at most {MAX_PASSES} along their own, \
         but have shape {} for {}",
        ShapeText(&picked),
        ShapeText(&shape)
    );
    for pass in 0..picked[axis] {
        let (at, value) = (b.slice(indices, axis, Span::new(pass, 1))?, b.slice(values, axis, Span::new(pass, 1))?);
        let mask = matches_position(b, at, shape[axis], axis)?;
        x = write_where(b, x, mask, value, accumulate)?;
    }
    Ok(x)
}

/// Element `n` of the source goes to the mask's `n`-th true position.
fn masked_scatter(c: &mut Call) -> Result<NodeId> {
    let (x, mask, source) = (c.node("self")?, c.operand("mask", DType::Bool)?, c.node("source")?);
    let shape = lowtide_ir::broadcast_shapes(&c.shape(x), &c.shape(mask))?;
    let b = c.builder();
    let (mask, source) = (b.broadcast(mask, &shape)?, b.reshape(source, &[b.ty(source).elements()])?);
    let flat = b.reshape(mask, &[shape.iter().product()])?;
    let ones = b.cast(flat, DType::I64)?;
    let counts = b.cumsum(ones, 0)?;
    let ranks = b.sub(counts, 1i64)?;
    let ranks = b.mul(ranks, ones)?;
    let ranks = b.reshape(ranks, &shape)?;
    let values = b.gather(source, ranks, 0, false)?;
    b.select(mask, values, x)
}
