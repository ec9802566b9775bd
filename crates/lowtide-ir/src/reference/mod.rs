//! The reference implementation of every operator, on dense arrays.
//!
//! This code defines what the operators mean, so it is written for clarity and accuracy rather than speed, and
//! accumulates in f64. Constant folding uses it, and back ends are tested against it.

mod layers;
mod scalar;
mod windows;

pub use scalar::{binary, unary};

use lowtide_error::{Result, bail, ensure};

use crate::array::{Array, update_strided};
use crate::layout::Layout;
use crate::op::{BinaryOp, Op, ReduceOp, Span};
use crate::types::{DType, Scalar, TensorType};

/// Computes one operator, whose result has type `ty`. The builder has already checked the operands.
pub(crate) fn apply(op: &Op, operands: &[&Array], ty: &TensorType) -> Result<Array> {
    let (x, whole) = (operands[0], Layout::contiguous(&ty.shape));
    let mut result = Array::zeros(ty.clone());
    let spread = |index: usize| {
        let operand: &Array = operands[index];
        layout_of(operand).broadcast(&ty.shape).positions().map(move |position| operand.get(position))
    };
    match op {
        Op::Input(_) | Op::Constant => bail!(Internal, "{op:?} has nothing to compute"),
        Op::Unary(op) => fill(&mut result, x.iter().map(|value| unary(*op, value))),
        Op::Binary(BinaryOp::Add) if ty.dtype == DType::F32 => combine(operands, &mut result, |a, b| a + b),
        Op::Binary(BinaryOp::Sub) if ty.dtype == DType::F32 => combine(operands, &mut result, |a, b| a - b),
        Op::Binary(BinaryOp::Mul) if ty.dtype == DType::F32 => combine(operands, &mut result, |a, b| a * b),
        Op::Binary(BinaryOp::Div) if ty.dtype == DType::F32 => combine(operands, &mut result, |a, b| a / b),
        Op::Binary(op) => {
            for (index, (a, b)) in spread(0).zip(spread(1)).enumerate() {
                result.set(index, binary(*op, a, b)?);
            }
        }
        Op::Select => {
            let choices = spread(0).zip(spread(1).zip(spread(2)));
            fill(&mut result, choices.map(|(condition, (a, b))| if condition.to_bool() { a } else { b }));
        }
        Op::Cast => result = x.clone().cast(ty.dtype),
        Op::Check { message } => {
            ensure!(x.iter().all(Scalar::to_bool), Input, "{message}");
            result = x.clone();
        }
        Op::Reshape | Op::Broadcast | Op::Permute(_) | Op::Slice { .. } => {
            let Some(view) = layout_of(x).view(op, &ty.shape) else { bail!(Internal, "{op:?} is not a view") };
            result.copy_from(&whole, x, &view);
        }
        Op::Concat { axis } => {
            let mut start = 0;
            for part in operands {
                let len = part.shape()[*axis];
                result.copy_from(&whole.sliced(*axis, Span::new(start, len)), part, &layout_of(part));
                start += len;
            }
        }
        Op::Pad { amounts, value } => {
            fill(&mut result, std::iter::repeat_n(*value, ty.elements()));
            let spans = amounts.iter().zip(x.shape()).map(|([before, _], &size)| Span::new(*before, size));
            result.copy_from(&whole.region(spans), x, &layout_of(x));
        }
        Op::Update { spans } => {
            result = x.clone();
            result.copy_from(&whole.region(spans.iter().copied()), operands[1], &layout_of(operands[1]));
        }
        Op::Gather { axis, from_end } => gather(x, operands[1], *axis, *from_end, &mut result)?,
        Op::Reduce { op: op @ (ReduceOp::Sum | ReduceOp::Mean), .. } if x.dtype() == DType::F32 => {
            sum(x, *op == ReduceOp::Mean, &mut result);
        }
        Op::Reduce { op, axes } => {
            let order: Vec<usize> = (0..ty.rank()).filter(|axis| !axes.contains(axis)).chain(axes.clone()).collect();
            let mut values = layout_of(x).permuted(&order).positions().map(|position| x.get(position));
            for index in 0..ty.elements() {
                result.set(index, reduce(*op, values.by_ref().take(x.ty().elements() / ty.elements()))?);
            }
        }
        Op::CumSum { axis } => {
            for line in lines(&ty.shape, *axis) {
                let mut sum = Scalar::Int(0).cast(ty.dtype);
                for position in line {
                    sum = binary(BinaryOp::Add, sum, x.get(position))?;
                    result.set(position, sum);
                }
            }
        }
        Op::Conv { window, groups, .. } => windows::conv(x, operands[1], window, *groups, false, &mut result),
        Op::ConvTranspose { window, groups } => windows::conv(x, operands[1], window, *groups, true, &mut result),
        Op::Pool { window, kind } => windows::pool(x, window, *kind, &mut result),
        Op::Resample { axis } => windows::resample(x, operands[1], operands[2], *axis, &mut result),
        Op::MatMul(_) => layers::matmul(x, operands[1], &mut result),
        Op::Softmax { axis, log } => layers::map_lines(x, *axis, &mut result, |line| layers::softmax(line, *log)),
        Op::Normalize { axis, epsilon, centered } => {
            layers::map_lines(x, *axis, &mut result, |line| layers::normalize(line, epsilon.0.into(), *centered));
        }
        Op::Attention(options) => layers::attention(operands, options, &mut result),
    }
    Ok(result)
}

