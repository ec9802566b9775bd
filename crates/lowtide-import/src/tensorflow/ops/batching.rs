//! Lowers the operators that move blocks of pixels into the batch or the channels, and back.
//!
//! TensorFlow writes a dilated convolution with two of them, and that pattern is turned back into one convolution here.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{NodeId, Op, PadMode, Scalar, WindowAxis, inverse_permutation};

use super::call::{Call, Tiling, to_size};
use super::movement::signed;
use super::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("SpaceToBatchND", |c| space_to_batch(c, c.sizes(1)?, c.size_pairs(2)?)).static_inputs(&[1, 2]),
    one("BatchToSpaceND", |c| batch_to_space(c, &c.sizes(1)?, &c.size_pairs(2)?)).static_inputs(&[1, 2]),
    one("SpaceToBatch", |c| space_to_batch(c, vec![block_size(c)?; 2], c.size_pairs(1)?)).static_inputs(&[1]),
    one("BatchToSpace", |c| batch_to_space(c, &[block_size(c)?; 2], &c.size_pairs(1)?)).static_inputs(&[1]),
    one("SpaceToDepth", |c| with_channels_last(c, space_to_depth)),
    one("DepthToSpace", |c| with_channels_last(c, depth_to_space)),
];

fn block_size(c: &Call) -> Result<usize> {
    let size = to_size(c.node.int("block_size")?)?;
    ensure!((1..1 << 16).contains(&size), Model, "{size} is not a block size");
    Ok(size)
}

/// The number of pixels in a block.
fn block_area(c: &Call, x: NodeId, block: &[usize], amounts: &[[usize; 2]]) -> Result<usize> {
    let area =
        block.iter().try_fold(1usize, |area, &size| area.checked_mul(size)).filter(|area| (1..1 << 19).contains(area));
    match area {
        Some(area) if block.len() == amounts.len() && block.len() < c.builder.rank(x) => Ok(area),
        _ => bail!(Input, "its block and padding do not suit {}", c.builder.ty(x)),
    }
}

/// Pads the axes after the first by `amounts`, or crops them if `sign` is -1.
fn pad_spatial(c: &mut Call, x: NodeId, amounts: &[[usize; 2]], sign: i64) -> Result<NodeId> {
    let mut all = vec![[0, 0]];
    all.extend(signed(amounts).into_iter().map(|sides| sides.map(|side| side * sign)));
    all.resize(c.builder.rank(x), [0, 0]);
    c.builder.pad(x, &all, PadMode::Constant(Scalar::Int(0)))
}

/// The permutation from `[batch, blocks, within, blocks, within, .., rest..]` to `[within.., batch, blocks.., rest..]`.
fn tiled_order(axes: usize, rest: usize) -> Vec<usize> {
    let (within, blocks) = ((0..axes).map(|axis| 2 * axis + 2), (0..axes).map(|axis| 2 * axis + 1));
    within.chain([0]).chain(blocks).chain((0..rest).map(|axis| 2 * axes + 1 + axis)).collect()
}

fn space_to_batch(c: &mut Call, block: Vec<usize>, padding: Vec<[usize; 2]>) -> Result<NodeId> {
    let source = c.input(0)?;
    let area = block_area(c, source, &block, &padding)?;
    let padded = pad_spatial(c, source, &padding, 1)?;
    let mut shape = c.shape(padded);
    let mut split = vec![shape[0]];
    for (size, &side) in shape[1..].iter_mut().zip(&block) {
        ensure!(size.is_multiple_of(side), Input, "a padded axis of {size} does not divide into blocks of {side}");
        *size /= side;
        split.extend([*size, side]);
    }
    split.extend(&shape[block.len() + 1..]);
    shape[0] *= area;
    let split = c.builder.reshape(padded, &split)?;
    let moved = c.builder.permute(split, &tiled_order(block.len(), shape.len() - block.len() - 1))?;
    let tiled = c.builder.reshape(moved, &shape)?;
    c.tiled.insert(tiled, Tiling { source, block, padding });
    Ok(tiled)
}

