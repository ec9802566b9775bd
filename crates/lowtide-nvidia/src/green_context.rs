//! A green context: a light context that shares the primary one's memory and code, but has streams of its own.
//!
//! Making or destroying a decoder waits for the whole of the decoder's context, which invalidates any stream capture
//! there, whatever the thread's mode. In a green context it finds none.

use std::sync::Arc;

use lowtide_error::Result;

use crate::context::Context;
use crate::driver::{self, DeviceResource, Driver, Handle};
use crate::owned::Owned;

/// It may be current on only one thread at a time, so each decoder has its own.
pub struct GreenContext {
    /// Whatever is made in it must be dropped before `self`.
    pub context: Arc<Context>,
    _green: Owned,
}

impl GreenContext {
    /// The allowance for what the driver takes for one.
    pub const BYTES: usize = 4 << 20;

    /// `None` where there can be none: before CUDA 12.4, and beside an adopted context, where making one would bring
    /// a primary context into being too.
    pub fn within(parent: &Arc<Context>) -> Option<Self> {
        parent.is_primary.then(|| Self::with_all_multiprocessors(parent))?.ok()
    }

    fn with_all_multiprocessors(parent: &Arc<Context>) -> Result<Self> {
        let (device, mut handle) = (parent.device, Handle::NULL);
        // SAFETY: each call only writes its result, from what the one before gave. Creating and destroying are a pair.
        unsafe {
            let create = |driver: &Driver, green: &mut Handle| {
                let (mut resource, mut resources) = (DeviceResource::default(), Handle::NULL);
                driver.device_resource(device.id, &mut resource, driver::RESOURCE_MULTIPROCESSORS)?;
                driver.describe_resources(&mut resources, &mut resource, 1)?;
                driver.create_green_context(green, resources, device.id, driver::GREEN_CONTEXT_DEFAULT_STREAM)
            };
            let green = Owned::new(parent, create, Driver::destroy_green_context)?;
            parent.enter()?.context_of_green(&mut handle, green.raw())?;
            Ok(Self { context: Context::borrowed(device.driver, handle)?, _green: green })
        }
    }
}
