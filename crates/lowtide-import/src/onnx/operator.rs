//! One row of the tables of ONNX operators.
//!
//! A row starts with [`one`], [`many`] or [`value`], which take the operator's name and the function that lowers it.
//! Further methods set the fields of [`Operator`] of the same names, as in
//! `one("Reshape", reshape).attributes("allowzero").static_inputs(&[1])`.

use lowtide_error::{Result, bail};
use lowtide_ir::{Builder, NodeId};

use super::call::{Call, Value};
use super::model::Node;

pub type Lower<T> = fn(&mut Builder, &Call) -> Result<T>;

/// How a node is turned into nodes of the IR.
#[derive(Clone, Copy)]
pub enum Lowering {
    One(Lower<NodeId>),
    /// The function returns several tensors. It may leave out trailing outputs that nothing uses.
    Many(Lower<Vec<NodeId>>),
    Value(Lower<Value>),
    Control(Control),
}

/// The operators that run a subgraph. They need the tracer, so it runs them itself.
#[derive(Clone, Copy)]
pub enum Control {
    If,
    Loop,
    Scan,
    SequenceMap,
}

/// One row of an operator table.
#[derive(Clone, Copy)]
pub struct Operator {
    pub name: &'static str,
    pub lowering: Lowering,
    /// The attributes that the lowering handles, separated by spaces. A node with any other attribute is refused.
    attributes: &'static str,
    /// The inputs whose values are read while tracing. A model input that reaches one is traced as a constant.
    pub static_inputs: &'static [usize],
    /// An input that is read while tracing, but that normally holds data, such as `NonZero`'s. It must be constant
    /// already, because no model input is traced as a constant for its sake.
    pub constant_only: Option<usize>,
    /// An input of which only the shape or type is used.
    pub shape_only: Option<usize>,
    /// Whether 16-bit floats are converted to f32 first and rounded once at the end. Lowerings of several steps need
    /// this.
    pub widened: bool,
}

const fn operator(name: &'static str, lowering: Lowering) -> Operator {
    Operator {
        name,
        lowering,
        attributes: "",
        static_inputs: &[],
        constant_only: None,
        shape_only: None,
        widened: false,
    }
}

/// An operator with one tensor as its output.
pub const fn one(name: &'static str, lower: Lower<NodeId>) -> Operator {
    operator(name, Lowering::One(lower))
}

/// An operator with several tensors as its outputs.
pub const fn many(name: &'static str, lower: Lower<Vec<NodeId>>) -> Operator {
    operator(name, Lowering::Many(lower))
}

/// An operator whose output may be a sequence or an optional.
pub const fn value(name: &'static str, lower: Lower<Value>) -> Operator {
    operator(name, Lowering::Value(lower))
}

/// An operator that runs a subgraph.
pub const fn control(name: &'static str, control: Control) -> Operator {
    operator(name, Lowering::Control(control))
}

impl Operator {
    pub const fn attributes(self, attributes: &'static str) -> Self {
        Self { attributes, ..self }
    }

    pub const fn static_inputs(self, static_inputs: &'static [usize]) -> Self {
        Self { static_inputs, ..self }
    }

    pub const fn constant_only(self, input: usize) -> Self {
        Self { constant_only: Some(input), ..self }
    }

    pub const fn shape_only(self, input: usize) -> Self {
        Self { shape_only: Some(input), ..self }
    }

    pub const fn widened(self) -> Self {
        Self { widened: true, ..self }
    }

    /// Refuses a node with an attribute that the lowering does not handle. Names that start with an underscore are
    /// annotations of other tools, and are ignored.
    pub fn check(&self, node: &Node) -> Result<()> {
        let is_known = |name: &str| name.starts_with('_') || self.attributes.split(' ').any(|known| known == name);
        match node.attributes.iter().find(|(name, _)| !is_known(name)) {
            Some((name, _)) => bail!(Unsupported, "lowtide lacks its attribute `{}`", name.escape_debug()),
            None => Ok(()),
        }
    }
}
