//! A static graph: what remains of a program once its input shapes are known.

use std::ops::Index;
use std::sync::Arc;

use lowtide_error::Result;
use lowtide_memory::{Reservation, Workspace};

use crate::{Builder, Constant, Op, TensorType};

/// A node, and so the one tensor that it gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(pub(crate) u32);

impl NodeId {
    /// The node's position in its graph, for tables kept beside it.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub operands: Vec<NodeId>,
    pub ty: TensorType,
    /// The value, when it depends on no input.
    pub constant: Option<Constant>,
    /// The source's layer, for errors and reports.
    pub origin: Arc<str>,
}

/// Nodes in an order where operands come first. Only a [`Builder`] makes one, so it is well typed.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub(crate) nodes: Vec<Node>,
    pub(crate) inputs: Vec<NodeId>,
    pub(crate) outputs: Vec<NodeId>,
    /// The memory of the nodes and their tables.
    pub(crate) memory: Arc<Reservation>,
}

impl Graph {
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Where the graph's memory is counted, and so where that of the passes over it should be.
    pub fn workspace(&self) -> &Workspace {
        self.memory.workspace()
    }

    pub fn ids(&self) -> impl DoubleEndedIterator<Item = NodeId> + use<> {
        (0..self.nodes.len() as u32).map(NodeId)
    }

    pub fn inputs(&self) -> &[NodeId] {
        &self.inputs
    }

    pub fn outputs(&self) -> &[NodeId] {
        &self.outputs
    }

    /// The node whose elements `id` shows, through any views.
    pub fn behind_views(&self, mut id: NodeId) -> &Node {
        while self[id].op.is_view() {
            id = self[id].operands[0];
        }
        &self[id]
    }

    /// The nodes that a call must compute: the outputs and the checks.
    pub fn roots(&self) -> impl Iterator<Item = NodeId> {
        self.outputs.iter().copied().chain(self.ids().filter(|&id| self[id].op.is_check()))
    }

    /// For each node, whether a root needs it. The operands of nodes that `is_leaf` accepts are not followed.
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

    /// A graph in which each input and needed node is what `copy` makes of it, given the copies of its operands.
    pub fn rebuild(&self, mut copy: impl FnMut(&mut Builder, NodeId, Vec<NodeId>) -> Result<NodeId>) -> Result<Self> {
        let needed = self.needed(|_| false);
        let (mut builder, mut copies) = (Builder::within(self.workspace()), vec![None; self.nodes.len()]);
        let renamed =
            |ids: &[NodeId], copies: &[Option<NodeId>]| ids.iter().flat_map(|id| copies[id.index()]).collect();
        for id in self.ids().filter(|&id| needed[id.index()] || matches!(self[id].op, Op::Input(_))) {
            copies[id.index()] = Some(copy(&mut builder, id, renamed(&self[id].operands, &copies))?);
        }
        Ok(builder.finish(renamed(&self.outputs, &copies)))
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }
}
