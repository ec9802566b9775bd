//! Lowers `TensorList`, and TensorFlow 1's `TensorArray`, with which loops read and collect their steps.
//!
//! A list exists only while tracing, as a vector of nodes. Every operation on a `TensorArray` passes on a dummy scalar,
//! its `flow`. The list travels in that value here, so the array's handle is not needed.

use std::rc::Rc;

use lowtide_error::{Result, bail, ensure, error};
use lowtide_ir::{DType, NodeId, ShapeText};

use super::call::Call;
use super::slices::unstack;
use super::{Operator, many, one};
use crate::tensorflow::proto::PartialShape;
use crate::tensorflow::value::{List, Value};

const MAX_ITEMS: usize = 1 << 16;
/// Copying this many items counts as one unit of [`Call::work`].
const ITEMS_PER_WORK: usize = 32;

pub(super) const OPERATORS: &[Operator] = &[
    many("TensorListReserve", |c| reserve(c, c.size(1)?)).static_inputs(&[0, 1]),
    many("EmptyTensorList", |c| reserve(c, 0)).static_inputs(&[0]),
    many("TensorListFromTensor", |c| {
        let (x, mut shape) = (c.input(0)?, c.shape(c.input(0)?));
        let items = unstack(c, x, 0)?.into_iter().map(Some).collect();
        let item_shape = PartialShape(Some(shape.drain(1..).map(Some).collect()));
        Ok(vec![list_value(c, List { items, dtype: c.builder.dtype(x), item_shape, grows: false })?])
    }),
    many("TensorListSetItem", |c| {
        let grows = c.node.flag("resize_if_index_out_of_bounds")?;
        write(c, List { grows, ..list(c, 0)?.clone() }, [(c.size(1)?, c.input(2)?)])
    })
    .static_inputs(&[1]),
    many("TensorListPushBack", |c| {
        let list = List { grows: true, ..list(c, 0)?.clone() };
        let end = list.items.len();
        write(c, list, [(end, c.input(1)?)])
    }),
    many("TensorListPopBack", pop).static_inputs(&[1]).outputs(&["output_handle", "tensor"]),
    one("TensorListLength", |c| length(c, 0)).reading_shapes_only(),
    one("TensorListGetItem", |c| read(c, list(c, 0)?, c.size(1)?, &shape_input(c, 2)?)).static_inputs(&[1, 2]),
    one("TensorListGather", |c| stack(c, list(c, 0)?, c.sizes(1)?, &shape_input(c, 2)?)).static_inputs(&[1, 2]),
    one("TensorListStack", |c| {
        let (list, expected) = (list(c, 0)?, c.node.int_or("num_elements", -1)?);
        let len = list.items.len();
        ensure!(expected == -1 || expected == len as i64, Input, "it expects {expected} items, but the list has {len}");
        stack(c, list, (0..len).collect(), &shape_input(c, 1)?)
    })
    .static_inputs(&[1]),
    many("TensorListScatterIntoExistingList", |c| scatter(c, List { grows: true, ..list(c, 0)?.clone() }, 2, 1))
        .static_inputs(&[2]),
    many("TensorArrayV3", array).static_inputs(&[0]).outputs(&["handle", "flow"]),
    many("TensorArrayWriteV3", |c| write(c, list(c, 3)?.clone(), [(c.size(1)?, c.input(2)?)])).static_inputs(&[1]),
    many("TensorArrayScatterV3", |c| scatter(c, list(c, 3)?.clone(), 1, 2)).static_inputs(&[1]),
    one("TensorArrayReadV3", |c| read(c, list(c, 2)?, c.size(1)?, &PartialShape(None))).static_inputs(&[1]),
    one("TensorArrayGatherV3", |c| stack(c, list(c, 2)?, c.sizes(1)?, &c.node.shape("element_shape")?))
        .static_inputs(&[1]),
    one("TensorArraySizeV3", |c| length(c, 1)).reading_shapes_only(),
    many("TensorArrayCloseV3", |_| Ok(Vec::new())),
];

fn list<'a>(c: &Call<'a>, index: usize) -> Result<&'a List> {
    let Value::List(list) = c.value(index)? else {
        bail!(Unsupported, "input {index} is not a list that lowtide can follow")
    };
    Ok(&list.0)
}

/// Wraps a new version of a list as a value, and charges the budget for the copy.
fn list_value(c: &mut Call, list: List) -> Result<Value> {
    c.work += list.items.len() / ITEMS_PER_WORK;
    let lease = c.builder.budget().lease(128 + size_of::<Option<NodeId>>() * list.items.len())?;
    Ok(Value::List(Rc::new((list, lease))))
}

/// Reads a shape that has -1 for unknown sizes. The scalar -1 means an unknown rank.
fn shape_input(c: &Call, index: usize) -> Result<PartialShape> {
    let sizes = c.ints(index)?.into_iter().map(|size| usize::try_from(size).ok());
    Ok(PartialShape((c.builder.rank(c.input(index)?) > 0).then(|| sizes.collect())))
}

