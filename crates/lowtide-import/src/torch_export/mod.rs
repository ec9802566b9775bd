//! The importer of torch.export archives (.pt2), plain or decomposed.
//!
//! An archive holds a flat graph of ATen operators as JSON, and its weights as raw entries. Tracing checks the
//! arguments, and lowers the nodes through [`aten`]. Read the files in this order:
//!
//! 1. [`schema`] parses the JSON, and [`weights`] finds the tensors.
//! 2. [`tree_spec`] describes how arguments and results nest, and [`symbolic`] evaluates expressions over sizes.
//! 3. [`run`] traces the graph, and [`inputs`] checks the arguments for it.

mod inputs;
mod run;
mod schema;
mod symbolic;
mod tree_spec;
mod weights;

use inputs::{Inputs, tensor_parameter};
use lowtide_error::{Result, bail, ensure, error};
use lowtide_ir::{Budget, Builder, NodeId, Tree};
use run::Operators;
use schema::{Argument, ExportedProgram, Graph, InputSpec, OutputSpec};
use tree_spec::{TreeSpec, key_text};
use weights::Weights;

use crate::aten::{self, Catalogue, StoredTensor, Tensors, Value};
use crate::heap_size::heap_size;
use crate::program::{Description, ImportOptions, MeasuredProgram, OperatorUse, Parameter, Program};
use crate::zip::Archive;

const SCHEMA_VERSION: u32 = 8;

struct Exported {
    graph: Graph,
    operators: Operators,
    /// For each input of the graph, its stored tensor, or `None` if the caller provides it.
    stored: Vec<Option<StoredTensor>>,
    inputs: Inputs,
    output_specs: Vec<OutputSpec>,
    results: TreeSpec,
    description: Description,
}

pub(crate) fn open(archive: &Archive, options: &ImportOptions) -> Result<Box<dyn MeasuredProgram>> {
    aten::reject_renaming(options)?;
    archive.require_little_endian()?;
    let model = choose_model(archive, options.entry.as_deref())?;
    let mut weights = Weights::open(archive, model)?;
    let name = format!("models/{model}.json");
    let budget = &archive.budget;
    let program: ExportedProgram = schema::parse(&name, &archive.read(&name)?.bytes, budget)?;
    let version = program.schema_version.major;
    ensure!(
        version == SCHEMA_VERSION,
        Unsupported,
        "the file has schema version {version}, and lowtide reads {SCHEMA_VERSION}"
    );

    let module = program.graph_module;
    let (mut graph, specs) = (module.graph, module.signature);
    let signature = module.module_call_graph.first().and_then(|call| call.signature.as_ref());
    let (Some(signature), true) =
        (signature, specs.input_specs.len() == graph.inputs.len() && specs.output_specs.len() == graph.outputs.len())
    else {
        bail!(Model, "the program's signature is damaged. Export the model again");
    };
    let stored = specs.input_specs.iter().map(|spec| stored_input(spec, &mut weights)).collect::<Result<Vec<_>>>()?;
    let given: Vec<&Argument> =
        graph.inputs.iter().zip(&stored).filter(|(_, stored)| stored.is_none()).map(|(input, _)| input).collect();
    let mut inputs = Inputs::new(signature, &module.treespec_namedtuple_fields, &graph, &given, budget)?;
    (inputs.ranges, inputs.guards) = (program.range_constraints, program.guards_code);
    let results = TreeSpec::parse(&signature.out_spec, &module.treespec_namedtuple_fields, budget)?;
    let description = Description {
        format: format!("torch.export (PyTorch {})", program.torch_version),
        inputs: inputs.parameters(),
        outputs: describe_outputs(&graph, &specs.output_specs, &results, budget)?,
        stored_bytes: weights.stored_bytes(),
        notes: Vec::new(),
    };
    archive.verify_unused_entries()?;
    let (mut operators, _catalogue) = (Operators::default(), budget.lease(aten::CATALOGUE_BYTES)?);
    operators.add_graph(&graph, &Catalogue::new());
    // Tracing infers every type again, so the saved ones are dropped to free their memory.
    (graph.tensor_values, graph.sym_int_values) = Default::default();
    graph.shrink_to_fit();
    Ok(Box::new(Exported { graph, operators, stored, inputs, output_specs: specs.output_specs, results, description }))
}

