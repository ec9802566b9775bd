//! The report of what a runtime holds now, which [`Runtime::memory`](crate::Runtime::memory) gives.

use std::fmt;

use lowtide_memory::{Bytes, Entry};
use lowtide_os::ProcessMemory;

use crate::device::Device;

/// The ledger of a runtime's device, beside the figures of the operating system and the driver. It prints as a table.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MemoryReport {
    /// The device whose memory the entries describe.
    pub device: Device,
    /// The bytes that each owner holds for each purpose.
    pub entries: Vec<Entry>,
    /// The sum of the entries.
    pub total_bytes: usize,
    /// The highest total so far.
    pub peak_bytes: usize,
    /// The runtime's limit, if it was given one.
    pub limit_bytes: Option<usize>,
    /// What a GPU's runtime holds on the host, apart from the driver and NVRTC. On the CPU, `entries` has everything.
    pub host_entries: Vec<Entry>,
    /// The sum of `host_entries`.
    pub host_bytes: usize,
    /// The whole process's memory on the host, if the operating system reports it.
    pub process: Option<ProcessMemory>,
    /// What the whole process holds on the GPU, where the driver tells. Containers often hide it.
    pub driver_bytes: Option<usize>,
    /// What all programs together hold on the GPU. The driver tells this in containers too.
    pub card_bytes: Option<usize>,
    /// The part of the process's resident bytes that is program code and other mapped files. The ledger has none of it.
    pub file_bytes: Option<usize>,
}

impl MemoryReport {
    /// What the operating system or the driver counts for the whole process on this device.
    pub fn measured_bytes(&self) -> Option<usize> {
        if self.device == Device::Cpu { self.process.map(|process| process.resident_bytes) } else { self.driver_bytes }
    }

    /// The measured bytes less the ledger's: program code, results and whatever else the process holds. It is negative
    /// while claimed memory is still untouched.
    pub fn other_bytes(&self) -> Option<i64> {
        self.measured_bytes().map(|measured| measured as i64 - self.total_bytes as i64)
    }

    /// The rows of the printed table, each as a label and a formatted figure.
    pub fn rows(&self) -> Vec<(String, String)> {
        let label = |entry: &Entry| format!("{} {}", entry.owner.escape_debug(), entry.purpose.name());
        let mut rows: Vec<_> =
            self.entries.iter().map(|entry| (label(entry), Bytes(entry.bytes).to_string())).collect();
        let mut add = |label: &str, bytes: Option<usize>| {
            rows.extend(bytes.map(|bytes| (label.to_owned(), Bytes(bytes).to_string())))
        };
        add("lowtide total", Some(self.total_bytes));
        add("limit", self.limit_bytes);
        if let Some(other) = self.other_bytes() {
            let label = if other < 0 { "less: claimed, not yet in use" } else { "rest of the process" };
            add(label, Some(other.unsigned_abs() as usize));
            let files = self.file_bytes.filter(|&files| self.device == Device::Cpu && files as i64 <= other);
            add("  of which code and mapped files", files);
        }
        add("process on the GPU (driver)", self.driver_bytes);
        if self.driver_bytes.is_none() {
            add("whole GPU (the driver hides this process)", self.card_bytes);
        }
        for entry in &self.host_entries {
            add(&format!("{} on the host", label(entry)), Some(entry.bytes));
        }
        add("process resident (OS)", self.process.map(|process| process.resident_bytes));
        add("process peak resident (OS)", self.process.map(|process| process.peak_resident_bytes));
        rows
    }
}

impl fmt::Display for MemoryReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.rows();
        let width = rows.iter().map(|(label, _)| label.chars().count()).max().unwrap_or(0);
        write!(f, "memory on {}", self.device)?;
        rows.iter().try_for_each(|(label, bytes)| write!(f, "\n  {label:<width$}  {bytes:>11}"))
    }
}
