//! The reference evaluator, which computes a whole graph slowly and accurately.
//!
//! Back ends and the compiler's passes are tested against it. It runs the nodes one by one, exactly as they are written,
//! with no rewriting or fusion.

use lowtide_error::{Result, ensure};

use crate::array::Array;
use crate::graph::Graph;
use crate::op::Op;
use crate::reference::apply;
pub use crate::reference::{binary, unary};

/// Computes a graph's outputs from `inputs`. Each intermediate value is freed after its last use.
pub fn run(graph: &Graph, inputs: &[Array]) -> Result<Vec<Array>> {
    let declared = graph.inputs().iter().map(|&id| &graph[id].ty);
    ensure!(declared.eq(inputs.iter().map(Array::ty)), Input, "the inputs do not have the graph's types");
    let needed = graph.needed(|_| false);
    let mut last_use = vec![0; graph.node_count()];
    for id in graph.ids().filter(|id| needed[id.index()]) {
        graph[id].operands.iter().for_each(|operand| last_use[operand.index()] = id.index());
    }
    graph.outputs().iter().for_each(|output| last_use[output.index()] = usize::MAX);
    let mut values: Vec<Option<Array>> = vec![None; graph.node_count()];
    for id in graph.ids().filter(|id| needed[id.index()]) {
        let node = &graph[id];
        let operands: Vec<&Array> = node.operands.iter().flat_map(|operand| &values[operand.index()]).collect();
        values[id.index()] = Some(match (&node.op, &node.constant) {
            (Op::Input(index), _) => inputs[*index].clone(),
            (Op::Constant, Some(constant)) => constant.read()?,
            (op, _) => apply(op, &operands, &node.ty).map_err(|error| error.at(&node.origin))?,
        });
        for operand in node.operands.iter().filter(|operand| last_use[operand.index()] == id.index()) {
            values[operand.index()] = None;
        }
    }
    Ok(graph.outputs().iter().flat_map(|output| values[output.index()].clone()).collect())
}
