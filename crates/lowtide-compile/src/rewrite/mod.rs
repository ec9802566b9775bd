//! Rewrites a graph into forms that run better, or at all.
//!
//! The graph is copied node by node. Each rule looks at the newest node and what it is made of, and may give a
//! replacement. Whatever that leaves unused is never lowered.

mod activation;
mod attention;
mod normalization;
mod padding;
mod products;

use lowtide_error::Result;
use lowtide_ir::{BinaryOp, Builder, Graph, NodeId, Op};

use crate::Precision;

type Rule = fn(&mut Builder, NodeId) -> Result<Option<NodeId>>;

const RULES: [Rule; 9] = [
    padding::move_past_view,
    padding::fold_into_window,
    activation::recognise,
    normalization::recognise,
    normalization::recognise_distributed,
    attention::recognise,
    attention::spell_out_wide,
    products::put_constant_on_the_right,
    products::unfold_variable_filter,
];

pub fn rewrite(graph: &Graph, precision: Precision) -> Result<Graph> {
    // The other precisions are a GPU's, where the packed weights do not share memory with the file's copy.
    let splitting = (precision == Precision::F32).then_some(products::split_huge_transposed_matrix as Rule);
    graph.rebuild(|builder, id, operands| {
        let copy = builder.copy_node(&graph[id], &operands)?;
        RULES.into_iter().chain(splitting).try_fold(copy, |copy, rule| Ok(rule(builder, copy)?.unwrap_or(copy)))
    })
}

/// The value of a constant that is one number and broadcasts nothing.
fn number(builder: &Builder, id: NodeId) -> Option<f64> {
    let constant = builder.node(id).constant.as_ref().filter(|constant| constant.ty().elements() == 1)?;
    Some(constant.splat()?.to_f64())
}

fn binary(builder: &Builder, id: NodeId, op: BinaryOp) -> Option<[NodeId; 2]> {
    let node = builder.node(id);
    (node.op == Op::Binary(op)).then(|| [node.operands[0], node.operands[1]])
}

/// The operands of a commutative operator, in both orders.
fn either_way(builder: &Builder, id: NodeId, op: BinaryOp) -> impl Iterator<Item = [NodeId; 2]> + use<> {
    binary(builder, id, op).into_iter().flat_map(|[a, b]| [[a, b], [b, a]])
}

/// The operand of `id`, if `id` is `op`.
fn operand_of(builder: &Builder, id: NodeId, op: &Op) -> Option<NodeId> {
    (builder.node(id).op == *op).then(|| builder.node(id).operands[0])
}
