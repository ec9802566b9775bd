//! Opens a GPU, and implements [`Backend`] for it.
//!
//! The order of opening matters to the memory limit: the card is queried first, then the cost of its context is
//! charged, and only then is the context created.

use std::path::PathBuf;
use std::sync::Arc;

use lowtide_compile::{Backend, Lane, Memory, Precision, Target};
use lowtide_error::Result;
use lowtide_memory::{Ledger, Purpose};
use lowtide_nvidia::driver::{Driver, Handle};
use lowtide_nvidia::{Allocation, Context, Device, Nvml, OpenDevice};

use crate::card::Card;
use crate::lane::CudaLane;
use crate::target::{ContextCost, CudaTarget};
use crate::tenancy::{Tenancy, Terms};

/// The ledger's name for a context that a runtime holds without having created it.
const INHERITED: &str = "inherited context";

/// Which GPU and context to use, and how.
#[derive(Clone, Debug, Default)]
pub struct CudaOptions {
    /// The GPU's number, as CUDA counts them. It is ignored if a context is adopted.
    pub ordinal: usize,
    /// The caller's `CUcontext`, to adopt in place of the primary one. It must outlive the back end and everything that
    /// came from it.
    pub context: Option<usize>,
    /// If lowtide creates the context, sets its stack limit to zero for as long as the back end lives. That saves 1 KiB
    /// for each thread that the GPU can hold, but crashes other code's kernels if they recurse or call indirectly.
    pub lowers_stack_limit: bool,
    /// Whether the primary context counts in [`Target::device_bytes`]. With `None`, it counts if it has to be created.
    pub pays_for_context: Option<bool>,
    /// Folders to search for NVRTC before the usual places.
    pub nvrtc_folders: Vec<PathBuf>,
}

/// An open GPU.
pub struct CudaBackend {
    name: String,
    card: Card,
    context_cost: ContextCost,
    device: OpenDevice,
    /// It is declared last so that it is dropped after the fields above have released the context.
    _tenancy: Option<Tenancy>,
}

impl CudaBackend {
    /// Opens a GPU with no memory limit. This needs a driver, but NVRTC is needed only once a kernel is missing from
    /// the cache.
    pub fn open(options: CudaOptions) -> Result<Self> {
        Self::open_in(&Ledger::default(), options, |_| Ok(()))
    }

    /// Opens a GPU under a limit. `charge_device` is called before any context is created, and should charge the
    /// target's [`Target::device_bytes`] or fail.
    ///
    /// If this back end later inherits the context from one that closes, `ledger` lists it outside its limit.
    pub fn open_in(
        ledger: &Ledger,
        options: CudaOptions,
        charge_device: impl FnOnce(&dyn Target) -> Result<()>,
    ) -> Result<Self> {
        let driver = Driver::get()?;
        let version = driver.version()?;
        let adopted = options.context.map(|handle| Context::borrowed(driver, Handle(handle))).transpose()?;
        let device =
            adopted.as_ref().map_or_else(|| Device::new(driver, options.ordinal), |context| Ok(context.device))?;
        let (properties, name) = (device.properties()?, device.name()?);
        let card = Card::from(properties);
        let charge_device = |context| charge_device(&CudaTarget { card, precision: card.precision(None)?, context });
        let (tenancy, context, context_cost) = match adopted {
            Some(context) => charge_device(ContextCost::Shared).map(|()| (None, context, ContextCost::Shared))?,
            None => {
                let inherited = ledger.open_outside_limit(&INHERITED.into(), Purpose::Device);
                let terms =
                    Terms { lowers_stack_limit: options.lowers_stack_limit, pays: options.pays_for_context, inherited };
                let (tenancy, context, cost) = Tenancy::begin(device, card, terms, charge_device)?;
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

    /// Whether the context counts against this back end's limit.
    pub fn pays_for_context(&self) -> bool {
        self.context_cost != ContextCost::Shared
    }

    /// For tests: chooses kernels as if the card were older than sm_90.
    pub fn without_hopper_kernels(mut self) -> Self {
        self.card.architecture = self.card.architecture.min(89);
        self
    }

    /// For tests: chooses kernels as if the card had `count` multiprocessors. With few, small tensors get the large
    /// tiles that only large tensors otherwise would.
    pub fn with_multiprocessors(mut self, count: usize) -> Self {
        self.card.multiprocessors = count;
        self
    }

    /// For tests: chooses kernels as if the driver allowed at most `count` blocks in a cluster.
    pub fn with_cluster_blocks(mut self, count: usize) -> Self {
        self.card.cluster_blocks = count;
        self
    }

    /// The GPU's number, as CUDA counts them.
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
        Ok(Box::new(Allocation::new(&self.device.stream, bytes)?))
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
