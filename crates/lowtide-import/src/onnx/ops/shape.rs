//! Lowers the ONNX operators that reshape, slice, join and pad tensors.

use lowtide_error::{Result, ensure};
use lowtide_ir::{Builder, DType, MAX_RANK, NodeId, PadMode, Scalar, Span, broadcast_shapes};

use super::common::full_like;
use crate::onnx::call::{Call, MAX_SEQUENCE, dims, known, missing, resolve_axes, single, size};
use crate::onnx::operator::{Operator, many, one};

pub const OPERATORS: &[Operator] = &[
    one("Reshape", reshape).attributes("allowzero").static_inputs(&[1]),
    one("Flatten", flatten).attributes("axis"),
    one("Squeeze", squeeze).attributes("axes").static_inputs(&[1]),
    one("Unsqueeze", unsqueeze).attributes("axes").static_inputs(&[1]),
    one("Transpose", transpose).attributes("perm"),
    one("Expand", expand).static_inputs(&[1]),
    one("Tile", |b, c| b.tile(c.input(0)?, &c.known_sizes(b, 1)?)).static_inputs(&[1]),
    one("Concat", |b, c| b.concat(&c.all_inputs()?, c.axis(0, b.rank(c.input(0)?))?)).attributes("axis"),
    many("Split", split).attributes("axis split num_outputs").static_inputs(&[1]),
    one("Slice", slice).attributes("starts ends axes").static_inputs(&[1, 2, 3, 4]),
    one("Pad", pad).attributes("mode pads value").static_inputs(&[1, 3]),
    one("CenterCropPad", center_crop_pad).attributes("axes").static_inputs(&[1]),
    one("DepthToSpace", depth_to_space).attributes("blocksize mode"),
    one("SpaceToDepth", space_to_depth).attributes("blocksize mode"),
];

fn reshape(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (x, mut sizes) = (c.input(0)?, c.known(b, 1)?.to_i64s());
    ensure!(sizes.len() <= MAX_RANK, Unsupported, "a tensor has {} axes; the limit is {MAX_RANK}", sizes.len());
    if !c.flag("allowzero")? {
        for (axis, size) in sizes.iter_mut().enumerate().filter(|(_, size)| **size == 0) {
            ensure!(axis < b.rank(x), Input, "the new shape copies axis {axis}, which {} lacks", b.ty(x));
            *size = b.shape(x)[axis] as i64;
        }
    }
    b.reshape_inferring(x, &sizes)
}

fn flatten(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (x, rank) = (c.input(0)?, b.rank(c.input(0)?));
    let (outer, inner) = b.shape(x).split_at(if c.int("axis", 1)? == rank as i64 { rank } else { c.axis(1, rank)? });
    b.reshape(x, &[outer.iter().product(), inner.iter().product()])
}

fn squeeze(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let x = c.input(0)?;
    let axes = match c.ints_or_input(b, "axes", 1)?.filter(|axes| !axes.is_empty()) {
        Some(axes) => resolve_axes(&axes, b.rank(x))?,
        None => (0..b.rank(x)).filter(|&axis| b.shape(x)[axis] == 1).collect(),
    };
    b.squeeze(x, &axes)
}

fn unsqueeze(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (x, axes) = (c.input(0)?, c.ints_or_input(b, "axes", 1)?.ok_or_else(|| missing("axes"))?);
    let rank = b.rank(x) + axes.len();
    ensure!(rank <= MAX_RANK, Unsupported, "a tensor has {rank} axes; the limit is {MAX_RANK}");
    let (mut axes, mut shape) = (resolve_axes(&axes, rank)?, b.shape(x).to_vec());
    axes.sort_unstable();
    axes.into_iter().for_each(|axis| shape.insert(axis, 1));
    b.reshape(x, &shape)
}

fn transpose(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let x = c.input(0)?;
    let order = c.ints("perm")?.map(|order| resolve_axes(order, b.rank(x))).transpose()?;
    b.permute(x, &order.unwrap_or_else(|| (0..b.rank(x)).rev().collect()))
}

fn expand(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let x = c.input(0)?;
    b.broadcast(x, &broadcast_shapes(b.shape(x), &c.known_sizes(b, 1)?)?)
}

fn split(b: &mut Builder, c: &Call) -> Result<Vec<NodeId>> {
    let x = c.input(0)?;
    let (axis, parts) = (c.axis(0, b.rank(x))?, c.node.outputs.len());
    let total = b.shape(x)[axis];
    let lengths = match c.ints_or_input(b, "split", 1)?.filter(|lengths| !lengths.is_empty()) {
        Some(lengths) => lengths.into_iter().map(size).collect::<Result<Vec<_>>>()?,
        None => {
            let each = total.div_ceil(c.count("num_outputs", Some(parts))?);
            (0..parts).map(|part| total.saturating_sub(part.saturating_mul(each)).min(each)).collect()
        }
    };
    ensure!(lengths.len() == parts, Model, "it has {parts} outputs, but {} lengths", lengths.len());
    split_into(b, x, axis, &lengths)
}

pub fn split_into(b: &mut Builder, x: NodeId, axis: usize, lengths: &[usize]) -> Result<Vec<NodeId>> {
    ensure!(lengths.len() <= MAX_SEQUENCE, Unsupported, "a split has more than {MAX_SEQUENCE} parts");
    let total: usize = lengths.iter().sum();
    ensure!(
        b.shape(x).get(axis) == Some(&total),
        Input,
        "parts of {total} in all do not fill axis {axis} of {}",
        b.ty(x)
    );
    let mut end = 0;
    let part = |&len: &usize| {
        end += len;
        b.slice(x, axis, Span::new(end - len, len))
    };
    lengths.iter().map(part).collect()
}

