//! The static dataflow graph that remains of a model once its input shapes are known.
//!
//! Every node has one result of a concrete type, and there is no control flow.

use std::ops::Index;
use std::sync::Arc;

use lowtide_memory::{Reservation, Workspace};

use crate::constant::Constant;
use crate::op::Op;
use crate::types::TensorType;

/// Identifies a node of a graph, and also the one tensor that the node produces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(pub(crate) u32);

impl NodeId {
    /// Returns the node's position in its graph, for indexing side tables.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// An operator, its operands and the type of its result.
#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub operands: Vec<NodeId>,
    pub ty: TensorType,
    /// The node's value, if it depends on no input and was small enough to fold.
    pub constant: Option<Constant>,
    /// The name of the source model's layer that the node came from, for errors and reports.
    pub origin: Arc<str>,
}

/// A list of nodes in topological order, so that operands come before their users. Only a [`Builder`](crate::Builder)
/// can add nodes, which guarantees that a graph is well typed.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub(crate) nodes: Vec<Node>,
    pub(crate) inputs: Vec<NodeId>,
    pub(crate) outputs: Vec<NodeId>,
    /// The reservation that covers the memory of the nodes and their tables.
    pub(crate) memory: Arc<Reservation>,
}

impl Graph {
    /// Returns the number of nodes, including those that no output needs.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Returns the workspace in which the graph's memory is counted. Passes over the graph reserve their memory there
    /// too.
    pub fn workspace(&self) -> &Workspace {
        self.memory.workspace()
    }

    /// Iterates over all nodes in topological order.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = NodeId> + use<> {
        (0..self.nodes.len() as u32).map(NodeId)
    }

    /// Returns the input nodes, in the order of the call's tensors.
    pub fn inputs(&self) -> &[NodeId] {
        &self.inputs
    }

    /// Returns the nodes whose values a call returns.
    pub fn outputs(&self) -> &[NodeId] {
        &self.outputs
    }

    /// Follows reshapes, broadcasts, permutes and slices back from `id` to the node that produces its elements.
    pub fn behind_views(&self, mut id: NodeId) -> &Node {
        while self[id].op.is_view() {
            id = self[id].operands[0];
        }
        &self[id]
    }

    /// Iterates over the nodes that every call must compute, which are the outputs and the checks.
    pub fn roots(&self) -> impl Iterator<Item = NodeId> {
        self.outputs.iter().copied().chain(self.ids().filter(|&id| self[id].op.is_check()))
    }

    /// Marks each node that a root depends on. The search does not continue into the operands of a node for which
    /// `is_leaf` is true.
    pub fn needed(&self, is_leaf: impl Fn(NodeId) -> bool) -> Vec<bool> {
        let mut needed = vec![false; self.nodes.len()];
        self.roots().for_each(|root| needed[root.index()] = true);
        for id in self.ids().rev() {
            if needed[id.index()] && !is_leaf(id) {
                self[id].operands.iter().for_each(|operand| needed[operand.index()] = true);
            }
        }
        needed
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }
}
