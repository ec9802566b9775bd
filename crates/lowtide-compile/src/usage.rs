//! Decides which constants are folded into weights, and finds the users of every node that remains.
//!
//! A constant that is not folded is computed by the plan in each call, like any other node.

use lowtide_ir::{Graph, Node, NodeId, Op};

/// Up to this size, a constant is folded even if it is larger than what it is computed from.
const SMALL_BYTES: usize = 64 << 10;

/// Tables with one entry for each node of a graph.
pub struct Usage {
    folded: Vec<bool>,
    needed: Vec<bool>,
    is_output: Vec<bool>,
    users: Vec<Vec<NodeId>>,
}

impl Usage {
    pub fn of(graph: &Graph) -> Self {
        let mut folded = vec![false; graph.node_count()];
        for id in graph.ids() {
            let node = &graph[id];
            let from_folded = node.operands.iter().all(|operand| folded[operand.index()]);
            folded[id.index()] = is_small_literal(node) || (from_folded && worth_folding(graph, node));
        }
        let needed = graph.needed(|id| folded[id.index()]);
        let mut users: Vec<Vec<NodeId>> = vec![Vec::new(); graph.node_count()];
        for id in graph.ids().filter(|id| needed[id.index()] && !folded[id.index()]) {
            for operand in &graph[id].operands {
                if users[operand.index()].last() != Some(&id) {
                    users[operand.index()].push(id);
                }
            }
        }
        let mut is_output = vec![false; graph.node_count()];
        graph.outputs().iter().for_each(|output| is_output[output.index()] = true);
        Self { folded, needed, is_output, users }
    }

    /// Returns whether the node's value becomes a weight.
    pub fn is_folded(&self, id: NodeId) -> bool {
        self.folded[id.index()]
    }

    /// Returns whether a call reads the node's value. The operands of a folded constant do not count.
    pub fn is_needed(&self, id: NodeId) -> bool {
        self.needed[id.index()]
    }

    /// Returns whether the node is one of the graph's outputs.
    pub fn is_output(&self, id: NodeId) -> bool {
        self.is_output[id.index()]
    }

    /// Returns the nodes that read this one, once each and in the graph's order.
    pub fn users(&self, id: NodeId) -> &[NodeId] {
        &self.users[id.index()]
    }

    /// Returns the node's user if it has exactly one, and is not also an output.
    pub fn only_user(&self, id: NodeId) -> Option<NodeId> {
        match self.users(id) {
            [user] if !self.is_output(id) => Some(*user),
            _ => None,
        }
    }
}

/// Returns whether the node is a small constant that the builder has already computed.
fn is_small_literal(node: &Node) -> bool {
    let is_literal = node.constant.as_ref().is_some_and(|constant| constant.is_streamed() && !constant.reads_storage());
    is_literal && node.ty.elements() <= 64
}

fn worth_folding(graph: &Graph, node: &Node) -> bool {
    let Some(constant) = &node.constant else { return false };
    let sources: usize = node.operands.iter().map(|&operand| graph[operand].ty.elements()).sum();
    match node.op {
        Op::Constant => true,
        Op::Check { .. } => false,
        // A broadcast is free at run time, and the back ends compute products far faster than the reference evaluator.
        Op::Broadcast | Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Attention(_) => false,
        Op::MatMul(_) if node.ty.bytes() > SMALL_BYTES => false,
        // These operators tend to depend on the input's shape, as a slice of a position table does. Folding them would
        // copy a weight, and read the file again, for every shape.
        Op::Slice { .. } | Op::Gather { .. } | Op::Resample { .. } | Op::Pad { .. } if constant.reads_storage() => {
            false
        }
        _ if constant.reads_storage() => node.ty.elements() <= sources,
        _ => node.ty.bytes() <= SMALL_BYTES,
    }
}
