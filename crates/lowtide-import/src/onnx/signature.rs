//! A model's inputs and outputs: choosing them, describing them, and checking arguments against them.

use std::collections::{HashMap, HashSet};

use lowtide_error::{Result, bail, ensure, error};
use lowtide_ir::{Builder, DType, NodeId, Scalar, ShapeText, Tree};

use super::call::Value;
use super::model::{Declared, Graph};
use super::schedule::schedule;
use crate::program::{Dimension, ImportOptions, Parameter};

/// Converters write these for any size that they do not know, so two of them need not be equal.
const ANONYMOUS_SIZES: [&str; 8] = ["", "?", "*", "-1", "none", "unk", "unknown", "dynamic"];

/// Cuts the graph down to what lies between the chosen inputs and outputs, and schedules it.
pub fn select(graph: &mut Graph, options: &ImportOptions) -> Result<()> {
    ensure!(options.entry.is_none(), Input, "an ONNX file has one graph, so there is no entry point to choose");
    let find_all = |names: &Vec<String>| names.iter().map(|name| find(graph, name)).collect::<Result<Vec<_>>>();
    let inputs = options.inputs.as_ref().map(find_all).transpose()?;
    let outputs = options.outputs.as_ref().map(find_all).transpose()?;
    let own_inputs = inputs.map_or(Vec::new(), |inputs| std::mem::replace(&mut graph.inputs, inputs));
    if let Some(outputs) = outputs {
        graph.outputs = outputs;
    }
    graph.intermediates = Vec::new();
    ensure!(!graph.outputs.is_empty(), Model, "the graph has no outputs. Choose them by name");
    schedule(graph)?;
    if let Some(name) = graph.captures.first() {
        let was_input = own_inputs.iter().any(|input| input.name == *name);
        ensure!(!was_input, Input, "the outputs also depend on `{}`. Add it to the inputs", name.escape_debug());
        bail!(Model, "the graph uses `{}`, which nothing defines. Export the model again", name.escape_debug());
    }
    if options.inputs.is_none() && options.outputs.is_some() {
        let results = graph.outputs.iter().map(|output| output.name.clone());
        let used: HashSet<_> = graph.nodes.iter().flat_map(|node| node.uses()).map(Into::into).chain(results).collect();
        graph.inputs.retain(|input| used.contains(&input.name));
    }
    Ok(())
}

fn find(graph: &Graph, name: &str) -> Result<Declared> {
    let mut declared = graph.inputs.iter().chain(&graph.outputs).chain(&graph.intermediates);
    if let Some(found) = declared.find(|declared| declared.name == name) {
        return Ok(found.clone());
    }
    let is_given = graph.nodes.iter().flat_map(|node| &node.outputs).any(|output| output == name);
    ensure!(
        !name.is_empty() && (is_given || graph.initializers.contains_key(name)),
        Input,
        "the graph has no value named `{name}`. Give the name of an input, or of a node's output"
    );
    Ok(Declared { name: name.to_owned(), ..Declared::default() })
}

pub fn describe(declared: &Declared, reaches_shape: bool) -> Parameter {
    let dtype = declared.dtype.clone().and_then(Result::ok);
    let annotation = match (declared.optional, declared.sequence) {
        (false, false) => None,
        (false, true) => Some("seq(tensor)"),
        (true, false) => Some("optional(tensor)"),
        (true, true) => Some("optional(seq(tensor))"),
    };
    Parameter {
        name: declared.name.clone(),
        annotation: annotation.map(Into::into),
        dtype,
        shape: declared.shape.clone().filter(|_| !declared.sequence),
        optional: declared.optional,
        decides_shape: reaches_shape && !declared.sequence && may_be_static(dtype, declared.shape.as_deref()),
    }
}

/// Whether an input is small enough to be a size, a scale or a flag, and so may be traced as a constant. An image is
/// not, because the model would be planned again for every call. A model whose shapes depend on one is refused.
fn may_be_static(dtype: Option<DType>, shape: Option<&[Dimension]>) -> bool {
    const MAX_ELEMENTS: usize = 64;
    let is_whole = dtype.is_some_and(|dtype| !dtype.is_float());
    match shape {
        Some([]) => true,
        Some([Dimension::Fixed(size)]) => *size <= MAX_ELEMENTS,
        Some([Dimension::Free(_)]) | None => is_whole,
        Some(_) => false,
    }
}

