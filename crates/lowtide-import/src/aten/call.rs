//! One call of a PyTorch operator, as its lowering sees it.
//!
//! A lowering reads its arguments by the names in its signature, with the method for the type that it wants:
//! [`Call::node`] for a tensor, [`Call::int`], [`Call::axis`], [`Call::sizes`] and so on. Each checks the argument, and
//! returns an error that names it. The lowering then adds nodes through [`Call::builder`]. The `*_result` methods wrap
//! a node as a PyTorch tensor, and only `general` entries call them directly.

use lowtide_error::{Error, Result, bail, ensure, error};
use lowtide_ir::{Array, Builder, DType, Layout, NodeId, Scalar, ShapeText};
use lowtide_ir::{Tree, resolve_axis};

use super::dtype::{Priority, dtype_from_code, result_type};
use super::refusal::value_dependent;
use super::tensors::{Tensor, Tensors, Value};
use crate::functions;

/// The most elements that are computed while tracing, to decide a shape or an index.
const MAX_KNOWN_ELEMENTS: usize = 1 << 24;

/// The bound arguments of one call, and the tensors and graph that it works on.
pub(super) struct Call<'c, 'b> {
    /// The name that was called, for entries that have several.
    pub name: &'static str,
    pub tensors: &'c mut Tensors<'b>,
    arguments: Vec<(&'static str, Value)>,
}

/// The Python name of a value's type, for error messages.
pub(crate) fn describe<T>(value: &Tree<T>) -> &'static str {
    match value {
        Tree::Tensor(_) => "Tensor",
        Tree::None => "None",
        Tree::Bool(_) => "bool",
        Tree::Int(_) => "int",
        Tree::Float(_) => "float",
        Tree::Str(_) => "str",
        Tree::Tuple(_) | Tree::List(_) => "list",
        Tree::Dict(_) => "dict",
    }
}

fn mismatch(name: &str, expected: &str, value: &Value) -> Error {
    error!(Unsupported, "lowtide takes `{name}` as {expected}, but the model passes {}", describe(value))
}

/// Resolves an axis that may count from the end. As in PyTorch, a scalar accepts the axes 0 and -1.
pub(super) fn wrap_axis(axis: i64, rank: usize) -> Result<usize> {
    resolve_axis(axis, rank.max(1))
}

/// Converts the argument `name` to a size. It refuses negative numbers, and those that could overflow later arithmetic.
pub(super) fn to_size(name: &str, value: i64) -> Result<usize> {
    ensure!((0..1 << 44).contains(&value), Input, "`{name}` cannot be {value}");
    Ok(value as usize)
}

/// Reads a number, or a tensor of one element whose value does not depend on the model's inputs.
pub(crate) fn known_number(tensors: &mut Tensors, value: &Value) -> Result<Scalar> {
    Call::new("", tensors, Vec::new())?.number_from("condition", value)
}

impl<'c, 'b> Call<'c, 'b> {
    pub fn new(
        name: &'static str,
        tensors: &'c mut Tensors<'b>,
        arguments: Vec<(&'static str, Value)>,
    ) -> Result<Self> {
        let call = Self { name, tensors, arguments };
        ensure!(matches!(call.value("layout"), Value::None | Value::Int(0)), Unsupported, "the tensor is sparse");
        Ok(call)
    }

    /// The builder of the graph that is being traced.
    pub fn builder(&mut self) -> &mut Builder {
        self.tensors.builder
    }

    pub fn shape(&self, node: NodeId) -> Vec<usize> {
        self.tensors.builder.shape(node).to_vec()
    }

    pub fn rank(&self, node: NodeId) -> usize {
        self.tensors.builder.rank(node)
    }

    pub fn dtype(&self, node: NodeId) -> DType {
        self.tensors.builder.dtype(node)
    }

    /// The argument `name`. A parameter that this overload lacks reads as `None`, so that overloads can share a
    /// function.
    pub fn value(&self, name: &str) -> &Value {
        self.arguments.iter().find(|(known, _)| *known == name).map_or(&Value::None, |(_, value)| value)
    }

    /// Whether the argument `name` is anything other than `None`.
    pub fn has(&self, name: &str) -> bool {
        *self.value(name) != Value::None
    }

    /// Reads an argument that may be `None`: `call.optional("bias", Call::node)`.
    pub fn optional<T>(&mut self, name: &str, read: fn(&mut Self, &str) -> Result<T>) -> Result<Option<T>> {
        self.has(name).then(|| read(self, name)).transpose()
    }

    /// A tensor argument with its PyTorch identity, for lowerings that return a view of it.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        self.value(name).tensor().copied().ok_or_else(|| mismatch(name, "a tensor", self.value(name)))
    }

