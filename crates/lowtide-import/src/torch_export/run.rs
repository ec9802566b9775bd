//! Traces an exported graph node by node.
//!
//! Each distinct target is resolved once, when the file is opened: to an ATen operator, to arithmetic on sizes, or to a
//! higher-order operator that runs a subgraph.

use std::collections::{BTreeMap, HashMap};

use lowtide_error::{Result, bail, ensure, error};
use lowtide_ir::Scalar;

use super::schema::{self, Argument, Graph, Node};
use crate::aten::number::{self, Arithmetic};
use crate::aten::{self, Binding, Catalogue, Tensors, Value};
use crate::heap_size::{HeapSize, heap_size};
use crate::program::OperatorUse;

/// The longest string that a variable may hold. It is limited because a variable is copied for each use.
const MAX_TEXT_BYTES: usize = 256;

type Variables<'g> = HashMap<&'g str, Value>;

/// How a node's target is evaluated.
enum Implementation {
    Aten(Binding),
    Arithmetic(Arithmetic),
    GetItem,
    /// The conditional expression `torch.sym_ite`.
    Choose,
    /// A block under `no_grad` or `autocast`, whose subgraph is inlined.
    Inline,
    Cond,
}

struct Operator {
    /// The name without its overload, as TorchScript writes it.
    name: String,
    implementation: Option<Implementation>,
    first_use: String,
}

/// The operators of a program, by the targets of its nodes.
#[derive(Default)]
pub(super) struct Operators(BTreeMap<String, Operator>);

fn location(node: &Node) -> &str {
    if node.metadata.layer.is_empty() { "forward" } else { &node.metadata.layer }
}

fn subgraphs(node: &Node) -> impl Iterator<Item = &Graph> {
    node.inputs
        .iter()
        .filter_map(|input| if let Argument::Graph { graph } = &input.arg { Some(&**graph) } else { None })
}

impl Operators {
    pub fn add_graph(&mut self, graph: &Graph, catalogue: &Catalogue) {
        for node in &graph.nodes {
            if !self.0.contains_key(&node.target) {
                let (name, implementation) = resolve(&node.target, catalogue);
                self.0.insert(
                    node.target.clone(),
                    Operator { name, implementation, first_use: location(node).to_owned() },
                );
            }
            subgraphs(node).for_each(|inner| self.add_graph(inner, catalogue));
        }
    }

    pub fn uses(&self) -> Vec<OperatorUse> {
        let describe = |operator: &Operator| OperatorUse {
            name: operator.name.clone(),
            supported: match &operator.implementation {
                Some(Implementation::Aten(binding)) => !binding.needs_constants(),
                other => other.is_some(),
            },
            location: operator.first_use.clone(),
        };
        let mut uses: Vec<OperatorUse> = self.0.values().map(describe).collect();
        uses.sort_by(|a, b| a.name.cmp(&b.name));
        uses.dedup_by(|a, b| a.name == b.name);
        uses
    }

    pub fn run(&self, graph: &Graph, tensors: &mut Tensors, inputs: Vec<Value>) -> Result<Vec<Value>> {
        ensure!(
            inputs.len() == graph.inputs.len(),
            Model,
            "a graph of {} inputs is given {}",
            graph.inputs.len(),
            inputs.len()
        );
        let mut variables = Variables::new();
        graph.inputs.iter().zip(inputs).try_for_each(|(name, input)| assign(name, input, &mut variables))?;
        for node in &graph.nodes {
            let operator = &self.0[&node.target];
            tensors.builder.budget().charge(64, 128 + location(node).len())?;
            tensors.builder.set_origin(location(node));
            let done =
                self.apply(operator, node, tensors, &variables).and_then(|result| match (&node.outputs[..], result) {
                    (names @ [Argument::Tensor(_), ..], Value::Tuple(items))
                    | (names @ [_, _, ..], Value::Tuple(items) | Value::List(items)) => {
                        names.iter().zip(items).try_for_each(|(name, item)| assign(name, item, &mut variables))
                    }
                    (names, result) => names.first().map_or(Ok(()), |name| assign(name, result, &mut variables)),
                });
            done.map_err(|error| error.at(format_args!("{} in {}", operator.name, location(node))))?;
        }
        graph.outputs.iter().map(|output| value(output, &variables)).collect()
    }

    fn apply(&self, operator: &Operator, node: &Node, tensors: &mut Tensors, variables: &Variables) -> Result<Value> {
        let Some(implementation) = &operator.implementation else { return Err(aten::missing_operator(&operator.name)) };
        let (mut positional, mut keywords) = (Vec::new(), Vec::new());
        for input in &node.inputs {
            let given = value(&input.arg, variables)?;
            if input.kind == Some(2) { keywords.push((input.name.as_str(), given)) } else { positional.push(given) }
        }
        let malformed = || error!(Model, "the arguments do not suit the operator");
        match (implementation, &positional[..]) {
            (Implementation::Aten(binding), _) => binding.call(tensors, positional, keywords),
            (Implementation::Arithmetic(apply), operands) => {
                let numbers: Option<Vec<Scalar>> = operands.iter().map(number::from_value).collect();
                numbers.and_then(|numbers| apply(&numbers)).ok_or_else(malformed)?.map(number::to_value)
            }
            (Implementation::GetItem, [Value::List(items) | Value::Tuple(items), Value::Int(index)]) => {
                Ok(items[lowtide_ir::resolve_axis(*index, items.len())?].clone())
            }
            (Implementation::Choose, [Value::Bool(holds), a, b]) => Ok(if *holds { a } else { b }.clone()),
            (Implementation::Inline, [Value::Str(device), _, Value::Bool(true), ..]) if device == "cpu" => {
                Err(aten::uses_autocast())
            }
            (Implementation::Inline, _) => {
                let graph = subgraphs(node).next().ok_or_else(malformed)?;
                let operands = positional.split_off(positional.len().saturating_sub(graph.inputs.len()));
                self.run(graph, tensors, operands).map(Value::Tuple)
            }
            (Implementation::Cond, [condition, _, _, Value::List(operands)]) => {
                let holds = aten::known_number(tensors, condition)?.to_bool();
                let branch = subgraphs(node).nth(usize::from(!holds)).ok_or_else(malformed)?;
                self.run(branch, tensors, operands.clone()).map(Value::Tuple)
            }
            _ => Err(malformed()),
        }
    }
}

