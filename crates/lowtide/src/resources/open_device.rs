//! A runtime's device while it is open, together with the charge for what opening it took.

use std::sync::Arc;

use lowtide_compile::{Backend, Target};
use lowtide_cpu::{CpuBackend, CpuOptions};
use lowtide_error::Result;
use lowtide_memory::{Charge, Ledger, Purpose};

use super::cuda;
use super::ledgers::{RUNTIME, over_limit};
use super::sizes::device_bytes;
use crate::device::Device;
use crate::options::RuntimeOptions;

/// The fields drop in order, so the charge outlasts the memory that it stands for.
pub(crate) struct OpenDevice {
    /// What the feeds of a GPU share, once one has been opened.
    #[cfg(all(feature = "cuda", feature = "video"))]
    nvdec: Option<lowtide_video::Gpu>,
    pub backend: Arc<dyn Backend>,
    /// This can differ from the options' device, because an adopted CUDA context belongs to a GPU of its own.
    pub device: Device,
    /// Whether the GPU's context counts against the limit.
    pub pays_for_context: bool,
    _charge: Charge,
}

impl OpenDevice {
    /// A runtime pays for the GPU's context if it had to create it when it first opened. `pays_for_context` repeats that
    /// answer on each waking, so that a limit which was enough stays enough, whoever holds the context by then.
    pub fn new(options: &RuntimeOptions, ledger: &Ledger, pays_for_context: Option<bool>) -> Result<Self> {
        let mut charge = ledger.open(&RUNTIME.into(), Purpose::Device);
        let mut charge_for = |target: &dyn Target| {
            let charged = charge.resize(device_bytes(target, options.concurrency));
            charged.map_err(|over| over_limit(format_args!("opening {}", options.device), &over))
        };
        let (backend, device, pays_for_context): (Arc<dyn Backend>, _, _) = match options.device {
            Device::Cpu => {
                let backend = cpu_backend(options)?;
                charge_for(&*backend.target(None)?)?;
                (Arc::new(backend), Device::Cpu, false)
            }
            Device::Cuda(_) => cuda::open(options, ledger, pays_for_context, charge_for)?,
        };
        Ok(Self {
            #[cfg(all(feature = "cuda", feature = "video"))]
            nvdec: None,
            backend,
            device,
            pays_for_context,
            _charge: charge,
        })
    }

    /// The GPU's video decoder, or `None` on the CPU. The first use charges `ledger` for what all feeds share.
    #[cfg(all(feature = "cuda", feature = "video"))]
    pub fn nvdec(&mut self, ledger: &Ledger) -> Result<Option<lowtide_video::Gpu>> {
        let gpu = (&*self.backend as &dyn std::any::Any).downcast_ref::<lowtide_cuda::CudaBackend>();
        if let (None, Some(gpu)) = (&self.nvdec, gpu) {
            let charged = self._charge.resize(self._charge.bytes() + lowtide_video::Gpu::SHARED_BYTES);
            charged.map_err(|over| over_limit("starting NVDEC", &over))?;
            self.nvdec = Some(lowtide_video::Gpu::new(gpu.device(), ledger));
        }
        Ok(self.nvdec.clone())
    }
}

pub(crate) fn cpu_backend(options: &RuntimeOptions) -> Result<CpuBackend> {
    CpuBackend::new(CpuOptions { threads: options.threads_per_call(), isa: None })
}
