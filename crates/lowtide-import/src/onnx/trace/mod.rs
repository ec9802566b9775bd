//! Traces an ONNX graph: walks its nodes in order, and lowers each to the IR.
//!
//! Functions are inlined. The operators that run a subgraph are in [`control`].

mod control;

use std::collections::HashMap;

use lowtide_error::{Result, bail, ensure, error};
use lowtide_ir::{Builder, DType};

use super::call::{Call, Value};
use super::model::{Attribute, Function, Graph, Model, Node};
use super::operator::{Lowering, Operator};
use super::ops;

/// How many nodes loops and functions may run in one trace.
const MAX_STEPS: usize = 1 << 18;
/// How deep functions and subgraphs may call each other.
const MAX_DEPTH: usize = 32;

/// The values that are visible in a graph: its own, and through `parent` those of the graphs around it.
pub struct Scope<'m, 'p> {
    parent: Option<&'p Scope<'m, 'p>>,
    graph: Option<&'m Graph>,
    values: HashMap<&'m str, Value>,
    opset: Option<i64>,
    /// The attributes that were passed to the enclosing function.
    attributes: &'p [(&'m str, &'m Attribute)],
}

impl<'m, 'p> Scope<'m, 'p> {
    pub fn root(opset: Option<i64>, attributes: &'p [(&'m str, &'m Attribute)]) -> Self {
        Self { parent: None, graph: None, values: HashMap::new(), opset, attributes }
    }

    pub fn get(&self, builder: &mut Builder, name: &str) -> Result<Value> {
        if name.is_empty() {
            return Ok(Value::Absent);
        }
        if let Some(value) = self.values.get(name) {
            return Ok(value.clone());
        }
        match (self.graph.and_then(|graph| graph.initializers.get(name)), self.parent) {
            (Some(tensor), _) => Ok(builder.constant(tensor.clone()?).into()),
            (None, Some(parent)) => parent.get(builder, name),
            (None, None) => bail!(Model, "nothing defines `{}`. Export the model again", name.escape_debug()),
        }
    }

    /// Resolves an attribute that refers to one of the enclosing function's. If the caller left that out, so does this
    /// node.
    fn resolve(&self, (name, attribute): &'m (String, Attribute)) -> Option<(&'m str, &'m Attribute)> {
        let Attribute::Reference(target) = attribute else { return Some((name, attribute)) };
        self.attributes.iter().find(|(given, _)| given == target).map(|(_, attribute)| (name.as_str(), *attribute))
    }
}

/// The state of one trace.
pub struct Tracer<'m, 'b> {
    model: &'m Model,
    pub builder: &'b mut Builder,
    steps: usize,
    depth: usize,
}

impl<'m, 'b> Tracer<'m, 'b> {
    pub fn new(model: &'m Model, builder: &'b mut Builder) -> Self {
        Self { model, builder, steps: 0, depth: 0 }
    }

    /// Traces `graph` on `inputs`, and returns its outputs. Missing trailing inputs are absent.
    pub fn run(&mut self, graph: &'m Graph, inputs: Vec<Value>, parent: &Scope<'m, '_>) -> Result<Vec<Value>> {
        ensure!(self.depth < MAX_DEPTH, Unsupported, "functions and subgraphs nest deeper than {MAX_DEPTH} levels");
        ensure!(inputs.len() <= graph.inputs.len(), Model, "a graph is given more inputs than it takes");
        if self.depth > 0 {
            self.spend(1 + graph.nodes.len() + (graph.inputs.len() + graph.outputs.len()) / 8)?;
        }
        let ends = graph.inputs.iter().chain(&graph.outputs);
        self.builder.budget().spend(32 + ends.map(|end| self.lookup_work(&end.name)).sum::<usize>())?;
        let inputs = inputs.into_iter().chain(std::iter::repeat(Value::Absent));
        let values = graph.inputs.iter().map(|input| input.name.as_str()).zip(inputs).collect();
        let mut scope = Scope { parent: Some(parent), graph: Some(graph), values, ..*parent };
        self.depth += 1;
        for node in &graph.nodes {
            let outputs = self.node(node, &scope).map_err(|error| error.at(node))?;
            scope.values.extend(node.outputs.iter().map(String::as_str).zip(outputs));
        }
        self.depth -= 1;
        graph.outputs.iter().map(|output| scope.get(self.builder, &output.name)).collect()
    }

    fn spend(&mut self, steps: usize) -> Result<()> {
        self.steps += steps;
        ensure!(
            self.steps <= MAX_STEPS,
            Unsupported,
            "loops and functions run more than the limit of {MAX_STEPS} steps"
        );
        Ok(())
    }

