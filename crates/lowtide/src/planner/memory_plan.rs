//! The answer of [`plan`](crate::plan()), and its form as a table.

use std::fmt;

use lowtide_compile::Precision;
use lowtide_ir::{TensorType, Tree};
use lowtide_memory::Bytes;

use super::arena_map::ArenaMap;
use crate::device::Device;

/// What a runtime with this one model holds on its device, at one set of input shapes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// The device that the plan is for.
    pub device: Device,
    /// The GPU that it is for: a card's name, or `any known card`.
    pub card: Option<String>,
    /// The arithmetic of its convolutions and matrix products.
    pub precision: Precision,
    /// A GPU's context and code, or the stacks of the CPU's threads. For a GPU it is an estimate.
    pub device_bytes: usize,
    /// What the model holds at any shape, and keeps when it is trimmed.
    pub weights_bytes: usize,
    /// The parsed file, from which plans are made. It is part of `weights_bytes` on the CPU, and of `host_bytes` on a GPU.
    pub program_bytes: usize,
    /// What the compiled steps take.
    pub plan_bytes: usize,
    /// Intermediate tensors and scratch, for all concurrent calls together.
    pub arena_bytes: usize,
    /// A memory limit of this size is enough. It exceeds the sum of the above only where loading or planning takes
    /// more for a moment: the file holds more than the model uses, or the graph has many thousands of operations.
    pub total_bytes: usize,
    /// For a GPU, the most that lowtide takes on the host, apart from the driver and NVRTC. Most of it is the file's copy,
    /// which goes at the first call. It is 0 for the CPU, whose total covers everything.
    pub host_bytes: usize,
    /// The results of one call. They are the caller's, and are not in the total.
    pub output_bytes: usize,
    /// The types of the results, nested as the model returns them.
    pub outputs: Tree<TensorType>,
    /// The number of kernels that one call runs.
    pub steps: usize,
    /// The most scratch that one kernel takes, for all concurrent calls together. It is part of `arena_bytes`.
    pub scratch_bytes: usize,
    /// The arena of one call: where memory peaks, what is alive there, and how tightly it is packed.
    pub arena: ArenaMap,
}

impl MemoryPlan {
    /// The fields that are estimates. A GPU's driver does not say beforehand what its context and a recorded call will
    /// take, so those are the allowances that a runtime charges. Kernels choose their scratch to suit the card.
    pub fn estimates(&self) -> &'static [&'static str] {
        match self.device {
            Device::Cpu => &[],
            _ => &["device_bytes", "plan_bytes", "scratch_bytes", "total_bytes"],
        }
    }

    /// The rows of the printed table, each as a label and its bytes. An indented label is part of the row before it.
    pub fn rows(&self) -> Vec<(String, usize)> {
        let mark = if self.estimates().is_empty() { "" } else { " (estimated)" };
        let device = if self.device == Device::Cpu { "threads" } else { "context and code" };
        let parts = [self.weights_bytes, self.arena_bytes, self.plan_bytes, self.device_bytes];
        let loading = parts.into_iter().fold(self.total_bytes, usize::saturating_sub);
        let mut rows = vec![("weights".to_owned(), self.weights_bytes)];
        rows.extend((self.device == Device::Cpu).then(|| ("  parsed program".to_owned(), self.program_bytes)));
        rows.extend([
            ("arena".to_owned(), self.arena_bytes),
            (format!("  scratch, at most{mark}"), self.scratch_bytes),
            (format!("plan{mark}"), self.plan_bytes),
            (format!("{device}{mark}"), self.device_bytes),
        ]);
        rows.extend((loading > 0).then(|| ("more while loading or planning".to_owned(), loading)));
        rows.push((format!("total{mark}"), self.total_bytes));
        rows.extend((self.host_bytes > 0).then(|| ("on the host, at most".to_owned(), self.host_bytes)));
        rows.push(("results (yours, each call)".to_owned(), self.output_bytes));
        rows
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "memory needed on {} in {}", self.device, self.precision)?;
        self.card.iter().try_for_each(|card| write!(f, ", for {card}"))?;
        self.rows().iter().try_for_each(|(label, bytes)| write!(f, "\n  {label:<30}{:>12}", Bytes(*bytes)))
    }
}
