//! Opens the back end that a runtime's options name.

use std::any::Any;
use std::sync::Arc;

use lowtide_compile::{Backend, Target};
use lowtide_cpu::{CpuBackend, CpuOptions};
use lowtide_cuda::{CudaBackend, CudaOptions};
use lowtide_error::Result;
use lowtide_memory::{Charge, Ledger, Purpose};
use lowtide_video::Gpu;

use crate::ledgers::over_limit;
use crate::sizes::device_bytes;
use crate::{Device, RuntimeOptions};

/// The ledger's name for what belongs to no model.
pub(crate) const RUNTIME: &str = "runtime";

/// The fields drop in order, so the charge outlasts what it stands for.
pub(crate) struct Opened {
    video: Option<Gpu>,
    pub backend: Arc<dyn Backend>,
    /// An adopted context decides this, whatever the options say.
    pub device: Device,
    /// The GPU's context counts against the limit.
    pub pays_for_context: bool,
    charge: Charge,
    ledger: Ledger,
}

impl Opened {
    /// A runtime pays for the GPU's context if it had to create it when it first opened. `pays_for_context` repeats that
    /// answer on each waking, so that a limit which was enough stays enough, whoever holds the context by then.
    pub fn new(options: &RuntimeOptions, ledger: &Ledger, pays_for_context: Option<bool>) -> Result<Self> {
        let mut charge = ledger.open(&RUNTIME.into(), Purpose::Device);
        let mut admit = |target: &dyn Target| {
            let charged = charge.resize(device_bytes(target, options.concurrency));
            charged.map_err(|over| over_limit(format_args!("opening {}", options.device), &over))
        };
        let (device, pays_for_context, backend): (_, _, Arc<dyn Backend>) = match options.device {
            Device::Cpu => {
                let backend = cpu_backend(options)?;
                admit(&*backend.target(None)?)?;
                (Device::Cpu, false, Arc::new(backend))
            }
            Device::Cuda(_) => {
                let backend =
                    CudaBackend::open_in(ledger, CudaOptions { pays_for_context, ..options.for_cuda() }, admit)?;
                (Device::Cuda(backend.ordinal()), backend.pays_for_context(), Arc::new(backend))
            }
        };
        Ok(Self { video: None, backend, device, pays_for_context, charge, ledger: ledger.clone() })
    }

    /// `None` on the CPU. The first use pays for what all feeds share.
    pub fn video(&mut self) -> Result<Option<Gpu>> {
        if let (None, Some(gpu)) = (&self.video, (&*self.backend as &dyn Any).downcast_ref::<CudaBackend>()) {
            let charged = self.charge.resize(self.charge.bytes() + Gpu::SHARED_BYTES);
            charged.map_err(|over| over_limit("starting NVDEC", &over))?;
            self.video = Some(Gpu::new(gpu.device(), &self.ledger));
        }
        Ok(self.video.clone())
    }
}

pub(crate) fn cpu_backend(options: &RuntimeOptions) -> Result<CpuBackend> {
    CpuBackend::new(CpuOptions { threads: options.threads_per_call(), isa: None })
}
