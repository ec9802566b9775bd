//! Samples a program's memory from outside, and tells whether and where it grows.
//!
//! A [`Watcher`] reads `/proc` and NVML for a process and its descendants, and stores the samples in time series of
//! bounded size. A [`Report`] classifies each series with [`Trend`], and adds the usual causes of what it finds.
//!
//! Read the files in this order. Each one uses only those before it.
//!
//! 1. `kind`, `measure` and `series` define what is measured and how it is stored.
//! 2. `smaps`, `census`, `process_tree` and `gpu` take the readings, and `watcher` schedules them.
//! 3. `trend` classifies one series.
//! 4. `finding`, `leads` and `report` turn the trends into a verdict.

#![forbid(unsafe_code)]

mod census;
mod finding;
mod gpu;
mod kind;
mod leads;
mod measure;
mod process_tree;
mod report;
mod series;
mod smaps;
mod trend;
mod watcher;

pub use census::Census;
pub use finding::{Finding, KindFinding, ProcessFinding};
pub use gpu::{GpuGauge, GpuReading, GpuScope};
pub use kind::{ByKind, Kind};
pub use leads::Lead;
pub use measure::Measure;
pub use report::Report;
pub use series::{Point, Series};
pub use trend::{Pattern, Trend};
pub use watcher::Watcher;
