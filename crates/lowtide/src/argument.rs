//! A call's arguments: how they are matched to the model's parameters, and the signature by which a call finds its
//! plan.

use std::hash::{Hash, Hasher};

use lowtide_error::{Result, bail, ensure};
use lowtide_import::Parameter;
use lowtide_ir::Tree;
use xxhash_rust::xxh3::Xxh3Default;

use crate::device::Device;
use crate::tensor::Tensor;

/// A tensor, a plain value, or a tuple, list or dict of them.
pub type Value<'a> = Tree<Tensor<'a>>;

/// One argument of a call, by position or by name. Plain values are traced into the plan, as shapes are.
#[derive(Debug)]
pub struct Argument<'a> {
    /// The parameter that it is for. `None` takes the next one in order.
    pub name: Option<&'a str>,
    /// What the model is given.
    pub value: Value<'a>,
}

impl<'a> Argument<'a> {
    /// Makes an argument for the parameter with this name.
    pub fn named(name: &'a str, value: impl Into<Self>) -> Self {
        Self { name: Some(name), value: value.into().value }
    }
}

impl<'a> From<Value<'a>> for Argument<'a> {
    fn from(value: Value<'a>) -> Self {
        Self { name: None, value }
    }
}

impl<'a> From<Tensor<'a>> for Argument<'a> {
    fn from(tensor: Tensor<'a>) -> Self {
        Tree::Tensor(tensor).into()
    }
}

impl<'a> From<&'a Tensor<'_>> for Argument<'a> {
    fn from(tensor: &'a Tensor<'_>) -> Self {
        tensor.view().into()
    }
}

/// Calls `visit` on the tensors of all arguments, in the order of the plan's inputs.
pub(crate) fn for_each_tensor<'t, 'a>(arguments: &'t [Argument<'a>], mut visit: impl FnMut(&'t Tensor<'a>)) {
    arguments.iter().for_each(|argument| argument.value.for_each(&mut visit));
}

/// The index of the parameter that each argument is for. Unnamed arguments take the parameters in order.
pub(crate) fn bind<'t>(
    parameters: &'t [Parameter],
    arguments: &'t [Argument],
) -> impl Iterator<Item = Result<usize>> + 't {
    let mut positions = 0..parameters.len();
    arguments.iter().map(move |argument| match argument.name {
        Some(name) => find_parameter(parameters, name),
        None => match positions.next() {
            Some(position) => Ok(position),
            None => bail!(
                Input,
                "the model was given {} arguments, but {}",
                arguments.len(),
                describe_parameters(parameters)
            ),
        },
    })
}

/// The index of the parameter with this name.
pub(crate) fn find_parameter(parameters: &[Parameter], name: &str) -> Result<usize> {
    // To TensorFlow, `name` and `name:0` are one tensor.
    fn bare(name: &str) -> &str {
        name.strip_suffix(":0").unwrap_or(name)
    }
    let exact = parameters.iter().position(|parameter| parameter.name == name);
    match exact.or_else(|| parameters.iter().position(|parameter| bare(&parameter.name) == bare(name))) {
        Some(index) => Ok(index),
        None => bail!(Input, "the model has no input named {name:?}: {}", describe_parameters(parameters)),
    }
}

/// The end of an error message, which lists the model's parameters.
pub(crate) fn describe_parameters(parameters: &[Parameter]) -> String {
    let names: Vec<_> = parameters.iter().map(|parameter| format!("{:?}", parameter.name)).collect();
    if names.is_empty() { "it takes none".to_owned() } else { format!("it takes {}", names.join(", ")) }
}

/// Where a call's results go unless the caller supplies them: to the GPU only if an argument is there.
pub(crate) fn result_device(arguments: &[Argument]) -> Device {
    let mut device = Device::Cpu;
    for_each_tensor(arguments, |tensor| device = if device == Device::Cpu { tensor.device() } else { device });
    device
}

/// A hash of all that a plan depends on: the arguments' types, strides, devices and plain values, and the elements of
/// those that decide a shape. It is equal for two calls exactly when one plan serves both.
///
/// It allocates nothing, unless an argument decides a shape and is strided or on the GPU.
pub(crate) fn signature(parameters: &[Parameter], arguments: &[Argument], results: Device) -> Result<u128> {
    let mut hasher = Xxh3Default::new();
    results.hash(&mut hasher);
    for (index, argument) in bind(parameters, arguments).zip(arguments) {
        let index = index?;
        hasher.write_usize(index);
        hash_value(&argument.value, parameters[index].decides_shape, 0, &mut hasher)?;
    }
    Ok(hasher.digest128())
}

fn hash_value(value: &Value, with_elements: bool, depth: usize, hasher: &mut Xxh3Default) -> Result<()> {
    const MAX_DEPTH: usize = 32;
    ensure!(depth < MAX_DEPTH, Input, "an argument is nested more than {MAX_DEPTH} deep");
    std::mem::discriminant(value).hash(hasher);
    match value {
        Tree::Tensor(tensor) => {
            (tensor.dtype(), tensor.device(), tensor.shape(), tensor.strides(), tensor.pixels() as u8).hash(hasher);
            if with_elements && tensor.device() == Device::Cpu && tensor.is_contiguous() {
                hasher.write(tensor.as_bytes()?);
            } else if with_elements {
                hasher.write(tensor.to_host()?.as_bytes()?);
            }
        }
        Tree::None => {}
        Tree::Bool(value) => value.hash(hasher),
        Tree::Int(value) => value.hash(hasher),
        Tree::Float(value) => value.to_bits().hash(hasher),
        Tree::Str(value) => value.hash(hasher),
        Tree::Tuple(items) | Tree::List(items) => {
            hasher.write_usize(items.len());
            items.iter().try_for_each(|item| hash_value(item, with_elements, depth + 1, hasher))?;
        }
        Tree::Dict(entries) => {
            hasher.write_usize(entries.len());
            let mut items = entries.iter().flat_map(|(key, value)| [key, value]);
            items.try_for_each(|item| hash_value(item, with_elements, depth + 1, hasher))?;
        }
    }
    Ok(())
}
