//! GPU memory, as `nvidia-smi` counts it.

use lowtide_error::{Result, error};
use lowtide_nvidia::Nvml;

pub struct GpuGauge {
    nvml: Nvml,
    /// The one card to look at. Otherwise they are all added up.
    bus_id: Option<String>,
}

/// A figure is `None` where NVML failed to give it. It is never taken for zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuReading {
    /// What the processes in question hold. It is 0 if the driver lists none of them.
    pub own_bytes: Option<usize>,
    /// The driver lists one of them, with or without a figure.
    pub is_listed: bool,
    /// What all programs hold.
    pub card_bytes: Option<usize>,
}

/// Whose GPU memory a figure is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuScope {
    /// There is no NVIDIA driver.
    Unavailable,
    Unused,
    Process,
    /// Every program's, because the driver hides which part is this one's.
    WholeCard,
    /// The program may be using a GPU, but the driver gives no figure at all.
    Unreadable,
}

impl GpuScope {
    /// Its name in JSON.
    pub fn key(self) -> &'static str {
        ["unavailable", "unused", "process", "whole_card", "unreadable"][self as usize]
    }

    /// What to tell the user about the figure, if anything.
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
    /// For every GPU. `None` without a driver.
    pub fn open() -> Option<Self> {
        Some(Self { nvml: Nvml::start()?, bus_id: None })
    }

    /// For the GPU that CUDA knows by this number.
    pub fn open_one(ordinal: usize) -> Result<Self> {
        let bus_id = Some(lowtide_nvidia::bus_id(ordinal)?);
        let missing =
            || error!(Device, "cannot measure GPU memory without NVML. Install the driver's libnvidia-ml.so.1");
        Ok(Self { nvml: Nvml::start().ok_or_else(missing)?, bus_id })
    }

    pub fn read(&self, is_own: impl Fn(u32) -> bool) -> GpuReading {
        let gpus = match &self.bus_id {
            Some(bus_id) => self.nvml.gpu_at(bus_id).map(|gpu| vec![gpu]),
            None => self.nvml.gpus(),
        };
        let Some(gpus) = gpus.filter(|gpus| !gpus.is_empty()) else { return GpuReading::default() };
        let lists: Vec<_> = gpus.iter().map(|gpu| gpu.processes()).collect();
        let own: Vec<_> = lists.iter().flatten().flatten().filter(|process| is_own(process.id)).collect();
        // A card that refuses its list leaves open whether they are there, unless they were found on another.
        let is_known = !own.is_empty() || lists.iter().all(Option::is_some);
        GpuReading {
            own_bytes: own.iter().map(|process| process.bytes).sum::<Option<usize>>().filter(|_| is_known),
            is_listed: !own.is_empty(),
            card_bytes: gpus.iter().map(|gpu| gpu.used_bytes()).sum(),
        }
    }
}
