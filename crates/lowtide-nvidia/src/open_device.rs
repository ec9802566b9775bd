//! The handle through which a runtime's models and its video feeds share one GPU.

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::Arc;

use lowtide_error::Result;

use crate::compiler::Compiler;
use crate::context::Context;
use crate::device::Properties;
use crate::modules::Modules;
use crate::owned::Owned;

/// A context with its loaded kernels and a stream for copies. Every clone keeps the context alive.
#[derive(Clone)]
pub struct OpenDevice {
    /// The kernels that are loaded in the context.
    pub modules: Arc<Modules>,
    /// The stream on which allocations are read and written. Its `context` is the device's.
    pub stream: Arc<Owned>,
    /// The granularity in which the driver maps the device's memory.
    pub page_bytes: usize,
}

impl OpenDevice {
    /// `cuda_version` is what [`Driver::version`](crate::driver::Driver::version) gave. `nvrtc_folders` are searched
    /// for NVRTC before the usual places, but only once a kernel is missing from the cache.
    pub fn new(
        context: &Arc<Context>,
        properties: Properties,
        cuda_version: c_int,
        nvrtc_folders: Vec<PathBuf>,
    ) -> Result<Self> {
        let compiler = Compiler::new(properties.architecture, cuda_version / 1000, nvrtc_folders);
        Ok(Self {
            modules: Arc::new(Modules::new(context, properties, compiler)),
            stream: Arc::new(Owned::stream(context)?),
            page_bytes: properties.page_bytes,
        })
    }
}
