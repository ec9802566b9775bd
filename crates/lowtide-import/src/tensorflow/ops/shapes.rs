//! Lowers the TensorFlow operators that read a shape, and the views that change one.

use lowtide_error::{Result, ensure};
use lowtide_ir::{DType, NodeId, Scalar, broadcast_shapes, inverse_permutation, resolve_axis};

use super::call::Call;
use super::{Operator, many, one};
use crate::tensorflow::proto::DataType;
use crate::tensorflow::value::Value;

pub(super) const OPERATORS: &[Operator] = &[
    one("Shape", |c| shape_of(c, c.input(0)?)).reading_shapes_only(),
    one("VariableShape", |c| shape_of(c, c.input(0)?)).reading_shapes_only(),
    many("ShapeN", |c| c.all()?.into_iter().map(|x| shape_of(c, x).map(Value::Tensor)).collect()).reading_shapes_only(),
    one("Size", size).reading_shapes_only(),
    one("Rank", |c| Ok(c.builder.scalar(DType::I32, c.builder.rank(c.input(0)?) as i64))).reading_shapes_only(),
    one("BroadcastArgs", broadcast_arguments).static_inputs(&[0, 1]),
    one("InvertPermutation", invert_permutation).static_inputs(&[0]),
    one("Reshape", |c| c.builder.reshape_inferring(c.input(0)?, &c.ints(1)?)).static_inputs(&[1]),
    one("ExpandDims", expand).static_inputs(&[1]),
    one("Squeeze", squeeze),
    one("Transpose", |c| c.builder.permute(c.input(0)?, &c.axes(1, c.input(0)?)?)).static_inputs(&[1]),
    one("BroadcastTo", |c| c.builder.broadcast(c.input(0)?, &c.sizes(1)?)).static_inputs(&[1]),
];

fn vector(c: &mut Call, dtype: DType, sizes: &[usize]) -> Result<NodeId> {
    let fits = dtype == DType::I64 || sizes.iter().all(|&size| i32::try_from(size).is_ok());
    ensure!(fits, Input, "the sizes {sizes:?} do not fit in {dtype}");
    c.tabulate(dtype, &[sizes.len()], |index| Scalar::Int(sizes[index] as i64))
}

fn shape_of(c: &mut Call, x: NodeId) -> Result<NodeId> {
    vector(c, c.dtype_or("out_type", DataType::INT32)?, &c.shape(x))
}

fn size(c: &mut Call) -> Result<NodeId> {
    let count = vector(c, c.dtype_or("out_type", DataType::INT32)?, &[c.builder.ty(c.input(0)?).elements()])?;
    c.builder.reshape(count, &[])
}

fn broadcast_arguments(c: &mut Call) -> Result<NodeId> {
    vector(c, c.builder.dtype(c.input(0)?), &broadcast_shapes(&c.sizes(0)?, &c.sizes(1)?)?)
}

fn invert_permutation(c: &mut Call) -> Result<NodeId> {
    let order = c.sizes(0)?;
    let mut sorted = order.clone();
    sorted.sort_unstable();
    ensure!(sorted.into_iter().eq(0..order.len()), Input, "its input is not a permutation");
    vector(c, c.builder.dtype(c.input(0)?), &inverse_permutation(&order))
}

fn expand(c: &mut Call) -> Result<NodeId> {
    let x = c.input(0)?;
    c.builder.unsqueeze(x, resolve_axis(c.int(1)?, c.builder.rank(x) + 1)?)
}

fn squeeze(c: &mut Call) -> Result<NodeId> {
    let (x, shape) = (c.input(0)?, c.shape(c.input(0)?));
    let axes = match c.node.ints("squeeze_dims")? {
        [] => (0..shape.len()).filter(|&axis| shape[axis] == 1).collect(),
        named => named.iter().map(|&axis| resolve_axis(axis, shape.len())).collect::<Result<Vec<_>>>()?,
    };
    c.builder.squeeze(x, &axes)
}
