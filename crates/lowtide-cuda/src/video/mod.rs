//! Video decoding on NVDEC, through the driver's own library and in the back end's context.
//!
//! [`Nvdec`] parses and decodes a stream, and lends each [`Picture`] to its caller, who has it converted into a frame.
//! No pixel visits the host.

mod coding;
mod convert;
mod green_context;
mod layouts;
mod library;
mod parser;
mod picture;

use std::sync::Arc;

use lowtide_compile::Memory;
use lowtide_error::Result;
use lowtide_memory::Ledger;

use crate::memory::Allocation;
use crate::modules::Modules;
use crate::owned::Owned;
pub use coding::{Chroma, Codec, Coding};
#[cfg(test)]
pub(crate) use convert::source as conversion_source;
pub use convert::{Conversion, Crop};
use green_context::GreenContext;
use library::Cuvid;
pub use parser::{Nvdec, OnPicture};
pub use picture::Picture;

/// What feeds need of an open GPU. It keeps the context alive.
#[derive(Clone)]
pub struct VideoDevice {
    pub(crate) modules: Arc<Modules>,
    pub(crate) stream: Arc<Owned>,
    pub(crate) page_bytes: usize,
    pub(crate) ledger: Ledger,
}

impl VideoDevice {
    /// What stays in a context once it has decoded: NVDEC's code, and pages that the driver keeps for small buffers.
    pub const SHARED_BYTES: usize = 16 << 20;

    /// What an [`Nvdec`] will hold. Refuses what this card cannot decode.
    pub fn decoder_bytes(&self, coding: &Coding) -> Result<usize> {
        coding.check(Cuvid::get()?, &*self.stream.context.enter()?)?;
        Ok(coding.decoder_bytes(coding.surfaces(), self.page_bytes) + GreenContext::BYTES)
    }

    /// What [`VideoDevice::allocate`] really takes.
    pub fn allocation_bytes(&self, bytes: usize) -> usize {
        allocation_bytes(bytes, self.page_bytes)
    }

    pub fn allocate(&self, bytes: usize) -> Result<impl Memory + use<>> {
        Allocation::new(&self.stream, bytes)
    }

    /// Copies the first `bytes` at each of these addresses to `batch`, one after another, and waits for the end.
    ///
    /// # Safety
    /// All is memory of this device, and large enough.
    pub unsafe fn stack(
        &self,
        frames: impl Iterator<Item = usize>,
        bytes: usize,
        batch: &mut dyn Memory,
    ) -> Result<()> {
        batch.await_readers()?;
        let (current, stream) = (self.stream.context.enter()?, self.stream.raw());
        // SAFETY: the caller vouches for the memory, and even after a failure no copy is left running.
        unsafe {
            let copy = |(row, from)| current.copy_on_device(batch.address() + row * bytes, from, bytes, stream);
            frames.enumerate().try_for_each(copy).and(current.synchronize_stream(stream))
        }
    }
}

/// The driver packs small allocations into pages, and gives large ones whole pages.
fn allocation_bytes(bytes: usize, page_bytes: usize) -> usize {
    match page_bytes / bytes.max(1).next_multiple_of(512) {
        0 => bytes.next_multiple_of(page_bytes),
        in_page => page_bytes.div_ceil(in_page),
    }
}
