//! GPU memory, as `nvidia-smi` counts it.

use lowtide_cuda::{Gpu, Nvml};
use lowtide_ir::{Result, error};

pub struct GpuGauge {
    nvml: Nvml,
    /// The one card to look at. Otherwise they are all added up.
    bus_id: Option<String>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct GpuReading {
    /// What the processes in question hold, if the driver gives a figure for any of them.
    pub own_bytes: Option<usize>,
    /// The driver lists one of them, but without a figure.
    pub is_withheld: bool,
    /// What all programs hold.
    pub card_bytes: usize,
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
}

impl GpuScope {
    /// Its name in JSON.
    pub fn key(self) -> &'static str {
        ["unavailable", "unused", "process", "whole_card"][self as usize]
    }

    /// What to tell the user about the figure, if anything.
    pub fn caveat(self) -> Option<&'static str> {
        (self == Self::WholeCard).then_some(
            "The driver hides this program's own GPU memory, as it does in many containers. The GPU figures are for the \
             whole card, so other programs move them too. In Docker, --pid=host shows each process.",
        )
    }
}

impl GpuGauge {
    /// For every GPU. `None` without a driver.
    pub fn open() -> Option<Self> {
        Some(Self { nvml: Nvml::start()?, bus_id: None })
    }

    /// For the GPU that CUDA knows by this number.
    pub fn open_one(ordinal: usize) -> Result<Self> {
        let bus_id = Some(lowtide_cuda::bus_id(ordinal)?);
        let missing =
            || error!(Device, "cannot measure GPU memory without NVML. Install the driver's libnvidia-ml.so.1");
        Ok(Self { nvml: Nvml::start().ok_or_else(missing)?, bus_id })
    }

    pub fn read(&self, is_own: impl Fn(u32) -> bool) -> GpuReading {
        let mut reading = GpuReading::default();
        let add = |gpu: Gpu| {
            reading.card_bytes += gpu.used_bytes().unwrap_or(0);
            for process in gpu.processes().into_iter().flatten().filter(|process| is_own(process.id)) {
                match process.bytes {
                    Some(bytes) => *reading.own_bytes.get_or_insert(0) += bytes,
                    None => reading.is_withheld = true,
                }
            }
        };
        match &self.bus_id {
            Some(bus_id) => self.nvml.gpu_at(bus_id).into_iter().for_each(add),
            None => self.nvml.gpus().into_iter().flatten().for_each(add),
        }
        reading
    }
}
