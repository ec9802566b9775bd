//! GPU memory for frames and batches.

use lowtide_compile::Memory;
use lowtide_error::Result;
use lowtide_nvidia::Allocation;

/// What an allocation of `bytes` really takes. The driver packs small ones into a page, and gives large ones whole
/// pages.
pub fn allocation_bytes(bytes: usize, page_bytes: usize) -> usize {
    match page_bytes / bytes.max(1).next_multiple_of(512) {
        0 => bytes.next_multiple_of(page_bytes),
        in_page => page_bytes.div_ceil(in_page),
    }
}

/// Presents an allocation to the feed as [`Memory`].
pub struct GpuFrame(pub Allocation);

impl Memory for GpuFrame {
    fn address(&self) -> usize {
        self.0.region.address
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.0.region.read(offset, bytes)
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.region.write(offset, bytes)
    }

    fn note_readers(&self) -> Result<()> {
        self.0.note_readers();
        Ok(())
    }

    fn await_readers(&self) -> Result<()> {
        self.0.await_readers()
    }
}
