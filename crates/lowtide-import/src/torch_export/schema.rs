//! The parts of torch.export's JSON schema (version 8) that are needed to run a program.
//!
//! The types mirror those in PyTorch's `torch/_export/serde/schema.py`, and serde parses them.

use std::collections::HashMap;

use lowtide_error::{Result, error};
use lowtide_ir::{Budget, DType};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::aten::dtype_from_code;
use crate::heap_size::{HeapSize, heap_size};

pub(super) fn parse<T: DeserializeOwned>(name: &str, json: &[u8], budget: &Budget) -> Result<T> {
    budget.spend(json.len() / 2)?;
    budget.hold(parsed_bytes(json)).map_err(|error| error.at(name))?;
    serde_json::from_slice(json).map_err(|cause| {
        error!(Model, "{name} cannot be read: {cause}").with_remedy("Export the model again, with PyTorch 2.9 or later")
    })
}

/// An upper bound on the memory of `json` once it is parsed into this file's types. Serde allocates without asking the
/// budget, so this is charged first.
fn parsed_bytes(json: &[u8]) -> usize {
    /// An object with more members than this is taken for a map, which costs more than a struct.
    const MOST_FIELDS: usize = 12;
    /// The long strings in a node's metadata that are not kept.
    const UNREAD_TEXTS: [&str; 4] = ["stack_trace", "source_fn_stack", "torch_fn", "from_node"];
    let (mut bytes, mut rest, mut is_skipped) = (0, json, false);
    // For each open bracket, the number of members so far, or `None` in an array. Serde stops at 128 levels.
    let mut open: Vec<Option<usize>> = Vec::new();
    while let Some(&byte) = rest.split_off_first() {
        match byte {
            b'"' => {
                let mut escaped = false;
                let end = rest.iter().position(|&byte| {
                    let ends = byte == b'"' && !escaped;
                    escaped = byte == b'\\' && !escaped;
                    ends
                });
                let text = rest.split_off(..end.map_or(rest.len(), |end| end + 1)).unwrap_or_default();
                let is_field = rest.starts_with(b":") && text.len() < 32;
                bytes += if is_field || is_skipped { 0 } else { text.len() + 16 };
                is_skipped = UNREAD_TEXTS.iter().any(|field| text.strip_suffix(b"\"") == Some(field.as_bytes()));
            }
            b'[' | b'{' if open.len() > 128 => break,
            b'[' | b'{' => {
                (bytes, is_skipped) = (bytes + if byte == b'[' { 192 } else { 48 }, false);
                open.push((byte == b'{').then_some(0));
            }
            b']' | b'}' => drop(open.pop()),
            b',' => match open.last_mut() {
                Some(Some(members)) if *members < MOST_FIELDS => *members += 1,
                Some(Some(_)) => bytes += 192,
                _ => bytes += 48,
            },
            _ => {}
        }
    }
    bytes
}

#[derive(Deserialize)]
pub(super) struct ExportedProgram {
    pub graph_module: GraphModule,
    pub schema_version: SchemaVersion,
    pub range_constraints: HashMap<String, Range>,
    #[serde(default)]
    pub guards_code: Vec<String>,
    #[serde(default)]
    pub torch_version: String,
}

#[derive(Deserialize)]
pub(super) struct SchemaVersion {
    pub major: u32,
}

#[derive(Deserialize)]
pub(super) struct Range {
    pub min_val: Option<i64>,
    pub max_val: Option<i64>,
}

#[derive(Deserialize)]
pub(super) struct GraphModule {
    pub graph: Graph,
    pub signature: Signature,
    pub module_call_graph: Vec<ModuleCall>,
    #[serde(default)]
    pub treespec_namedtuple_fields: HashMap<String, NamedTuple>,
}

