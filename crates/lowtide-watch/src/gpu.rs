//! Reads GPU memory through NVML, which counts it as `nvidia-smi` does.

use lowtide_error::{Result, error};
use lowtide_nvidia::Nvml;

/// A source of readings for one GPU, or for all of them together.
pub struct GpuGauge {
    nvml: Nvml,
    /// The PCI address of the one card to read. With `None`, all cards are added up.
    bus_id: Option<String>,
}

/// One reading of GPU memory. A figure that NVML failed to give is `None`, and is never taken for zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuReading {
    /// The bytes that the watched processes hold. It is 0 if the driver lists none of them.
    pub own_bytes: Option<usize>,
    /// Whether the driver lists any of the watched processes, with or without a figure.
    pub is_listed: bool,
    /// The bytes that all programs together hold on the card.
    pub card_bytes: Option<usize>,
}

/// Says whose memory a GPU figure counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuScope {
    /// There is no NVIDIA driver.
    Unavailable,
    /// The program does not use a GPU.
    Unused,
    /// The figure is the watched program's own.
    Process,
    /// The figure is for all programs, because the driver hides which part belongs to the watched one.
    WholeCard,
    /// The program may be using a GPU, but the driver gives no figure at all.
    Unreadable,
}

impl GpuScope {
    /// Returns its name in JSON.
    pub fn key(self) -> &'static str {
        ["unavailable", "unused", "process", "whole_card", "unreadable"][self as usize]
    }

    /// Returns the warning that must accompany a figure of this scope, if there is one.
    pub fn caveat(self) -> Option<&'static str> {
        match self {
            Self::WholeCard => Some(
                "The driver hides this program's own GPU memory, as it does in many containers. The GPU figures are for \
                 the whole card, so other programs move them too. In Docker, --pid=host shows each process.",
            ),
            Self::Unreadable => Some(
                "NVML refused to tell the GPU's memory, so the verdict leaves it out. It does so on a MIG slice without \
                 the monitoring capability. Check that `nvidia-smi` shows the memory.",
            ),
            _ => None,
        }
    }
}

impl GpuGauge {
    /// Opens a gauge for all GPUs together, or returns `None` if there is no driver.
    pub fn open() -> Option<Self> {
        Some(Self { nvml: Nvml::start()?, bus_id: None })
    }

    /// Opens a gauge for the GPU that has this CUDA device number.
    pub fn open_one(ordinal: usize) -> Result<Self> {
        let bus_id = Some(lowtide_nvidia::bus_id(ordinal)?);
        let missing =
            || error!(Device, "cannot measure GPU memory without NVML. Install the driver's libnvidia-ml.so.1");
        Ok(Self { nvml: Nvml::start().ok_or_else(missing)?, bus_id })
    }

    /// Takes a reading. `is_own` tells whether a process id belongs to the watched program.
    pub fn read(&self, is_own: impl Fn(u32) -> bool) -> GpuReading {
        let gpus = match &self.bus_id {
            Some(bus_id) => self.nvml.gpu_at(bus_id).map(|gpu| vec![gpu]),
            None => self.nvml.gpus(),
        };
        let Some(gpus) = gpus.filter(|gpus| !gpus.is_empty()) else { return GpuReading::default() };
        let lists: Vec<_> = gpus.iter().map(|gpu| gpu.processes()).collect();
        let own: Vec<_> = lists.iter().flatten().flatten().filter(|process| is_own(process.id)).collect();
        // If a card refuses to list its processes, ours may be on it. The figure is then unknown, unless they were
        // found on another card.
        let is_known = !own.is_empty() || lists.iter().all(Option::is_some);
        GpuReading {
            own_bytes: own.iter().map(|process| process.bytes).sum::<Option<usize>>().filter(|_| is_known),
            is_listed: !own.is_empty(),
            card_bytes: gpus.iter().map(|gpu| gpu.used_bytes()).sum(),
        }
    }
}
