//! The operator suite that every back end and instruction set runs against the reference evaluator.
//!
//! A back end's test is `run_suite(&backend, &Settings::default()).assert_passed()`. Setting `LOWTIDE_CASES` to
//! `conv/depthwise,pool,-random` runs the cases whose names contain one of those words, less those marked with `-`.

mod case;
mod cases;
mod compare;
mod fenced;
mod harness;
mod random;
mod suite;

pub use case::{Case, Net};
pub use cases::cases;
pub use fenced::HostMemory;
pub use suite::{Failure, Report, Settings, run_cases, run_suite};
