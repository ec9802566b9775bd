//! The in-memory form of an ONNX file: its graphs and functions. Large tensors stay in the file.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use lowtide_error::Result;
use lowtide_ir::{Constant, DType};

use crate::heap_size::{HeapSize, heap_size};
use crate::program::Dimension;

pub struct Model {
    pub graph: Graph,
    /// The opset version of the standard operators.
    pub opset: Option<i64>,
    pub functions: HashMap<String, Function>,
    pub stored_bytes: u64,
}

impl Model {
    /// The model-local function that `node` calls, if any. A function cannot override an operator that lowtide has.
    pub fn function(&self, node: &Node) -> Option<&Function> {
        self.functions.get(&node.kind).filter(|_| node.operator.is_none())
    }
}

#[derive(Default)]
pub struct Graph {
    /// The nodes, in topological order once the graph has been scheduled.
    pub nodes: Vec<Node>,
    pub initializers: HashMap<String, Tensor>,
    pub inputs: Vec<Declared>,
    pub outputs: Vec<Declared>,
    /// The types of intermediate values, where the file gives them.
    pub intermediates: Vec<Declared>,
    /// The names that a subgraph takes from the graphs around it.
    pub captures: Vec<String>,
}

/// A tensor, or the reason why lowtide cannot read it. The error is raised only if the model uses the tensor.
pub type Tensor = Result<Constant>;

pub struct Function {
    pub body: Graph,
    pub opset: Option<i64>,
    pub defaults: Vec<(String, Attribute)>,
}

/// A value's name, and as much of its type as the file gives.
#[derive(Clone, Default)]
pub struct Declared {
    pub name: String,
    pub dtype: Option<Result<DType>>,
    pub shape: Option<Vec<Dimension>>,
    pub sequence: bool,
    pub optional: bool,
}

/// The position of an operator's entry in the tables. It is looked up by name once, when the node is parsed.
#[derive(Clone, Copy)]
pub struct OperatorId {
    pub family: u16,
    pub row: u16,
}

pub struct Node {
    /// The operator's name, prefixed with its domain unless that is the standard one.
    pub kind: String,
    /// The operator's table entry, if lowtide has one.
    pub operator: Option<OperatorId>,
    pub name: Arc<str>,
    /// An empty name stands for an input that is left out, or an output that nothing uses.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: Vec<(String, Attribute)>,
}

impl Node {
    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.iter().filter_map(|(_, attribute)| match attribute {
            Attribute::Graph(graph) => Some(&**graph),
            _ => None,
        })
    }

    /// Every name that the node reads, including those that its subgraphs capture.
    pub fn uses(&self) -> impl Iterator<Item = &str> {
        let captured = self.subgraphs().flat_map(|graph| &graph.captures);
        self.inputs.iter().chain(captured).map(String::as_str).filter(|name| !name.is_empty())
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at `{}`", self.kind.escape_debug(), self.name.escape_debug())
    }
}

pub enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Tensor(Tensor),
    Graph(Box<Graph>),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    /// Inside a function, this stands for the caller's attribute of the given name.
    Reference(String),
    /// An attribute of a type that no supported operator reads.
    Other,
}

heap_size! {
    Model { graph, functions }
    Graph { nodes, initializers, inputs, outputs, intermediates, captures }
    Function { body, defaults }
    Declared { name, dtype, shape }
    Node { kind, name, inputs, outputs, attributes }
}

impl HeapSize for Attribute {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::Int(_) | Self::Float(_) | Self::Other => 0,
            Self::Text(text) | Self::Reference(text) => text.heap_bytes(),
            Self::Tensor(tensor) => tensor.heap_bytes(),
            Self::Graph(graph) => graph.heap_bytes(),
            Self::Ints(ints) => ints.heap_bytes(),
            Self::Floats(floats) => floats.heap_bytes(),
            Self::Texts(texts) => texts.heap_bytes(),
        }
    }
}
