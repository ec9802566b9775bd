//! Turns a graph into a [`Plan`]: fused kernels over strided buffers, each with a fixed place in one arena.
//!
//! Everything here is pure. It needs no device, and reads no weights.

mod backend;
mod kernel;
mod plan;
mod weight;

pub use backend::{Backend, Call, Executable, Lane, Memory, Precision, ReadRows, Target, WriteBytes};
pub use kernel::{
    Action, Activation, AttentionKernel, Conv, CumSum, Epilogue, FilterShape, Gather, Instruction, Kernel, Map, MatMul,
    Operand, Pool, Reduce, Resample, RowOp, Rows,
};
pub use plan::{ALIGNMENT, Buffer, BufferId, Fault, Place, Plan, Port, Step};
pub use weight::Weight;
