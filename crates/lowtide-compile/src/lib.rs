//! Turns a graph into a [`Plan`]: fused kernels over strided buffers, each with a fixed place in one arena.
//!
//! Everything here is pure. It needs no device, and reads no weights.

#![deny(unsafe_code)]

pub mod arena;
#[expect(unsafe_code, reason = "it declares the one unsafe method of the back ends")]
mod backend;
mod check;
mod fuse;
mod kernel;
mod lower;
mod method;
mod narrow;
mod plan;
mod rewrite;
mod usage;
mod weight;

use lowtide_error::Result;
use lowtide_ir::Graph;

pub use backend::{Backend, Call, Executable, Lane, Memory, Precision, ReadRows, Target, WriteBytes};
pub use check::check;
pub use kernel::{
    Action, Activation, AttentionKernel, Conv, CumSum, Epilogue, Expansion, FilterShape, Gather, Instruction, Kernel,
    Map, MatMul, Operand, Pool, Reduce, Resample, RowOp, Rows,
};
pub use method::{Method, allocation_bytes};
pub use plan::{ALIGNMENT, Buffer, BufferId, Fault, Place, Plan, Port, Step};
pub use weight::{FilterPart, Weight};

/// How the caller's tensors lie in memory. Missing entries are contiguous and not staged.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub inputs: Vec<InputLayout>,
    /// See [`Port::buffer`].
    pub staged_outputs: Vec<bool>,
    /// For tests: gives every buffer in the arena bytes of its own, and this gap around them.
    pub guard_bytes: usize,
}

#[derive(Clone, Debug, Default)]
pub struct InputLayout {
    /// In elements. The port's buffer runs from the lowest address that they reach to the highest.
    pub strides: Option<Vec<isize>>,
    pub staged: bool,
}

/// The memory that it takes is reserved in the graph's workspace first.
pub fn compile(graph: &Graph, target: &dyn Target, options: &Options) -> Result<Plan> {
    let graph = rewrite::rewrite(graph, target.precision())?;
    let tables = graph.workspace().reserve(graph.node_count() * narrow::BYTES_PER_NODE)?;
    let graph = narrow::narrow(&graph).unwrap_or(graph);
    drop(tables);
    let plan = lower::lower(&graph, target, options)?;
    check(&plan)?;
    Ok(plan)
}
