//! A reference to a CUDA context, and the rules for using one that other code in the process uses too.
//!
//! lowtide normally uses the GPU's primary context, as the CUDA runtime and so the frameworks do. It never leaves a
//! context current on a thread: every use is inside [`Context::enter`], whose guard restores what was there before.
//! Everything that lives in a context holds an `Arc<Context>`, so the context is released after its last object.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use lowtide_error::{Result, bail, ensure};
use lowtide_os::lock;

use crate::device::Device;
use crate::driver::{self, Capture, Driver, Handle, Relaxed};

/// The primary contexts that lowtide has retained. An entry is removed only after the driver has been told of the
/// release, so that a thread which retains the context again in between still knows who created it.
static RETAINED: Mutex<Vec<Retained>> = Mutex::new(Vec::new());

struct Retained {
    device: c_int,
    context: Weak<Context>,
    is_ours: bool,
}

/// A CUDA context that is alive for as long as this value is.
pub struct Context {
    /// The GPU that the context is on.
    pub device: Device,
    handle: Handle,
    /// Whether this is the device's primary context, which lowtide has retained and releases on drop.
    pub is_primary: bool,
    /// Whether lowtide caused the context to be created, and has retained it ever since.
    pub is_ours: bool,
    /// How many calls of [`Context::await_queued_work`] have begun, and the number of the latest that has ended.
    waits_begun: AtomicU64,
    waits_ended: AtomicU64,
    /// The address and the buffer id of each allocation that the driver failed to free.
    unfreed: Mutex<Vec<(usize, Option<usize>)>>,
}

impl Context {
    fn new(device: Device, handle: Handle, is_primary: bool, is_ours: bool) -> Self {
        let (waits_begun, waits_ended, unfreed) = Default::default();
        Self { device, handle, is_primary, is_ours, waits_begun, waits_ended, unfreed }
    }

    /// Retains the device's primary context, creating it if nobody has. The driver counts its users.
    pub fn primary(device: Device) -> Result<Arc<Self>> {
        // This comes before the lock because it fails in a forked child, where another thread may have left the lock
        // taken.
        let _relaxed = device.driver.relax_capture_mode()?;
        let mut retained = lock(&RETAINED);
        let entry = retained.iter().find(|entry| entry.device == device.id);
        if let Some(context) = entry.and_then(|entry| entry.context.upgrade()) {
            return Ok(context);
        }
        // An entry without a context belongs to a thread that is waiting for the lock in order to release it.
        let is_ours = entry.is_some_and(|entry| entry.is_ours) || !device.has_primary_context()?;
        let mut handle = Handle::NULL;
        // SAFETY: the call only writes `handle`, and `Drop` makes the matching release.
        unsafe { device.driver.retain_primary(&mut handle, device.id) }?;
        let context = Arc::new(Self::new(device, handle, true, is_ours));
        retained.retain(|entry| entry.device != device.id);
        retained.push(Retained { device: device.id, context: Arc::downgrade(&context), is_ours });
        Ok(context)
    }

    /// Refers to a context that other code owns. That code must keep it alive for as long as lowtide uses it.
    pub fn borrowed(driver: &'static Driver, handle: Handle) -> Result<Arc<Self>> {
        ensure!(handle != Handle::NULL, Input, "the CUDA context to adopt is null");
        let (mut context, mut id) = (Self::new(Device { driver, id: 0 }, handle, false, false), 0);
        // SAFETY: `enter` has made the context current, and the call only writes `id`.
        context.enter().and_then(|current| unsafe { current.context_device(&mut id) })?;
        context.device.id = id;
        Ok(Arc::new(context))
    }

