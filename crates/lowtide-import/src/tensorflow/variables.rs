//! Finds the values of a SavedModel's variables.
//!
//! Checkpoint keys are unrelated to node names. They are matched as TensorFlow matches them, by following the model's
//! own restore operation from each `RestoreV2` output to the variable that it is assigned to.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use lowtide_error::{Error, Result, bail, ensure, error};
use lowtide_ir::Budget;

use super::body::{Body, MAX_NESTING};
use super::bundle::Bundle;
use super::ops;
use super::proto::{Attribute, Library, MetaGraph, NodeDef, Reference, Tensor};
use crate::folder::ModelFolder;

/// Bounds the walk through functions that call one another many times over.
const MAX_RESTORE_STEPS: usize = 1 << 22;
/// The most nodes between a value's source and its assignment.
const MAX_CHAIN: usize = 16;

pub(super) fn is_variable(node: &NodeDef) -> bool {
    matches!(&node.op[..], "Variable" | "VariableV2" | "VarHandleOp")
}

/// The name that identifies a variable. Nodes with the same `shared_name` refer to one variable.
fn identity(variable: &NodeDef) -> &str {
    variable.text("shared_name").ok().filter(|name| !name.is_empty()).unwrap_or(&variable.name)
}

pub(super) fn not_frozen(variable: &NodeDef) -> Error {
    error!(Model, "the graph is not frozen: its variable {} has no value in the file", variable.name).with_remedy(
        "Restore its checkpoint in TensorFlow, then freeze it (`convert_variables_to_constants`) or write a SavedModel",
    )
}

/// Where a variable's value comes from.
enum Source {
    /// It is stored in the checkpoint under this key.
    Key(Arc<str>),
    /// It is stored under this key, but the model's start-up operation then overwrites it with random numbers.
    /// TensorFlow's own result is random then, so the stored value is used.
    Redrawn(Arc<str>),
    /// It is one slice of a partitioned tensor.
    Slice,
    /// The start-up operation assigns this constant after the checkpoint is loaded. Some models do that for every
    /// variable.
    Constant(Tensor),
    /// It is assigned by something other than the checkpoint or a constant.
    Computed,
}

/// The source of each variable, by its identity.
#[derive(Default)]
pub(super) struct Sources {
    sources: HashMap<String, Source>,
    steps: usize,
}

impl Sources {
    pub fn find(meta: &MetaGraph) -> Result<Self> {
        let mut found = Self::default();
        if meta.restore_op.is_some() {
            let scope = Scope::new(&meta.graph.nodes, HashMap::new());
            for target in meta.restore_op.iter().chain(&meta.init_ops) {
                found.follow(&scope, vec![target], &meta.graph.library, 0)?;
            }
        }
        Ok(found)
    }

    /// Records every assignment that would happen if the `pending` nodes were run.
    fn follow<'a>(
        &mut self,
        scope: &Scope<'a>,
        mut pending: Vec<&'a str>,
        library: &Library,
        depth: usize,
    ) -> Result<()> {
        self.steps += scope.nodes.len();
        ensure!(
            depth <= MAX_NESTING && self.steps <= MAX_RESTORE_STEPS,
            Unsupported,
            "the functions that restore the variables nest too deeply"
        );
        let mut seen = HashSet::new();
        while let Some(reference) = pending.pop() {
            let Some(node) = scope.node(reference).filter(|node| seen.insert(&*node.name)) else { continue };
            pending.extend(node.inputs.iter().map(String::as_str));
            let variables = node.inputs.iter().map(|input| scope.variable(input));
            if node.op.ends_with("PartitionedCall") {
                let function = library.function(node.text("f").map_err(|error| error.at(node))?)?;
                let handles = function.arguments.iter().zip(variables);
                let handles = handles.filter_map(|(argument, variable)| Some((&argument[..], variable?))).collect();
                let everything = function.nodes.iter().map(|node| &*node.name).collect();
                self.follow(&Scope::new(&function.nodes, handles), everything, library, depth + 1)?;
            } else if ops::changes_state(&node.op)
                && let Some(variable) = variables.take(1).flatten().next()
            {
                let is_plain = matches!(&node.op[..], "Assign" | "AssignVariableOp");
                let value = node.inputs.get(1).filter(|_| is_plain);
                let source = match self.sources.remove(variable) {
                    Some(Source::Key(key) | Source::Redrawn(key))
                        if value.is_some_and(|value| scope.is_random(value)) =>
                    {
                        Source::Redrawn(key)
                    }
                    _ => value.and_then(|value| scope.source(value)).unwrap_or(Source::Computed),
                };
                self.sources.insert(variable.to_owned(), source);
            }
        }
        Ok(())
    }

    pub fn is_redrawn(&self, node: &NodeDef) -> bool {
        is_variable(node) && matches!(self.sources.get(identity(node)), Some(Source::Redrawn(_)))
    }

    /// Gives each variable of `bodies` a `value`, as a `Const` has. `folder` is the SavedModel's.
    pub fn load(&self, bodies: &mut [Body], folder: ModelFolder, budget: &Budget) -> Result<()> {
        let nodes = bodies.iter_mut().flat_map(|body| &mut body.nodes).map(|node| &mut node.def);
        let mut variables = Vec::new();
        for node in nodes.filter(|node| is_variable(node)) {
            match self.sources.get(identity(node)) {
                Some(Source::Key(key) | Source::Redrawn(key)) => variables.push((key, node)),
                Some(Source::Constant(value)) => give_value(node, value.clone()),
                Some(Source::Slice) => {
                    bail!(Unsupported, "{node} is a slice of a partitioned variable. Export it without partitioning")
                }
                Some(Source::Computed) => {
                    bail!(Unsupported, "{node} is computed when the model loads, not stored. Freeze the graph")
                }
                None => return Err(not_frozen(node)),
            }
        }
        if variables.is_empty() {
            return Ok(());
        }
        budget.spend(variables.iter().map(|(key, _)| key.len() / 8).sum())?;
        let mut bundle = Bundle::open(folder, &variables.iter().map(|(key, _)| key.as_bytes()).collect(), budget)?;
        for (key, node) in variables {
            let value = bundle.tensor(key, &node.name).and_then(|value| check_declared(node, value));
            let value = value.map_err(|error| error.at(&*node))?;
            give_value(node, value);
        }
        Ok(())
    }
}

