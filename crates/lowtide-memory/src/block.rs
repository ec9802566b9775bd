//! The interface of memory on any device, which back ends and feeds both allocate.

use lowtide_error::Result;

/// A block of memory on a device. Reads and writes are complete when they return, and fail if they reach outside the
/// block.
pub trait Memory: Send + Sync {
    /// Returns the address of the first byte, in the device's address space.
    fn address(&self) -> usize;
    /// Copies from the block, starting at `offset`, into `bytes`.
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()>;
    /// Copies `bytes` into the block, starting at `offset`.
    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Returns the whole block as a slice, if the host can write to it directly.
    fn on_host(&mut self) -> Option<&mut [u8]> {
        None
    }

    /// Records that any work queued on the device so far may still read this block. A framework drops its reference to
    /// a tensor as soon as it has queued the work that reads it, which may not have run yet.
    fn note_readers(&self) -> Result<()> {
        Ok(())
    }

    /// Waits for the work that [`Memory::note_readers`] recorded, after which the block can be overwritten.
    fn await_readers(&self) -> Result<()> {
        Ok(())
    }
}
