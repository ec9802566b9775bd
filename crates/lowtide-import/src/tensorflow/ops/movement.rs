//! Lowers the TensorFlow operators that join, pad, repeat and reorder tensors.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{BinaryOp, DType, NodeId, PadMode, Scalar, Span, resolve_axis};

use super::call::{Call, to_size};
use super::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("ConcatV2", |c| concat(c, c.inputs.len().saturating_sub(1))).static_inputs(&[-1]),
    one("Concat", |c| concat(c, 0)).static_inputs(&[0]),
    one("Pack", |c| {
        let axis = resolve_axis(c.node.int_or("axis", 0)?, c.builder.rank(c.input(0)?) + 1)?;
        c.builder.stack(&c.all()?, axis)
    }),
    one("Pad", |c| pad(c, PadMode::Constant(Scalar::Int(0)))).static_inputs(&[1]),
    one("PadV2", |c| pad(c, PadMode::Constant(c.number(2)?))).static_inputs(&[1, 2]),
    one("MirrorPad", mirror).static_inputs(&[1]),
    one("Tile", |c| c.builder.tile(c.input(0)?, &c.sizes(1)?)).static_inputs(&[1]),
    one("ReverseV2", |c| c.axes(1, c.input(0)?)?.into_iter().try_fold(c.input(0)?, |x, axis| c.builder.flip(x, axis)))
        .static_inputs(&[1]),
    one("ReverseSequence", reverse_sequence),
    one("Roll", roll).static_inputs(&[1, 2]),
    one("MatrixBandPart", band).static_inputs(&[1, 2]),
];

fn concat(c: &mut Call, axis_input: usize) -> Result<NodeId> {
    let mut parts = c.all()?;
    parts.remove(axis_input);
    let Some(&first) = parts.first() else { bail!(Model, "it has nothing to join") };
    c.builder.concat(&parts, c.axis(axis_input, first)?)
}

pub(super) fn signed(amounts: &[[usize; 2]]) -> Vec<[i64; 2]> {
    amounts.iter().map(|sides| sides.map(|side| side as i64)).collect()
}

fn pad(c: &mut Call, mode: PadMode) -> Result<NodeId> {
    c.builder.pad(c.input(0)?, &signed(&c.size_pairs(1)?), mode)
}

fn mirror(c: &mut Call) -> Result<NodeId> {
    let (mode, skipped) = match c.node.text("mode")? {
        "REFLECT" => (PadMode::Reflect, 1),
        "SYMMETRIC" => (PadMode::Symmetric, 0),
        other => bail!(Unsupported, "mode {other} is not supported"),
    };
    for ([before, after], size) in c.size_pairs(1)?.into_iter().zip(c.shape(c.input(0)?)) {
        ensure!(before.max(after) <= size.saturating_sub(skipped), Input, "an axis of {size} is too short to mirror");
    }
    pad(c, mode)
}

fn roll(c: &mut Call) -> Result<NodeId> {
    let (mut x, shifts) = (c.input(0)?, c.ints(1)?);
    let axes = c.axes(2, x)?;
    ensure!(axes.len() == shifts.len(), Input, "it has {} shifts for {} axes", shifts.len(), axes.len());
    for (axis, shift) in axes.into_iter().zip(shifts) {
        let size = c.builder.shape(x)[axis];
        let wrapped = shift.rem_euclid(size.max(1) as i64) as usize;
        let end = c.builder.slice(x, axis, Span::new(size - wrapped, wrapped))?;
        let start = c.builder.slice(x, axis, Span::new(0, size - wrapped))?;
        x = c.builder.concat(&[end, start], axis)?;
    }
    Ok(x)
}

/// Reverses the first `length` steps of each sequence of a batch.
fn reverse_sequence(c: &mut Call) -> Result<NodeId> {
    let ([x, lengths], shape) = (c.first()?, c.shape(c.input(0)?));
    let (time, batch) = (to_size(c.node.int("seq_dim")?)?, to_size(c.node.int_or("batch_dim", 0)?)?);
    ensure!(time != batch && time.max(batch) < shape.len(), Input, "its axes do not suit {}", c.builder.ty(x));
    let lengths = c.builder.cast(lengths, DType::I64)?;
    let lengths = c.builder.reshape(lengths, &[shape[batch], 1])?;
    let nearest = c.builder.clamp(lengths, 0i64, shape[time] as i64)?;
    let fits = c.builder.binary(BinaryOp::Equal, nearest, lengths)?;
    c.check(fits, &format!("the length of a sequence is not between 0 and {}", shape[time]))?;
    let (rows, steps) = (c.positions(shape[batch], 0, 2)?, c.positions(shape[time], 1, 2)?);
    let (last, is_inside) = (c.builder.sub(lengths, 1i64)?, c.builder.binary(BinaryOp::Less, steps, lengths)?);
    let mirrored = c.builder.sub(last, steps)?;
    let sources = c.builder.select(is_inside, mirrored, steps)?;
    let others = (0..shape.len()).filter(|&axis| axis != batch && axis != time);
    let order: Vec<usize> = [batch, time].into_iter().chain(others).collect();
    let x = c.builder.permute(x, &order)?;
    let reversed = c.builder.gather_points(x, &[rows, sources], false)?;
    c.builder.permute(reversed, &lowtide_ir::inverse_permutation(&order))
}

/// Lowers `MatrixBandPart`, which keeps a number of diagonals below and above the main one, and zeroes the rest. A
/// negative count keeps that whole triangle.
fn band(c: &mut Call) -> Result<NodeId> {
    let x = c.input(0)?;
    let [.., rows, columns] = c.shape(x)[..] else { bail!(Input, "it expects matrices, not {}", c.builder.ty(x)) };
    let [below, above] = [c.int(1)?, c.int(2)?].map(|count| if count < 0 { i64::MAX } else { count });
    let kept = c.builder.formula(DType::Bool, &[rows, columns], (below, above), move |index| {
        Scalar::Bool((-below..=above).contains(&((index % columns) as i64 - (index / columns) as i64)))
    })?;
    let zero = c.number_like(x, 0.0);
    c.builder.select(kept, x, zero)
}
