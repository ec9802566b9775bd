//! One ONNX node, as its lowering sees it.
//!
//! [`Call`] reads inputs by position and attributes by name, and checks their types. Its `known*` methods compute an
//! input's elements while tracing. An operator that uses them must list that input in its table entry.

use std::rc::Rc;

use lowtide_error::{Error, Result, bail, ensure, error};
use lowtide_ir::{Array, Builder, DType, NodeId, Scalar, resolve_axis};

use super::model::{Attribute, Graph, Node};
use super::tensor::element_type;

/// The most tensors in a sequence.
pub const MAX_SEQUENCE: usize = 1 << 14;
/// The most elements that tracing reads from one constant.
const MAX_READ_ELEMENTS: usize = 1 << 22;

/// A value on an edge of the graph. Sequences and optionals exist only while tracing, and an optional that is present
/// is simply its content.
#[derive(Clone, Debug)]
pub enum Value {
    Tensor(NodeId),
    Sequence(Rc<[NodeId]>),
    Absent,
}

impl Value {
    pub fn sequence(tensors: Vec<NodeId>) -> Result<Self> {
        ensure!(tensors.len() <= MAX_SEQUENCE, Unsupported, "a sequence is longer than the limit of {MAX_SEQUENCE}");
        Ok(Self::Sequence(tensors.into()))
    }

    pub fn tensor(&self) -> Result<NodeId> {
        match self {
            Self::Tensor(tensor) => Ok(*tensor),
            Self::Sequence(_) => bail!(Model, "a sequence is given where a tensor is needed"),
            Self::Absent => bail!(Model, "a tensor that it needs is missing"),
        }
    }
}

impl From<NodeId> for Value {
    fn from(tensor: NodeId) -> Self {
        Self::Tensor(tensor)
    }
}

pub struct Call<'m> {
    pub node: &'m Node,
    pub opset: i64,
    pub inputs: Vec<Value>,
    /// The node's attributes, with references to the enclosing function's attributes resolved.
    pub attributes: Vec<(&'m str, &'m Attribute)>,
}

impl<'m> Call<'m> {
    pub fn value(&self, index: usize) -> &Value {
        self.inputs.get(index).unwrap_or(&Value::Absent)
    }

    pub fn input(&self, index: usize) -> Result<NodeId> {
        self.value(index).tensor()
    }

    pub fn optional(&self, index: usize) -> Result<Option<NodeId>> {
        if matches!(self.value(index), Value::Absent) { Ok(None) } else { self.input(index).map(Some) }
    }

    /// The first `N` inputs.
    pub fn first<const N: usize>(&self) -> Result<[NodeId; N]> {
        let mut tensors = [self.input(0)?; N];
        for (index, tensor) in tensors.iter_mut().enumerate() {
            *tensor = self.input(index)?;
        }
        Ok(tensors)
    }

    pub fn all_inputs(&self) -> Result<Vec<NodeId>> {
        self.inputs.iter().map(Value::tensor).collect()
    }

    pub fn sequence(&self, index: usize) -> Result<&[NodeId]> {
        let Value::Sequence(tensors) = self.value(index) else { bail!(Model, "input {index} is not a sequence") };
        Ok(tensors)
    }

    /// Whether anything uses this output.
    pub fn wants(&self, output: usize) -> bool {
        self.node.outputs.get(output).is_some_and(|name| !name.is_empty())
    }

    /// The elements of an input that must be known while tracing. It fails if they depend on a model input.
    pub fn known(&self, b: &Builder, index: usize) -> Result<Array> {
        known(b, self.input(index)?)?.ok_or_else(|| depends_on_values(&self.node.inputs[index]))
    }

    pub fn known_ints(&self, b: &Builder, index: usize) -> Result<Option<Vec<i64>>> {
        self.optional(index)?.map(|_| Ok(self.known(b, index)?.to_i64s())).transpose()
    }

    pub fn known_sizes(&self, b: &Builder, index: usize) -> Result<Vec<usize>> {
        self.known(b, index)?.iter().map(|value| size(value.to_i64())).collect()
    }

    pub fn known_scalar(&self, b: &Builder, index: usize) -> Result<Option<Scalar>> {
        self.optional(index)?.map(|_| single(&self.known(b, index)?)).transpose()
    }

    /// Reads a list that early opsets give as the attribute `name`, and later ones as input `index`.
    pub fn ints_or_input(&self, b: &Builder, name: &str, index: usize) -> Result<Option<Vec<i64>>> {
        Ok(self.known_ints(b, index)?.or(self.ints(name)?.map(<[i64]>::to_vec)))
    }

