//! The operator suite, which tests every back end and instruction set against the reference evaluator.
//!
//! A back end's test is `run_suite(&backend, &Settings::default()).assert_passed()`. To run only some cases, set
//! `LOWTIDE_CASES` to a list such as `conv/depthwise,pool,-random`. A case runs if its name contains one of the words,
//! and none of those that start with `-`.
//!
//! Read the modules in this order:
//!
//! 1. `random` generates reproducible values, and `compare` decides whether a result is close enough.
//! 2. `case` defines a test case, and `cases` lists them all.
//! 3. `guards` detects stray writes, and `host_memory` stands for a caller's buffers.
//! 4. `harness` runs one case on a back end, and `suite` runs many and reports on them.

mod case;
mod cases;
mod compare;
mod guards;
mod harness;
mod host_memory;
mod random;
mod suite;

pub use case::{Case, Net};
pub use cases::cases;
pub use host_memory::HostMemory;
pub use suite::{Failure, Report, Settings, run_cases, run_suite};
