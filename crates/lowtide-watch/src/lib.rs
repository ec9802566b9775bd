//! Samples a program's memory from outside, and tells whether and where it grows.
//!
//! A [`Watcher`] reads `/proc` and NVML for a process and its descendants, into series of bounded size. A [`Report`]
//! judges each series with [`Trend`], and adds the usual causes of what it finds.

#![deny(unsafe_code)]

mod census;
mod family;
mod gpu;
mod kind;
mod leads;
mod measure;
mod procfs;
mod report;
mod series;
mod smaps;
#[expect(unsafe_code, reason = "signals, waiting and clocks")]
mod supervise;
mod trend;
mod watcher;

pub use census::Census;
pub use gpu::{GpuGauge, GpuReading, GpuScope};
pub use kind::{ByKind, Kind};
pub use leads::Lead;
pub use measure::Measure;
pub use procfs::Process;
pub use report::{Finding, KindFinding, ProcessFinding, Report};
pub use series::{Point, Series};
pub use supervise::{Ending, Supervisor};
pub use trend::{Pattern, Trend};
pub use watcher::Watcher;
