//! Lowers the ONNX operators that read elements by index.

use lowtide_error::{Result, ensure};
use lowtide_ir::BinaryOp::{Less, LessEqual};
use lowtide_ir::{Array, Builder, DType, NodeId, Span, resolve_axis};

use super::common::{check_lengths, iota, keep_where};
use super::create::diagonal_numbers;
use crate::onnx::call::{Call, size};
use crate::onnx::operator::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("Gather", |b, c| b.gather(c.input(0)?, c.input(1)?, c.axis(0, b.rank(c.input(0)?))?, true)).attributes("axis"),
    one("GatherElements", |b, c| b.gather_elements(c.input(0)?, c.input(1)?, c.axis(0, b.rank(c.input(0)?))?, true))
        .attributes("axis"),
    one("GatherND", |b, c| gather_nd(b, c.input(0)?, c.input(1)?, size(c.int("batch_dims", 0)?)?))
        .attributes("batch_dims"),
    one("Compress", compress).attributes("axis").constant_only(1),
    one("ReverseSequence", reverse_sequence).attributes("batch_axis time_axis"),
    one("Trilu", trilu).attributes("upper"),
];

/// The last axis of `indices` holds coordinates on the axes of `data` that follow the first `batch_axes`.
pub fn gather_nd(b: &mut Builder, data: NodeId, indices: NodeId, batch_axes: usize) -> Result<NodeId> {
    let shape = b.shape(indices).to_vec();
    ensure!(
        batch_axes < shape.len()
            && batch_axes + shape[shape.len() - 1] <= b.rank(data)
            && b.shape(data).starts_with(&shape[..batch_axes]),
        Input,
        "indices of type {} do not fit data of type {}",
        b.ty(indices),
        b.ty(data)
    );
    let last = shape.len() - 1;
    if shape[last] == 0 {
        let (batch, rest) = b.shape(data).split_at(batch_axes);
        let (spaced, spread) = ([batch, &vec![1; last - batch_axes], rest].concat(), [&shape[..last], rest].concat());
        return b.reshape(data, &spaced).and_then(|data| b.broadcast(data, &spread));
    }
    let mut coordinates =
        (0..batch_axes).map(|axis| iota(b, shape[axis], last - axis - 1)).collect::<Result<Vec<_>>>()?;
    for position in 0..shape[last] {
        let coordinate = b.slice(indices, last, Span::new(position, 1))?;
        coordinates.push(b.squeeze(coordinate, &[last])?);
    }
    b.gather_points(data, &coordinates, true)
}

fn compress(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let x = if c.attribute("axis").is_some() { c.input(0)? } else { b.reshape_inferring(c.input(0)?, &[-1])? };
    let kept: Vec<i64> = (0..).zip(c.known(b, 1)?.iter()).filter(|(_, keep)| keep.to_bool()).map(|(i, _)| i).collect();
    let indices = b.literal(Array::from_slice(&[kept.len()], &kept)?);
    b.gather(x, indices, c.axis(0, b.rank(x))?, false)
}

fn reverse_sequence(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (x, lengths) = (c.input(0)?, b.cast(c.input(1)?, DType::I64)?);
    let (batch, time) = (resolve_axis(c.int("batch_axis", 1)?, 2)?, resolve_axis(c.int("time_axis", 0)?, 2)?);
    ensure!(batch != time && b.rank(x) >= 2, Input, "{} has no separate batch and time axes", b.ty(x));
    let (items, steps) = (b.shape(x)[batch], b.shape(x)[time]);
    check_lengths(b, lengths, steps)?;
    let lengths = b.reshape(lengths, &[items, 1][..2 - batch])?;
    let (items, steps) = (iota(b, items, 1 - batch)?, iota(b, steps, 1 - time)?);
    let (last, is_reversed) = (b.sub(lengths, 1i64)?, b.binary(Less, steps, lengths)?);
    let mirrored = b.sub(last, steps)?;
    let steps = b.select(is_reversed, mirrored, steps)?;
    b.gather_points(x, &if time == 0 { [steps, items] } else { [items, steps] }, false)
}

fn trilu(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let x = c.input(0)?;
    let edge = c.optional(1)?.unwrap_or_else(|| b.scalar(DType::I64, 0i64));
    let (edge, diagonals) = (b.reshape(edge, &[])?, diagonal_numbers(b, x)?);
    let (low, high) = if c.int("upper", 1)? != 0 { (edge, diagonals) } else { (diagonals, edge) };
    let is_kept = b.binary(LessEqual, low, high)?;
    keep_where(b, is_kept, x, 0.0)
}
