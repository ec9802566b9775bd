//! Lowers the factory operators, which make a tensor from numbers and shapes. `empty` gives zeros.

use lowtide_error::{Result, ensure};
use lowtide_ir::{DType, Layout, NodeId, Scalar};

use super::convert::requested_order;
use crate::aten::call::Call;
use crate::aten::entry::{Entry, contiguous, general, out_of_place};
use crate::aten::tensors::Value;

pub(super) const OPERATORS: &[Entry] = &[
    contiguous("zeros empty", "size .. memory_format:i=None", |c| filled(c, DType::F32, Scalar::Int(0))),
    general("empty_strided empty_permuted", "size strides ..", |c| {
        filled(c, DType::F32, Scalar::Int(0)).map(|y| c.opaque_result(y))
    }),
    contiguous("ones", "size ..", |c| filled(c, DType::F32, Scalar::Int(1))),
    contiguous("full", "size fill_value ..", |c| {
        c.scalar("fill_value").and_then(|value| filled(c, c.promoted(&["fill_value"]), value))
    }),
    contiguous("new_zeros new_empty", "self size ..", |c| filled(c, c.promoted(&["self"]), Scalar::Int(0))),
    contiguous("new_ones", "self size ..", |c| filled(c, c.promoted(&["self"]), Scalar::Int(1))),
    contiguous("new_full", "self size fill_value ..", |c| {
        c.scalar("fill_value").and_then(|value| filled(c, c.promoted(&["self"]), value))
    }),
    contiguous("scalar_tensor", "value ..", |c| c.scalar("value").and_then(|value| filled(c, DType::F32, value))),
    general("zeros_like empty_like", "self .. memory_format=None", |c| filled_like(c, Scalar::Int(0))),
    general("ones_like", "self .. memory_format=None", |c| filled_like(c, Scalar::Int(1))),
    general("full_like", "self fill_value .. memory_format=None", |c| {
        c.scalar("fill_value").and_then(|value| filled_like(c, value))
    }),
    out_of_place("fill", "self value", fill),
    out_of_place("zero", "self value=0", fill),
    contiguous("arange", "start end step=1 ..", arange),
    contiguous("arange", "end ..", arange),
    contiguous("linspace", "start end steps ..", |c| spaced(c, None)),
    contiguous("logspace", "start end steps base=10 ..", |c| c.float("base").and_then(|base| spaced(c, Some(base)))),
    contiguous("eye", "n m=None ..", |c| {
        let (rows, dtype) = (c.size("n")?, c.dtype_or(DType::F32)?);
        let columns = c.optional("m", Call::size)?.unwrap_or(rows);
        c.builder().formula(dtype, &[rows, columns], columns, move |n| (n / columns == n % columns).into())
    }),
    general("as_tensor", "data:T dtype=None device=None", |c| {
        let dtype = c.dtype_or(c.promoted(&["data"]))?;
        let y = c.operand("data", dtype)?;
        Ok(if dtype == c.promoted(&["data"]) { c.value("data").clone() } else { c.pointwise_result(y) })
    }),
    contiguous("tensor as_tensor", "data dtype=None device=None requires_grad=False", from_data),
];

fn filled(c: &mut Call, default: DType, value: Scalar) -> Result<NodeId> {
    let (shape, dtype) = (c.sizes("size")?, c.dtype_or(default)?);
    c.builder().full(dtype, &shape, value)
}

fn filled_like(c: &mut Call, value: Scalar) -> Result<Value> {
    let model = c.tensor("self")?;
    let (shape, dtype) = (c.tensors.shape(model).to_vec(), c.dtype_or(c.tensors.dtype(model))?);
    let order = requested_order(c, shape.len())?.or_else(|| c.tensors.layout(model).map(Layout::order));
    let node = c.builder().full(dtype, &shape, value)?;
    Ok(Value::Tensor(c.tensors.create(node, order.map(|order| Layout::ordered(&shape, &order)))))
}

fn fill(c: &mut Call) -> Result<NodeId> {
    let target = c.tensor("self")?;
    let (value, shape) = (c.operand("value", c.tensors.dtype(target))?, c.tensors.shape(target).to_vec());
    c.builder().broadcast(value, &shape)
}

fn arange(c: &mut Call) -> Result<NodeId> {
    let start = c.optional("start", Call::scalar)?.unwrap_or(Scalar::Int(0));
    let (end, step) = (c.scalar("end")?, c.optional("step", Call::scalar)?.unwrap_or(Scalar::Int(1)));
    let is_whole = [start, end, step].iter().all(|number| !matches!(number, Scalar::Float(_)));
    let dtype = c.dtype_or(if is_whole { DType::I64 } else { DType::F32 })?;
    let count = ((end.to_f64() - start.to_f64()) / step.to_f64()).ceil();
    ensure!(
        count.is_finite() && count >= 0.0,
        Input,
        "there is no range from {} to {} in steps of {}",
        start.to_f64(),
        end.to_f64(),
        step.to_f64()
    );
    let captured = [start, step].map(|number| (number.to_f64().to_bits(), number.to_i64()));
    c.builder().formula(dtype, &[count as usize], captured, move |n| match dtype.is_float() {
        true => Scalar::Float(start.to_f64() + step.to_f64() * n as f64),
        false => Scalar::Int(start.to_i64().wrapping_add(step.to_i64().wrapping_mul(n as i64))),
    })
}

/// Lowers `linspace`, or `logspace` if there is a `base`. Each half is counted from its own end, so that both ends are
/// exact.
fn spaced(c: &mut Call, base: Option<f64>) -> Result<NodeId> {
    let (start, end, count, dtype) = (c.float("start")?, c.float("end")?, c.size("steps")?, c.dtype_or(DType::F32)?);
    let step = (end - start) / count.saturating_sub(1).max(1) as f64;
    c.builder().formula(dtype, &[count], (start.to_bits(), end.to_bits(), base.map(f64::to_bits)), move |n| {
        let value = if n < (count / 2).max(1) { start + step * n as f64 } else { end - step * (count - 1 - n) as f64 };
        base.map_or(value, |base| base.powf(value)).into()
    })
}

/// Lowers `torch.tensor` on nested lists of numbers.
fn from_data(c: &mut Call) -> Result<NodeId> {
    let (mut level, mut shape) = (vec![c.value("data").clone()], Vec::new());
    while let Some(Value::List(first) | Value::Tuple(first)) = level.first() {
        let size = first.len();
        shape.push(size);
        let mut next = Vec::new();
        for row in level {
            match row {
                Value::List(items) | Value::Tuple(items) if items.len() == size => next.extend(items),
                _ => lowtide_error::bail!(Input, "the lists that make a tensor differ in length"),
            }
        }
        level = next;
    }
    let numbers = level.iter().map(|item| c.number_from("data", item)).collect::<Result<Vec<_>>>()?;
    let dtype = c.dtype_or(match numbers.first() {
        Some(Scalar::Bool(_)) => DType::Bool,
        Some(Scalar::Int(_)) => DType::I64,
        _ => DType::F32,
    })?;
    c.builder().tabulate(dtype, &shape, |n| numbers[n])
}
