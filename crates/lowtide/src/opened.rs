//! Opens the back end that a runtime's options name.

use std::any::Any;
use std::sync::Arc;

use lowtide_compile::Backend;
use lowtide_cuda::video::VideoDevice;
use lowtide_cuda::{CudaBackend, CudaOptions};
use lowtide_ir::Result;
use lowtide_memory::{Charge, Ledger, Purpose};

use crate::footprint::{cpu_backend, device_bytes};
use crate::{Device, RuntimeOptions, over_limit};

/// The ledger's name for what belongs to no model.
pub(crate) const RUNTIME: &str = "runtime";

pub(crate) struct Opened {
    pub backend: Arc<dyn Backend>,
    /// An adopted context decides this, whatever the options say.
    pub device: Device,
    charge: Charge,
    video: Option<VideoDevice>,
}

impl Opened {
    pub fn new(options: &RuntimeOptions, ledger: &Ledger) -> Result<Self> {
        let (device, backend): (_, Arc<dyn Backend>) = match options.device {
            Device::Cpu => (Device::Cpu, Arc::new(cpu_backend(options)?)),
            Device::Cuda(ordinal) => {
                let backend = CudaBackend::open(CudaOptions {
                    ordinal,
                    context: options.cuda_context,
                    keep_stack_limit: options.keep_cuda_stack_limit,
                    nvrtc_folders: options.nvrtc_folders.clone(),
                })?;
                (Device::Cuda(backend.ordinal()), Arc::new(backend))
            }
        };
        // Only the driver can tell whether a context is new and what it costs, so this one charge follows the fact.
        let fixed = device_bytes(&*backend.target(None)?, options.concurrency);
        let charge = ledger.charge(&RUNTIME.into(), Purpose::Device, fixed);
        let charge = charge.map_err(|over| over_limit(format_args!("opening {device}"), &over))?;
        Ok(Self { backend, device, charge, video: None })
    }

    /// `None` on the CPU. The first use pays for what all feeds share.
    pub fn video(&mut self) -> Result<Option<VideoDevice>> {
        if let (None, Some(gpu)) = (&self.video, (&*self.backend as &dyn Any).downcast_ref::<CudaBackend>()) {
            let charged = self.charge.resize(self.charge.bytes() + VideoDevice::SHARED_BYTES);
            charged.map_err(|over| over_limit("starting NVDEC", &over))?;
            self.video = Some(gpu.video());
        }
        Ok(self.video.clone())
    }
}
