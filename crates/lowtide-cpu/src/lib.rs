//! Runs plans on the host's processor, in f32.
//!
//! While a plan is made, each of its kernels becomes a *job*, which fixes the algorithm, the block sizes, the number of
//! threads and the scratch memory. A job divides its work into *units* that write disjoint parts of the output. A
//! *task* is a range of units, and the thread pool hands out tasks. Running a job allocates nothing.
//!
//! The word *lane* has two meanings here. In `lane.rs` and `backend.rs` it is lowtide's term for what runs one call at
//! a time. Everywhere else it is one element of a SIMD vector.
//!
//! # Reading order
//!
//! Each file uses only files that come before it.
//!
//! 1. Foundations: `isa`, `simd`, `matrix`, `ranges`, `window`, `element`, `memory` and `threads`.
//! 2. What a job is: `machine` divides work, `buffers` finds operands, `context` runs tasks, and `job` has the trait
//!    and the safety contract that every kernel relies on.
//! 3. Loops that kernels share: `copy`, `elementwise`, `epilogue` and the matrix microkernel in `tile`.
//! 4. The kernels: `gather` (the simplest), `map`, `reduce`, `short_rows`, `rows`, `pooling`, `resample`, `matmul`,
//!    `attention` and `conv`.
//! 5. The device: `method` chooses each step's job, `lane` runs a plan, and `backend` is the public entry point.

mod attention;
mod backend;
mod buffers;
mod context;
mod conv;
mod copy;
mod element;
mod elementwise;
mod epilogue;
mod gather;
mod isa;
mod job;
mod lane;
mod machine;
mod map;
mod matmul;
mod matrix;
mod memory;
mod method;
mod pooling;
mod ranges;
mod reduce;
mod resample;
mod rows;
mod short_rows;
mod simd;
mod threads;
mod tile;
mod window;

pub use backend::{CpuBackend, CpuOptions, MAX_THREADS};
pub use isa::Isa;