#[derive(Deserialize)]
pub(super) struct NamedTuple {
    pub field_names: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct ModuleCall {
    pub signature: Option<CallSignature>,
}

#[derive(Deserialize)]
pub(super) struct CallSignature {
    pub in_spec: String,
    pub out_spec: String,
    pub forward_arg_names: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub(super) struct Signature {
    pub input_specs: Vec<InputSpec>,
    pub output_specs: Vec<OutputSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum InputSpec {
    UserInput(IgnoredAny),
    ConstantInput(IgnoredAny),
    Parameter { parameter_name: String },
    Buffer { buffer_name: String },
    TensorConstant { tensor_constant_name: String },
    CustomObj { custom_obj_name: String },
    Token(IgnoredAny),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum OutputSpec {
    UserOutput(IgnoredAny),
    UserInputMutation(IgnoredAny),
    #[serde(alias = "parameter_mutation")]
    BufferMutation {
        #[serde(alias = "parameter_name")]
        buffer_name: String,
    },
    #[serde(alias = "gradient_to_parameter", alias = "gradient_to_user_input")]
    LossOutput(IgnoredAny),
    Token(IgnoredAny),
}

#[derive(Deserialize)]
pub(super) struct Graph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Node>,
    pub tensor_values: HashMap<String, TensorMeta>,
    pub sym_int_values: HashMap<String, Size>,
}

impl Graph {
    /// Frees spare capacity. Serde cannot know how long a list will be, and leaves room for at least four items in
    /// each.
    pub fn shrink_to_fit(&mut self) {
        self.inputs.shrink_to_fit();
        self.nodes.shrink_to_fit();
        for node in &mut self.nodes {
            node.inputs.shrink_to_fit();
            node.outputs.shrink_to_fit();
        }
    }
}

#[derive(Deserialize)]
pub(super) struct Node {
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    pub metadata: Metadata,
}

#[derive(Deserialize)]
pub(super) struct Metadata {
    /// The path of the innermost layer.
    #[serde(default, rename = "nn_module_stack", deserialize_with = "innermost_layer")]
    pub layer: String,
}

/// Takes the last path from a module stack, which has `key,path,class` for each layer, joined by semicolons.
fn innermost_layer<'de, D: serde::Deserializer<'de>>(json: D) -> Result<String, D::Error> {
    let stack = String::deserialize(json)?;
    let path = stack.rsplit(';').next().and_then(|layer| layer.split(',').nth(1));
    Ok(path.filter(|path| !path.starts_with("_empty_nn_module_stack")).unwrap_or_default().to_owned())
}

#[derive(Deserialize)]
pub(super) struct NamedArgument {
    pub name: String,
    pub arg: Argument,
    /// It is 1 for a positional argument, and 2 for a keyword argument.
    pub kind: Option<u8>,
}

/// The schema's `Argument` union. It also serves for the narrower unions, such as `SymIntArgument`.
#[derive(Deserialize)]
pub(super) enum Argument {
    #[serde(rename = "as_none")]
    None(IgnoredAny),
    #[serde(rename = "as_tensor")]
    Tensor(Name),
    #[serde(rename = "as_tensors")]
    Tensors(Vec<Name>),
    #[serde(rename = "as_name")]
    Variable(String),
    #[serde(rename = "as_bool")]
    Bool(bool),
    #[serde(rename = "as_bools")]
    Bools(Vec<bool>),
    #[serde(rename = "as_int")]
    Int(i64),
    #[serde(rename = "as_ints")]
    Ints(Vec<i64>),
    #[serde(rename = "as_float")]
    Float(Real),
    #[serde(rename = "as_floats")]
    Floats(Vec<Real>),
    #[serde(rename = "as_string")]
    Str(String),
    #[serde(rename = "as_sym_int", alias = "as_sym_float", alias = "as_sym_bool", alias = "as_optional_tensor")]
    Either(Box<Argument>),
    #[serde(rename = "as_sym_ints", alias = "as_sym_floats", alias = "as_sym_bools", alias = "as_optional_tensors")]
    Mixed(Vec<Argument>),
    #[serde(rename = "as_scalar_type")]
    ScalarType(i64),
    #[serde(rename = "as_memory_format")]
    MemoryFormat(i64),
    #[serde(rename = "as_layout")]
    Layout(i64),
    #[serde(rename = "as_device")]
    Device(IgnoredAny),
    #[serde(rename = "as_graph")]
    Graph { graph: Box<Graph> },
    #[serde(
        rename = "as_custom_obj",
        alias = "as_strings",
        alias = "as_operator",
        alias = "as_complex",
        alias = "as_nested_tensors",
        alias = "as_int_lists",
        alias = "as_string_to_argument"
    )]
    Other(IgnoredAny),
}

#[derive(Deserialize)]
pub(super) struct Name {
    pub name: String,
}

/// A float. JSON has no infinities or NaN, so those are written as strings.
#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Real {
    Finite(f64),
    NonFinite(String),
}

