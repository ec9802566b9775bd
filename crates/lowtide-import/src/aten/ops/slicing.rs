//! Lowers the views that select part of a tensor: slices, splits, windows and diagonals.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{DType, Layout, Op, Scalar, Span, TensorType, resolve_axis};

use super::view::{axis_and_size, shape_of, view};
use crate::aten::call::{Call, to_size};
use crate::aten::entry::{Entry, general};
use crate::aten::tensors::Value;

const MAX_PARTS: usize = 1 << 16;

pub(super) const OPERATORS: &[Entry] = &[
    general("slice", "self dim=0 start=None end=None step=1", |c| {
        let (axis, span) = slice_span(c)?;
        view(c, Op::Slice { axis, span }, &[])
    }),
    general("narrow", "self dim start length", |c| {
        let ((axis, size), start) = (axis_and_size(c)?, c.int("start")?);
        let span = Span::new(to_size("start", if start < 0 { start + size as i64 } else { start })?, c.size("length")?);
        view(c, Op::Slice { axis, span }, &[])
    }),
    general("select", "self dim index", |c| select_index(c).and_then(|(axis, index)| select(c, axis, index))),
    general("unbind", "self dim=0", |c| {
        let (axis, size) = axis_and_size(c)?;
        ensure!(size <= MAX_PARTS, Unsupported, "a tensor cannot be split into {size} parts");
        Ok(Value::List((0..size).map(|index| select(c, axis, index)).collect::<Result<_>>()?))
    }),
    general("split unsafe_split split_with_sizes unsafe_split_with_sizes", "self sizes:L dim=0", |c| {
        let ((_, size), sizes) = (axis_and_size(c)?, c.sizes("sizes")?);
        let total = sizes.iter().fold(0usize, |total, &part| total.saturating_add(part));
        ensure!(total == size, Input, "an axis of {size} cannot be split into {sizes:?}");
        split(c, sizes)
    }),
    general("split unsafe_split", "self split_size dim=0", |c| {
        c.size("split_size").and_then(|size| split_evenly(c, size))
    }),
    general("chunk unsafe_chunk", "self chunks dim=0", |c| match (axis_and_size(c)?.1, part_count(c, "chunks")?) {
        (0, count) => split(c, vec![0; count]),
        (size, count) => split_evenly(c, size.div_ceil(count)),
    }),
    general("tensor_split", "self sections:i dim=0", |c| {
        let ((_, size), count) = (axis_and_size(c)?, part_count(c, "sections")?);
        split(c, (0..count).map(|part| size / count + usize::from(part < size % count)))
    }),
    general("tensor_split", "self indices:L dim=0", |c| {
        let (axis, size) = axis_and_size(c)?;
        let bounds = [vec![0], c.ints("indices")?, vec![i64::MAX]].concat();
        let part =
            |pair: &[i64]| view(c, Op::Slice { axis, span: Span::python(size, Some(pair[0]), Some(pair[1]), 1)? }, &[]);
        Ok(Value::List(bounds.windows(2).map(part).collect::<Result<_>>()?))
    }),
    general("unfold", "self dim size step", unfold),
    general("diagonal", "self offset=0 dim1=0 dim2=1", diagonal),
    general("as_strided", "self size stride storage_offset=None", as_strided),
];

/// The axis and span that the arguments of `slice` describe.
pub(super) fn slice_span(c: &mut Call) -> Result<(usize, Span)> {
    let ((axis, size), step) = (axis_and_size(c)?, c.int("step")?);
    ensure!(step > 0, Input, "a tensor cannot be sliced with step {step}");
    Ok((axis, Span::python(size, c.optional("start", Call::int)?, c.optional("end", Call::int)?, step)?))
}

/// The axis and index that the arguments of `select` describe.
pub(super) fn select_index(c: &mut Call) -> Result<(usize, usize)> {
    let ((axis, size), index) = (axis_and_size(c)?, c.int("index")?);
    let Ok(index) = resolve_axis(index, size) else {
        bail!(Input, "index {index} is out of range for an axis of {size}")
    };
    Ok((axis, index))
}

fn select(c: &mut Call, axis: usize, index: usize) -> Result<Value> {
    let mut shape = shape_of(c, "self")?;
    shape.remove(axis);
    let row = c.tensors.view(c.tensor("self")?, Op::Slice { axis, span: Span::new(index, 1) }, &[])?;
    c.tensors.view(row, Op::Reshape, &shape).map(Value::Tensor)
}

fn part_count(c: &mut Call, name: &str) -> Result<usize> {
    let count = c.size(name)?;
    ensure!((1..=MAX_PARTS).contains(&count), Unsupported, "a tensor cannot be split into {count} parts");
    Ok(count)
}

