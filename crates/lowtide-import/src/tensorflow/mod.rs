//! The importer of TensorFlow's GraphDef and SavedModel files.
//!
//! Opening parses the file, chooses its inputs and outputs, keeps the nodes that those need, and finds the variables in
//! the checkpoint. Tracing then runs the nodes, and lowers each to the IR. Read the files in this order:
//!
//! 1. [`proto`] parses the file, and [`table`] and [`bundle`] read the checkpoint.
//! 2. [`value`] is what flows along an edge, and [`ops`] holds the operator tables.
//! 3. [`body`] is a graph that is ready to trace. [`schedule`] sorts it, and [`link`] builds it.
//! 4. [`variables`] gives the variables their values.
//! 5. [`static_inputs`], [`inputs`] and [`interface`] choose and describe the inputs and outputs.
//! 6. [`branches`] and [`trace`] run the graph.

mod body;
mod branches;
mod bundle;
mod inputs;
mod interface;
mod link;
mod ops;
mod proto;
mod schedule;
mod static_inputs;
mod table;
mod trace;
mod value;
mod variables;

use std::collections::{BTreeMap, HashSet};

use body::{Body, Node};
use inputs::Input;
use interface::Interface;
use lowtide_error::{Result, ensure};
use lowtide_ir::{Budget, Builder, NodeId, Tree};
pub use ops::supported_operators;
use proto::{FunctionDef, Tensor};
use value::Value;

use crate::folder::ModelFolder;
use crate::heap_size::heap_size;
use crate::program::{Description, Files, ImportOptions, MeasuredProgram, OperatorUse, Parameter, Program};
use crate::recognise::TensorFlowFile;

struct TensorFlowProgram {
    description: Description,
    inputs: Vec<Input>,
    /// The graph, then the functions that it calls.
    bodies: Vec<Body>,
}

pub(crate) fn open(
    source: &TensorFlowFile,
    files: &dyn Files,
    options: &ImportOptions,
    budget: &Budget,
) -> Result<Box<dyn MeasuredProgram>> {
    let meta = proto::read(source, budget)?;
    let Interface { mut inputs, is_open, outputs, signature } = Interface::choose(&meta, options)?;
    let sources = variables::Sources::find(&meta)?;
    let graph = FunctionDef {
        arguments: inputs.iter().filter(|input| !input.has_default).map(|input| input.tensor.clone()).collect(),
        nodes: meta.graph.nodes,
        results: outputs.iter().map(|(_, info)| info.tensor.clone()).collect(),
        targets: Vec::new(),
    };
    let mut bodies = link::link(graph, &meta.graph.library, budget)?;
    inputs::connect(&mut inputs, is_open, &mut bodies, meta.graph.producer)?;
    sources.load(&mut bodies, ModelFolder::new(&source.path, files), budget)?;

    let mut notes = Vec::new();
    if let Some(signature) = signature.filter(|_| meta.signatures.len() > 1) {
        let others = interface::list(meta.signatures.keys().filter(|name| **name != signature));
        notes.push(format!("This is signature {signature}. The others are {others}"));
    }
    let redrawn =
        interface::list(nodes(&bodies).filter(|node| sources.is_redrawn(&node.def)).map(|node| &node.def.name));
    if !redrawn.is_empty() {
        notes.push(format!(
            "TensorFlow draws these variables at random at each load, and lowtide uses their stored values: {redrawn}"
        ));
    }
    let output = |(name, info): (String, proto::TensorInfo)| Parameter {
        name,
        dtype: info.data_type.and_then(|data_type| data_type.dtype().ok()),
        // Old signatures write an unknown shape in the same way as a scalar's, so an empty shape tells nothing.
        shape: inputs::dimensions(&info.shape).filter(|sizes| !sizes.is_empty()),
        ..Parameter::default()
    };
    let description = Description {
        format: format_name(source, &meta.release),
        inputs: inputs.iter().map(Input::parameter).collect(),
        outputs: outputs.into_iter().map(output).collect(),
        stored_bytes: stored_bytes(&bodies),
        notes,
    };
    Ok(Box::new(TensorFlowProgram { description, inputs, bodies }))
}

fn nodes(bodies: &[Body]) -> impl Iterator<Item = &Node> {
    bodies.iter().flat_map(|body| &body.nodes)
}

fn format_name(source: &TensorFlowFile, release: &str) -> String {
    let kind = if source.saved_model { "TensorFlow SavedModel" } else { "TensorFlow GraphDef" };
    match (release, source.text) {
        ("", false) => kind.into(),
        ("", true) => format!("{kind} (text)"),
        (_, false) => format!("{kind} (written by {release})"),
        (_, true) => format!("{kind} (text, written by {release})"),
    }
}

fn stored_bytes(bodies: &[Body]) -> u64 {
    let mut seen = HashSet::new();
    let constants = nodes(bodies).filter_map(|node| match node.def.attribute("value")? {
        proto::Attribute::Tensor(Tensor::Whole(constant) | Tensor::Repeating(constant, _)) => Some(constant),
        _ => None,
    });
    constants
        .filter(|constant| seen.insert(constant.fingerprint()))
        .map(|constant| constant.ty().bytes() as u64)
        .fold(0, u64::saturating_add)
}

impl Program for TensorFlowProgram {
    fn description(&self) -> &Description {
        &self.description
    }

    fn operators(&self) -> Vec<OperatorUse> {
        let mut uses = BTreeMap::new();
        for node in nodes(&self.bodies) {
            let name = node.operator.map_or(&node.def.op[..], |operator| operator.name);
            uses.entry(name).or_insert_with(|| OperatorUse {
                name: name.to_owned(),
                supported: node.operator.is_some(),
                location: format!("node {}", node.def.name),
            });
        }
        uses.into_values().collect()
    }

    fn trace(&self, builder: &mut Builder, arguments: &[Option<Tree<NodeId>>]) -> Result<Tree<NodeId>> {
        let (expected, given) = (self.inputs.len(), arguments.len());
        ensure!(given == expected, Input, "the model takes {expected} inputs, but was given {given}");
        let mut values = Vec::new();
        for (input, argument) in self.inputs.iter().zip(arguments) {
            values.push(input.accept(builder, argument.as_ref())?.map(Value::Tensor));
        }
        let results = trace::Tracer::new(builder, &self.bodies).run(values)?;
        let mut entries = Vec::new();
        for (Parameter { name, .. }, result) in self.description.outputs.iter().zip(results) {
            let tensor = result.tensor().map_err(|error| error.at(format_args!("output {name}")))?;
            entries.push((Tree::Str(name.clone()), Tree::Tensor(tensor)));
        }
        Ok(if entries.len() == 1 { entries.remove(0).1 } else { Tree::Dict(entries) })
    }
}

heap_size! {
    TensorFlowProgram { description, inputs, bodies }
}
