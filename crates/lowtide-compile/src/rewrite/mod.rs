//! Rewrites a graph into forms that run faster, or that the kernels require.
//!
//! The graph is copied node by node. After each node is copied, every rule in turn inspects it and its operands, and
//! may return a replacement. Nodes that this leaves unused stay in the graph, but are never lowered.

mod activation;
mod attention;
mod normalization;
mod padding;
mod products;

use lowtide_error::Result;
use lowtide_ir::{BinaryOp, Builder, Graph, NodeId, Op};

use crate::backend::Target;

/// Returns a node that computes the same value as the given one, or `None` if the rule does not apply.
type Rule = fn(&mut Builder, NodeId) -> Result<Option<NodeId>>;

const RULES: [Rule; 9] = [
    padding::move_past_view,
    padding::fold_into_window,
    activation::recognise,
    normalization::recognise,
    normalization::recognise_distributed,
    attention::recognise,
    attention::decompose_wide,
    products::put_constant_on_the_right,
    products::unfold_variable_filter,
];

/// Returns a copy of `graph` to which the rules have been applied.
pub fn rewrite(graph: &Graph, target: &dyn Target) -> Result<Graph> {
    // Splitting costs some speed, and saves memory only where the weights share a limit with the file's copy.
    let splitting = target.keeps_weights_on_host().then_some(products::split_huge_transposed_matrix as Rule);
    graph.rebuild(|builder, id, operands| {
        let copy = builder.copy_node(&graph[id], &operands)?;
        RULES.into_iter().chain(splitting).try_fold(copy, |copy, rule| Ok(rule(builder, copy)?.unwrap_or(copy)))
    })
}

/// Returns the node's value if it is a constant with exactly one element, which therefore cannot enlarge a result by
/// broadcasting.
fn number(builder: &Builder, id: NodeId) -> Option<f64> {
    let constant = builder.node(id).constant.as_ref().filter(|constant| constant.ty().elements() == 1)?;
    Some(constant.splat()?.to_f64())
}

/// Returns the operands of `id` if it applies `op`.
fn binary(builder: &Builder, id: NodeId, op: BinaryOp) -> Option<[NodeId; 2]> {
    let node = builder.node(id);
    (node.op == Op::Binary(op)).then(|| [node.operands[0], node.operands[1]])
}

/// Returns the operands of `id` in both orders, if it applies the commutative operator `op`.
fn either_way(builder: &Builder, id: NodeId, op: BinaryOp) -> impl Iterator<Item = [NodeId; 2]> + use<> {
    binary(builder, id, op).into_iter().flat_map(|[a, b]| [[a, b], [b, a]])
}

/// Returns the first operand of `id` if it applies `op`.
fn operand_of(builder: &Builder, id: NodeId, op: &Op) -> Option<NodeId> {
    (builder.node(id).op == *op).then(|| builder.node(id).operands[0])
}