/// Returns the position that a gather's index selects on an axis of `size`, or an error if it is out of range.
pub(crate) fn resolve_index(index: i64, size: usize, from_end: bool) -> Result<usize> {
    let resolved = if from_end && index < 0 { index + size as i64 } else { index };
    ensure!((0..size as i64).contains(&resolved), Input, "index {index} is out of range for an axis of {size}");
    Ok(resolved as usize)
}

fn layout_of(array: &Array) -> Layout {
    Layout::contiguous(array.shape())
}

/// A fast path for the four arithmetic operators in f32, which do most of the work of folding batch norms and weights.
/// For these four, computing in f32 gives the same bits as computing in f64 and rounding.
fn combine(operands: &[&Array], result: &mut Array, op: impl Fn(f32, f32) -> f32) {
    let (a, b, whole) = (operands[0], operands[1], layout_of(result));
    let spread = |operand: &Array| layout_of(operand).broadcast(&whole.shape);
    result.copy_from(&whole, a, &spread(a));
    update_strided(result.as_slice_mut(), &whole, b.as_slice(), &spread(b), |a, b| *a = op(*a, b));
}

/// A fast path for sums and means of f32, which weight normalisation uses. It reads `x` once, in memory order.
fn sum(x: &Array, is_mean: bool, result: &mut Array) {
    let (mut totals, spread) = (vec![-0.0; result.ty().elements()], layout_of(result).broadcast(x.shape()));
    update_strided(&mut totals, &spread, x.as_slice::<f32>(), &layout_of(x), |total, value| *total += f64::from(value));
    let count = if is_mean { x.ty().elements() / totals.len() } else { 1 };
    fill(result, totals.into_iter().map(|total| Scalar::Float(total / count as f64)));
}

fn fill(result: &mut Array, values: impl Iterator<Item = Scalar>) {
    values.enumerate().for_each(|(index, value)| result.set(index, value));
}

/// Iterates over the lines along `axis`, giving the row-major positions of each line's elements.
fn lines(shape: &[usize], axis: usize) -> impl Iterator<Item = impl Iterator<Item = usize> + Clone + use<>> + use<> {
    let layout = Layout::contiguous(shape);
    let (len, stride) = (shape[axis], layout.strides[axis] as usize);
    layout.sliced(axis, Span::new(0, 1)).positions().map(move |start| (0..len).map(move |i| start + i * stride))
}

fn gather(data: &Array, indices: &Array, axis: usize, from_end: bool, result: &mut Array) -> Result<()> {
    let size = data.shape()[axis];
    let row = data.shape()[axis + 1..].iter().product::<usize>() * data.dtype().size();
    let indices =
        indices.iter().map(|index| resolve_index(index.to_i64(), size, from_end)).collect::<Result<Vec<_>>>()?;
    for (n, target) in result.bytes_mut().chunks_mut(row).enumerate() {
        let source = n / indices.len() * size + indices[n % indices.len()];
        target.copy_from_slice(&data.bytes()[source * row..][..row]);
    }
    Ok(())
}

fn reduce(op: ReduceOp, mut values: impl Iterator<Item = Scalar>) -> Result<Scalar> {
    use BinaryOp::{Add, Less, Max, Min, Mul};
    let Some(mut total) = values.next() else { bail!(Internal, "a reduction is empty") };
    let (mut count, mut best_index) = (1, 0);
    for value in values {
        total = match op {
            ReduceOp::Sum | ReduceOp::Mean => binary(Add, total, value)?,
            ReduceOp::Product => binary(Mul, total, value)?,
            ReduceOp::Max => binary(Max, total, value)?,
            ReduceOp::Min => binary(Min, total, value)?,
            ReduceOp::ArgMax | ReduceOp::ArgMin => {
                let beats =
                    if op == ReduceOp::ArgMax { binary(Less, total, value) } else { binary(Less, value, total) };
                if beats?.to_bool() || (value.to_f64().is_nan() && !total.to_f64().is_nan()) {
                    (total, best_index) = (value, count);
                }
                total
            }
        };
        count += 1;
    }
    Ok(match op {
        ReduceOp::Mean => Scalar::Float(total.to_f64() / count as f64),
        ReduceOp::ArgMax | ReduceOp::ArgMin => Scalar::Int(best_index),
        _ => total,
    })
}
