//! Lowers TensorFlow's slicing and splitting.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{NodeId, Span, resolve_axis};

use super::call::{Call, tensors, to_size};
use super::{Operator, many, one};
use crate::tensorflow::value::Value;

/// The most outputs of one node.
const MAX_PARTS: usize = 1 << 16;

pub(super) const OPERATORS: &[Operator] = &[
    one("StridedSlice", strided_slice).static_inputs(&[1, 2, 3]),
    one("TensorStridedSliceUpdate", update_strided_slice).static_inputs(&[1, 2, 3]),
    one("Slice", slice).static_inputs(&[1, 2]),
    many("Split", split_evenly).static_inputs(&[0]),
    many("SplitV", split_by_sizes).static_inputs(&[1, 2]),
    many("Unpack", |c| {
        let x = c.input(0)?;
        let axis = resolve_axis(c.node.int_or("axis", 0)?, c.builder.rank(x))?;
        let (size, count) = (c.builder.shape(x)[axis], c.node.int("num")?);
        ensure!(size as i64 == count, Input, "it expects {count} parts on axis {axis}, but was given {size}");
        unstack(c, x, axis).map(tensors)
    }),
];

/// Decodes the masks of `StridedSlice`, which express NumPy's indexing. Returns a span for each axis of input 0, and
/// the result's shape.
fn strided_spans(c: &Call) -> Result<(Vec<Span>, Vec<usize>)> {
    let (input, begin, end, strides) = (c.shape(c.input(0)?), c.ints(1)?, c.ints(2)?, c.ints(3)?);
    let count = begin.len();
    ensure!(count <= 32 && end.len() == count && strides.len() == count, Input, "its bounds differ in length");
    let mask = |name: &str| c.node.int_or(name, 0).map(|mask| move |entry: usize| mask >> entry & 1 == 1);
    let (from_start, to_end, shrinks) = (mask("begin_mask")?, mask("end_mask")?, mask("shrink_axis_mask")?);
    let (is_ellipsis, is_new) = (mask("ellipsis_mask")?, mask("new_axis_mask")?);
    let indexed = (0..count).filter(|&entry| !is_ellipsis(entry) && !is_new(entry)).count();
    ensure!(indexed <= input.len(), Input, "it indexes {indexed} axes of a tensor that has {}", input.len());
    ensure!((0..count).filter(|&entry| is_ellipsis(entry)).count() <= 1, Model, "it has more than one ellipsis");

    let (mut spans, mut shape) = (Vec::new(), Vec::new());
    // An implicit ellipsis after the last entry takes the remaining axes.
    for entry in 0..=count {
        if entry == count || is_ellipsis(entry) {
            let rest = &input[spans.len()..];
            let whole = if entry == count { rest } else { &rest[..input.len() - indexed] };
            spans.extend(whole.iter().map(|&size| Span::new(0, size)));
            shape.extend(whole);
        } else if is_new(entry) {
            shape.push(1);
        } else if shrinks(entry) {
            let (size, index) = (input[spans.len()] as i64, begin[entry]);
            ensure!((-size..size).contains(&index), Input, "index {index} is out of range for an axis of {size}");
            spans.push(Span::new(index.rem_euclid(size) as usize, 1));
        } else {
            let (start, stop) = ((!from_start(entry)).then_some(begin[entry]), (!to_end(entry)).then_some(end[entry]));
            let span = Span::python(input[spans.len()], start, stop, strides[entry])?;
            spans.push(span);
            shape.push(span.len);
        }
    }
    Ok((spans, shape))
}

fn strided_slice(c: &mut Call) -> Result<NodeId> {
    let (spans, shape) = strided_spans(c)?;
    let sliced =
        spans.into_iter().enumerate().try_fold(c.input(0)?, |x, (axis, span)| c.builder.slice(x, axis, span))?;
    c.builder.reshape(sliced, &shape)
}

fn update_strided_slice(c: &mut Call) -> Result<NodeId> {
    let (spans, shape) = strided_spans(c)?;
    let patch = c.builder.broadcast(c.input(4)?, &shape)?;
    let patch = c.builder.reshape(patch, &spans.iter().map(|span| span.len).collect::<Vec<_>>())?;
    c.builder.update(c.input(0)?, &spans, patch)
}

fn slice(c: &mut Call) -> Result<NodeId> {
    let (mut x, begin, sizes) = (c.input(0)?, c.sizes(1)?, c.ints(2)?);
    let shape = c.shape(x);
    ensure!(
        begin.len() == shape.len() && sizes.len() == shape.len(),
        Input,
        "its bounds do not suit {}",
        c.builder.ty(x)
    );
    for (axis, (start, len)) in begin.into_iter().zip(sizes).enumerate() {
        let len = if len == -1 { shape[axis].saturating_sub(start) } else { to_size(len)? };
        ensure!(start + len <= shape[axis], Input, "{len} elements from {start} reach past an axis of {}", shape[axis]);
        x = c.builder.slice(x, axis, Span::new(start, len))?;
    }
    Ok(x)
}

fn split_evenly(c: &mut Call) -> Result<Vec<Value>> {
    let x = c.input(1)?;
    let (axis, count) = (c.axis(0, x)?, to_size(c.node.int("num_split")?)?);
    let size = c.builder.shape(x)[axis];
    ensure!(count > 0 && size.is_multiple_of(count), Input, "an axis of {size} does not make {count} equal parts");
    split(c, x, axis, std::iter::repeat_n(size / count, count)).map(tensors)
}

fn split_by_sizes(c: &mut Call) -> Result<Vec<Value>> {
    let (x, sizes) = (c.input(0)?, c.ints(1)?);
    let axis = c.axis(2, x)?;
    let size = c.builder.shape(x)[axis];
    let named = sizes.iter().filter(|&&len| len != -1).map(|&len| to_size(len)).sum::<Result<usize>>()?;
    let rest = match (sizes.iter().filter(|&&len| len == -1).count(), size.checked_sub(named)) {
        (0, Some(rest @ 0)) | (1, Some(rest)) => rest,
        _ => bail!(Input, "its sizes do not add up to an axis of {size}"),
    };
    split(c, x, axis, sizes.iter().map(|&len| usize::try_from(len).unwrap_or(rest))).map(tensors)
}

fn split(c: &mut Call, x: NodeId, axis: usize, sizes: impl ExactSizeIterator<Item = usize>) -> Result<Vec<NodeId>> {
    ensure!(sizes.len() <= MAX_PARTS, Unsupported, "{} parts are over the limit of {MAX_PARTS}", sizes.len());
    c.work += 4 * sizes.len();
    let mut end = 0;
    let part = |len: usize| {
        end += len;
        c.builder.slice(x, axis, Span::new(end - len, len))
    };
    sizes.map(part).collect()
}

/// Splits `x` into its slices along `axis`, each without that axis.
pub(super) fn unstack(c: &mut Call, x: NodeId, axis: usize) -> Result<Vec<NodeId>> {
    let size = c.builder.shape(x)[resolve_axis(axis as i64, c.builder.rank(x))?];
    let parts = split(c, x, axis, std::iter::repeat_n(1, size))?;
    parts.into_iter().map(|part| c.builder.squeeze(part, &[axis])).collect()
}
