//! Green contexts: lightweight contexts that share the primary context's memory and code, but have their own streams.
//!
//! Creating or destroying an NVDEC decoder synchronises the decoder's whole context, which invalidates any stream
//! capture there, whatever the thread's mode. A decoder in a green context of its own cannot disturb other code's
//! captures.

use std::sync::Arc;

use lowtide_error::Result;

use crate::context::Context;
use crate::driver::{self, DeviceResource, Driver, Handle};
use crate::owned::Owned;

/// A green context with all of the GPU's multiprocessors. It may be current on only one thread at a time, so each
/// decoder has its own.
pub struct GreenContext {
    /// The green context as an ordinary one. Whatever is created in it must be dropped before `self`.
    pub context: Arc<Context>,
    _green: Owned,
}

impl GreenContext {
    /// An upper estimate of the GPU memory that the driver takes for one green context. The driver keeps that memory
    /// for the next green context, and frees it only with the primary one.
    pub const BYTES: usize = 6 << 20;

    /// Creates a green context beside `parent`. Gives `None` before CUDA 12.4, and if `parent` is not the primary
    /// context, since a green context would then cause a primary one to be created too.
    pub fn within(parent: &Arc<Context>) -> Option<Self> {
        parent.is_primary.then(|| Self::with_all_multiprocessors(parent))?.ok()
    }

    fn with_all_multiprocessors(parent: &Arc<Context>) -> Result<Self> {
        let (device, mut handle) = (parent.device, Handle::NULL);
        // SAFETY: each call only writes its result, and takes what the one before it gave. `cuGreenCtxDestroy` is the
        // destructor of what `cuGreenCtxCreate` makes.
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
