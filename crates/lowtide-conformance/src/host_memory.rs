//! Host memory behind the [`Memory`] trait, for staged ports and for back ends that exist only in tests.

use std::ops::Range;

use lowtide_compile::{ALIGNMENT, Memory};
use lowtide_error::{Result, error};

/// A block on the host's heap, aligned like a back end's memory.
pub struct HostMemory {
    /// The allocation. It is a raw pointer rather than a `Box`, because back ends write through its address while this
    /// struct is borrowed.
    block: *mut [u8],
    start: usize,
    len: usize,
}

// SAFETY: `new` allocates the block and nothing else owns it, so it can move between threads as a `Box<[u8]>` can.
unsafe impl Send for HostMemory {}
// SAFETY: no method writes through `&self`. A back end writes through `address` only during `Lane::run`, whose caller
// guarantees that nothing else uses those bytes meanwhile.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// Allocates `len` zeroed bytes.
    pub fn new(len: usize) -> Self {
        let block = Box::into_raw(vec![0u8; len + ALIGNMENT].into_boxed_slice());
        Self { start: block.addr().next_multiple_of(ALIGNMENT) - block.addr(), block, len }
    }

    fn range(&self, offset: usize, len: usize) -> Result<Range<usize>> {
        let range = self.start + offset..self.start + offset + len;
        (offset + len <= self.len).then_some(range).ok_or_else(|| error!(Internal, "a copy is out of bounds"))
    }
}

impl Memory for HostMemory {
    fn address(&self) -> usize {
        self.block.expose_provenance() + self.start
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the block stays allocated until `drop`. `write` cannot run during this shared borrow, and the caller
        // of `Lane::run` guarantees that no call is writing to memory that is being read.
        bytes.copy_from_slice(&unsafe { &*self.block }[self.range(offset, bytes.len())?]);
        Ok(())
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the block stays allocated until `drop`. `&mut self` excludes other references to it, and the caller
        // of `Lane::run` guarantees that no call is using memory that is being written.
        (unsafe { &mut *self.block })[self.range(offset, bytes.len())?].copy_from_slice(bytes);
        Ok(())
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: `new` got the pointer from `Box::into_raw`, and only this line frees it.
        drop(unsafe { Box::from_raw(self.block) });
    }
}
