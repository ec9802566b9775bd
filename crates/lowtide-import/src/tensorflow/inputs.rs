//! The inputs of a TensorFlow model: what the file declares for each, and the checks on a caller's arguments.

use std::collections::HashMap;

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{Builder, DType, NodeId, Scalar, ShapeText, Tree};

use super::body::Body;
use super::proto::{NodeDef, PartialShape, Reference, TensorInfo};
use super::static_inputs::static_arguments;
use crate::heap_size::heap_size;
use crate::program::{Dimension, Parameter};

/// Graphs up to this version write an unknown shape in the same way as a scalar's shape.
const LAST_WITHOUT_SCALAR_PLACEHOLDERS: i64 = 21;
/// The longest vector of floats that may be traced as a constant, such as a pair of scales.
const MAX_STATIC_FLOATS: usize = 8;

pub(super) struct Input {
    pub name: String,
    pub tensor: String,
    /// Whether the graph has a default value for it.
    pub has_default: bool,
    dtype: Option<DType>,
    shape: PartialShape,
    is_used: bool,
    decides_shape: bool,
}

impl Input {
    /// `node` is the node that produces the tensor. If it is a placeholder, its declaration overrides the signature's.
    pub fn new(name: String, info: TensorInfo, node: &NodeDef, has_default: bool, producer: i64) -> Result<Self> {
        let TensorInfo { tensor, mut data_type, mut shape } = info;
        if node.op.starts_with("Placeholder") {
            let declared = node.data_type("dtype").and_then(|data_type| Ok((Some(data_type), node.shape("shape")?)));
            (data_type, shape) = declared.map_err(|error| error.at(node))?;
            ensure!(Reference::parse(&tensor).index == 0, Input, "{node} has no output {tensor}");
        }
        if producer <= LAST_WITHOUT_SCALAR_PLACEHOLDERS && shape.is_compatible_with(&[]) {
            shape = PartialShape(None);
        }
        let dtype = data_type.map(|data_type| data_type.dtype()).transpose().map_err(|error| {
            let remedy = "Choose another signature with `entry`, or name a later, numeric tensor with `inputs`";
            error.at(format_args!("input {name}")).with_remedy(remedy)
        })?;
        Ok(Self { name, tensor, has_default, dtype, shape, is_used: false, decides_shape: false })
    }

    pub fn parameter(&self) -> Parameter {
        Parameter {
            name: self.name.clone(),
            annotation: None,
            dtype: self.dtype,
            shape: dimensions(&self.shape),
            optional: self.has_default || !self.is_used,
            decides_shape: self.decides_shape,
        }
    }

    /// Checks a caller's argument and returns its tensor, or `None` if an optional one was left out.
    pub fn accept(&self, builder: &mut Builder, argument: Option<&Tree<NodeId>>) -> Result<Option<NodeId>> {
        let name = &self.name;
        let mut number = |value: Scalar, natural: DType| {
            let dtype = self.dtype.unwrap_or(natural);
            let fits = dtype.is_float() || value.cast(dtype).to_f64() == value.to_f64();
            ensure!(fits, Input, "input {name} is {dtype}, which cannot hold {}", value.to_f64());
            Ok(builder.scalar(dtype, value))
        };
        let id = match argument {
            None | Some(Tree::None) if self.has_default || !self.is_used => return Ok(None),
            None | Some(Tree::None) => bail!(Input, "input {name} is missing"),
            Some(Tree::Tensor(id)) => *id,
            Some(Tree::Bool(value)) => number((*value).into(), DType::Bool)?,
            Some(Tree::Int(value)) => number((*value).into(), DType::I32)?,
            Some(Tree::Float(value)) => number((*value).into(), DType::F32)?,
            Some(_) => bail!(Input, "input {name} must be a tensor or a number"),
        };
        let (given, shape) = (builder.ty(id), &self.shape);
        if let Some(dtype) = self.dtype {
            ensure!(dtype == given.dtype, Input, "input {name} must be {dtype}, but was given {}", given.dtype);
        }
        ensure!(
            shape.is_compatible_with(&given.shape),
            Input,
            "input {name} must have shape {shape}, but was given {}",
            ShapeText(&given.shape)
        );
        Ok(Some(id))
    }

    /// Whether the input is small enough to be a size, a count or a flag, and so may be traced as a constant. An image
    /// is not, because the model would be traced again for every call.
    fn may_be_static(&self) -> bool {
        match (self.dtype, self.shape.0.as_deref()) {
            (Some(dtype), Some([size])) if dtype.is_float() => size.is_some_and(|size| size <= MAX_STATIC_FLOATS),
            (Some(DType::U8), None) => false,
            (Some(dtype), None) => !dtype.is_float(),
            (_, Some([] | [_] | [Some(..=8), Some(2)])) => true,
            _ => false,
        }
    }
}

pub(super) fn dimensions(shape: &PartialShape) -> Option<Vec<Dimension>> {
    let dimension = |size: &Option<usize>| size.map_or(Dimension::Free(String::new()), Dimension::Fixed);
    shape.0.as_ref().map(|sizes| sizes.iter().map(dimension).collect())
}

/// Connects `inputs` to the placeholders of the linked graph, whose arguments are the inputs without a default. If
/// `is_open`, any other placeholders that the graph needs are added to `inputs`, with the optional ones last.
pub(super) fn connect(inputs: &mut Vec<Input>, is_open: bool, bodies: &mut [Body], producer: i64) -> Result<()> {
    let arguments: Vec<usize> = (0..inputs.len()).filter(|&index| !inputs[index].has_default).collect();
    let named = inputs.iter().map(|input| Reference::parse(&input.tensor).node.to_owned());
    let named: HashMap<String, usize> = named.zip(0..).collect();
    let mut placeholders: Vec<_> =
        bodies[0].nodes.iter_mut().filter(|node| node.def.op.starts_with("Placeholder")).collect();
    placeholders.sort_by_key(|node| node.def.op == "PlaceholderWithDefault");
    for node in placeholders {
        let (name, has_default) = (node.def.name.to_string(), node.def.op == "PlaceholderWithDefault");
        let is_numeric = node.def.data_type("dtype").is_ok_and(|data_type| data_type.dtype().is_ok());
        let index = match (node.argument, named.get(&name)) {
            (Some(argument), _) => arguments[argument],
            (None, Some(&index)) => index,
            (None, None) if has_default && !(is_open && is_numeric) => continue,
            (None, None) => {
                let info = TensorInfo { tensor: name.clone(), ..TensorInfo::default() };
                let input = Input::new(name, info, &node.def, has_default, producer)?;
                ensure!(is_open, Input, "the outputs also need placeholder {}. Add it to `inputs`", input.name);
                inputs.push(input);
                inputs.len() - 1
            }
        };
        (node.argument, inputs[index].is_used) = (Some(index), true);
    }
    if inputs.iter().any(Input::may_be_static) {
        for index in static_arguments(bodies) {
            inputs[index].decides_shape = inputs[index].may_be_static();
        }
    }
    Ok(())
}

heap_size! {
    Input { name, tensor, shape }
}
