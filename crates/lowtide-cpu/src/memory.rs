//! Host memory for arenas and weights. It is mapped from the operating system instead of taken from `malloc`, so that
//! freeing it really returns it.

use std::ops::Range;

use lowtide_compile::Memory;
use lowtide_error::{Error, Result, bail, error};
use lowtide_memory::Bytes;
use lowtide_os::Mapping;

/// An anonymous mapping that serves as the device's [`Memory`].
pub struct HostMemory(Mapping);

impl HostMemory {
    pub fn new(bytes: usize) -> Result<Self> {
        map(bytes).map(Self)
    }

    /// Changes the size. Resident pages that still fit stay resident.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        self.0.resize(bytes).map_err(|cause| refused(bytes, &cause))
    }

    fn range(&self, offset: usize, len: usize) -> Result<Range<usize>> {
        match offset.checked_add(len) {
            Some(end) if end <= self.0.len() => Ok(offset..end),
            _ => bail!(Internal, "{len} bytes at offset {offset} reach outside a buffer of {}", self.0.len()),
        }
    }
}

/// Maps memory that may use huge pages, and reports a refusal as a memory error.
pub fn map(bytes: usize) -> Result<Mapping> {
    Mapping::with_huge_pages(bytes).map_err(|cause| refused(bytes, &cause))
}

fn refused(bytes: usize, cause: &std::io::Error) -> Error {
    error!(MemoryLimit, "the system refused {} of memory: {cause}", Bytes(bytes))
        .with_remedy("Free some memory, or use a smaller model or input")
}

impl Memory for HostMemory {
    fn address(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    fn on_host(&mut self) -> Option<&mut [u8]> {
        Some(&mut self.0)
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.0[self.range(offset, bytes.len())?]);
        Ok(())
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let range = self.range(offset, bytes.len())?;
        self.0[range].copy_from_slice(bytes);
        Ok(())
    }
}