fn unwritten(len: usize) -> Result<Vec<Option<NodeId>>> {
    ensure!(len <= MAX_ITEMS, Unsupported, "a list of {len} tensors is over the limit of {MAX_ITEMS}");
    Ok(vec![None; len])
}

fn reserve(c: &mut Call, len: usize) -> Result<Vec<Value>> {
    // Loops also collect lists and handles for their gradients, which nothing reads here.
    let dtype = match c.node.data_type("element_dtype")?.dtype() {
        Ok(dtype) => dtype,
        Err(error) => return Ok(vec![Value::Unavailable(Rc::new(error.at(c.node)))]),
    };
    Ok(vec![list_value(c, List { items: unwritten(len)?, dtype, item_shape: shape_input(c, 0)?, grows: false })?])
}

fn array(c: &mut Call) -> Result<Vec<Value>> {
    let (dtype, item_shape) = (c.node.data_type("dtype")?.dtype()?, c.node.shape("element_shape")?);
    let list = List { items: unwritten(c.size(0)?)?, dtype, item_shape, grows: c.node.flag("dynamic_size")? };
    Ok(vec![Value::Tensor(c.builder.scalar(DType::Bool, false)), list_value(c, list)?])
}

fn length(c: &mut Call, index: usize) -> Result<NodeId> {
    Ok(c.builder.scalar(DType::I32, list(c, index)?.items.len() as i64))
}

fn write(c: &mut Call, mut list: List, items: impl IntoIterator<Item = (usize, NodeId)>) -> Result<Vec<Value>> {
    for (index, item) in items {
        let (ty, len) = (c.builder.ty(item), list.items.len());
        let fits = ty.dtype == list.dtype && list.item_shape.is_compatible_with(&ty.shape);
        ensure!(fits, Input, "a list of {}:{} cannot hold {ty}", list.item_shape, list.dtype);
        if index >= len {
            ensure!(list.grows, Input, "index {index} is out of range for a list of {len}");
            ensure!(index < MAX_ITEMS, Unsupported, "the list grows past the limit of {MAX_ITEMS} tensors");
            list.items.resize(index + 1, None);
        }
        list.items[index] = Some(item);
    }
    Ok(vec![list_value(c, list)?])
}

fn scatter(c: &mut Call, list: List, index_input: usize, tensor_input: usize) -> Result<Vec<Value>> {
    let (indices, items) = (c.sizes(index_input)?, unstack(c, c.input(tensor_input)?, 0)?);
    ensure!(indices.len() == items.len(), Input, "it has {} indices for {} tensors", indices.len(), items.len());
    write(c, list, indices.into_iter().zip(items))
}

fn pop(c: &mut Call) -> Result<Vec<Value>> {
    let mut list = list(c, 0)?.clone();
    let item = read(c, &list, list.items.len().saturating_sub(1), &shape_input(c, 1)?)?;
    list.items.pop();
    Ok(vec![list_value(c, list)?, Value::Tensor(item)])
}

fn read(c: &mut Call, list: &List, index: usize, hint: &PartialShape) -> Result<NodeId> {
    match list.items.get(index) {
        Some(Some(item)) => Ok(*item),
        Some(None) => zeros(c, list, hint),
        None => bail!(Input, "index {index} is out of range for a list of {}", list.items.len()),
    }
}

/// The zeros that stand for an item that was never written.
fn zeros(c: &mut Call, list: &List, hint: &PartialShape) -> Result<NodeId> {
    c.work += list.items.len() / ITEMS_PER_WORK;
    let written = list.items.iter().flatten().next().map(|&item| c.shape(item));
    let shape = list.item_shape.complete().or_else(|| hint.complete()).or(written);
    let shape = shape.ok_or_else(|| error!(Input, "it reads from an empty list whose shape is not known"))?;
    ensure!(hint.is_compatible_with(&shape), Input, "it expects items of shape {hint}, not {}", ShapeText(&shape));
    c.builder.full(list.dtype, &shape, 0.0)
}

fn stack(c: &mut Call, list: &List, indices: Vec<usize>, hint: &PartialShape) -> Result<NodeId> {
    c.work += 4 * indices.len();
    if indices.is_empty() {
        let item = zeros(c, list, hint)?;
        return c.builder.full(list.dtype, &[&[0], &c.shape(item)[..]].concat(), 0.0);
    }
    let is_unwritten = |&index: &usize| list.items.get(index) == Some(&None);
    let blank = indices.iter().any(is_unwritten).then(|| zeros(c, list, hint)).transpose()?;
    let item = |index: usize| blank.filter(|_| is_unwritten(&index)).map_or_else(|| read(c, list, index, hint), Ok);
    let items = indices.iter().copied().map(item).collect::<Result<Vec<_>>>()?;
    c.builder.stack(&items, 0)
}
