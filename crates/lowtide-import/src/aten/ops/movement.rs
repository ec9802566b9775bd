//! Lowers the operators that copy elements to new positions: joining, padding, repeating, shuffling and masking.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{BinaryOp, Builder, DType, NodeId, PadMode, Scalar, Span};

use crate::aten::call::{Call, to_size};
use crate::aten::dtype::promote;
use crate::aten::entry::{Entry, contiguous, out_of_place};
use crate::aten::tensors::Value;

pub(super) const OPERATORS: &[Entry] = &[
    out_of_place("cat concat concatenate", "tensors dim=0", |c| {
        let mut parts = promoted_parts(c)?;
        // For historical reasons, PyTorch lets a tensor of shape `[0]` be joined with any shape, and skips it.
        let first = parts[0];
        parts.retain(|&part| c.shape(part) != [0]);
        let Some(&other) = parts.first() else { return Ok(first) };
        let axis = c.axis("dim", c.rank(other))?;
        c.builder().concat(&parts, axis)
    }),
    out_of_place("stack", "tensors dim=0", |c| {
        let parts = promoted_parts(c)?;
        let axis = c.axis("dim", c.rank(parts[0]) + 1)?;
        c.builder().stack(&parts, axis)
    }),
    out_of_place("hstack", "tensors", |c| join_with_rank(c, 1, |rank| usize::from(rank > 1))),
    out_of_place("vstack row_stack", "tensors", |c| join_with_rank(c, 2, |_| 0)),
    out_of_place("pad", "self pad mode=constant value=None", |c| match c.text("mode")?.as_str() {
        "constant" => pad_with_value(c),
        "reflect" => pad(c, PadMode::Reflect),
        "replicate" => pad(c, PadMode::Edge),
        "circular" => pad(c, PadMode::Wrap),
        other => bail!(Unsupported, "the padding mode `{other}` is not known"),
    }),
    out_of_place("constant_pad_nd", "self pad value=0", pad_with_value),
    out_of_place("reflection_pad1d reflection_pad2d reflection_pad3d", "self pad", |c| pad(c, PadMode::Reflect)),
    out_of_place("replication_pad1d replication_pad2d replication_pad3d", "self pad", |c| pad(c, PadMode::Edge)),
    out_of_place("_pad_circular", "self pad", |c| pad(c, PadMode::Wrap)),
    out_of_place("flip", "self dims", |c| {
        let x = c.node("self")?;
        c.axes("dims", c.rank(x))?.into_iter().try_fold(x, |x, axis| c.builder().flip(x, axis))
    }),
    out_of_place("flipud", "self", |c| c.node("self").and_then(|x| c.builder().flip(x, 0))),
    out_of_place("fliplr", "self", |c| c.node("self").and_then(|x| c.builder().flip(x, 1))),
    out_of_place("roll", "self shifts dims=[]", roll),
    contiguous("repeat tile", "self repeats", |c| {
        let (x, mut repeats) = (c.node("self")?, c.sizes("repeats")?);
        repeats.splice(..0, vec![1; c.rank(x).saturating_sub(repeats.len())]);
        let x = with_rank(c.builder(), x, repeats.len())?;
        c.builder().tile(x, &repeats)
    }),
    out_of_place("repeat_interleave", "self repeats dim=None output_size=None", repeat_interleave),
    out_of_place("pixel_shuffle", "self factor", |c| pixel_shuffle(c, false)),
    out_of_place("pixel_unshuffle", "self factor", |c| pixel_shuffle(c, true)),
    out_of_place("channel_shuffle native_channel_shuffle", "self groups", |c| {
        let (x, groups) = (c.node("self")?, c.size("groups")?);
        let shape = c.shape(x);
        ensure!(
            shape.len() > 2 && groups > 0,
            Input,
            "{} has no channels to shuffle in {groups} groups",
            c.builder().ty(x)
        );
        regroup(
            c.builder(),
            x,
            &[shape[0], groups, shape[1] / groups, shape[2..].iter().product()],
            &[0, 2, 1, 3],
            &shape,
        )
    }),
    out_of_place("diff", "self n=1 dim=-1 prepend=None append=None", differences),
    out_of_place("tril", "self diagonal=0", |c| triangle(c, true)),
    out_of_place("triu", "self diagonal=0", |c| triangle(c, false)),
];

