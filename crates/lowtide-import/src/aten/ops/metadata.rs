//! Lowers the operators that are answered while tracing, such as `size`, `dtype` and `item`, and the model's
//! assertions.
//!
//! Most return a plain Python value, and add nothing to the graph.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{Array, DType, Scalar};

use super::convert::requested_order;
use crate::aten::call::Call;
use crate::aten::dtype::{dtype_code, dtype_from_code, promote};
use crate::aten::entry::{Entry, general};
use crate::aten::number::to_value;
use crate::aten::tensors::Value;

const MAX_LISTED_ELEMENTS: usize = 1 << 20;

pub(super) const OPERATORS: &[Entry] = &[
    general("size sym_size prim::shape", "self dim=None", |c| {
        let sizes = shape(c)?.iter().map(|&size| size as i64).collect();
        list_or_item(c, sizes)
    }),
    general("stride sym_stride", "self dim=None", |c| {
        let Some(layout) = c.tensors.layout(c.tensor("self")?) else {
            bail!(Unsupported, "the strides of the tensor are not known. Call `.contiguous()` on it first");
        };
        list_or_item(c, layout.strides.iter().map(|&stride| stride as i64).collect())
    }),
    general("len", "self dim=0", |c| Ok(Value::Int(shape(c)?[c.axis("dim", shape(c)?.len())?] as i64))),
    general("is_same_size", "self other", |c| Ok(Value::Bool(shape(c)? == c.tensors.shape(c.tensor("other")?)))),
    general("dim", "self", |c| Ok(Value::Int(shape(c)?.len() as i64))),
    general("numel sym_numel", "self", |c| Ok(Value::Int(shape(c)?.iter().product::<usize>() as i64))),
    general("element_size", "self", |c| Ok(Value::Int(c.promoted(&["self"]).size() as i64))),
    general("prim::dtype", "self", |c| Ok(Value::Int(dtype_code(c.promoted(&["self"]))))),
    general("result_type", "self other", |c| Ok(Value::Int(dtype_code(c.promoted(&["self", "other"]))))),
    general("promote_types", "type1 type2", |c| {
        Ok(Value::Int(dtype_code(promote(dtype_from_code(c.int("type1")?)?, dtype_from_code(c.int("type2")?)?))))
    }),
    general("is_floating_point", "self", |c| Ok(Value::Bool(c.promoted(&["self"]).is_float()))),
    // Strides are unknown only in results computed from a non-contiguous tensor, so unknown ones count as false.
    general("is_contiguous sym_is_contiguous", "self memory_format=0", |c| {
        let order = requested_order(c, shape(c)?.len())?;
        let layout = c.tensors.layout(c.tensor("self")?);
        Ok(Value::Bool(layout.zip(order).is_some_and(|(layout, order)| layout.permuted(&order).is_contiguous())))
    }),
    general("prim::device", "self", |_| Ok(Value::Str("cpu".into()))),
    general("prim::layout", "self", |_| Ok(Value::Int(0))),
    general("prim::is_cpu", "self", |_| Ok(Value::Bool(true))),
    general(
        "prim::is_cuda prim::is_mps prim::is_xpu prim::is_meta prim::is_nested prim::is_sparse prim::is_quantized \
         prim::is_mkldnn prim::requires_grad is_complex",
        "self",
        |_| Ok(Value::Bool(false)),
    ),
    general("item ScalarImplicit _local_scalar_dense", "self", |c| c.scalar("self").map(to_value)),
    general("Int IntImplicit", "self", |c| c.int("self").map(Value::Int)),
    general("Float FloatImplicit", "self", |c| c.float("self").map(Value::Float)),
    general("Bool is_nonzero", "self", |c| c.flag("self").map(Value::Bool)),
    general("prim::tolist", "self", |c| {
        let x = c.node("self")?;
        let count: usize = c.shape(x).iter().map(|&size| size.max(1)).product();
        ensure!(count <= MAX_LISTED_ELEMENTS, Unsupported, "a list of {count} numbers is too long");
        // Axes shorter than 4 make many small lists, so each is charged as one more value for every number.
        let values = count * (1 + c.shape(x).iter().skip(1).filter(|&&size| size < 4).count());
        c.builder().budget().charge(16 * values, 2 * size_of::<Value>() * values)?;
        let array = c.known(x, "a list")?;
        Ok(nested_list(&array, array.shape(), 0))
    }),
    general("prim::NumToTensor", "self", |c| {
        let number = c.scalar("self")?;
        let dtype = if matches!(number, Scalar::Float(_)) { DType::F64 } else { c.promoted(&["self"]) };
        let node = c.builder().scalar(dtype, number);
        Ok(c.contiguous_result(node))
    }),
    general("_shape_as_tensor", "self", |c| {
        let shape = shape(c)?;
        let node = c.builder().tabulate(DType::I64, &[shape.len()], |axis| Scalar::Int(shape[axis] as i64))?;
        Ok(c.contiguous_result(node))
    }),
    // This can be skipped: all types and shapes follow from the inputs', and those were checked against the export.
    general("_assert_tensor_metadata", "self size=None stride=None dtype=None device=None layout=None", |_| {
        Ok(Value::None)
    }),
    general("sym_constrain_range sym_constrain_range_for_size", "size min=None max=None", |c| {
        let lowest = if c.name.ends_with("for_size") { 0 } else { i64::MIN };
        let low = c.optional("min", Call::int)?.unwrap_or(lowest);
        let (value, high) = (c.int("size")?, c.optional("max", Call::int)?.unwrap_or(i64::MAX));
        ensure!(
            (low..=high).contains(&value),
            Input,
            "the model's own check failed: {value} is not in [{low}, {high}]"
        );
        Ok(Value::None)
    }),
    general("_assert_scalar _assert_async", "self assert_msg=None", |c| {
        let (holds, message) = (c.operand("self", DType::Bool)?, c.text("assert_msg")?);
        let builder = c.builder();
        ensure!(
            builder.ty(holds).elements() == 1,
            Input,
            "it needs one condition, but was given {}",
            builder.ty(holds)
        );
        builder.check(holds, format!("the model's own check failed: {message}").trim_end_matches([':', ' ']))?;
        Ok(Value::None)
    }),
];

fn shape(c: &Call) -> Result<Vec<usize>> {
    Ok(c.tensors.shape(c.tensor("self")?).to_vec())
}

fn list_or_item(c: &mut Call, items: Vec<i64>) -> Result<Value> {
    Ok(if c.has("dim") {
        Value::Int(items[c.axis("dim", items.len())?])
    } else {
        Value::List(items.into_iter().map(Value::Int).collect())
    })
}

fn nested_list(array: &Array, shape: &[usize], index: usize) -> Value {
    match shape {
        [] => to_value(array.get(index)),
        [size, rest @ ..] => Value::List((0..*size).map(|i| nested_list(array, rest, index * size + i)).collect()),
    }
}