/// Checks arguments, and remembers the size that each named dimension has taken and the input that set it.
#[derive(Default)]
pub struct Binder<'m> {
    sizes: HashMap<&'m str, (usize, &'m str)>,
}

impl<'m> Binder<'m> {
    pub fn bind(&mut self, b: &mut Builder, input: &'m Declared, argument: Option<&Tree<NodeId>>) -> Result<Value> {
        let bound = self.value(b, input, argument.unwrap_or(&Tree::None));
        bound.map_err(|error| error.at(format_args!("input `{}`", input.name.escape_debug())))
    }

    fn value(&mut self, b: &mut Builder, input: &'m Declared, argument: &Tree<NodeId>) -> Result<Value> {
        let dtype = input.dtype.clone().transpose()?;
        let expected = if input.sequence { "a list of tensors" } else { "a tensor" };
        let mismatch = || error!(Input, "the model expects {expected}");
        let (number, natural) = match (argument, input.sequence) {
            (Tree::None, _) if input.optional => return Ok(Value::Absent),
            (Tree::List(items) | Tree::Tuple(items), true) => {
                let tensors = items.iter().map(|item| item.tensor().copied().ok_or_else(mismatch));
                let tensors = tensors.collect::<Result<Vec<_>>>()?;
                // The items of a list need not agree in their named sizes.
                tensors.iter().try_for_each(|&tensor| Binder::default().check(b, input, dtype, tensor))?;
                return Value::sequence(tensors);
            }
            (&Tree::Tensor(tensor), false) => return self.check(b, input, dtype, tensor).map(|()| tensor.into()),
            (&Tree::Bool(value), false) => (Scalar::Bool(value), DType::Bool),
            (&Tree::Int(value), false) => (Scalar::Int(value), DType::I64),
            (&Tree::Float(value), false) => (Scalar::Float(value), DType::F32),
            _ => return Err(mismatch()),
        };
        let dtype = dtype.unwrap_or(natural);
        let fits = dtype.is_float() || number.cast(dtype).to_f64() == number.to_f64();
        ensure!(fits, Input, "the model expects {dtype}, which cannot hold {}", number.to_f64());
        let tensor = b.full(dtype, &vec![1; input.shape.as_ref().map_or(0, Vec::len)], number)?;
        self.check(b, input, None, tensor).map(|()| tensor.into())
    }

    fn check(&mut self, b: &Builder, input: &'m Declared, dtype: Option<DType>, tensor: NodeId) -> Result<()> {
        let (given, expected) = (b.ty(tensor), dtype.unwrap_or(b.dtype(tensor)));
        ensure!(given.dtype == expected, Input, "the model expects {expected}, but was given {}", given.dtype);
        let Some(declared) = &input.shape else { return Ok(()) };
        let sizes = || declared.iter().zip(&given.shape);
        let differs = |(dimension, size): (&Dimension, &usize)| matches!(dimension, Dimension::Fixed(n) if n != size);
        ensure!(
            declared.len() == given.rank() && !sizes().any(differs),
            Input,
            "the model expects shape {}, but was given {}. For other sizes, export it with dynamic axes",
            shape_text(declared),
            ShapeText(&given.shape)
        );
        for (dimension, &size) in sizes() {
            let Dimension::Free(name) = dimension else { continue };
            let (first, setter) = *self.sizes.entry(name).or_insert((size, &input.name));
            ensure!(
                first == size || ANONYMOUS_SIZES.iter().any(|anonymous| name.eq_ignore_ascii_case(anonymous)),
                Input,
                "the size `{}` is {size} here, but {first} in `{}`. The model declares them equal",
                name.escape_debug(),
                setter.escape_debug()
            );
        }
        Ok(())
    }
}

fn shape_text(shape: &[Dimension]) -> String {
    let sizes = shape.iter().map(|dimension| match dimension {
        Dimension::Fixed(size) => size.to_string(),
        Dimension::Free(name) if name.is_empty() => "?".to_owned(),
        Dimension::Free(name) => name.escape_debug().to_string(),
    });
    format!("[{}]", sizes.collect::<Vec<_>>().join(", "))
}