impl Real {
    pub fn get(&self) -> f64 {
        match self {
            Self::Finite(value) => *value,
            Self::NonFinite(text) => text.parse().unwrap_or(f64::NAN),
        }
    }
}

#[derive(Clone, Deserialize)]
pub(super) struct TensorMeta {
    pub dtype: i64,
    pub sizes: Vec<Size>,
}

impl TensorMeta {
    /// Charges the budget for a copy of the sizes. Any number of inputs and outputs may refer to one value.
    pub fn charge_for_copy(&self, budget: &Budget) -> Result<()> {
        self.sizes.iter().try_for_each(|size| size.charge_for_copy(budget))
    }
}

#[derive(Clone, Deserialize)]
pub(super) enum Size {
    #[serde(rename = "as_int")]
    Fixed(i64),
    /// `hint` is its value for the example inputs.
    #[serde(rename = "as_expr")]
    Symbolic { expr_str: String, hint: Option<Box<Size>> },
}

impl Size {
    /// Charges the budget for a copy of the size, and for evaluating it a few times.
    pub fn charge_for_copy(&self, budget: &Budget) -> Result<()> {
        let Self::Symbolic { expr_str, hint } = self else { return budget.charge(8, 128) };
        budget.charge(64 * expr_str.len(), 128 + 2 * expr_str.len())?;
        hint.as_ref().map_or(Ok(()), |hint| hint.charge_for_copy(budget))
    }

    pub fn fixed(&self) -> Option<i64> {
        if let Self::Fixed(size) = self { Some(*size) } else { None }
    }
}

#[derive(Deserialize)]
pub(super) struct Payloads {
    pub config: HashMap<String, Payload>,
}

#[derive(Deserialize)]
pub(super) struct Payload {
    pub path_name: String,
    pub use_pickle: bool,
    pub tensor_meta: Option<StoredMeta>,
}

#[derive(Deserialize)]
pub(super) struct StoredMeta {
    pub dtype: i64,
    pub sizes: Vec<Size>,
    pub strides: Vec<Size>,
    pub storage_offset: Size,
}

/// Converts the schema's code for an element type to TorchScript's, which is numbered differently.
pub(super) fn torchscript_dtype_code(code: i64) -> i64 {
    match code {
        13 => 15,
        code => code.saturating_sub(1),
    }
}

pub(super) fn dtype(code: i64) -> Result<DType> {
    dtype_from_code(torchscript_dtype_code(code))
}

heap_size! {
    Graph { inputs, outputs, nodes, tensor_values, sym_int_values }
    Node { target, inputs, outputs, metadata }
    Metadata { layer }
    NamedArgument { name, arg }
    Name { name }
    TensorMeta { sizes }
    Range {}
}

impl HeapSize for Argument {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::Tensor(name) => name.heap_bytes(),
            Self::Tensors(names) => names.heap_bytes(),
            Self::Variable(text) | Self::Str(text) => text.heap_bytes(),
            Self::Bools(bools) => bools.heap_bytes(),
            Self::Ints(ints) => ints.heap_bytes(),
            Self::Float(real) => real.heap_bytes(),
            Self::Floats(reals) => reals.heap_bytes(),
            Self::Either(inner) => inner.heap_bytes(),
            Self::Mixed(items) => items.heap_bytes(),
            Self::Graph { graph } => graph.heap_bytes(),
            _ => 0,
        }
    }
}

impl HeapSize for Real {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::Finite(_) => 0,
            Self::NonFinite(text) => text.heap_bytes(),
        }
    }
}

impl HeapSize for Size {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::Fixed(_) => 0,
            Self::Symbolic { expr_str, hint } => expr_str.heap_bytes() + hint.heap_bytes(),
        }
    }
}

impl HeapSize for OutputSpec {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::BufferMutation { buffer_name } => buffer_name.heap_bytes(),
            _ => 0,
        }
    }
}
