//! A share in a CUDA context, and the driver's objects that live in one.

use std::ffi::{CStr, c_int};
use std::marker::PhantomData;
use std::sync::Arc;

use lowtide_ir::{Result, ensure};

use crate::card::Card;
use crate::driver::{self, Driver, Handle, PageProperties};

/// A GPU, which can be asked about without a context.
#[derive(Clone, Copy)]
pub struct Device {
    pub driver: &'static Driver,
    pub id: c_int,
}

impl Device {
    pub fn new(driver: &'static Driver, ordinal: usize) -> Result<Self> {
        let (mut count, mut id) = (0, 0);
        // SAFETY: it only writes the result.
        unsafe { driver.device_count(&mut count) }?;
        ensure!(
            ordinal < count as usize,
            Device,
            "there is no GPU number {ordinal}: this process sees {count}, numbered from 0. Check the device's name and \
             CUDA_VISIBLE_DEVICES"
        );
        // SAFETY: as above.
        unsafe { driver.device(&mut id, ordinal as c_int) }?;
        Ok(Self { driver, id })
    }

    pub fn name(self) -> Result<String> {
        self.text(Driver::device_name)
    }

    pub fn bus_id(self) -> Result<String> {
        self.text(Driver::device_bus_id)
    }

    pub fn memory_bytes(self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: it only writes the result.
        unsafe { self.driver.device_memory(&mut bytes, self.id) }.map(|()| bytes)
    }

    /// Refuses a card that cannot run lowtide.
    pub fn card(self) -> Result<Card> {
        let architecture =
            10 * self.attribute(driver::DEVICE_CAPABILITY_MAJOR)? + self.attribute(driver::DEVICE_CAPABILITY_MINOR)?;
        ensure!(
            architecture >= Card::OLDEST_ARCHITECTURE,
            Device,
            "the {} is sm_{architecture}, and lowtide needs sm_{} (Turing) or later. Use the CPU",
            self.name()?,
            Card::OLDEST_ARCHITECTURE
        );
        ensure!(
            self.attribute(driver::DEVICE_HAS_VIRTUAL_MEMORY)? != 0,
            Device,
            "the {} lacks virtual memory management. On a virtual GPU, enable unified memory; or use the CPU",
            self.name()?
        );
        let mut page_bytes = 0;
        // SAFETY: it only writes the result.
        unsafe { self.driver.page_bytes(&mut page_bytes, &PageProperties::on(self.id), 0) }?;
        Ok(Card {
            architecture,
            multiprocessors: self.attribute(driver::DEVICE_MULTIPROCESSORS)?,
            threads_per_multiprocessor: self.attribute(driver::DEVICE_THREADS_PER_MULTIPROCESSOR)?,
            shared_bytes: self.attribute(driver::DEVICE_SHARED_BYTES_PER_BLOCK)?,
            page_bytes,
        })
    }

    fn attribute(self, attribute: c_int) -> Result<usize> {
        let mut value = 0;
        // SAFETY: it only writes the result.
        unsafe { self.driver.device_attribute(&mut value, attribute, self.id) }.map(|()| value as usize)
    }

    fn text(self, query: unsafe fn(&Driver, *mut u8, c_int, c_int) -> Result<()>) -> Result<String> {
        let mut text = [0; 256];
        // SAFETY: the query writes no more than the capacity that it is given.
        unsafe { query(self.driver, text.as_mut_ptr(), text.len() as c_int - 1, self.id) }?;
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
    }
}

pub struct Context {
    pub device: Device,
    handle: Handle,
    is_retained: bool,
    /// Nothing else in the process had it before.
    pub is_new: bool,
}

impl Context {
    /// The device's primary context, which the CUDA runtime and so the frameworks use too. The driver counts its users.
    pub fn primary(device: Device) -> Result<Self> {
        let (mut flags, mut active, mut handle) = (0, 0, Handle::NULL);
        // SAFETY: both only write their results.
        unsafe {
            device.driver.primary_state(device.id, &mut flags, &mut active)?;
            device.driver.retain_primary(&mut handle, device.id)?;
        }
        Ok(Self { device, handle, is_retained: true, is_new: active == 0 })
    }

    /// Someone else's context, which they keep alive.
    pub fn borrowed(driver: &'static Driver, handle: Handle) -> Result<Self> {
        ensure!(handle != Handle::NULL, Input, "the CUDA context to adopt is null");
        let mut context = Self { device: Device { driver, id: 0 }, handle, is_retained: false, is_new: false };
        let mut id = 0;
        // SAFETY: a context is current, and the call only writes the result.
        context.enter().and_then(|current| unsafe { current.context_device(&mut id) })?;
        context.device.id = id;
        Ok(context)
    }

    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// Makes it the thread's current context for a while.
    pub fn enter(&self) -> Result<Current<'_>> {
        // SAFETY: the context is alive while `self` is.
        unsafe { self.device.driver.push_context(self.handle) }?;
        Ok(Current { driver: self.device.driver, stays_on_thread: PhantomData })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.is_retained {
            // SAFETY: this pairs with the retain, and all that lived in the context held a share of `self`.
            let _ = unsafe { self.device.driver.release_primary(self.device.id) };
        }
    }
}

/// The driver, while a context is current. Dropping it restores the thread's earlier context.
pub struct Current<'a> {
    driver: &'a Driver,
    stays_on_thread: PhantomData<*const ()>,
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

/// An object of the driver's, which keeps its context alive and is destroyed on drop.
///
/// A failure to destroy is ignored: it means that the driver has shut down, or that this is a forked child.
pub struct Owned<T: Copy = Handle> {
    pub context: Arc<Context>,
    raw: T,
    destroy: unsafe fn(&Driver, T) -> Result<()>,
}

impl<T: Copy + Default> Owned<T> {
    /// Runs `create` with the context current.
    ///
    /// # Safety
    /// `destroy` may be called once on what `create` wrote, whenever the result is dropped.
    pub unsafe fn new(
        context: &Arc<Context>,
        create: impl FnOnce(&Driver, &mut T) -> Result<()>,
        destroy: unsafe fn(&Driver, T) -> Result<()>,
    ) -> Result<Self> {
        let mut raw = T::default();
        create(&*context.enter()?, &mut raw)?;
        Ok(Self { context: Arc::clone(context), raw, destroy })
    }

    pub fn raw(&self) -> T {
        self.raw
    }
}

impl Owned {
    /// A stream that does not wait for the default stream, where other libraries may be busy.
    pub fn stream(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: the two functions are a pair.
        unsafe {
            Self::new(context, |d, stream| d.create_stream(stream, driver::STREAM_NON_BLOCKING), Driver::destroy_stream)
        }
    }

    pub fn event(context: &Arc<Context>, is_timed: bool) -> Result<Self> {
        let flags = if is_timed { 0 } else { driver::EVENT_DISABLE_TIMING };
        // SAFETY: the two functions are a pair.
        unsafe { Self::new(context, |d, event| d.create_event(event, flags), Driver::destroy_event) }
    }

    /// An event that a thread waits for without spinning.
    pub fn sleeping_event(context: &Arc<Context>) -> Result<Self> {
        let flags = driver::EVENT_DISABLE_TIMING | driver::EVENT_BLOCKING_SYNC;
        // SAFETY: the two functions are a pair.
        unsafe { Self::new(context, |d, event| d.create_event(event, flags), Driver::destroy_event) }
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // Most objects can be destroyed without their context being current, so it is tried either way.
        let _current = self.context.enter();
        // SAFETY: `new` was promised this.
        let _ = unsafe { (self.destroy)(self.context.device.driver, self.raw) };
    }
}
