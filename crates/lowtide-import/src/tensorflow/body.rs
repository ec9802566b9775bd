//! The linked form of a graph or function, which the tracer runs.
//!
//! Nodes refer to each other by index, and are grouped into frames that give the order to run them in.

use super::ops::{Control, Lowering, Operator};
use super::proto::NodeDef;
use crate::heap_size::heap_size;

/// How deeply calls, branches and loops may nest. Tracing recurses once for each level.
pub(super) const MAX_NESTING: usize = 48;

/// One output of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Edge {
    pub node: usize,
    pub output: usize,
}

/// A node whose inputs have been resolved.
pub(super) struct Node {
    /// The node as it was parsed, without its `inputs`.
    pub def: NodeDef,
    /// Its table entry, or `None` if lowtide lacks the operator.
    pub operator: Option<&'static Operator>,
    pub inputs: Vec<Edge>,
    /// Its control dependencies, which run first. If one lies in a branch that is not taken, so does this node.
    pub after: Vec<usize>,
    /// The bodies that it calls: a loop's condition and body, or the branches in the order of their selectors.
    pub callees: Vec<usize>,
    /// The index of the argument that replaces this node, if that argument is given.
    pub argument: Option<usize>,
}

impl Node {
    pub fn control(&self) -> Option<Control> {
        let Lowering::Control(control) = self.operator?.lowering else { return None };
        Some(control)
    }
}

/// The main graph or one function, ready to be traced.
pub(super) struct Body {
    /// The nodes, in the file's order.
    pub nodes: Vec<Node>,
    /// The order to run them in. The first frame is the body itself, and the others are its loops.
    pub frames: Vec<Frame>,
    pub results: Vec<Edge>,
}

/// One step of a frame: a node, or a nested loop by the index of its frame.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Node(usize),
    Loop(usize),
}

/// The steps of a whole body, or of one iteration of a loop.
#[derive(Default)]
pub(super) struct Frame {
    pub steps: Vec<Step>,
    /// The `Enter` nodes whose values are for the first iteration only.
    pub initial: Vec<usize>,
    /// The `NextIteration` nodes.
    pub carried: Vec<usize>,
    pub exits: Vec<usize>,
    /// The frame around this one, and how many there are around it.
    pub parent: usize,
    pub depth: usize,
}

/// For each body, the body and node of every call to it.
pub(super) fn callers(bodies: &[Body]) -> Vec<Vec<(usize, usize)>> {
    let mut callers = vec![Vec::new(); bodies.len()];
    for (caller, body) in bodies.iter().enumerate() {
        for (position, node) in body.nodes.iter().enumerate() {
            node.callees.iter().for_each(|&callee| callers[callee].push((caller, position)));
        }
    }
    callers
}

heap_size! {
    Body { nodes, frames, results }
    Node { def, inputs, after, callees }
    Edge {}
    Frame { steps, initial, carried, exits }
    Step {}
}
