//! Compiles a graph into a [`Plan`]: a list of fused kernels over strided buffers, each with a fixed place in one
//! arena.
//!
//! Compiling needs no device and reads no weights. This crate also defines the traits that back ends implement, and
//! makes a plan's weights when the runtime asks for them.
//!
//! Each module depends only on those before it in this list, which is also a good order to read them in:
//!
//! 1. `precision`, `buffer`, `kernel`, `method` and `weight` are the parts of a plan. `plan` puts them together, and
//!    `display` prints it.
//! 2. `backend` has the traits of a back end, and `packing` uses them to make weights.
//! 3. `rewrite` and `narrow` turn one graph into another.
//! 4. `usage` and `fuse` decide which nodes become weights, and which share a kernel.
//! 5. `lower` makes the steps for the caller's `options`, and has [`arena`] place their buffers.
//! 6. `check` verifies the plan, and `pipeline` runs all of these passes in order.

#![deny(unsafe_code)]

pub mod arena;
#[expect(unsafe_code, reason = "it declares the one unsafe method of the back ends")]
mod backend;
mod buffer;
mod check;
mod display;
mod fuse;
mod kernel;
mod lower;
mod method;
mod narrow;
mod options;
mod packing;
mod pipeline;
mod plan;
mod precision;
mod rewrite;
mod usage;
mod weight;

pub use backend::{Backend, Call, Executable, Lane, ReadRows, Target, WriteBytes};
pub use buffer::{ALIGNMENT, Buffer, BufferId, Place};
pub use check::check;
pub use kernel::{
    Action, Activation, AttentionKernel, Conv, CumSum, Epilogue, Expansion, FilterShape, Gather, Instruction, Kernel,
    Map, MatMul, Operand, Pool, Reduce, Resample, RowOp, Rows,
};
pub use lowtide_memory::Memory;
pub use method::{Method, allocation_bytes};
pub use options::{InputLayout, Options};
pub use pipeline::{Pass, compile, graph_after};
pub use plan::{Fault, Plan, Port, Step};
pub use precision::Precision;
pub use weight::{FilterPart, Weight};
