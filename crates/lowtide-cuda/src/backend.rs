//! An open GPU.

use std::path::PathBuf;
use std::sync::Arc;

use lowtide_compile::{Backend, Lane, Memory, Precision, Target};
use lowtide_error::Result;
use lowtide_memory::{Ledger, Purpose};
use lowtide_nvidia::driver::{Driver, Handle};
use lowtide_nvidia::{Allocation, Context, Device, Nvml, OpenDevice};

use crate::card::Card;
use crate::lane::CudaLane;
use crate::memory::AllocatedMemory;
use crate::target::{ContextCost, CudaTarget};
use crate::tenancy::{Tenancy, Terms};

/// The ledger's name for a context that a runtime holds without having created it.
const INHERITED: &str = "inherited context";

#[derive(Clone, Debug, Default)]
pub struct CudaOptions {
    /// Which GPU, as CUDA numbers them. An adopted context has its own.
    pub ordinal: usize,
    /// The caller's `CUcontext`, to use in place of the primary one. It must outlive the back end and all that came
    /// from it.
    pub context: Option<usize>,
    /// Lowers the stack limit of a context that lowtide creates to zero while the back end lives, which saves 1 KiB for
    /// each thread that the GPU can hold. Other code's kernels with recursion or indirect calls then crash.
    pub lowers_stack_limit: bool,
    /// Whether the primary context is part of [`Target::device_bytes`]. By default it is if it has to be created.
    pub pays_for_context: Option<bool>,
    /// Searched for NVRTC before anywhere else.
    pub nvrtc_folders: Vec<PathBuf>,
}

pub struct CudaBackend {
    name: String,
    card: Card,
    context_cost: ContextCost,
    device: OpenDevice,
    /// It comes last, so that it ends when the fields above have let go of the context.
    _tenancy: Option<Tenancy>,
}

impl CudaBackend {
    /// Needs a driver. NVRTC is looked for only when a kernel is missing from the cache.
    pub fn open(options: CudaOptions) -> Result<Self> {
        Self::open_in(&Ledger::default(), options, |_| Ok(()))
    }

    /// `admit` charges what the device will hold, or refuses it, before there is a context. Should the back end inherit
    /// the context from another, `ledger` lists it outside its limit.
    pub fn open_in(
        ledger: &Ledger,
        options: CudaOptions,
        admit: impl FnOnce(&dyn Target) -> Result<()>,
    ) -> Result<Self> {
        let driver = Driver::get()?;
        let version = driver.version()?;
        let adopted = options.context.map(|handle| Context::borrowed(driver, Handle(handle))).transpose()?;
        let device =
            adopted.as_ref().map_or_else(|| Device::new(driver, options.ordinal), |context| Ok(context.device))?;
        let (properties, name) = (device.properties()?, device.name()?);
        let card = Card::from(properties);
        let admit = |context| admit(&CudaTarget { card, precision: card.precision(None)?, context });
        let (tenancy, context, context_cost) = match adopted {
            Some(context) => admit(ContextCost::Shared).map(|()| (None, context, ContextCost::Shared))?,
            None => {
                let inherited = ledger.open_outside_limit(&INHERITED.into(), Purpose::Device);
                let terms =
                    Terms { lowers_stack_limit: options.lowers_stack_limit, pays: options.pays_for_context, inherited };
                let (tenancy, context, cost) = Tenancy::begin(device, card, terms, admit)?;
                (Some(tenancy), context, cost)
            }
        };
        Ok(Self {
            name: format!("CUDA ({name}, sm_{})", card.architecture),
            card,
            context_cost,
            device: OpenDevice::new(&context, properties, version, options.nvrtc_folders)?,
            _tenancy: tenancy,
        })
    }

    pub fn pays_for_context(&self) -> bool {
        self.context_cost != ContextCost::Shared
    }

    /// For tests: chooses kernels as if the card were from before sm_90.
    pub fn without_hopper_kernels(mut self) -> Self {
        self.card.architecture = self.card.architecture.min(89);
        self
    }

    /// For tests: chooses kernels as if the card were this small, so that small tensors meet what large ones would.
    pub fn with_multiprocessors(mut self, count: usize) -> Self {
        self.card.multiprocessors = count;
        self
    }

    /// For tests: chooses kernels as if the driver allowed only clusters of so many blocks.
    pub fn with_cluster_blocks(mut self, count: usize) -> Self {
        self.card.cluster_blocks = count;
        self
    }

    pub fn ordinal(&self) -> usize {
        self.device.stream.context.device.id as usize
    }

    /// The context and its kernels, for video feeds to share.
    pub fn device(&self) -> &OpenDevice {
        &self.device
    }
}

impl Backend for CudaBackend {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn target(&self, precision: Option<Precision>) -> Result<Arc<dyn Target>> {
        Ok(Arc::new(CudaTarget {
            card: self.card,
            precision: self.card.precision(precision)?,
            context: self.context_cost,
        }))
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(AllocatedMemory(Allocation::new(&self.device.stream, bytes)?)))
    }

    fn open_lane(&self) -> Result<Box<dyn Lane>> {
        Ok(Box::new(CudaLane::new(&self.device.stream.context, self.card, &self.device.modules)?))
    }

    fn reported_bytes(&self) -> Option<usize> {
        let nvml = Nvml::start()?;
        let processes = nvml.gpu_at(&self.device.stream.context.device.bus_id().ok()?)?.processes()?;
        processes.iter().find(|process| process.id == std::process::id())?.bytes
    }

    fn card_bytes(&self) -> Option<usize> {
        Nvml::start()?.gpu_at(&self.device.stream.context.device.bus_id().ok()?)?.used_bytes()
    }
}
