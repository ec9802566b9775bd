//! Device memory for weights, results and frames.

use std::sync::{Arc, OnceLock};

use lowtide_compile::Memory;
use lowtide_ir::{Result, ensure};

use crate::context::Owned;
use crate::driver::Driver;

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
}

impl Memory for Region {
    fn address(&self) -> usize {
        self.address
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (to, len, stream) = (bytes.as_mut_ptr(), bytes.len(), self.stream.raw());
        // SAFETY: `copy` checks the device's range, and waits for the end while the slice is borrowed.
        self.copy(offset, len, |driver, from| unsafe { driver.copy_to_host(to, from, len, stream) })
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (from, len, stream) = (bytes.as_ptr(), bytes.len(), self.stream.raw());
        // SAFETY: as in `read`.
        self.copy(offset, len, |driver, to| unsafe { driver.copy_to_device(to, from, len, stream) })
    }
}

/// A region of its own. It keeps the context and one stream alive, and no code.
pub struct Allocation {
    region: Region,
    /// Happens when the work that others queued on it has ended.
    readers: OnceLock<Owned>,
    _memory: Owned<usize>,
}

impl Allocation {
    pub fn new(stream: &Arc<Owned>, bytes: usize) -> Result<Self> {
        // SAFETY: the two functions are a pair.
        let memory =
            unsafe { Owned::new(&stream.context, |d, address| d.allocate(address, bytes.max(1)), Driver::free) }?;
        Ok(Self {
            region: Region { stream: Arc::clone(stream), address: memory.raw(), bytes },
            readers: OnceLock::new(),
            _memory: memory,
        })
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

    /// It marks the whole context. The stream that a consumer once named is no guide: it may have used another, or
    /// destroyed that one. Drivers before CUDA 12.5 cannot do so, and there this call itself waits.
    fn note_readers(&self) -> Result<()> {
        let context = &self.region.stream.context;
        let current = context.enter()?;
        let readers = match self.readers.get() {
            Some(readers) => readers,
            None => Owned::sleeping_event(context).map(|event| self.readers.get_or_init(|| event))?,
        };
        // SAFETY: the context is current, and the event is one of its own.
        unsafe { current.record_context(context.handle(), readers.raw()).or_else(|_| current.synchronize_context()) }
    }

    fn await_readers(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.readers
            .get()
            .map_or(Ok(()), |readers| unsafe { readers.context.enter()?.synchronize_event(readers.raw()) })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _ = self.await_readers();
    }
}
