//! A share in a CUDA context, and the rules for using one that other code uses too.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use lowtide_error::{Result, bail, ensure};
use lowtide_os::lock;

use crate::device::Device;
use crate::driver::{self, Capture, Driver, Handle, Relaxed};

/// The primary contexts that lowtide has retained. An entry goes only once the driver has been told of the release.
static RETAINED: Mutex<Vec<Retained>> = Mutex::new(Vec::new());

struct Retained {
    device: c_int,
    context: Weak<Context>,
    is_ours: bool,
}

pub struct Context {
    pub device: Device,
    handle: Handle,
    /// It is the device's primary context, and this holds a share of it.
    pub is_primary: bool,
    /// lowtide created it, and has held it ever since.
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

    /// The device's primary context, which the CUDA runtime and so the frameworks use too. The driver counts its users.
    pub fn primary(device: Device) -> Result<Arc<Self>> {
        // This fails in a forked child, which may have inherited the lock shut.
        let _relaxed = device.driver.relax_capture_mode()?;
        let mut retained = lock(&RETAINED);
        let entry = retained.iter().find(|entry| entry.device == device.id);
        if let Some(context) = entry.and_then(|entry| entry.context.upgrade()) {
            return Ok(context);
        }
        // An entry without a context belongs to a thread that is waiting for the lock in order to release it.
        let is_ours = entry.is_some_and(|entry| entry.is_ours) || !device.has_primary_context()?;
        let mut handle = Handle::NULL;
        // SAFETY: it only writes the result.
        unsafe { device.driver.retain_primary(&mut handle, device.id) }?;
        let context = Arc::new(Self::new(device, handle, true, is_ours));
        retained.retain(|entry| entry.device != device.id);
        retained.push(Retained { device: device.id, context: Arc::downgrade(&context), is_ours });
        Ok(context)
    }

    /// Someone else's context, which they keep alive.
    pub fn borrowed(driver: &'static Driver, handle: Handle) -> Result<Arc<Self>> {
        ensure!(handle != Handle::NULL, Input, "the CUDA context to adopt is null");
        let (mut context, mut id) = (Self::new(Device { driver, id: 0 }, handle, false, false), 0);
        // SAFETY: a context is current, and the call only writes the result.
        context.enter().and_then(|current| unsafe { current.context_device(&mut id) })?;
        context.device.id = id;
        Ok(Arc::new(context))
    }

    /// Makes it the thread's current context for a while, in which the thread spoils nobody's stream capture.
    pub fn enter(&self) -> Result<Current<'_>> {
        let driver = self.device.driver;
        let relaxed = driver.relax_capture_mode()?;
        // SAFETY: the context is alive while `self` is.
        unsafe { driver.push_context(self.handle) }?;
        Ok(Current { driver, _relaxed: relaxed })
    }

    /// Frees what `cuMemAlloc` gave. If the driver fails to, [`Context::free_leftovers`] tries again.
    ///
    /// # Safety
    /// `address` is an allocation of this context that is never used again.
    pub unsafe fn free(&self, address: usize) {
        let (_current, driver) = (self.enter(), self.device.driver);
        let id = driver.buffer_id(address);
        // SAFETY: the caller gives the allocation up.
        if unsafe { driver.free(address) }.is_err() && !driver.is_inherited() {
            lock(&self.unfreed).push((address, id));
        }
    }

    /// Comes before each allocation. Memory that could not be freed has left the ledger, so allocating more in its
    /// place would break the limit.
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

    /// Stands for all the work that anyone has queued in the context so far.
    pub fn mark_queued_work(&self) -> u64 {
        self.waits_begun.load(Ordering::SeqCst) + 1
    }

    /// Waits for that work. One wait serves all the marks that were taken before it began.
    ///
    /// `cuCtxSynchronize` and `cuCtxRecordEvent` invalidate every stream capture in the context, whatever the thread's
    /// mode, and nothing tells whether there is one. Freeing memory waits for the same work, and leaves captures alone.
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

    /// Whether work can be queued behind a caller's stream. If not, this has waited for the stream instead.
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
        // SAFETY: a context is current, and the call only writes the result.
        unsafe { self.enter()?.limit(&mut bytes, driver::LIMIT_STACK_SIZE) }.map(|()| bytes)
    }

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
            // This is the last chance. What fails again goes with the context.
            self.enter().and_then(|current| self.free_leftovers(&current)).ok();
        }
        if self.is_primary {
            let _relaxed = driver.relax_capture_mode();
            let mut retained = lock(&RETAINED);
            // SAFETY: this pairs with the retain, and all that lived in the context held a share of `self`.
            let _ = unsafe { driver.release_primary(id) };
            retained.retain(|entry| entry.device != id || entry.context.strong_count() > 0);
        }
    }
}

/// The driver, while a context is current. Dropping it restores the thread's earlier context and capture mode.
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
        // SAFETY: this pairs with the push, on the same thread.
        let _ = unsafe { self.driver.pop_context(&mut Handle::default()) };
    }
}
