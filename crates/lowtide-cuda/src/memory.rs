//! Presents the GPU's allocations and arenas to the runtime as [`Memory`].

use lowtide_compile::Memory;
use lowtide_error::Result;
use lowtide_nvidia::{Allocation, Arena};

/// Memory for weights or for a result.
pub struct AllocatedMemory(pub Allocation);

impl Memory for AllocatedMemory {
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

/// A lane's arena. Other code never sees its address, so it has no readers to wait for.
pub struct ArenaMemory(pub Arena);

impl Memory for ArenaMemory {
    fn address(&self) -> usize {
        self.0.region.address
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.0.region.read(offset, bytes)
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.region.write(offset, bytes)
    }
}