fn axes_or_leading(given: Option<Vec<i64>>, count: usize, rank: usize) -> Result<Vec<usize>> {
    let axes = resolve_axes(&given.unwrap_or_else(|| (0..count as i64).collect()), rank)?;
    ensure!(axes.len() == count, Input, "{count} values are given for {} axes", axes.len());
    Ok(axes)
}

fn slice(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let mut x = c.input(0)?;
    let starts = c.ints_or_input(b, "starts", 1)?.ok_or_else(|| missing("starts"))?;
    let ends = c.ints_or_input(b, "ends", 2)?.ok_or_else(|| missing("ends"))?;
    let axes = axes_or_leading(c.ints_or_input(b, "axes", 3)?, starts.len(), b.rank(x))?;
    let steps = c.known_ints(b, 4)?.unwrap_or_else(|| vec![1; axes.len()]);
    ensure!(ends.len() == axes.len() && steps.len() == axes.len(), Input, "starts, ends and steps differ in length");
    for (index, axis) in axes.into_iter().enumerate() {
        let size = b.shape(x)[axis];
        // Unlike Python's, a backward slice that starts before the first element includes it.
        let start = starts[index].max(-(size as i64));
        // ONNX Runtime reads the largest integer as "to the end", in either direction.
        let end = Some(ends[index]).filter(|&end| end != i64::MAX && end != i64::from(i32::MAX));
        x = b.slice(x, axis, Span::python(size, Some(start), end, steps[index])?)?;
    }
    Ok(x)
}

fn pad(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (x, pads) = (c.input(0)?, c.ints_or_input(b, "pads", 1)?.ok_or_else(|| missing("pads"))?);
    let axes = c.known_ints(b, 3)?.map_or(Ok((0..b.rank(x)).collect()), |axes| resolve_axes(&axes, b.rank(x)))?;
    ensure!(pads.len() == 2 * axes.len(), Input, "{} paddings are given for {} axes", pads.len(), axes.len());
    let mut amounts = vec![[0, 0]; b.rank(x)];
    axes.iter().enumerate().for_each(|(index, &axis)| amounts[axis] = [pads[index], pads[axes.len() + index]]);
    let modes = [("reflect", PadMode::Reflect), ("edge", PadMode::Edge), ("wrap", PadMode::Wrap)];
    if !matches!(c.text("mode", "")?, "" | "constant") {
        // Negative amounts crop first, so that the cropped elements are not mirrored or wrapped.
        let part =
            |keep: fn(i64, i64) -> i64| amounts.iter().map(|sides| sides.map(|n| keep(n, 0))).collect::<Vec<_>>();
        let cropped = b.pad(x, &part(i64::min), PadMode::Edge)?;
        return b.pad(cropped, &part(i64::max), c.choice("mode", &modes)?);
    }
    let Some(filler) = c.optional(2)?.filter(|&filler| b.ty(filler).elements() > 0) else {
        return b.pad(x, &amounts, PadMode::Constant(c.float("value", 0.0)?.into()));
    };
    if let Some(value) = known(b, filler)? {
        return b.pad(x, &amounts, PadMode::Constant(single(&value)?));
    }
    let zero = PadMode::Constant(Scalar::Int(0));
    let inside = full_like(b, x, DType::Bool, true)?;
    let (inside, padded, filler) = (b.pad(inside, &amounts, zero)?, b.pad(x, &amounts, zero)?, b.reshape(filler, &[])?);
    b.select(inside, padded, filler)
}

fn center_crop_pad(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (x, sizes) = (c.input(0)?, c.known_sizes(b, 1)?);
    let mut amounts = vec![[0, 0]; b.rank(x)];
    for (&size, axis) in sizes.iter().zip(axes_or_leading(c.ints("axes")?.map(Into::into), sizes.len(), b.rank(x))?) {
        let growth = size as i64 - b.shape(x)[axis] as i64;
        amounts[axis] = [growth / 2, growth - growth / 2];
    }
    b.pad(x, &amounts, PadMode::Constant(Scalar::Int(0)))
}

/// The block size, and whether the offset within a block is the outer part of the channel axis (mode `DCR`).
fn blocks(c: &Call) -> Result<(usize, bool)> {
    Ok((c.count("blocksize", None)?, c.choice("mode", &[("DCR", true), ("CRD", false)])?))
}

fn depth_to_space(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (x, (block, blocks_first)) = (c.input(0)?, blocks(c)?);
    let [batch, depth, height, width] = dims(b, x)?;
    let channels = depth / (block * block);
    let (parts, order) = match blocks_first {
        true => ([batch, block, block, channels, height, width], [0, 3, 4, 1, 5, 2]),
        false => ([batch, channels, block, block, height, width], [0, 1, 4, 2, 5, 3]),
    };
    let split = b.reshape(x, &parts)?;
    let moved = b.permute(split, &order)?;
    b.reshape(moved, &[batch, channels, height * block, width * block])
}

fn space_to_depth(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (x, (block, blocks_first)) = (c.input(0)?, blocks(c)?);
    let [batch, channels, height, width] = dims(b, x)?;
    let split = b.reshape(x, &[batch, channels, height / block, block, width / block, block])?;
    let moved = b.permute(split, &if blocks_first { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] })?;
    b.reshape(moved, &[batch, channels * block * block, height / block, width / block])
}
