//! Buffers with guard bytes between them, and a record of what those bytes must stay.

use std::ops::Range;

use lowtide_compile::{ALIGNMENT, Memory};
use lowtide_error::{Result, bail, error};

/// The gap around each buffer.
pub(crate) const GUARD_BYTES: usize = 2 * ALIGNMENT;

/// A picture of some memory before a call, and the parts that the call may change.
pub(crate) struct Fenced {
    pub bytes: Vec<u8>,
    poison: u8,
    buffers: Vec<Region>,
}

struct Region {
    name: String,
    range: Range<usize>,
    writable: bool,
}

impl Fenced {
    pub fn new(len: usize, poison: u8) -> Self {
        Self { bytes: vec![poison; len], poison, buffers: Vec::new() }
    }

    /// Adds a poisoned buffer `shift` bytes past an aligned offset, and a guard after it.
    pub fn append(&mut self, name: String, len: usize, shift: usize, writable: bool) -> Range<usize> {
        let start = self.bytes.len().next_multiple_of(ALIGNMENT) + shift;
        self.bytes.resize(start + len + GUARD_BYTES, self.poison);
        self.mark(name, start..start + len, writable);
        start..start + len
    }

    pub fn mark(&mut self, name: String, range: Range<usize>, writable: bool) {
        self.buffers.push(Region { name, range, writable });
    }

    /// Reads `memory` back, and fails if it has changed outside the writable buffers.
    pub fn read_back(&self, memory: &dyn Memory) -> Result<Vec<u8>> {
        let mut after = vec![0; self.bytes.len()];
        memory.read(0, &mut after)?;
        let mut allowed = self.bytes.clone();
        for Region { range, .. } in self.buffers.iter().filter(|buffer| buffer.writable) {
            allowed[range.clone()].copy_from_slice(&after[range.clone()]);
        }
        if allowed == after {
            return Ok(after);
        }
        let at = allowed.iter().zip(&after).take_while(|(allowed, after)| allowed == after).count();
        let distance = |buffer: &&Region| buffer.range.start.saturating_sub(at) + at.saturating_sub(buffer.range.end);
        match self.buffers.iter().min_by_key(distance) {
            Some(Region { name, range, .. }) if range.contains(&at) => {
                bail!(Internal, "{name} was changed at byte {}", at - range.start)
            }
            Some(Region { name, range, .. }) => bail!(
                Internal,
                "a write went outside {name}, which has {} bytes, to byte {}",
                range.len(),
                at as isize - range.start as isize
            ),
            None => bail!(Internal, "a write went to byte {at} of memory that the plan does not use"),
        }
    }
}

/// Aligned memory on the host's heap.
pub struct HostMemory {
    /// A raw pointer, because back ends write through its address while it is borrowed.
    block: *mut [u8],
    start: usize,
    len: usize,
}

// SAFETY: it owns its block as a `Box` would.
unsafe impl Send for HostMemory {}
// SAFETY: as above; shared references only read.
unsafe impl Sync for HostMemory {}

impl HostMemory {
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
        // SAFETY: the block lives until `drop`, and no call is running while its memory is read.
        bytes.copy_from_slice(&unsafe { &*self.block }[self.range(offset, bytes.len())?]);
        Ok(())
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the block lives until `drop`, and `self` is borrowed exclusively.
        (unsafe { &mut *self.block })[self.range(offset, bytes.len())?].copy_from_slice(bytes);
        Ok(())
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: the block came from `Box::into_raw`, and is freed only here.
        drop(unsafe { Box::from_raw(self.block) });
    }
}
