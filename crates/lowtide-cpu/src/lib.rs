//! Runs plans on the host's processor, in f32.
//!
//! Each kernel of a plan is prepared into a *job*, which fixes its blocking, its share of the threads and its scratch.
//! Running a job allocates nothing. Vector code is written once, over a small trait, and compiled for every [`Isa`].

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
