//! GPU memory that grows and shrinks without moving, so that the CUDA graphs which point into it stay valid.
//!
//! It uses the driver's virtual memory management: addresses are reserved once, and pages are mapped as they are
//! needed.

use std::sync::Arc;

use lowtide_error::{Result, ensure};
use lowtide_memory::Memory;

use crate::driver::{Driver, PageAccess, PageProperties};
use crate::memory::Region;
use crate::owned::Owned;

/// A reservation of as many addresses as the GPU has memory, with pages mapped at its start.
///
/// Each page is a mapping of its own. A mapping can only be undone whole, so this lets the arena shrink to any size
/// without allocating.
pub struct Arena {
    /// The part that is mapped.
    pub region: Region,
    page_bytes: usize,
    /// The address and the size of the reserved range.
    reservation: Owned<(usize, usize)>,
}

impl Arena {
    /// Reserves the addresses, which takes no GPU memory. The arena starts empty.
    pub fn new(stream: &Arc<Owned>, page_bytes: usize) -> Result<Self> {
        let capacity = stream.context.device.memory_bytes()?.next_multiple_of(page_bytes);
        // SAFETY: `cuMemAddressFree` undoes `cuMemAddressReserve`, and `Arena::drop` unmaps every page before it.
        let reservation = unsafe {
            let reserve = |driver: &Driver, (address, bytes): &mut (usize, usize)| {
                *bytes = capacity;
                driver.reserve_addresses(address, capacity, 0, 0, 0)
            };
            Owned::new(&stream.context, reserve, |driver, (address, bytes)| driver.free_addresses(address, bytes))
        }?;
        let region = Region { stream: Arc::clone(stream), address: reservation.raw().0, bytes: 0 };
        Ok(Self { region, page_bytes, reservation })
    }

    /// Maps or unmaps pages until the arena has `bytes`, rounded up to a page. After a failure it has its old size. No
    /// GPU work may be using the arena.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        let (before, capacity) = (self.region.bytes, self.reservation.raw().1);
        ensure!(bytes <= capacity, MemoryLimit, "an arena of {bytes} bytes is larger than the GPU's {capacity}");
        if bytes <= before {
            self.shrink(bytes.next_multiple_of(self.page_bytes));
            return Ok(());
        }
        let context = Arc::clone(&self.reservation.context);
        let current = context.enter()?;
        context.free_leftovers(&current)?;
        self.grow(&current, bytes).inspect_err(|_| self.shrink(before))
    }

    fn grow(&mut self, driver: &Driver, bytes: usize) -> Result<()> {
        let (device, start) = (self.reservation.context.device.id, self.end());
        while self.region.bytes < bytes {
            let mut page = 0;
            // SAFETY: the addresses are reserved and not yet mapped. Once mapped, a page needs no handle: it is freed
            // when it is unmapped.
            unsafe {
                driver.create_pages(&mut page, self.page_bytes, &PageProperties::on(device), 0)?;
                let mapped = driver.map_pages(self.end(), self.page_bytes, 0, page, 0);
                self.region.bytes += if mapped.is_ok() { self.page_bytes } else { 0 };
                mapped.and(driver.release_pages(page))?;
            }
        }
        // SAFETY: the loop above has mapped every page from `start` to the end.
        unsafe { driver.set_access(start, self.end() - start, &PageAccess::read_write(device), 1) }
    }

    /// Unmaps pages from the end. It carries on after a failure, because these pages are not freed with their context,
    /// and a page that may have been unmapped must not be used again.
    fn shrink(&mut self, bytes: usize) {
        let context = &self.reservation.context;
        let _current = context.enter();
        while self.region.bytes > bytes {
            self.region.bytes -= self.page_bytes;
            // SAFETY: `grow` mapped this page by itself, and the arena's owner has no work running in it.
            let _ = unsafe { context.device.driver.unmap_pages(self.end(), self.page_bytes) };
        }
    }

    fn end(&self) -> usize {
        self.region.address + self.region.bytes
    }
}

/// Other code never sees an arena's address, so it has no readers to wait for.
impl Memory for Arena {
    fn address(&self) -> usize {
        self.region.address
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.region.read(offset, bytes)
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.region.write(offset, bytes)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.shrink(0);
    }
}