    /// The current value of a tensor argument, as a node of the graph.
    pub fn node(&mut self, name: &str) -> Result<NodeId> {
        self.tensors.read(self.tensor(name)?)
    }

    /// The items of a list argument. `None` counts as an empty list, and any other value as a list of one.
    pub fn items(&self, name: &str) -> Vec<Value> {
        match self.value(name) {
            Value::List(items) | Value::Tuple(items) => items.clone(),
            Value::None => Vec::new(),
            single => vec![single.clone()],
        }
    }

    /// The current values of a list of tensors.
    pub fn nodes(&mut self, name: &str) -> Result<Vec<NodeId>> {
        let read = |item: &Value| self.tensors.read(*item.tensor().ok_or_else(|| mismatch(name, "tensors", item))?);
        let items = match self.arguments.iter().find(|(known, _)| *known == name) {
            Some((_, Value::List(items) | Value::Tuple(items))) => items,
            _ => bail!(Model, "`{name}` is not a list of tensors"),
        };
        items.iter().map(read).collect()
    }

    /// Computes the elements of `node` now. It fails if they depend on the model's inputs, and the error then says that
    /// `what` needs them.
    pub fn known(&self, node: NodeId, what: &str) -> Result<Array> {
        let ty = self.tensors.builder.ty(node);
        let is_constant = self.tensors.builder.node(node).constant.is_some();
        ensure!(!is_constant || ty.elements() <= MAX_KNOWN_ELEMENTS, Unsupported, "{what} needs all of a {ty} at load");
        self.tensors.builder.value(node)?.ok_or_else(|| value_dependent(what))
    }

    /// Reads `value`, which belongs to the argument `name`, as a number. A constant tensor of one element will do.
    pub fn number_from(&mut self, name: &str, value: &Value) -> Result<Scalar> {
        Ok(match value {
            Value::Bool(value) => Scalar::Bool(*value),
            Value::Int(value) => Scalar::Int(*value),
            Value::Float(value) => Scalar::Float(*value),
            Value::Tensor(tensor) => {
                let shape = self.tensors.shape(*tensor);
                ensure!(shape.iter().all(|&size| size == 1), Input, "shape {} is not one number", ShapeText(shape));
                let node = self.tensors.read(*tensor)?;
                self.known(node, "a branch, shape or number")?.get(0)
            }
            _ => return Err(mismatch(name, "a number", value)),
        })
    }

    /// Reads a number of any type.
    pub fn scalar(&mut self, name: &str) -> Result<Scalar> {
        self.number_from(name, &self.value(name).clone())
    }

    /// Reads a whole number, which may be negative or huge.
    pub fn int(&mut self, name: &str) -> Result<i64> {
        self.scalar(name).map(Scalar::to_i64)
    }

    /// Reads a whole number, and checks it with [`to_size`].
    pub fn size(&mut self, name: &str) -> Result<usize> {
        to_size(name, self.int(name)?)
    }

    /// Reads a number as a float.
    pub fn float(&mut self, name: &str) -> Result<f64> {
        self.scalar(name).map(Scalar::to_f64)
    }

