//! Detects stray writes, by surrounding buffers with guard bytes and comparing memory before and after a call.

use std::ops::Range;

use lowtide_compile::{ALIGNMENT, Memory};
use lowtide_error::{Result, bail};

/// The number of guard bytes around each buffer.
pub(crate) const GUARD_BYTES: usize = 2 * ALIGNMENT;

/// The expected contents of a block of memory, and the buffers in it that a call may change. Everything else is filled
/// with a poison byte.
pub(crate) struct GuardedMemory {
    pub bytes: Vec<u8>,
    poison: u8,
    buffers: Vec<Region>,
}

struct Region {
    name: String,
    range: Range<usize>,
    writable: bool,
}

impl GuardedMemory {
    pub fn new(len: usize, poison: u8) -> Self {
        Self { bytes: vec![poison; len], poison, buffers: Vec::new() }
    }

    /// Appends a buffer of poison that starts `shift` bytes past an aligned offset, with guard bytes after it.
    pub fn append(&mut self, name: String, len: usize, shift: usize, writable: bool) -> Range<usize> {
        let start = self.bytes.len().next_multiple_of(ALIGNMENT) + shift;
        self.bytes.resize(start + len + GUARD_BYTES, self.poison);
        self.mark(name, start..start + len, writable);
        start..start + len
    }

    /// Records that a buffer lies at `range`.
    pub fn mark(&mut self, name: String, range: Range<usize>, writable: bool) {
        self.buffers.push(Region { name, range, writable });
    }

    /// Reads `memory` back, and fails if any byte outside the writable buffers has changed.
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
