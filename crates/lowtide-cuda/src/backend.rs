//! An open GPU.

use std::path::PathBuf;
use std::sync::Arc;

use lowtide_compile::{Backend, Lane, Memory, Precision, Target};
use lowtide_error::Result;
use lowtide_memory::{Ledger, Purpose};

use crate::card::Card;
use crate::compiler::Compiler;
use crate::context::Context;
use crate::device::Device;
use crate::driver::{Driver, Handle};
use crate::lane::CudaLane;
use crate::memory::Allocation;
use crate::modules::Modules;
use crate::nvml::Nvml;
use crate::owned::Owned;
use crate::target::{ContextCost, CudaTarget};
use crate::tenancy::{Tenancy, Terms};
use crate::video::VideoDevice;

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
    modules: Arc<Modules>,
    /// For reading and writing allocations.
    stream: Arc<Owned>,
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
        let (card, name) = (device.card()?, device.name()?);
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
        let compiler = Compiler::new(card.architecture, version / 1000, options.nvrtc_folders);
        Ok(Self {
            name: format!("CUDA ({name}, sm_{})", card.architecture),
            card,
            context_cost,
            modules: Arc::new(Modules::new(&context, card, compiler)),
            stream: Arc::new(Owned::stream(&context)?),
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
        self.stream.context.device.id as usize
    }

    /// A decoder charges `ledger` for any surfaces that the driver wants beyond those that were foreseen.
    pub fn video(&self, ledger: &Ledger) -> VideoDevice {
        let (modules, stream) = (Arc::clone(&self.modules), Arc::clone(&self.stream));
        VideoDevice { modules, stream, page_bytes: self.card.page_bytes, ledger: ledger.clone() }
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
        Ok(Box::new(Allocation::new(&self.stream, bytes)?))
    }

    fn open_lane(&self) -> Result<Box<dyn Lane>> {
        Ok(Box::new(CudaLane::new(&self.stream.context, self.card, &self.modules)?))
    }

    fn reported_bytes(&self) -> Option<usize> {
        let nvml = Nvml::start()?;
        let processes = nvml.gpu_at(&self.stream.context.device.bus_id().ok()?)?.processes()?;
        processes.iter().find(|process| process.id == std::process::id())?.bytes
    }

    fn card_bytes(&self) -> Option<usize> {
        Nvml::start()?.gpu_at(&self.stream.context.device.bus_id().ok()?)?.used_bytes()
    }
}
