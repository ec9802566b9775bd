//! The tables of TensorFlow operators, with one file for each family.
//!
//! An entry names an operator and the function that lowers it, which reads its node through [`Call`]. For example,
//! `one("Tile", tile).static_inputs(&[1])` has one output, and needs the values of input 1 while tracing.
//! CONTRIBUTING.md says how to add one.

mod batching;
mod call;
mod checks;
mod convolution;
mod elementwise;
mod gather;
mod layers;
mod lists;
mod movement;
mod pooling;
mod quantize;
mod reduce;
mod resize;
mod shapes;
mod slices;
mod sources;
mod window;

use call::Call;
pub(super) use call::Tiled;
use lowtide_error::{Error, Result, bail, error};
use lowtide_ir::{BinaryOp, Builder, NodeId, UnaryOp};

use super::proto::NodeDef;
use super::value::Value;

const FAMILIES: [&[Operator]; 16] = [
    sources::OPERATORS,
    CONTROL,
    checks::OPERATORS,
    elementwise::OPERATORS,
    shapes::OPERATORS,
    convolution::OPERATORS,
    layers::OPERATORS,
    pooling::OPERATORS,
    reduce::OPERATORS,
    slices::OPERATORS,
    movement::OPERATORS,
    gather::OPERATORS,
    batching::OPERATORS,
    resize::OPERATORS,
    quantize::OPERATORS,
    lists::OPERATORS,
];

const CONTROL: &[Operator] = &[
    control("Identity", Control::Identity),
    control("RefIdentity", Control::Identity),
    control("ReadVariableOp", Control::Identity),
    control("PlaceholderWithDefault", Control::Identity),
    control("StopGradient", Control::Identity),
    control("PreventGradient", Control::Identity),
    control("Snapshot", Control::Identity),
    control("Print", Control::Identity),
    control("IdentityN", Control::IdentityN),
    control("PartitionedCall", Control::Call),
    control("StatefulPartitionedCall", Control::Call),
    control("If", Control::If).static_inputs(&[0]),
    control("StatelessIf", Control::If).static_inputs(&[0]),
    control("Case", Control::Case).static_inputs(&[0]),
    control("StatelessCase", Control::Case).static_inputs(&[0]),
    control("While", Control::While),
    control("StatelessWhile", Control::While),
    control("Switch", Control::Switch).static_inputs(&[1]).outputs(&["output_false", "output_true"]),
    control("RefSwitch", Control::Switch).static_inputs(&[1]).outputs(&["output_false", "output_true"]),
    control("_SwitchN", Control::SwitchN).static_inputs(&[1]),
    control("Merge", Control::Merge).outputs(&["output", "value_index"]),
    control("Enter", Control::Enter),
    control("RefEnter", Control::Enter),
    control("Exit", Control::Exit),
    control("NextIteration", Control::NextIteration),
    control("LoopCond", Control::LoopCond).static_inputs(&[0]),
];

/// One row of an operator table.
pub(super) struct Operator {
    pub name: &'static str,
    pub lowering: Lowering,
    /// The inputs whose values must be known while tracing. Negative indices count from the end.
    static_inputs: &'static [isize],
    /// The names of its outputs, if it has several. Inside a function, nodes refer to outputs by these names.
    outputs: &'static [&'static str],
    /// Whether it uses only the shapes and types of its inputs.
    pub reads_shapes_only: bool,
    /// Whether its purpose is to fail calls. Such a node must run or be refused, even if no output needs it.
    pub is_check: bool,
}

/// How a node is turned into nodes of the IR.
#[derive(Clone, Copy)]
pub(super) enum Lowering {
    Unary(UnaryOp),
    Binary(BinaryOp),
    One(fn(&mut Call) -> Result<NodeId>),
    Many(fn(&mut Call) -> Result<Vec<Value>>),
    Control(Control),
}

/// The operators that route values of any kind. They have no lowering, because the tracer runs them itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Control {
    Identity,
    IdentityN,
    Call,
    If,
    Case,
    While,
    Switch,
    SwitchN,
    Merge,
    Enter,
    Exit,
    NextIteration,
    LoopCond,
}

const fn operator(name: &'static str, lowering: Lowering) -> Operator {
    Operator { name, lowering, static_inputs: &[], outputs: &[], reads_shapes_only: false, is_check: false }
}

const fn one(name: &'static str, lower: fn(&mut Call) -> Result<NodeId>) -> Operator {
    operator(name, Lowering::One(lower))
}

const fn many(name: &'static str, lower: fn(&mut Call) -> Result<Vec<Value>>) -> Operator {
    operator(name, Lowering::Many(lower))
}

const fn control(name: &'static str, control: Control) -> Operator {
    operator(name, Lowering::Control(control))
}

impl Operator {
    const fn static_inputs(self, static_inputs: &'static [isize]) -> Self {
        Self { static_inputs, ..self }
    }

