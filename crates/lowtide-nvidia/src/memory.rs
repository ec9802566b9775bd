//! GPU memory for weights, results and frames, with bounds-checked copies to and from the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use lowtide_error::{Result, ensure};
use lowtide_memory::Memory;

use crate::driver::Driver;
use crate::owned::Owned;

/// A range of mapped GPU memory that something else owns, and the stream on which it is read and written.
pub struct Region {
    /// The stream for copies. It also keeps the context alive.
    pub stream: Arc<Owned>,
    /// The GPU address of the first byte.
    pub address: usize,
    /// The length of the range.
    pub bytes: usize,
}

impl Region {
    /// Checks the range, lets `start` queue a copy at its GPU address, and waits for the copy to end.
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
        // SAFETY: `self.stream` owns the stream, so its handle is valid.
        unsafe { current.synchronize_stream(self.stream.raw()) }
    }

    /// Fills `bytes` from the region, starting at `offset`. Fails if that reaches outside the region.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (to, len, stream) = (bytes.as_mut_ptr(), bytes.len(), self.stream.raw());
        // SAFETY: `copy` checks that the range is in the region, and waits for the end while `bytes` is borrowed.
        self.copy(offset, len, |driver, from| unsafe { driver.copy_to_host(to, from, len, stream) })
    }

    /// Copies `bytes` into the region, starting at `offset`. Fails if that reaches outside the region.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (from, len, stream) = (bytes.as_ptr(), bytes.len(), self.stream.raw());
        // SAFETY: `copy` checks that the range is in the region, and waits for the end while `bytes` is borrowed.
        self.copy(offset, len, |driver, to| unsafe { driver.copy_to_device(to, from, len, stream) })
    }
}

/// Memory from `cuMemAlloc`, freed on drop. It keeps the context and one stream alive but no kernels, so a result that
/// outlives its runtime holds little else.
pub struct Allocation {
    /// The whole allocation.
    pub region: Region,
    /// The mark from [`Allocation::note_readers`], or 0 if there has been none.
    readers: AtomicU64,
}

impl Allocation {
    /// Allocates in the context of `stream`. The contents are arbitrary.
    pub fn new(stream: &Arc<Owned>, bytes: usize) -> Result<Self> {
        let (current, mut address) = (stream.context.enter()?, 0);
        stream.context.free_leftovers(&current)?;
        // SAFETY: `enter` has made the context current, and the call only writes `address`.
        unsafe { current.allocate(&mut address, bytes.max(1)) }?;
        Ok(Self { region: Region { stream: Arc::clone(stream), address, bytes }, readers: AtomicU64::new(0) })
    }
}

impl Memory for Allocation {
    fn address(&self) -> usize {
        self.region.address
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.region.read(offset, bytes)
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.region.write(offset, bytes)
    }

    /// Records that the work which anyone has queued in the context so far may still read this memory.
    ///
    /// It covers the whole context because the stream that a consumer once named is no guide: the consumer may have
    /// used another stream too, or destroyed that one.
    fn note_readers(&self) -> Result<()> {
        self.readers.store(self.region.stream.context.mark_queued_work(), Ordering::SeqCst);
        Ok(())
    }

    /// Waits for the work that [`Allocation::note_readers`] recorded, so that the memory can be overwritten.
    fn await_readers(&self) -> Result<()> {
        self.region.stream.context.await_queued_work(self.readers.load(Ordering::SeqCst))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `new` allocated this address and only this drop frees it. The driver first waits for queued work.
        unsafe { self.region.stream.context.free(self.region.address) }
    }
}