    pub fn attribute(&self, name: &str) -> Option<&'m Attribute> {
        self.attributes.iter().find(|(own, _)| *own == name).map(|(_, attribute)| *attribute)
    }

    fn typed<T>(&self, name: &str, read: impl FnOnce(&'m Attribute) -> Option<T>) -> Result<Option<T>> {
        let mistyped = || error!(Model, "attribute `{name}` has the wrong type");
        self.attribute(name).map(|attribute| read(attribute).ok_or_else(mistyped)).transpose()
    }

    pub fn maybe_int(&self, name: &str) -> Result<Option<i64>> {
        self.typed(name, |attribute| if let Attribute::Int(value) = attribute { Some(*value) } else { None })
    }

    pub fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.maybe_int(name)?.unwrap_or(default))
    }

    /// Reads a boolean attribute that defaults to false.
    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.int(name, 0)? != 0)
    }

    /// Reads a positive integer attribute. It is required unless there is a `default`.
    pub fn count(&self, name: &str, default: Option<usize>) -> Result<usize> {
        let count = self.maybe_int(name)?.map(size).transpose()?.or(default).ok_or_else(|| missing(name))?;
        ensure!((1..1 << 24).contains(&count), Model, "attribute `{name}` cannot be {count}");
        Ok(count)
    }

    /// The `axis` attribute, resolved for a tensor with `rank` axes.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        resolve_axis(self.int("axis", default)?, rank)
    }

    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.maybe_int(name)?.filter(|&code| code != 0).map(element_type).transpose()
    }

    pub fn float(&self, name: &str, default: f32) -> Result<f64> {
        let given = self.typed(name, |attribute| if let Attribute::Float(x) = attribute { Some(*x) } else { None })?;
        Ok(given.unwrap_or(default).into())
    }

    pub fn text(&self, name: &str, default: &'m str) -> Result<&'m str> {
        let given =
            self.typed(name, |attribute| if let Attribute::Text(x) = attribute { Some(&x[..]) } else { None })?;
        Ok(given.unwrap_or(default))
    }

    /// Reads a string attribute, and returns the value that `options` pairs with it. The first option is the default.
    pub fn choice<T: Copy>(&self, name: &str, options: &[(&'static str, T)]) -> Result<T> {
        let text = self.text(name, options[0].0)?;
        let found = options.iter().find(|(option, _)| *option == text || text.is_empty());
        found.map(|(_, value)| *value).ok_or_else(|| error!(Unsupported, "lowtide lacks {name} = {text:?}"))
    }

    pub fn ints(&self, name: &str) -> Result<Option<&'m [i64]>> {
        self.typed(name, |attribute| if let Attribute::Ints(values) = attribute { Some(&values[..]) } else { None })
    }

    /// Reads a list of `len` sizes. If the attribute is absent, each is `default`.
    pub fn sizes(&self, name: &str, len: usize, default: usize) -> Result<Vec<usize>> {
        let Some(values) = self.ints(name)?.filter(|values| !values.is_empty()) else { return Ok(vec![default; len]) };
        ensure!(
            values.len() == len,
            Input,
            "attribute `{name}` has {} entries, but the input needs {len}",
            values.len()
        );
        values.iter().copied().map(size).collect()
    }

    pub fn floats(&self, name: &str) -> Result<Option<&'m [f32]>> {
        self.typed(name, |attribute| if let Attribute::Floats(values) = attribute { Some(&values[..]) } else { None })
    }

    pub fn texts(&self, name: &str) -> Result<Option<&'m [String]>> {
        self.typed(name, |attribute| if let Attribute::Texts(values) = attribute { Some(&values[..]) } else { None })
    }

    pub fn graph(&self, name: &str) -> Result<&'m Graph> {
        let given =
            self.typed(name, |attribute| if let Attribute::Graph(x) = attribute { Some(&**x) } else { None })?;
        given.ok_or_else(|| missing(name))
    }
}

/// The tensor's elements, if they depend on no input.
pub fn known(b: &Builder, tensor: NodeId) -> Result<Option<Array>> {
    let ty = b.ty(tensor);
    let fits = ty.elements() <= MAX_READ_ELEMENTS || b.node(tensor).constant.is_none();
    ensure!(fits, Unsupported, "a constant of type {ty} is too large to read while tracing");
    b.value(tensor)
}

pub fn single(array: &Array) -> Result<Scalar> {
    ensure!(array.ty().elements() == 1, Input, "one number is needed, but a tensor of type {} is given", array.ty());
    Ok(array.get(0))
}

pub fn size(value: i64) -> Result<usize> {
    let size = usize::try_from(value).ok().filter(|&size| size <= lowtide_ir::MAX_ELEMENTS);
    size.ok_or_else(|| error!(Input, "{value} is not a valid size"))
}

/// The sizes of a tensor that must have `N` axes.
pub fn dims<const N: usize>(b: &Builder, x: NodeId) -> Result<[usize; N]> {
    b.shape(x).try_into().map_err(|_| error!(Input, "a tensor with {N} axes is needed, but {} is given", b.ty(x)))
}

/// Resolves axes that may count from the end, and refuses repeats.
pub fn resolve_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut resolved = Vec::new();
    for &axis in axes {
        let axis = resolve_axis(axis, rank)?;
        ensure!(!resolved.contains(&axis), Input, "axis {axis} is given twice");
        resolved.push(axis);
    }
    Ok(resolved)
}

pub fn missing(name: &str) -> Error {
    error!(Model, "`{name}` is missing. Export the model again")
}

pub fn depends_on_values(name: &str) -> Error {
    error!(Unsupported, "`{}` decides a shape or a branch, but depends on an input's values", name.escape_debug())
        .with_remedy("lowtide plans memory from shapes alone: choose outputs that come before this node")
}
