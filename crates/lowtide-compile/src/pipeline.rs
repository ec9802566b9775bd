//! Runs the compiler's passes in order.

use lowtide_error::Result;
use lowtide_ir::Graph;

use crate::backend::Target;
use crate::check::check;
use crate::lower::lower;
use crate::narrow::{self, narrow};
use crate::options::Options;
use crate::plan::Plan;
use crate::rewrite::rewrite;

/// A pass that turns one graph into another. The later passes make a [`Plan`] instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// Replaces patterns of operators by forms that run better. It is the first pass.
    Rewrite,
    /// Leaves out the rows of products that nothing reads.
    Narrow,
}

/// Compiles `graph` for `target`, and checks the plan.
///
/// The passes reserve their temporary memory in the graph's workspace before they allocate it.
pub fn compile(graph: &Graph, target: &dyn Target, options: &Options) -> Result<Plan> {
    let graph = graph_after(Pass::Narrow, graph, target)?;
    let plan = lower(&graph, target, options)?;
    check(&plan, target)?;
    Ok(plan)
}

/// Runs the passes up to and including `last`, and returns the graph as the next pass would see it.
pub fn graph_after(last: Pass, graph: &Graph, target: &dyn Target) -> Result<Graph> {
    let graph = rewrite(graph, target)?;
    if last == Pass::Rewrite {
        return Ok(graph);
    }
    let _tables = graph.workspace().reserve(graph.node_count() * narrow::BYTES_PER_NODE)?;
    Ok(narrow(&graph).unwrap_or(graph))
}
