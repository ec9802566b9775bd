//! A fixed number of buffers on a device, and the lease under which a caller holds one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use lowtide_error::Result;
use lowtide_os::fork;

use crate::{FrameMemory, Hardware};

/// Each has an allocation of its own, so that a frame that outlives its feed holds only its own bytes.
pub(crate) struct Slot {
    index: usize,
    pub memory: Box<dyn FrameMemory>,
}

pub(crate) struct Slots {
    hardware: Arc<dyn Hardware>,
    free: Vec<Slot>,
    /// Of every slot, wherever it is. One that is not allocated has 0.
    sizes: Vec<usize>,
    /// A slot that is in use when this changes keeps its size until it is next taken.
    wanted: usize,
}

impl Slots {
    pub fn new(hardware: &Arc<dyn Hardware>, count: usize) -> Self {
        Self { hardware: hardware.clone(), free: Vec::with_capacity(count), sizes: vec![0; count], wanted: 0 }
    }

    pub fn count(&self) -> usize {
        self.sizes.len()
    }

    /// The most that they will hold on their way to `wanted` bytes each.
    pub fn bytes_for(&self, wanted: usize) -> usize {
        self.sizes.iter().map(|&size| self.hardware.allocation_bytes(size.max(wanted))).sum()
    }

    pub fn bytes(&self) -> usize {
        self.bytes_for(self.wanted)
    }

    /// Gives that size to all that are not in use. The caller has claimed [`Slots::bytes_for`].
    pub fn resize(&mut self, wanted: usize) -> Result<()> {
        self.wanted = wanted;
        for slot in self.free.extract_if(.., |slot| self.sizes[slot.index] != wanted).collect::<Vec<_>>() {
            self.sizes[slot.index] = 0;
        }
        while let Some(index) = self.sizes.iter().position(|&size| size == 0) {
            self.free.push(Slot { index, memory: self.hardware.allocate(wanted)? });
            self.sizes[index] = wanted;
        }
        Ok(())
    }

    /// A free slot, of the size that is wanted.
    pub fn take(&mut self) -> Result<Option<Slot>> {
        if self.sizes.iter().any(|&size| size != self.wanted) {
            self.resize(self.wanted)?;
        }
        Ok(self.free.pop())
    }

    pub fn put(&mut self, slot: Slot) {
        self.free.push(slot);
    }
}

/// Where a slot goes when its lease ends.
pub(crate) trait Home: Send + Sync {
    fn take_back(&self, slot: Slot);
}

/// The memory of a frame or batch. Nothing else touches it until this is dropped, whatever has been closed.
pub struct Lease {
    slot: Option<Slot>,
    home: Arc<dyn Home>,
    is_shared: AtomicBool,
    generation: usize,
}

impl Lease {
    pub(crate) fn new(slot: Slot, home: Arc<dyn Home>) -> Self {
        Self { slot: Some(slot), home, is_shared: AtomicBool::new(false), generation: fork::generation() }
    }

    pub fn memory(&self) -> &dyn FrameMemory {
        &*self.slot.as_ref().expect("a lease has its slot until it is dropped").memory
    }

    /// Says that another library may have work queued on this memory when the lease ends.
    pub fn mark_shared(&self) {
        self.is_shared.store(true, Ordering::Relaxed);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // In a forked child, the home's lock may belong to a thread that stayed behind.
        if let Some(slot) = self.slot.take().filter(|_| self.generation == fork::generation()) {
            if *self.is_shared.get_mut() {
                // A device that fails here fails the next write too, and that is reported.
                slot.memory.note_readers().ok();
            }
            self.home.take_back(slot);
        }
    }
}
