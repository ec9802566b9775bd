//! A device, a limit, and the models that share them.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use lowtide_compile::Backend;
use lowtide_cuda::{CudaBackend, CudaOptions};
use lowtide_ir::Result;
use lowtide_memory::{Charge, Ledger, ProcessMemory, Purpose, trim_heap};

use crate::footprint::{cpu_backend, device_bytes};
use crate::lanes::Lanes;
use crate::loaded::Loaded;
use crate::model::ModelState;
use crate::source::Source;
use crate::{Device, MemoryReport, Model, ModelOptions, RuntimeOptions, Tensor, guarded, lock, over_limit};

/// Runs models on one device, within one memory limit. Its models share its threads and arenas.
///
/// Clones are handles to the same runtime. It closes when [`Runtime::close`] is called, or when the last handle and the
/// last model are dropped.
#[derive(Clone)]
pub struct Runtime(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub device: Device,
    pub ledger: Ledger,
    pub lanes: Lanes,
    description: String,
    models: Mutex<Vec<ModelState>>,
    device_charge: Mutex<Charge>,
}

impl Runtime {
    pub fn new(options: &RuntimeOptions) -> Result<Self> {
        guarded(|| {
            options.check()?;
            let (backend, device) = open_backend(options)?;
            let (ledger, owner) = (Ledger::new(options.memory_limit), Arc::from("runtime"));
            let fixed = device_bytes(&*backend.target(None)?, options.concurrency);
            let refuse = |over| over_limit(format_args!("opening {device}"), &over);
            let device_charge = Mutex::new(ledger.charge(&owner, Purpose::Device, fixed).map_err(refuse)?);
            let description = backend.name();
            let lanes = Lanes::new(backend, options.concurrency, ledger.open(&owner, Purpose::Arena));
            Ok(Self(Arc::new(Shared { device, ledger, lanes, description, models: Mutex::default(), device_charge })))
        })
    }

    /// Opens a model file, whatever its format. From here on, what happens to the file changes no result.
    pub fn load(&self, path: impl AsRef<Path>, options: &ModelOptions) -> Result<Model> {
        guarded(|| {
            let target = self.0.lanes.hold_one()?.backend.target(options.precision)?;
            let source = Source::open(path.as_ref(), options)?;
            let (name, description, precision) =
                (source.name.clone(), source.program.description().clone(), target.precision());
            let state = Arc::new(Mutex::new(Some(Loaded::new(source, target, &self.0)?)));
            // Held, so that the runtime cannot close without seeing this model.
            let _held = self.0.lanes.hold_one()?;
            lock(&self.0.models).push(state.clone());
            Ok(Model { runtime: self.clone(), owns_runtime: false, state, name, description, precision })
        })
    }

    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Such as `CPU (AVX-512, 2 threads)`.
    pub fn device_description(&self) -> &str {
        &self.0.description
    }

    /// A contiguous copy of `tensor` on this runtime's device. Like a result, it is the caller's.
    pub fn copy_to_device(&self, tensor: &Tensor) -> Result<Tensor<'static>> {
        guarded(|| {
            let host = tensor.to_host()?;
            if self.device() == Device::Cpu {
                return Ok(host);
            }
            let mut memory = self.0.lanes.hold_one()?.backend.allocate(host.bytes().max(1))?;
            memory.write(0, host.as_bytes()?)?;
            Tensor::owning(memory.address(), host.dtype(), host.shape(), self.device(), Box::new(memory))
        })
    }

    /// Every byte by owner, beside what the operating system and the driver report.
    pub fn memory(&self) -> MemoryReport {
        let entries = self.0.ledger.entries();
        MemoryReport {
            device: self.device(),
            total_bytes: entries.iter().map(|entry| entry.bytes).sum(),
            entries,
            peak_bytes: self.0.ledger.peak(),
            limit_bytes: self.0.ledger.limit(),
            process: ProcessMemory::read(),
            driver_bytes: self.0.lanes.backend().and_then(|backend| backend.reported_bytes()),
        }
    }

    /// Gives back the arenas and plans. Models keep their weights, and plan again when they are next called.
    pub fn trim(&self) -> Result<()> {
        guarded(|| {
            let mut all = self.0.lanes.hold_all()?;
            lock(&self.0.models).iter().for_each(|model| lock(model).iter_mut().for_each(Loaded::trim));
            all.iter_mut().try_for_each(|held| held.shrink_arena(0))?;
            trim_heap();
            Ok(())
        })
    }

    /// Waits for calls in progress, closes every model, joins the threads and lets go of the device. Results stay valid.
    /// Closing twice does nothing.
    pub fn close(&self) {
        self.0.close();
    }

    pub fn is_closed(&self) -> bool {
        self.0.lanes.backend().is_none()
    }

    pub(crate) fn unload(&self, model: &ModelState) {
        let Ok(mut all) = self.0.lanes.hold_all() else { return };
        *lock(model) = None;
        let mut models = lock(&self.0.models);
        models.retain(|other| !Arc::ptr_eq(other, model));
        let needed = models.iter().filter_map(|model| lock(model).as_ref().map(Loaded::largest_arena)).max();
        for held in &mut all {
            // An arena that cannot shrink stays as it is, and stays on the books.
            held.shrink_arena(needed.unwrap_or(0)).ok();
        }
        trim_heap();
    }
}

impl Shared {
    fn close(&self) {
        let Ok(all) = self.lanes.hold_all() else { return };
        for model in std::mem::take(&mut *lock(&self.models)) {
            *lock(&model) = None;
        }
        self.lanes.close(all);
        lock(&self.device_charge).shrink(0);
        trim_heap();
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.close();
    }
}

fn open_backend(options: &RuntimeOptions) -> Result<(Arc<dyn Backend>, Device)> {
    let Device::Cuda(ordinal) = options.device else { return Ok((Arc::new(cpu_backend(options)?), Device::Cpu)) };
    let backend = CudaBackend::open(CudaOptions {
        ordinal,
        context: options.cuda_context,
        keep_stack_limit: options.keep_cuda_stack_limit,
        nvrtc_folders: options.nvrtc_folders.clone(),
    })?;
    // An adopted context decides the device.
    let device = Device::Cuda(backend.ordinal());
    Ok((Arc::new(backend), device))
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Runtime({})", self.0.description)
    }
}