fn batch_to_space(c: &mut Call, block: &[usize], crops: &[[usize; 2]]) -> Result<NodeId> {
    let x = c.input(0)?;
    let (area, mut shape) = (block_area(c, x, block, crops)?, c.shape(x));
    ensure!(shape[0].is_multiple_of(area), Input, "a batch of {} does not divide into blocks of {area}", shape[0]);
    if let Some(dilated) = dilated_convolution(c, x, block, crops)? {
        return Ok(dilated);
    }
    shape[0] /= area;
    let split = c.builder.reshape(x, &[block, &shape].concat())?;
    let moved =
        c.builder.permute(split, &inverse_permutation(&tiled_order(block.len(), shape.len() - block.len() - 1)))?;
    shape[1..].iter_mut().zip(block).for_each(|(size, side)| *size *= side);
    let whole = c.builder.reshape(moved, &shape)?;
    pad_spatial(c, whole, crops, -1)
}

/// If `x` is a plain convolution of a `SpaceToBatchND` result, returns the equivalent dilated convolution.
///
/// The builder cancels opposite views, and gives equal nodes the same id. So undoing the views around the convolution
/// leads back to the very nodes that were made for it.
fn dilated_convolution(c: &mut Call, x: NodeId, block: &[usize], crops: &[[usize; 2]]) -> Result<Option<NodeId>> {
    let is_row = block.len() == 1;
    if !matches!(block.len(), 1 | 2) || c.builder.rank(x) != block.len() + 2 {
        return Ok(None);
    }
    let image = if is_row { c.builder.unsqueeze(x, 1)? } else { x };
    let convolution = c.move_axis(image, 3, 1)?;
    let convolution = c.builder.node(convolution).clone();
    let Op::Conv { window, groups, .. } = convolution.op else { return Ok(None) };
    let is_plain = window.iter().all(|axis| *axis == WindowAxis { size: axis.size, ..WindowAxis::POINT });
    if !is_plain || (is_row && window[0].size != 1) {
        return Ok(None);
    }
    let tiled = c.move_axis(convolution.operands[0], 1, 3)?;
    let tiled = if is_row { c.builder.squeeze(tiled, &[1])? } else { tiled };
    let Some(tiling) = c.tiled.get(&tiled).filter(|tiling| tiling.block == block).cloned() else { return Ok(None) };

    // Padding whose results would only be cropped again is left out.
    let (mut window, mut left_to_crop) = (window[2 - block.len()..].to_vec(), Vec::new());
    for (axis, window) in window.iter_mut().enumerate() {
        let (padding, crop) = (tiling.padding[axis], crops[axis]);
        (window.dilation, window.padding) = (block[axis], [0, 1].map(|side| padding[side].saturating_sub(crop[side])));
        left_to_crop.push([0, 1].map(|side| crop[side].saturating_sub(padding[side])));
    }
    let weights = if is_row { c.builder.squeeze(convolution.operands[1], &[2])? } else { convolution.operands[1] };
    let source = c.move_axis(tiling.source, block.len() + 1, 1)?;
    let dilated = c.builder.conv(source, weights, &window, groups)?;
    let dilated = c.move_axis(dilated, 1, block.len() + 1)?;
    pad_spatial(c, dilated, &left_to_crop, -1).map(Some)
}

/// Maps the input's shape and the block size to two shapes: the split one whose axes 2 and 3 are swapped, and the
/// result's.
type BlockShapes = fn([usize; 4], usize) -> ([usize; 6], [usize; 4]);

fn with_channels_last(c: &mut Call, shapes: BlockShapes) -> Result<NodeId> {
    let (x, side, is_channels_first) = (c.input(0)?, block_size(c)?, c.is_channels_first()?);
    let x = if is_channels_first { c.move_axis(x, 1, 3)? } else { x };
    let Ok(shape) = c.shape(x).try_into() else { bail!(Input, "it expects images, not {}", c.builder.ty(x)) };
    let (split, merged) = shapes(shape, side);
    let split = c.builder.reshape(x, &split).map_err(|error| error.at(format_args!("blocks of {side} do not fit")))?;
    let swapped = c.builder.transpose(split, 2, 3)?;
    let result = c.builder.reshape(swapped, &merged)?;
    if is_channels_first { c.move_axis(result, 3, 1) } else { Ok(result) }
}

fn space_to_depth([batch, height, width, channels]: [usize; 4], side: usize) -> ([usize; 6], [usize; 4]) {
    let (rows, columns) = (height / side, width / side);
    ([batch, rows, side, columns, side, channels], [batch, rows, columns, channels.saturating_mul(side * side)])
}

fn depth_to_space([batch, height, width, channels]: [usize; 4], side: usize) -> ([usize; 6], [usize; 4]) {
    let channels = channels / (side * side);
    ([batch, height, width, side, side, channels], [batch, height * side, width * side, channels])
}