    fn node(&mut self, node: &'m Node, scope: &Scope<'m, '_>) -> Result<Vec<Value>> {
        let budget = self.builder.budget().clone();
        budget.spend(self.work_of(node, scope))?;
        self.builder.set_origin(node.name.clone());
        let inputs = node.inputs.iter().map(|name| scope.get(self.builder, name)).collect::<Result<_>>()?;
        let attributes = node.attributes.iter().filter_map(|attribute| scope.resolve(attribute)).collect();
        let call = Call { node, opset: scope.opset.unwrap_or(0), inputs, attributes };
        let outputs = match (ops::entry(node), self.model.function(node)) {
            (Some(operator), _) => {
                let is_versioned = scope.opset.is_some() || operator.name.contains('.');
                ensure!(is_versioned, Model, "the file names no opset. It may be cut short: copy or export it again");
                operator.check(node)?;
                self.lower(operator, call, scope)?
            }
            (None, Some(function)) => self.call_function(function, call)?,
            (None, None) => {
                return Err(error!(Unsupported, "lowtide lacks this operator")
                    .with_remedy("`lowtide inspect` lists all that the model needs and lowtide lacks"));
            }
        };
        if let Some(index) = (outputs.len()..node.outputs.len()).find(|&index| !node.outputs[index].is_empty()) {
            bail!(Unsupported, "lowtide lacks output {index} of this operator");
        }
        let length = |value: &Value| if let Value::Sequence(tensors) = value { tensors.len() } else { 0 };
        let listed: usize = outputs.iter().map(length).sum();
        budget.charge(listed / 8, 4 * listed)?;
        self.spend((node.inputs.len() + node.attributes.len() + listed) / 64)?;
        Ok(outputs)
    }

    /// Estimates the budget's work for one node. It covers looking names up in every enclosing scope, and copying
    /// lists.
    fn work_of(&self, node: &Node, scope: &Scope) -> usize {
        let attribute = |(name, attribute): &(String, Attribute)| {
            let len = match attribute {
                Attribute::Ints(values) => values.len(),
                Attribute::Floats(values) => values.len(),
                Attribute::Texts(values) => values.len(),
                Attribute::Graph(graph) => graph.captures.iter().map(|name| self.lookup_work(name)).sum(),
                Attribute::Reference(target) => scope.attributes.len() * (1 + target.len() / 64),
                _ => 0,
            };
            16 + name.len() / 16 + len
        };
        let names: usize = node.inputs.iter().chain(&node.outputs).map(|name| self.lookup_work(name)).sum();
        48 + node.kind.len() / 16 + names + node.attributes.iter().map(attribute).sum::<usize>()
    }

    fn lookup_work(&self, name: &str) -> usize {
        (1 + self.depth) * (4 + name.len() / 16)
    }

    fn call_function(&mut self, function: &'m Function, mut call: Call<'m>) -> Result<Vec<Value>> {
        call.attributes.extend(function.defaults.iter().map(|(name, attribute)| (name.as_str(), attribute)));
        let takes_graph = call.attributes.iter().any(|(_, attribute)| matches!(attribute, Attribute::Graph(_)));
        ensure!(!takes_graph, Unsupported, "lowtide lacks functions that take a graph as an attribute");
        self.spend(call.attributes.len() / 8)?;
        self.run(&function.body, call.inputs, &Scope::root(function.opset.or(self.model.opset), &call.attributes))
    }

    fn lower(&mut self, operator: &Operator, mut call: Call<'m>, scope: &Scope<'m, '_>) -> Result<Vec<Value>> {
        let is_half = |dtype: &DType| operator.widened && matches!(dtype, DType::F16 | DType::BF16);
        let narrow = call.input(0).ok().map(|x| self.builder.dtype(x)).filter(is_half);
        for input in &mut call.inputs {
            if let Value::Tensor(x) = input
                && is_half(&self.builder.dtype(*x))
            {
                *x = self.builder.cast(*x, DType::F32)?;
            }
        }
        let tensors = match operator.lowering {
            Lowering::One(lower) => vec![lower(self.builder, &call)?],
            Lowering::Many(lower) => lower(self.builder, &call)?,
            Lowering::Value(lower) => return Ok(vec![lower(self.builder, &call)?]),
            Lowering::Control(kind) => return control::run(kind, self, &call, scope),
        };
        let restore = |x| narrow.map_or(Ok(x), |dtype| self.builder.cast(x, dtype)).map(Value::Tensor);
        tensors.into_iter().map(restore).collect()
    }
}