/// The `tensors` argument, converted to a common type. The list is never empty.
fn promoted_parts(c: &mut Call) -> Result<Vec<NodeId>> {
    let parts = c.nodes("tensors")?;
    let Some(dtype) = parts.iter().map(|&part| c.dtype(part)).reduce(promote) else {
        bail!(Input, "the list of tensors is empty")
    };
    parts.into_iter().map(|part| c.builder().cast(part, dtype)).collect()
}

/// Adds leading axes until there are `rank`.
fn with_rank(b: &mut Builder, x: NodeId, rank: usize) -> Result<NodeId> {
    b.reshape(x, &[&vec![1; rank.saturating_sub(b.rank(x))], b.shape(x)].concat())
}

fn join_with_rank(c: &mut Call, rank: usize, axis: fn(usize) -> usize) -> Result<NodeId> {
    let parts =
        promoted_parts(c)?.into_iter().map(|part| with_rank(c.builder(), part, rank)).collect::<Result<Vec<_>>>()?;
    let axis = axis(c.rank(parts[0]));
    c.builder().concat(&parts, axis)
}

fn pad_with_value(c: &mut Call) -> Result<NodeId> {
    let value = c.optional("value", Call::scalar)?.unwrap_or(Scalar::Int(0));
    pad(c, PadMode::Constant(value))
}

fn pad(c: &mut Call, mode: PadMode) -> Result<NodeId> {
    let (mut x, sides) = (c.node("self")?, c.ints("pad")?);
    let shape = c.shape(x);
    let fits = sides.len().is_multiple_of(2)
        && sides.len() <= 2 * shape.len()
        && sides.iter().all(|side| side.unsigned_abs() < 1 << 44);
    ensure!(fits, Input, "the padding {sides:?} does not suit {}", c.builder().ty(x));
    let mut amounts = vec![[0, 0]; shape.len()];
    for ((amount, pair), &size) in amounts.iter_mut().rev().zip(sides.chunks(2)).zip(shape.iter().rev()) {
        *amount = [pair[0], pair[1]];
        let reflects = mode != PadMode::Reflect || pair[0].max(pair[1]) < size as i64;
        ensure!(reflects, Input, "an axis of {size} is too short to reflect {pair:?}. Use a larger input");
    }
    // Negative amounts crop. Circular padding wraps around what is left after that.
    if mode == PadMode::Wrap {
        let crops: Vec<[i64; 2]> = amounts.iter().map(|pair| pair.map(|side| side.min(0))).collect();
        x = c.builder().pad(x, &crops, mode)?;
        amounts.iter_mut().flatten().for_each(|side| *side = (*side).max(0));
    }
    c.builder().pad(x, &amounts, mode)
}

fn roll(c: &mut Call) -> Result<NodeId> {
    let (mut x, shifts) = (c.node("self")?, c.ints("shifts")?);
    let (shape, mut axes) = (c.shape(x), c.axes("dims", c.rank(x))?);
    let b = c.builder();
    if axes.is_empty() || shape.is_empty() {
        (x, axes) = (b.reshape(x, &[shape.iter().product()])?, vec![0]);
    }
    ensure!(axes.len() == shifts.len(), Model, "the shifts {shifts:?} do not suit the axes {axes:?}");
    for (axis, shift) in axes.into_iter().zip(shifts) {
        let size = b.shape(x)[axis];
        let moved = shift.rem_euclid(size.max(1) as i64) as usize;
        let parts = [b.slice(x, axis, Span::new(size - moved, moved))?, b.slice(x, axis, Span::new(0, size - moved))?];
        x = b.concat(&parts, axis)?;
    }
    b.reshape(x, &shape)
}

