//! Ownership of the driver's objects that live in a context: streams, events, modules, graphs and the like.

use std::sync::Arc;

use lowtide_error::Result;

use crate::context::Context;
use crate::driver::{self, Driver, Handle};

/// A driver object that keeps its context alive, and is destroyed on drop.
///
/// A failure to destroy it is ignored. It means that the driver has shut down, that this is a forked child, or that a
/// kernel's fault has left the context unusable, in which case releasing the context frees the object too.
pub struct Owned<T: Copy = Handle> {
    /// The context that the object lives in.
    pub context: Arc<Context>,
    raw: T,
    destroy: unsafe fn(&Driver, T) -> Result<()>,
}

impl<T: Copy + Default> Owned<T> {
    /// Runs `create` with the context current, and takes ownership of the value that it writes.
    ///
    /// # Safety
    /// It must be sound to call `destroy` once on that value, at whatever time the result is dropped.
    pub unsafe fn new(
        context: &Arc<Context>,
        create: impl FnOnce(&Driver, &mut T) -> Result<()>,
        destroy: unsafe fn(&Driver, T) -> Result<()>,
    ) -> Result<Self> {
        let mut raw = T::default();
        create(&*context.enter()?, &mut raw)?;
        Ok(Self { context: Arc::clone(context), raw, destroy })
    }

    /// The handle, which is valid for as long as `self` lives.
    pub fn raw(&self) -> T {
        self.raw
    }
}

impl Owned {
    /// Creates a non-blocking stream, which does not wait for other libraries' work in the default stream.
    pub fn stream(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: `cuStreamDestroy` is the destructor of what `cuStreamCreate` makes.
        unsafe {
            Self::new(context, |d, stream| d.create_stream(stream, driver::STREAM_NON_BLOCKING), Driver::destroy_stream)
        }
    }

    /// Creates an event. Only a timed one can measure durations, and it is slower to record.
    pub fn event(context: &Arc<Context>, is_timed: bool) -> Result<Self> {
        let flags = if is_timed { 0 } else { driver::EVENT_DISABLE_TIMING };
        // SAFETY: `cuEventDestroy` is the destructor of what `cuEventCreate` makes.
        unsafe { Self::new(context, |d, event| d.create_event(event, flags), Driver::destroy_event) }
    }

    /// Creates an event on which a waiting thread sleeps. With the other kinds it spins.
    pub fn sleeping_event(context: &Arc<Context>) -> Result<Self> {
        let flags = driver::EVENT_DISABLE_TIMING | driver::EVENT_BLOCKING_SYNC;
        // SAFETY: `cuEventDestroy` is the destructor of what `cuEventCreate` makes.
        unsafe { Self::new(context, |d, event| d.create_event(event, flags), Driver::destroy_event) }
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // Most objects can be destroyed without their context being current, so a failure to enter it is ignored.
        let _current = self.context.enter();
        // SAFETY: the caller of `new` guaranteed that `destroy` may be called once on `raw`, and this is that call.
        let _ = unsafe { (self.destroy)(self.context.device.driver, self.raw) };
    }
}