    /// Makes this the thread's current context, in the relaxed capture mode, until the guard is dropped.
    pub fn enter(&self) -> Result<Current<'_>> {
        let driver = self.device.driver;
        let relaxed = driver.relax_capture_mode()?;
        // SAFETY: `self` has retained the context, or else its owner has promised to keep it alive.
        unsafe { driver.push_context(self.handle) }?;
        Ok(Current { driver, _relaxed: relaxed })
    }

    /// Frees an allocation from `cuMemAlloc`. If the driver fails, [`Context::free_leftovers`] tries again later.
    ///
    /// # Safety
    /// `address` must be the start of an allocation in this context that is never used again.
    pub unsafe fn free(&self, address: usize) {
        let (_current, driver) = (self.enter(), self.device.driver);
        let id = driver.buffer_id(address);
        // SAFETY: this function's caller guarantees that the allocation is live and will not be used again.
        if unsafe { driver.free(address) }.is_err() && !driver.is_inherited() {
            lock(&self.unfreed).push((address, id));
        }
    }

    /// Tries again to free what the driver failed to free. Call it before each allocation.
    ///
    /// That memory has already left the ledger, so allocating more while it is still there would break the limit.
    pub fn free_leftovers(&self, current: &Current) -> Result<()> {
        let mut unfreed = lock(&self.unfreed);
        while let Some(&(address, id)) = unfreed.last() {
            // A call that reports an earlier failure may still have freed it, and the address may now be a neighbour's.
            if current.buffer_id(address) == id {
                // SAFETY: the driver never reuses a buffer id, so this is the allocation that `free` was given.
                unsafe { current.free(address) }.map_err(|error| error.at("freeing GPU memory"))?;
            }
            unfreed.pop();
        }
        Ok(())
    }

    /// Gives a mark that stands for all the work that anyone has queued in the context so far. This makes no driver
    /// call: the mark is the number of the next wait.
    pub fn mark_queued_work(&self) -> u64 {
        self.waits_begun.load(Ordering::SeqCst) + 1
    }

    /// Waits for the work that `mark` stands for. One wait serves all the marks that were taken before it began.
    ///
    /// It waits by allocating and freeing one byte, because `cuMemFree` waits for all the context's work and leaves
    /// stream captures alone. `cuCtxSynchronize` and `cuCtxRecordEvent` would invalidate every capture in the context,
    /// whatever the thread's mode, and there is no way to ask whether one is in progress.
    pub fn await_queued_work(&self, mark: u64) -> Result<()> {
        if self.waits_ended.load(Ordering::SeqCst) >= mark {
            return Ok(());
        }
        let (current, mut address) = (self.enter()?, 0);
        let number = self.waits_begun.fetch_add(1, Ordering::SeqCst) + 1;
        // SAFETY: the context is current, and nothing else knows the address.
        unsafe {
            current.allocate(&mut address, 1)?;
            self.free(address);
        }
        self.free_leftovers(&current)?;
        self.waits_ended.fetch_max(number, Ordering::SeqCst);
        Ok(())
    }

    /// Tells whether lowtide may order its work after a caller's stream by using that stream.
    ///
    /// If it gives `false`, using the stream would have invalidated a capture, and this has already waited for the
    /// stream's work in another way. It fails if the stream itself is being captured.
    pub fn can_follow(&self, current: &Current, stream: Handle) -> Result<bool> {
        match current.capture_of(stream) {
            Capture::None => Ok(true),
            // Any use of the default stream would invalidate that capture.
            Capture::OfBlockingStream => self.await_queued_work(self.mark_queued_work()).map(|()| false),
            Capture::OfThisStream => bail!(
                Input,
                "a tensor's stream is being captured into a CUDA graph, which cannot hold lowtide's work. Call lowtide \
                 before or after the capture"
            ),
        }
    }

    /// The bytes of stack that each GPU thread has.
    pub fn stack_limit(&self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: `enter` has made the context current, and the call only writes `bytes`.
        unsafe { self.enter()?.limit(&mut bytes, driver::LIMIT_STACK_SIZE) }.map(|()| bytes)
    }

    /// Sets the bytes of stack for each GPU thread. The driver resizes the memory for all stacks at once.
    pub fn set_stack_limit(&self, bytes: usize) -> Result<()> {
        // SAFETY: a context is current, and the driver waits for the kernels that use the present stacks.
        unsafe { self.enter()?.set_limit(driver::LIMIT_STACK_SIZE, bytes) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let Device { driver, id } = self.device;
        if driver.is_inherited() {
            return;
        }
        if !lock(&self.unfreed).is_empty() {
            // This is the last chance to free them. Whatever fails again is freed when the context is destroyed.
            self.enter().and_then(|current| self.free_leftovers(&current)).ok();
        }
        if self.is_primary {
            let _relaxed = driver.relax_capture_mode();
            let mut retained = lock(&RETAINED);
            // SAFETY: this pairs with the retain in `primary`. Every object in the context owned an `Arc` of `self`, so
            // none is left.
            let _ = unsafe { driver.release_primary(id) };
            retained.retain(|entry| entry.device != id || entry.context.strong_count() > 0);
        }
    }
}

/// A guard that gives access to the driver while a context is current. Dropping it restores the thread's earlier
/// context and capture mode.
pub struct Current<'a> {
    driver: &'a Driver,
    _relaxed: Relaxed<'a>,
}

impl std::ops::Deref for Current<'_> {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.driver
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        // SAFETY: this pairs with the push in `Context::enter`, on the same thread, since `Relaxed` is not `Send`.
        let _ = unsafe { self.driver.pop_context(&mut Handle::default()) };
    }
}
