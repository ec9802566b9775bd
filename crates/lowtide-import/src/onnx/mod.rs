//! The importer of ONNX files.
//!
//! Opening parses the file and sorts its graphs. Tracing walks the nodes, and lowers each by its table entry. Read the
//! files in this order:
//!
//! 1. [`model`] is the parsed file, and [`external`] and [`tensor`] read its weights.
//! 2. [`call`] is a node as its lowering sees it, [`operator`] defines a table entry, and [`ops`] holds the tables.
//! 3. [`schedule`] prunes and sorts a graph, and [`parse`] reads the file.
//! 4. [`analysis`] finds the inputs that decide shapes, and [`signature`] describes and checks inputs and outputs.
//! 5. [`trace`] runs a graph.

mod analysis;
mod call;
mod external;
mod model;
mod operator;
mod ops;
mod parse;
mod schedule;
mod signature;
mod tensor;
mod trace;

use std::ops::RangeInclusive;
use std::path::Path;

use analysis::Analysis;
use call::Value;
use lowtide_error::{Result, ensure, error};
use lowtide_ir::{Budget, Builder, NodeId, Storage, Tree};
use model::Model;
use parse::Parser;
use signature::Binder;
use tensor::TensorReader;
use trace::{Scope, Tracer};

use crate::folder::ModelFolder;
use crate::heap_size::heap_size;
use crate::program::{Description, Files, ImportOptions, MeasuredProgram, OperatorUse, Program};
use crate::protobuf::Message;

/// The opsets that lowtide reads. A later one may change what an operator means, so it is refused until the lowerings
/// have been checked against it.
const OPSETS: RangeInclusive<i64> = 7..=29;

/// The names of the ONNX operators that lowtide can trace, sorted.
pub fn supported_operators() -> Vec<&'static str> {
    let mut names: Vec<_> = ops::all().map(|(_, operator)| operator.name).collect();
    names.sort_unstable();
    names
}

pub(crate) fn open(
    file: Storage,
    path: &Path,
    files: &dyn Files,
    options: &ImportOptions,
    budget: &Budget,
) -> Result<Box<dyn MeasuredProgram>> {
    let tensors = TensorReader::new(ModelFolder::new(path, files));
    let mut model = Parser::new(tensors, options.inputs.is_some() || options.outputs.is_some())
        .model(Message::new(file, budget))?;
    for opset in model.functions.values().map(|function| function.opset).chain([model.opset]).flatten() {
        let (oldest, newest) = (OPSETS.start(), OPSETS.end());
        ensure!(
            OPSETS.contains(&opset),
            Unsupported,
            "the model uses ONNX opset {opset}, and lowtide reads {oldest} to {newest}. Export it with one of those, \
             or convert it with `onnx.version_converter`"
        );
    }
    let _tables = schedule::lease_tables(&model.graph, budget)?;
    signature::select(&mut model.graph, options)?;
    let deciding = Analysis::new(&model).deciding_names();
    let describe_input = |input: &model::Declared| signature::describe(input, deciding.contains(input.name.as_str()));
    let description = Description {
        format: model.opset.map_or("ONNX".to_owned(), |opset| format!("ONNX (opset {opset})")),
        inputs: model.graph.inputs.iter().map(describe_input).collect(),
        outputs: model.graph.outputs.iter().map(|output| signature::describe(output, false)).collect(),
        stored_bytes: model.stored_bytes,
        notes: Vec::new(),
    };
    Ok(Box::new(OnnxProgram { model, description }))
}

struct OnnxProgram {
    model: Model,
    description: Description,
}

impl Program for OnnxProgram {
    fn description(&self) -> &Description {
        &self.description
    }

    fn operators(&self) -> Vec<OperatorUse> {
        let data = self.description.inputs.iter().filter(|input| !input.decides_shape);
        let data: std::collections::HashSet<_> = data.map(|input| input.name.as_str()).collect();
        Analysis::new(&self.model).operators(|name| data.contains(name))
    }

    fn trace(&self, builder: &mut Builder, arguments: &[Option<Tree<NodeId>>]) -> Result<Tree<NodeId>> {
        let (graph, mut binder) = (&self.model.graph, Binder::default());
        let (expected, given) = (graph.inputs.len(), arguments.len());
        ensure!(expected == given, Input, "the model takes {expected} inputs, but was given {given}");
        let inputs =
            graph.inputs.iter().zip(arguments).map(|(input, given)| binder.bind(builder, input, given.as_ref()));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let results = Tracer::new(&self.model, builder).run(graph, inputs, &Scope::root(self.model.opset, &[]))?;
        let mut results = results.into_iter().map(|value| match value {
            Value::Tensor(tensor) => Tree::Tensor(tensor),
            Value::Sequence(tensors) => Tree::List(tensors.iter().copied().map(Tree::Tensor).collect()),
            Value::Absent => Tree::None,
        });
        if graph.outputs.len() == 1 {
            return results.next().ok_or_else(|| error!(Internal, "the graph gave no result"));
        }
        Ok(Tree::Dict(graph.outputs.iter().map(|output| Tree::Str(output.name.clone())).zip(results).collect()))
    }
}

heap_size! {
    OnnxProgram { model, description }
}