fn give_value(variable: &mut NodeDef, value: Tensor) {
    variable.attributes.push(("value".into(), Attribute::Tensor(value)));
}

fn check_declared(variable: &NodeDef, value: Tensor) -> Result<Tensor> {
    if let Tensor::Whole(constant) = &value {
        let (ty, dtype, shape) = (constant.ty(), variable.data_type("dtype")?.dtype()?, variable.shape("shape")?);
        // The oldest graphs write an unknown shape in the same way as a scalar's.
        let fits = shape.is_compatible_with(&ty.shape) || shape.is_compatible_with(&[]);
        ensure!(fits && dtype == ty.dtype, Model, "it is {shape}:{dtype}, but the checkpoint holds {ty}");
    }
    Ok(value)
}

/// The nodes of the graph or of one call.
struct Scope<'a> {
    nodes: HashMap<&'a str, &'a NodeDef>,
    /// The variables that a function was given, by argument.
    handles: HashMap<&'a str, &'a str>,
}

impl<'a> Scope<'a> {
    fn new(nodes: &'a [NodeDef], handles: HashMap<&'a str, &'a str>) -> Self {
        Self { nodes: nodes.iter().map(|node| (&*node.name, node)).collect(), handles }
    }

    fn node(&self, reference: &str) -> Option<&'a NodeDef> {
        self.nodes.get(Reference::parse(reference).node).copied()
    }

    fn variable(&self, reference: &str) -> Option<&'a str> {
        self.handles
            .get(reference)
            .copied()
            .or_else(|| self.node(reference).filter(|node| is_variable(node)).map(identity))
    }

    /// Whether a value comes from a random initialiser: random numbers that are only scaled and shifted.
    fn is_random(&self, reference: &str) -> bool {
        let chain = std::iter::successors(self.node(reference), |node| self.node(node.inputs.first()?));
        let mut ops = chain.take(MAX_CHAIN).map(|node| &node.op[..]);
        ops.find(|op| !matches!(*op, "Add" | "AddV2" | "Mul" | "Identity")).is_some_and(ops::is_random)
    }

    /// The source of a value that comes straight from the checkpoint or a constant.
    fn source(&self, mut reference: &'a str) -> Option<Source> {
        for _ in 0..MAX_CHAIN {
            let node = self.node(reference)?;
            if node.op == "Const" {
                return node.tensor("value").ok().cloned().map(Source::Constant);
            }
            if node.op == "RestoreV2" {
                let string = |input: usize| match self.node(node.inputs.get(input)?)?.tensor("value").ok()? {
                    Tensor::Strings(strings) => strings.get(Reference::parse(reference).index).or(strings.last()),
                    _ => None,
                };
                let is_slice = string(2).is_some_and(|slice| !slice.is_empty());
                return Some(if is_slice { Source::Slice } else { Source::Key(string(1)?.clone()) });
            }
            reference = node.inputs.first().filter(|_| node.op == "Identity")?;
        }
        None
    }
}