/// Picks the program that `entry` names. An archive usually holds only one, called `model`.
fn choose_model<'a>(archive: &'a Archive, entry: Option<&str>) -> Result<&'a str> {
    let mut models: Vec<&str> =
        archive.names().filter_map(|name| name.strip_prefix("models/")?.strip_suffix(".json")).collect();
    models.sort_unstable();
    match (entry, &models[..]) {
        (_, []) => bail!(Model, "the archive holds no program. Save one with `torch.export.save`"),
        (None | Some("forward"), [only]) => Ok(only),
        _ => models.iter().copied().find(|&model| model == entry.unwrap_or("model")).ok_or_else(|| {
            error!(Model, "the archive has no program `{}`", entry.unwrap_or("model"))
                .with_remedy(format_args!("Choose one of these as the entry: {}", models.join(", ")))
        }),
    }
}

fn stored_input(spec: &InputSpec, weights: &mut Weights) -> Result<Option<StoredTensor>> {
    match spec {
        InputSpec::UserInput(_) | InputSpec::ConstantInput(_) => Ok(None),
        InputSpec::Parameter { parameter_name: name }
        | InputSpec::Buffer { buffer_name: name }
        | InputSpec::TensorConstant { tensor_constant_name: name } => weights.tensor(name).map(Some),
        InputSpec::CustomObj { custom_obj_name } => {
            bail!(Unsupported, "the model holds the C++ object `{custom_obj_name}`, which only PyTorch can run")
        }
        InputSpec::Token(_) => {
            bail!(Unsupported, "the model has side effects, such as printing. Export it without them")
        }
    }
}

/// Describes each tensor among the results, named by its path in their nesting.
fn describe_outputs(
    graph: &Graph,
    specs: &[OutputSpec],
    results: &TreeSpec,
    budget: &Budget,
) -> Result<Vec<Parameter>> {
    let names: Vec<String> = match results {
        TreeSpec::Leaf => vec!["output".into()],
        TreeSpec::Dict(entries) => entries.iter().flat_map(|(key, inner)| inner.paths(&key_text(key))).collect(),
        TreeSpec::Tuple(items, _) | TreeSpec::List(items) => {
            items.iter().enumerate().flat_map(|(n, inner)| inner.paths(&format!("output{n}"))).collect()
        }
    };
    let outputs = graph.outputs.iter().zip(specs).filter(|(_, spec)| matches!(spec, OutputSpec::UserOutput(_)));
    let mut described = Vec::new();
    for ((output, _), name) in outputs.zip(names) {
        if let Argument::Tensor(tensor) = output
            && let Some(meta) = graph.tensor_values.get(&tensor.name)
            && let Ok(dtype) = schema::dtype(meta.dtype)
        {
            meta.charge_for_copy(budget)?;
            described.push(tensor_parameter(&name, dtype, &meta.sizes));
        }
    }
    Ok(described)
}

impl Program for Exported {
    fn description(&self) -> &Description {
        &self.description
    }

    fn operators(&self) -> Vec<OperatorUse> {
        self.operators.uses()
    }

    fn trace(&self, builder: &mut Builder, arguments: &[Option<Tree<NodeId>>]) -> Result<Tree<NodeId>> {
        let mut tensors = Tensors::new(builder);
        let mut given = self.inputs.bind(&mut tensors, arguments)?.into_iter();
        let inputs = self.stored.iter().filter_map(|stored| match stored {
            Some(stored) => Some(Value::Tensor(tensors.stored(stored))),
            None => given.next(),
        });
        let inputs = inputs.collect();
        let mut results = Vec::new();
        for (output, spec) in self.operators.run(&self.graph, &mut tensors, inputs)?.iter().zip(&self.output_specs) {
            match spec {
                OutputSpec::UserOutput(_) => results.push(output.try_map(&mut |&tensor| tensors.read(tensor))?),
                OutputSpec::UserInputMutation(_) | OutputSpec::Token(_) => {}
                OutputSpec::BufferMutation { buffer_name } => {
                    return Err(aten::keeps_state(format_args!("writes to `{buffer_name}`")));
                }
                OutputSpec::LossOutput(_) => {
                    bail!(Unsupported, "the program computes gradients. Export the forward pass alone")
                }
            }
        }
        self.results
            .assemble(&mut results.into_iter())
            .ok_or_else(|| error!(Model, "the program gives too few results. Export it again"))
    }
}

heap_size! {
    Exported { graph, operators, stored, inputs, output_specs, results, description }
}
