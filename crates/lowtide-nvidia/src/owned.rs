//! The driver's objects that live in a context.

use std::sync::Arc;

use lowtide_error::Result;

use crate::context::Context;
use crate::driver::{self, Driver, Handle};

/// An object of the driver's, which keeps its context alive and is destroyed on drop.
///
/// A failure to destroy is ignored: it means that the driver has shut down, that this is a forked child, or that a
/// kernel's fault has ruined the context, whose release then takes the object with it.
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
