//! Operators whose result shares memory with their operand.

use lowtide_ir::{DType, Layout, Op, Result, Scalar, ShapeText, Span, TensorType, bail, ensure, resolve_axis};

use super::call::{to_size, wrap_axis};
use super::{Call, Entry, Tensor, Value, general};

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

const MAX_PARTS: usize = 1 << 16;

fn signed(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&size| size as i64).collect()
}

fn shape_of(c: &Call, name: &str) -> Result<Vec<usize>> {
    Ok(c.tensors.shape(c.tensor(name)?).to_vec())
}

fn axis_and_size(c: &mut Call) -> Result<(usize, usize)> {
    let shape = shape_of(c, "self")?;
    c.axis("dim", shape.len()).map(|axis| (axis, shape[axis]))
}

fn view(c: &mut Call, op: Op, shape: &[usize]) -> Result<Value> {
    c.tensors.view(c.tensor("self")?, op, shape).map(Value::Tensor)
}

/// `reshape` is a view where the strides allow it, and otherwise a copy.
fn reshape(c: &mut Call, sizes: &[i64], always_view: bool) -> Result<Value> {
    let (source, x) = (c.tensor("self")?, c.node("self")?);
    let y = c.builder().reshape_inferring(x, sizes)?;
    let shape = c.shape(y);
    let is_view = c.tensors.layout(source).map(|layout| layout.reshaped(&shape).is_some());
    match is_view {
        Some(false) if !always_view => Ok(c.dense_result(y)),
        None if !always_view && !only_splits(&c.shape(x), &shape) => {
            Ok(Value::Tensor(c.tensors.possible_alias(source, y, None)))
        }
        _ => view(c, Op::Reshape, &shape),
    }
}

/// Whether `to` merges no axes of `from`, so that any strides can express it.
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

/// From the arguments of `slice`.
pub(super) fn slice_span(c: &mut Call) -> Result<(usize, Span)> {
    let ((axis, size), step) = (axis_and_size(c)?, c.int("step")?);
    ensure!(step > 0, Input, "a tensor cannot be sliced with step {step}");
    Ok((axis, Span::python(size, c.optional("start", Call::int)?, c.optional("end", Call::int)?, step)?))
}

/// From the arguments of `select`.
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
