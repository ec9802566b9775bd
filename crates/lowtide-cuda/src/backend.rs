//! An open GPU.

use std::path::PathBuf;
use std::sync::Arc;

use lowtide_compile::{Backend, Lane, Memory, Precision, Target};
use lowtide_ir::Result;

use crate::card::Card;
use crate::compiler::Compiler;
use crate::context::{Context, Device, Owned};
use crate::driver::{self, Driver, Handle};
use crate::lane::CudaLane;
use crate::memory::Allocation;
use crate::modules::Modules;
use crate::nvml::Nvml;
use crate::target::{ContextCost, CudaTarget};
use crate::video::VideoDevice;

#[derive(Clone, Debug, Default)]
pub struct CudaOptions {
    /// Which GPU, as CUDA numbers them. An adopted context has its own.
    pub ordinal: usize,
    /// The caller's `CUcontext`, to use in place of the primary one. It must outlive the back end and all that came
    /// from it.
    pub context: Option<usize>,
    /// Leaves the stack limit of a context that lowtide creates at the driver's default, which takes 1 KiB for each
    /// thread that the GPU can hold. Only code with recursion or indirect calls on the GPU needs it.
    pub keep_stack_limit: bool,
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
}

impl CudaBackend {
    /// Needs a driver. NVRTC is looked for only when a kernel is missing from the cache.
    pub fn open(options: CudaOptions) -> Result<Self> {
        let driver = Driver::get()?;
        let version = driver.version()?;
        let adopted = options.context.map(|handle| Context::borrowed(driver, Handle(handle))).transpose()?;
        let device =
            adopted.as_ref().map_or_else(|| Device::new(driver, options.ordinal), |context| Ok(context.device))?;
        let card = device.card()?;
        let context = Arc::new(adopted.map_or_else(|| Context::primary(device), Ok)?);
        let context_cost = match (context.is_new, options.keep_stack_limit) {
            (false, _) => ContextCost::Shared,
            (true, true) => ContextCost::WithStacks,
            (true, false) => {
                // SAFETY: a context is current. The driver raises the limit again for any kernel that declares a need.
                unsafe { context.enter()?.set_limit(driver::LIMIT_STACK_SIZE, 0) }?;
                ContextCost::Bare
            }
        };
        let compiler = Compiler::new(card.architecture, version / 1000, options.nvrtc_folders);
        Ok(Self {
            name: format!("CUDA ({}, sm_{})", device.name()?, card.architecture),
            card,
            context_cost,
            modules: Arc::new(Modules::new(&context, card, compiler)),
            stream: Arc::new(Owned::stream(&context)?),
        })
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

    pub fn ordinal(&self) -> usize {
        self.stream.context.device.id as usize
    }

    pub fn video(&self) -> VideoDevice {
        let (modules, stream) = (Arc::clone(&self.modules), Arc::clone(&self.stream));
        VideoDevice { modules, stream, page_bytes: self.card.page_bytes }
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
        let processes = nvml.gpu_at(&self.stream.context.device.bus_id().ok()?)?.processes();
        processes.iter().find(|process| process.id == std::process::id())?.bytes
    }

    fn card_bytes(&self) -> Option<usize> {
        Nvml::start()?.gpu_at(&self.stream.context.device.bus_id().ok()?)?.used_bytes()
    }
}