fn repeat_interleave(c: &mut Call) -> Result<NodeId> {
    let mut x = c.node("self")?;
    let axis = if c.has("dim") { c.axis("dim", c.rank(x))? } else { 0 };
    if !c.has("dim") {
        x = c.builder().reshape_inferring(x, &[-1])?;
    }
    let counts = match c.value("repeats") {
        Value::Tensor(_) => c.node("repeats").and_then(|counts| c.known(counts, "the shape of the result"))?.to_i64s(),
        _ => vec![c.int("repeats")?],
    };
    let counts = counts.into_iter().map(|count| to_size("repeats", count)).collect::<Result<Vec<_>>>()?;
    if let [count] = counts[..] {
        return c.builder().repeat_elements(x, axis, count);
    }
    ensure!(
        counts.len() == c.shape(x)[axis],
        Input,
        "{} counts do not suit an axis of {}",
        counts.len(),
        c.shape(x)[axis]
    );
    let total = counts.iter().fold(0usize, |total, &count| total.saturating_add(count));
    let mut sources = counts.iter().zip(0i64..).flat_map(|(&count, source)| std::iter::repeat_n(source, count));
    let sources = c.builder().tabulate(DType::I32, &[total], |_| sources.next().unwrap_or(0).into())?;
    c.builder().gather(x, sources, axis, false)
}

/// Reshapes `x` to `split`, permutes it by `order`, and reshapes it to `merged`.
fn regroup(b: &mut Builder, x: NodeId, split: &[usize], order: &[usize], merged: &[usize]) -> Result<NodeId> {
    let x = b.reshape(x, split)?;
    let x = b.permute(x, order)?;
    b.reshape(x, merged)
}

fn pixel_shuffle(c: &mut Call, inverse: bool) -> Result<NodeId> {
    let (x, factor) = (c.node("self")?, c.size("factor")?);
    let shape = c.shape(x);
    let (&[ref leading @ .., channels, height, width], 1..512) = (&shape[..], factor) else {
        bail!(Input, "{} cannot be shuffled by a factor of {factor}", c.builder().ty(x));
    };
    let (batch, area) = (leading.iter().product(), factor * factor);
    if inverse {
        let merged = [leading, &[channels * area, height / factor, width / factor]].concat();
        regroup(
            c.builder(),
            x,
            &[batch, channels, height / factor, factor, width / factor, factor],
            &[0, 1, 3, 5, 2, 4],
            &merged,
        )
    } else {
        let merged = [leading, &[channels / area, height * factor, width * factor]].concat();
        regroup(c.builder(), x, &[batch, channels / area, factor, factor, height, width], &[0, 1, 4, 2, 5, 3], &merged)
    }
}

/// Keeps the lower or upper triangle of the last two axes, and sets the rest to zero.
fn triangle(c: &mut Call, lower: bool) -> Result<NodeId> {
    let (x, offset) = (c.node("self")?, c.int("diagonal")?);
    let &[.., rows, columns] = &c.shape(x)[..] else { bail!(Input, "{} is not a matrix", c.builder().ty(x)) };
    let b = c.builder();
    // The column at which the diagonal crosses each row is compared with every column, by broadcasting.
    let edge = b.tabulate(DType::I64, &[rows, 1], |row| offset.saturating_add(row as i64).into())?;
    let column = b.tabulate(DType::I64, &[columns], |column| (column as i64).into())?;
    let (low, high) = if lower { (column, edge) } else { (edge, column) };
    let is_kept = b.binary(BinaryOp::LessEqual, low, high)?;
    let zero = b.scalar(b.dtype(x), 0i64);
    b.select(is_kept, x, zero)
}

fn differences(c: &mut Call) -> Result<NodeId> {
    let (dtype, order) = (c.promoted(&["prepend", "self", "append"]), c.size("n")?);
    let names: Vec<&str> = ["prepend", "self", "append"]
        .into_iter()
        .filter(|&name| name == "self" || (order > 0 && c.has(name)))
        .collect();
    let parts = names.into_iter().map(|name| c.operand(name, dtype)).collect::<Result<Vec<_>>>()?;
    let axis = c.axis("dim", c.rank(parts[0]))?;
    let b = c.builder();
    let mut x = b.concat(&parts, axis)?;
    for len in (0..b.shape(x)[axis]).rev().take(order) {
        let (later, earlier) = (b.slice(x, axis, Span::new(1, len))?, b.slice(x, axis, Span::new(0, len))?);
        x = b.binary(if dtype == DType::Bool { BinaryOp::Xor } else { BinaryOp::Sub }, later, earlier)?;
    }
    Ok(x)
}
