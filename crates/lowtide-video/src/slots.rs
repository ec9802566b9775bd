//! A fixed pool of buffers on a device, and the lease through which a caller holds one. Rings and groups both use it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use lowtide_error::Result;
use lowtide_os::fork;

use crate::decoder::{FrameMemory, Hardware};

/// One buffer. Each is a separate allocation, so that a frame that outlives its feed keeps only its own bytes alive.
pub(crate) struct Slot {
    index: usize,
    pub memory: Box<dyn FrameMemory>,
}

pub(crate) struct Slots {
    hardware: Arc<dyn Hardware>,
    free: Vec<Slot>,
    /// The size of every slot, whether it is free or in use. It is 0 for a slot that is not allocated.
    sizes: Vec<usize>,
    /// The size that slots should have. A slot that is in use when this changes is reallocated after it is put back.
    wanted: usize,
}

impl Slots {
    pub fn new(hardware: &Arc<dyn Hardware>, count: usize) -> Self {
        Self { hardware: hardware.clone(), free: Vec::with_capacity(count), sizes: vec![0; count], wanted: 0 }
    }

    pub fn count(&self) -> usize {
        self.sizes.len()
    }

    /// Returns the most memory that the slots will take while they change to `wanted` bytes each.
    pub fn bytes_for(&self, wanted: usize) -> usize {
        self.sizes.iter().map(|&size| self.hardware.allocation_bytes(size.max(wanted))).sum()
    }

    pub fn bytes(&self) -> usize {
        self.bytes_for(self.wanted)
    }

    /// Reallocates every free slot at `wanted` bytes. The caller must already have charged [`Slots::bytes_for`].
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

    /// Takes a free slot of the wanted size, if there is one.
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

/// The ring or group that a slot returns to when its lease is dropped.
pub(crate) trait SlotOwner: Send + Sync {
    fn take_back(&self, slot: Slot);
}

/// Exclusive use of the memory of a frame or batch. The memory stays valid and unchanged until the lease is dropped,
/// even if its feed, group or runtime is closed.
pub struct Lease {
    slot: Option<Slot>,
    owner: Arc<dyn SlotOwner>,
    is_shared: AtomicBool,
    generation: usize,
}

impl Lease {
    pub(crate) fn new(slot: Slot, owner: Arc<dyn SlotOwner>) -> Self {
        Self { slot: Some(slot), owner, is_shared: AtomicBool::new(false), generation: fork::generation() }
    }

    /// Returns the leased memory.
    pub fn memory(&self) -> &dyn FrameMemory {
        &*self.slot.as_ref().expect("a lease has its slot until it is dropped").memory
    }

    /// Notes that another GPU library may still have work queued on this memory when the lease is dropped. The slot is
    /// then not overwritten until that work has finished.
    pub fn mark_shared(&self) {
        self.is_shared.store(true, Ordering::Relaxed);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A forked child does not return the slot, because a thread of the parent may have held the owner's lock.
        if let Some(slot) = self.slot.take().filter(|_| self.generation == fork::generation()) {
            if *self.is_shared.get_mut() {
                // The error is ignored here. A device that fails now also fails the next write, which is reported.
                slot.memory.note_readers().ok();
            }
            self.owner.take_back(slot);
        }
    }
}
