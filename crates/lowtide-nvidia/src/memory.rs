//! Device memory for weights, results and frames.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use lowtide_error::{Result, ensure};

use crate::driver::Driver;
use crate::owned::Owned;

/// Some mapped device memory, and the stream that copies to and from it.
pub struct Region {
    pub stream: Arc<Owned>,
    pub address: usize,
    pub bytes: usize,
}

impl Region {
    fn copy(&self, offset: usize, len: usize, start: impl FnOnce(&Driver, usize) -> Result<()>) -> Result<()> {
        ensure!(
            offset.checked_add(len).is_some_and(|end| end <= self.bytes),
            Internal,
            "{len} bytes at offset {offset} lie outside {} bytes of GPU memory",
            self.bytes
        );
        if len == 0 {
            return Ok(());
        }
        let current = self.stream.context.enter()?;
        start(&current, self.address + offset)?;
        // SAFETY: the stream is alive.
        unsafe { current.synchronize_stream(self.stream.raw()) }
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (to, len, stream) = (bytes.as_mut_ptr(), bytes.len(), self.stream.raw());
        // SAFETY: `copy` checks the device's range, and waits for the end while the slice is borrowed.
        self.copy(offset, len, |driver, from| unsafe { driver.copy_to_host(to, from, len, stream) })
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (from, len, stream) = (bytes.as_ptr(), bytes.len(), self.stream.raw());
        // SAFETY: as in `read`.
        self.copy(offset, len, |driver, to| unsafe { driver.copy_to_device(to, from, len, stream) })
    }
}

/// A region of its own. It keeps the context and one stream alive, and no code.
pub struct Allocation {
    pub region: Region,
    /// Marks the work that others may have queued on it, or is 0.
    readers: AtomicU64,
}

impl Allocation {
    pub fn new(stream: &Arc<Owned>, bytes: usize) -> Result<Self> {
        let (current, mut address) = (stream.context.enter()?, 0);
        stream.context.free_leftovers(&current)?;
        // SAFETY: a context is current, and the call only writes the result.
        unsafe { current.allocate(&mut address, bytes.max(1)) }?;
        Ok(Self { region: Region { stream: Arc::clone(stream), address, bytes }, readers: AtomicU64::new(0) })
    }

    /// It marks the whole context. The stream that a consumer once named is no guide: it may have used another, or
    /// destroyed that one.
    pub fn note_readers(&self) {
        self.readers.store(self.region.stream.context.mark_queued_work(), Ordering::SeqCst);
    }

    pub fn await_readers(&self) -> Result<()> {
        self.region.stream.context.await_queued_work(self.readers.load(Ordering::SeqCst))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it, and the driver waits for any readers before it frees it.
        unsafe { self.region.stream.context.free(self.region.address) }
    }
}