fn split_evenly(c: &mut Call, part: usize) -> Result<Value> {
    let (_, size) = axis_and_size(c)?;
    ensure!(part > 0 || size == 0, Input, "an axis of {size} cannot be split into empty parts");
    ensure!(size / part.max(1) <= MAX_PARTS, Unsupported, "an axis of {size} has too many parts of {part}");
    split(c, (0..size.max(1)).step_by(part.max(1)).map(|start| part.min(size - start)))
}

fn split(c: &mut Call, sizes: impl IntoIterator<Item = usize>) -> Result<Value> {
    let (axis, mut end) = (axis_and_size(c)?.0, 0);
    let parts = sizes.into_iter().map(|len| {
        end += len;
        view(c, Op::Slice { axis, span: Span::new(end - len, len) }, &[])
    });
    Ok(Value::List(parts.collect::<Result<_>>()?))
}

/// Wraps a result that is a view in PyTorch, but that writes cannot be traced through. Reading either tensor after a
/// write to the other is refused.
fn untracked_view(c: &mut Call, node: lowtide_ir::NodeId) -> Result<Value> {
    Ok(Value::Tensor(c.tensors.possible_alias(c.tensor("self")?, node, None)))
}

fn unfold(c: &mut Call) -> Result<Value> {
    let (x, (axis, length), size, step) = (c.node("self")?, axis_and_size(c)?, c.size("size")?, c.size("step")?);
    ensure!(size <= length && step > 0, Input, "windows of {size} with step {step} do not fit an axis of {length}");
    let b = c.builder();
    let sources = b.tabulate(DType::I32, &[(length - size) / step + 1, size], |n| {
        Scalar::Int((n / size * step + n % size) as i64)
    })?;
    let windows = b.gather(x, sources, axis, false)?;
    let order: Vec<usize> = (0..b.rank(windows)).filter(|&i| i != axis + 1).chain([axis + 1]).collect();
    let windows = b.permute(windows, &order)?;
    untracked_view(c, windows)
}

fn diagonal(c: &mut Call) -> Result<Value> {
    let (x, offset) = (c.node("self")?, c.int("offset")?);
    let shape = c.shape(x);
    let (first, second) = (c.axis("dim1", shape.len())?, c.axis("dim2", shape.len())?);
    let (row, column) = (offset.min(0).unsigned_abs() as usize, offset.max(0) as usize);
    let len = shape[first].saturating_sub(row).min(shape[second].saturating_sub(column));
    let others: Vec<usize> = (0..shape.len()).filter(|&axis| axis != first && axis != second).collect();
    let b = c.builder();
    let last = b.permute(x, &[&others[..], &[first, second]].concat())?;
    let flat = b.reshape(
        last,
        &others.iter().map(|&axis| shape[axis]).chain([shape[first] * shape[second]]).collect::<Vec<_>>(),
    )?;
    let start = if len == 0 { 0 } else { row * shape[second] + column };
    let line = b.slice(flat, others.len(), Span { start, len, step: shape[second] as isize + 1 })?;
    untracked_view(c, line)
}

fn as_strided(c: &mut Call) -> Result<Value> {
    let (source, shape, strides) = (c.tensor("self")?, c.sizes("size")?, c.sizes("stride")?);
    let base = c.tensors.base(source);
    let memory = c.tensors.layout(base).filter(|layout| layout.extent().len() == layout.elements()).cloned();
    let (Some(memory), Some(own)) = (memory, c.tensors.layout(source).map(|layout| layout.offset)) else {
        bail!(Unsupported, "the strides of the tensor are not known. Call `.contiguous()` on it first");
    };
    let offset = c.optional("storage_offset", Call::size)?.map_or(own, |offset| offset as isize) - memory.offset;
    let elements = TensorType::new(DType::Bool, shape.clone())?.elements();
    let reach: i128 =
        shape.iter().zip(&strides).map(|(&size, &stride)| size.saturating_sub(1) as i128 * stride as i128).sum();
    let inside = offset >= 0 && reach + (offset as i128) < memory.elements() as i128;
    ensure!(strides.len() == shape.len() && inside, Input, "the view reaches outside its tensor");
    let layout = Layout { shape, strides: strides.iter().map(|&stride| stride as isize).collect(), offset };
    let whole = c.tensors.read(base)?;
    let b = c.builder();
    let in_memory_order = b.permute(whole, &memory.order())?;
    let flat = b.reshape(in_memory_order, &[memory.elements()])?;
    let y = if layout.is_contiguous() {
        let run = b.slice(flat, 0, Span::new(offset as usize, elements))?;
        b.reshape(run, &layout.shape)?
    } else {
        let mut positions = layout.positions();
        let sources = b.tabulate(DType::I64, &layout.shape, |_| Scalar::Int(positions.next().unwrap_or(0) as i64))?;
        b.gather(flat, sources, 0, false)?
    };
    untracked_view(c, y)
}
