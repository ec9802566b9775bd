//! The public handle of a runtime: a device, a memory limit, and the models that share them.

use std::fmt;
use std::sync::Arc;

use lowtide_error::Result;
use lowtide_os::{ProcessMemory, fork};

use crate::device::Device;
use crate::engine::Engine;
use crate::guard::guarded;
use crate::idle::IdleTimer;
use crate::loaded::Host;
use crate::options::RuntimeOptions;
use crate::report::MemoryReport;
use crate::resources::lanes::{LaneGuard, Lanes};
use crate::resources::ledgers::Ledgers;
use crate::resources::open_device::OpenDevice;
use crate::tensor::Tensor;

/// Runs models on one device, within one memory limit. Its models share its threads and arenas.
///
/// Clones are handles to the same runtime. It closes when [`Runtime::close`] is called, or when the last handle and the
/// last model and feed are dropped.
#[derive(Clone)]
pub struct Runtime(Arc<Owner>);

/// What the handles share. It closes the engine when the last of them goes, although the idle timer still refers to it.
struct Owner {
    engine: Arc<Engine>,
    timer: Option<IdleTimer>,
    description: String,
}

impl Runtime {
    /// Opens the device that `options` name. It fails if the device is missing, or does not itself fit the limit.
    pub fn new(options: &RuntimeOptions) -> Result<Self> {
        guarded(|| {
            options.check()?;
            let ledgers = Ledgers::new(options.device, options.memory_limit);
            let opened = OpenDevice::new(options, &ledgers.device, None)?;
            let (device, description) = (opened.device, opened.backend.name());
            let lanes = Lanes::new(opened, options.clone(), ledgers.device.clone());
            let engine = Arc::new(Engine::new(device, ledgers, lanes));
            let runtime =
                Self(Arc::new(Owner { engine, timer: options.idle_timeout.map(IdleTimer::new), description }));
            runtime.acquire_lane()?;
            Ok(runtime)
        })
    }

    /// The device that the runtime's models run on.
    pub fn device(&self) -> Device {
        self.engine().device
    }

    /// Describes the device for people, as in `CPU (AVX-512, 2 threads)`.
    pub fn device_description(&self) -> &str {
        &self.0.description
    }

    /// Makes a contiguous copy of `tensor` on this runtime's device. Like a result, the copy belongs to the caller and
    /// does not count against the limit.
    pub fn copy_to_device(&self, tensor: &Tensor) -> Result<Tensor<'static>> {
        guarded(|| {
            let host = tensor.to_host()?;
            if self.device() == Device::Cpu {
                return Ok(host);
            }
            let mut memory = self.acquire_lane()?.backend()?.allocate(host.bytes().max(1))?;
            memory.write(0, host.as_bytes()?)?;
            let copy = Tensor::owning(memory.address(), host.dtype(), host.shape(), self.device(), Box::new(memory))?;
            Ok(copy.with_pixels(tensor.pixels()))
        })
    }

    /// Lists every byte by owner, beside what the operating system and the driver report.
    pub fn memory(&self) -> MemoryReport {
        let (_inside, Engine { ledgers: Ledgers { device: ledger, host, .. }, lanes, .. }) =
            (fork::enter(), self.engine());
        let host_entries = if self.device() == Device::Cpu { Vec::new() } else { host.entries() };
        let (entries, (process, file_bytes)) = (ledger.entries(), ProcessMemory::read_with_files().unzip());
        MemoryReport {
            device: self.device(),
            total_bytes: entries.iter().map(|entry| entry.bytes).sum(),
            entries,
            peak_bytes: ledger.peak(),
            limit_bytes: ledger.limit(),
            host_bytes: host_entries.iter().map(|entry| entry.bytes).sum(),
            host_entries,
            process,
            driver_bytes: lanes.reported_bytes(),
            card_bytes: lanes.card_bytes(),
            file_bytes,
        }
    }

    /// Gives back the arenas and plans. Models keep their weights, and plan again when they are next called.
    pub fn trim(&self) -> Result<()> {
        guarded(|| self.engine().trim())
    }

    /// Waits for calls in progress, closes every model and feed, joins the threads and lets go of the device. Results and
    /// frames stay valid. Closing twice does nothing.
    pub fn close(&self) {
        self.0.close();
    }

    /// Whether the runtime has been closed.
    pub fn is_closed(&self) -> bool {
        let _inside = fork::enter();
        self.engine().lanes.is_closed()
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.0.engine
    }
}

impl Host for Runtime {
    fn device(&self) -> Device {
        self.engine().device
    }

    fn ledgers(&self) -> &Ledgers {
        &self.engine().ledgers
    }

    fn lanes(&self) -> &Lanes {
        &self.engine().lanes
    }

    fn may_sleep(&self) -> bool {
        self.0.timer.is_some()
    }

    fn acquire_lane(&self) -> Result<LaneGuard<'_>> {
        let held = self.lanes().acquire_any()?;
        self.0.timer.iter().try_for_each(|timer| timer.watch(&self.0.engine)).map(|()| held)
    }

    fn evict_older_plans(&self) -> bool {
        self.engine().evict_older_plans()
    }

    fn evict_programs(&self, bytes: usize) -> bool {
        self.engine().program_bytes() >= bytes && self.engine().evict_programs(bytes)
    }

    fn empty_caches(&self) -> bool {
        self.engine().evict_older_plans() | self.engine().evict_programs(usize::MAX)
    }
}

impl Owner {
    fn close(&self) {
        #[cfg(feature = "video")]
        self.engine.feeds.close();
        self.engine.close();
        self.timer.iter().for_each(IdleTimer::stop);
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Runtime({})", self.0.description)
    }
}