    const fn outputs(self, outputs: &'static [&'static str]) -> Self {
        Self { outputs, ..self }
    }

    const fn reading_shapes_only(self) -> Self {
        Self { reads_shapes_only: true, ..self }
    }

    const fn always_run(self) -> Self {
        Self { is_check: true, ..self }
    }

    pub fn is_static_input(&self, input: usize, input_count: usize) -> bool {
        self.static_inputs.contains(&(input as isize))
            || self.static_inputs.contains(&(input as isize - input_count as isize))
    }

    pub fn output_position(&self, output: &str) -> Option<usize> {
        if self.outputs.is_empty() { Some(0) } else { self.outputs.iter().position(|name| *name == output) }
    }
}

fn operators() -> impl Iterator<Item = &'static Operator> {
    FAMILIES.into_iter().flatten()
}

/// The names of the TensorFlow operators that lowtide has, sorted.
pub fn supported_operators() -> Vec<&'static str> {
    let mut names: Vec<_> = operators().map(|operator| operator.name).collect();
    names.sort_unstable();
    names
}

pub(super) fn find(name: &str) -> Option<&'static Operator> {
    operators().find(|operator| operator.name == name)
}

/// Lowers a node. Returns its outputs, and any extra work to charge to the budget.
pub(super) fn lower(
    operator: &Operator,
    node: &NodeDef,
    inputs: &[Value],
    condition: Option<NodeId>,
    builder: &mut Builder,
    tiled: &mut Tiled,
) -> Result<(Vec<Value>, usize)> {
    let call = &mut Call { builder, node, operator, inputs, condition, tiled, work: 0 };
    let outputs = match operator.lowering {
        Lowering::Unary(op) => vec![Value::Tensor(call.builder.unary(op, call.input(0)?)?)],
        Lowering::Binary(op) => vec![Value::Tensor(call.builder.binary(op, call.input(0)?, call.input(1)?)?)],
        Lowering::One(lower) => vec![Value::Tensor(lower(call)?)],
        Lowering::Many(lower) => lower(call)?,
        Lowering::Control(control) => bail!(Internal, "{control:?} has no lowering"),
    };
    Ok((outputs, call.work))
}

/// How many of an operator's inputs have to be computed. The rest only appear in a printed message.
pub(super) fn inputs_needed(op: &str) -> usize {
    match op {
        "PrintV2" => 0,
        "Assert" | "Print" => 1,
        _ => usize::MAX,
    }
}

/// How many of a node's outputs become outputs of the model, if nothing uses the node.
pub(super) fn output_count(node: &NodeDef) -> usize {
    let count = match &node.op[..] {
        "Split" | "SplitV" => node.int("num_split").ok(),
        "Unpack" => node.int("num").ok(),
        "ShapeN" => node.int("N").ok(),
        "TopKV2" => Some(2),
        "IdentityN" | "While" | "StatelessWhile" => node.ints("T").ok().map(|types| types.len() as i64),
        _ => node.attribute("Tout").and(node.ints("Tout").ok()).map(|types| types.len() as i64),
    };
    count.map_or(1, |count| count.clamp(0, 1 << 17) as usize)
}

pub(super) fn changes_state(op: &str) -> bool {
    const PREFIXES: [&str; 9] = [
        "Assign",
        "ResourceApply",
        "ResourceScatter",
        "ResourceSparseApply",
        "ResourceStridedSliceAssign",
        "SparseApply",
        "StridedSliceAssign",
        "Apply",
        "Scatter",
    ];
    op != "ScatterNd" && PREFIXES.iter().any(|prefix| op.starts_with(prefix))
}

pub(super) fn is_check(op: &str) -> bool {
    checks::OPERATORS.iter().any(|operator| operator.is_check && operator.name == op)
}

pub(super) fn is_random(op: &str) -> bool {
    op.contains("Random") || op == "TruncatedNormal"
}

/// The error for an operator that lowtide lacks, with a specific cause and remedy where its name reveals one.
pub(super) fn refusal(node: &NodeDef) -> Error {
    const SHAPED_BY_VALUES: [&str; 5] = ["Where", "Unique", "NonMaxSuppression", "DynamicPartition", "ListDiff"];
    let op = &node.op[..];
    if changes_state(op) {
        error!(Unsupported, "{node} changes a variable, and state that changes between calls is not supported")
            .with_remedy("Export the model for inference, with any state as an input and an output")
    } else if SHAPED_BY_VALUES.iter().any(|prefix| op.starts_with(prefix)) {
        error!(Unsupported, "{node} gives a shape that depends on values, so memory cannot be planned")
            .with_remedy("Choose `outputs` that come before this node, and do the rest outside the model")
    } else if op == "XlaCallModule" {
        error!(Unsupported, "{node} holds a StableHLO program, as models from JAX do, and no TensorFlow operators")
            .with_remedy("Export the model from Keras's TensorFlow back end, or as ONNX")
    } else if is_random(op) {
        error!(Unsupported, "{node} draws random numbers. Export the model for inference, without dropout or noise")
    } else {
        error!(Unsupported, "{node} is not supported")
            .with_remedy("`lowtide inspect` lists all that is missing; `inputs` and `outputs` can leave it out")
    }
}