    /// Reads a boolean argument, where `None` counts as false.
    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.optional(name, Self::scalar)?.is_some_and(Scalar::to_bool))
    }

    /// Reads a string, where `None` counts as empty.
    pub fn text(&self, name: &str) -> Result<String> {
        match self.value(name) {
            Value::Str(text) => Ok(text.clone()),
            Value::None => Ok(String::new()),
            other => Err(mismatch(name, "a string", other)),
        }
    }

    /// Reads a list of numbers.
    pub fn scalars(&mut self, name: &str) -> Result<Vec<Scalar>> {
        self.items(name).iter().map(|item| self.number_from(name, item)).collect()
    }

    /// Reads a list of whole numbers.
    pub fn ints(&mut self, name: &str) -> Result<Vec<i64>> {
        Ok(self.scalars(name)?.into_iter().map(Scalar::to_i64).collect())
    }

    /// Reads a list of whole numbers, and checks each with [`to_size`].
    pub fn sizes(&mut self, name: &str) -> Result<Vec<usize>> {
        self.ints(name)?.into_iter().map(|value| to_size(name, value)).collect()
    }

    /// Reads one size for each of `count` axes. A single size stands for all of them, as in `stride=2`.
    pub fn sizes_for(&mut self, name: &str, count: usize) -> Result<Vec<usize>> {
        let sizes = self.sizes(name)?;
        ensure!(sizes.len() == count || sizes.len() == 1, Input, "`{name}` is {sizes:?}, but there are {count} axes");
        Ok(sizes.into_iter().cycle().take(count).collect())
    }

    /// Reads an axis of a tensor with `rank` axes. A negative one counts from the end.
    pub fn axis(&mut self, name: &str, rank: usize) -> Result<usize> {
        resolve_axis(self.int(name)?, rank)
    }

    /// Reads a list of axes of a tensor with `rank` axes.
    pub fn axes(&mut self, name: &str, rank: usize) -> Result<Vec<usize>> {
        self.ints(name)?.into_iter().map(|axis| wrap_axis(axis, rank)).collect()
    }

    /// The `dtype` argument, or `default` if it is absent.
    pub fn dtype_or(&mut self, default: DType) -> Result<DType> {
        self.optional("dtype", Self::int)?.map_or(Ok(default), dtype_from_code)
    }

    /// The element type that PyTorch promotes the named tensors and numbers to.
    pub fn promoted(&self, names: &[&str]) -> DType {
        result_type(names.iter().filter_map(|name| match self.value(name) {
            Value::Tensor(tensor) => {
                let priority = if self.tensors.shape(*tensor).is_empty() {
                    Priority::ZeroDimensional
                } else {
                    Priority::Dimensioned
                };
                Some((priority, self.tensors.dtype(*tensor)))
            }
            Value::Bool(_) => Some((Priority::Number, DType::Bool)),
            Value::Int(_) => Some((Priority::Number, DType::I64)),
            Value::Float(_) => Some((Priority::Number, DType::F32)),
            _ => None,
        }))
    }

    /// Reads a tensor or a number, and converts it to a node of `dtype`.
    pub fn operand(&mut self, name: &str, dtype: DType) -> Result<NodeId> {
        if self.value(name).tensor().is_some() {
            let node = self.node(name)?;
            return functions::cast(self.builder(), node, dtype);
        }
        let number = self.scalar(name)?;
        Ok(self.builder().scalar(dtype, number))
    }

    /// Wraps `node` as a new contiguous tensor.
    pub fn contiguous_result(&mut self, node: NodeId) -> Value {
        Value::Tensor(self.tensors.contiguous(node))
    }

    /// Wraps `node` as a new tensor that is contiguous if all tensor arguments are. Otherwise its strides are unknown.
    pub fn out_of_place_result(&mut self, node: NodeId) -> Value {
        let is_contiguous = |tensor| self.tensors.layout(tensor).is_some_and(Layout::is_contiguous);
        if self.tensor_arguments().into_iter().all(is_contiguous) {
            self.contiguous_result(node)
        } else {
            self.opaque_result(node)
        }
    }

    /// Wraps `node` as a new tensor whose strides are unknown, unless its shape allows only one order in memory.
    pub fn opaque_result(&mut self, node: NodeId) -> Value {
        let shape = self.shape(node);
        let has_one_order = shape.iter().filter(|&&size| size > 1).count() <= 1;
        Value::Tensor(self.tensors.create(node, has_one_order.then(|| Layout::contiguous(&shape))))
    }

    /// Wraps `node` with the strides of an elementwise result. PyTorch orders its axes in memory like those of the
    /// first operand that has two axes longer than 1. If that operand is broadcast, the order is not predicted here.
    pub fn pointwise_result(&mut self, node: NodeId) -> Value {
        let shape = self.shape(node);
        let mut operands = self.tensor_arguments();
        operands.retain(|&tensor| self.tensors.shape(tensor).iter().filter(|&&size| size > 1).count() > 1);
        let orders_all = |layout: &&Layout| {
            layout.shape == shape
                && layout.shape.iter().zip(&layout.strides).all(|(&size, &stride)| size <= 1 || stride != 0)
        };
        match operands.first().and_then(|&first| self.tensors.layout(first)).filter(orders_all).map(Layout::order) {
            Some(order) => Value::Tensor(self.tensors.create(node, Some(Layout::ordered(&shape, &order)))),
            None => self.out_of_place_result(node),
        }
    }

    /// Wraps several nodes as a tuple of new tensors.
    pub fn tuple_result(&mut self, nodes: &[NodeId]) -> Value {
        Value::Tuple(nodes.iter().map(|&node| self.out_of_place_result(node)).collect())
    }

    fn tensor_arguments(&self) -> Vec<Tensor> {
        let mut found = Vec::new();
        self.arguments.iter().for_each(|(_, value)| value.for_each(&mut |tensor| found.push(*tensor)));
        found
    }
}