fn resolve(target: &str, catalogue: &Catalogue) -> (String, Option<Implementation>) {
    let Some(qualified) = target.strip_prefix("torch.ops.") else {
        let implementation = match target.rsplit('.').next().unwrap_or_default() {
            "getitem" => Some(Implementation::GetItem),
            "sym_ite" => Some(Implementation::Choose),
            "pow" => number::find("python_pow").map(Implementation::Arithmetic),
            name => number::find(name).map(Implementation::Arithmetic),
        };
        return (target.to_owned(), implementation);
    };
    let name = qualified.split('.').take(2).collect::<Vec<_>>().join("::");
    let implementation = match name.as_str() {
        "higher_order::wrap_with_set_grad_enabled" | "higher_order::wrap_with_autocast" => Some(Implementation::Inline),
        "higher_order::cond" => Some(Implementation::Cond),
        _ => catalogue.find(&name).map(Implementation::Aten),
    };
    (name, implementation)
}

/// Evaluates an argument. The codes for element types, memory formats and layouts are converted to TorchScript's.
pub(super) fn value(argument: &Argument, variables: &Variables) -> Result<Value> {
    let variable =
        |name: &str| variables.get(name).cloned().ok_or_else(|| error!(Model, "`{name}` is used before it is set"));
    Ok(match argument {
        Argument::None(_) | Argument::Graph { .. } => Value::None,
        Argument::Tensor(tensor) => variable(&tensor.name)?,
        Argument::Tensors(tensors) => {
            Value::List(tensors.iter().map(|tensor| variable(&tensor.name)).collect::<Result<_>>()?)
        }
        Argument::Variable(name) => variable(name)?,
        Argument::Bool(flag) => Value::Bool(*flag),
        Argument::Bools(flags) => Value::List(flags.iter().copied().map(Value::Bool).collect()),
        Argument::Int(number) => Value::Int(*number),
        Argument::Ints(numbers) => Value::List(numbers.iter().copied().map(Value::Int).collect()),
        Argument::Float(number) => Value::Float(number.get()),
        Argument::Floats(numbers) => Value::List(numbers.iter().map(|number| Value::Float(number.get())).collect()),
        Argument::Str(text) => Value::Str(text.clone()),
        Argument::Either(inner) => value(inner, variables)?,
        Argument::Mixed(items) => Value::List(items.iter().map(|item| value(item, variables)).collect::<Result<_>>()?),
        Argument::ScalarType(code) => Value::Int(schema::torchscript_dtype_code(*code)),
        Argument::MemoryFormat(format) => Value::Int(match format {
            1 => 0,
            2 | 3 => *format,
            _ => 1,
        }),
        Argument::Layout(layout) => Value::Int((*layout != 7).into()),
        Argument::Device(_) => Value::Str("cpu".into()),
        Argument::Other(_) => bail!(Unsupported, "an argument is a complex number, an object or a nested list"),
    })
}

fn assign<'g>(name: &'g Argument, result: Value, variables: &mut Variables<'g>) -> Result<()> {
    // A variable never holds a list. Otherwise a file could double a list's size with each node.
    let mut set = |name: &'g str, result: Value| {
        ensure!(!matches!(result, Value::List(_) | Value::Tuple(_)), Model, "`{name}` is given several values");
        let is_long = matches!(&result, Value::Str(text) if text.len() > MAX_TEXT_BYTES);
        ensure!(!is_long, Unsupported, "`{name}` is a text longer than the limit of {MAX_TEXT_BYTES} bytes");
        variables.insert(name, result);
        Ok(())
    };
    match (name, result) {
        (Argument::Tensor(tensor), result) => set(&tensor.name, result),
        (Argument::Variable(name), result) => set(name, result),
        (Argument::Tensors(names), Value::List(items) | Value::Tuple(items)) => {
            let (saved, found) = (names.len(), items.len());
            ensure!(saved == found, Input, "the model was exported for {saved} parts, but this input gives {found}");
            names.iter().zip(items).try_for_each(|(tensor, item)| set(&tensor.name, item))
        }
        (Argument::Either(inner), result) => assign(inner, result, variables),
        (Argument::Mixed(names), Value::List(items)) => {
            names.iter().zip(items).try_for_each(|(name, item)| assign(name, item, variables))
        }
        _ => Ok(()),
    }
}

heap_size! {
    Operators { 0 }
    Operator { name, implementation, first_use }
}

impl HeapSize for Implementation {
    fn heap_bytes(&self) -> usize {
        if let Self::Aten(binding) = self { binding.heap_bytes() } else { 0 }
    }
}
