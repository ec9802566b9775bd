//! Which constants are folded into weights, and who uses each node that remains.

use lowtide_ir::{Graph, Node, NodeId, Op};

/// A folded constant may be larger than what it is made from, up to this size.
const SMALL_BYTES: usize = 64 << 10;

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
            folded[id.index()] = is_at_hand(node) || (from_folded && worth_folding(graph, node));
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

    /// Whether a kernel that reads this node reads a weight. Other constants are computed in the plan.
    pub fn is_folded(&self, id: NodeId) -> bool {
        self.folded[id.index()]
    }

    pub fn is_needed(&self, id: NodeId) -> bool {
        self.needed[id.index()]
    }

    pub fn is_output(&self, id: NodeId) -> bool {
        self.is_output[id.index()]
    }

    /// In the graph's order, once each.
    pub fn users(&self, id: NodeId) -> &[NodeId] {
        &self.users[id.index()]
    }

    /// The one node that sees this one's value, if no other does.
    pub fn only_user(&self, id: NodeId) -> Option<NodeId> {
        match self.users(id) {
            [user] if !self.is_output(id) => Some(*user),
            _ => None,
        }
    }
}

/// A small constant that the builder has already computed.
fn is_at_hand(node: &Node) -> bool {
    let is_literal = node.constant.as_ref().is_some_and(|constant| constant.is_streamed() && !constant.reads_storage());
    is_literal && node.ty.elements() <= 64
}

fn worth_folding(graph: &Graph, node: &Node) -> bool {
    let Some(constant) = &node.constant else { return false };
    let sources: usize = node.operands.iter().map(|&operand| graph[operand].ty.elements()).sum();
    match node.op {
        Op::Constant => true,
        Op::Check { .. } => false,
        // A view costs nothing to run, and the back ends are far faster at products than the reference evaluator.
        Op::Broadcast | Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Attention(_) => false,
        Op::MatMul(_) if node.ty.bytes() > SMALL_BYTES => false,
        // These tend to follow the input's shape, as with position tables. Folding them would copy a weight, and read
        // the file again, for each shape.
        Op::Slice { .. } | Op::Gather { .. } | Op::Resample { .. } | Op::Pad { .. } if constant.reads_storage() => {
            false
        }
        _ if constant.reads_storage() => node.ty.elements() <= sources,
        _ => node.ty.bytes() <= SMALL_BYTES,
    }
}
