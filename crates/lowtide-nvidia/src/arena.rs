//! An arena whose address never changes, so that graphs stay valid while it grows and shrinks.

use std::sync::Arc;

use lowtide_error::{Result, ensure};

use crate::driver::{Driver, PageAccess, PageProperties};
use crate::memory::Region;
use crate::owned::Owned;

/// Addresses for the whole of the card's memory, with pages behind the first few.
///
/// Each page is mapped by itself. A mapping can only be undone whole, so this lets the arena shrink to any size without
/// allocating.
pub struct Arena {
    pub region: Region,
    page_bytes: usize,
    /// Address and size.
    reservation: Owned<(usize, usize)>,
}

impl Arena {
    pub fn new(stream: &Arc<Owned>, page_bytes: usize) -> Result<Self> {
        let capacity = stream.context.device.memory_bytes()?.next_multiple_of(page_bytes);
        // SAFETY: the two functions are a pair, and `drop` unmaps every page first.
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

    /// No work may be running in it.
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
        // SAFETY: the range has just been mapped.
        unsafe { driver.set_access(start, self.end() - start, &PageAccess::read_write(device), 1) }
    }

    /// It goes on past failures: pages outlive their context, and one that may be gone must not be used again.
    fn shrink(&mut self, bytes: usize) {
        let context = &self.reservation.context;
        let _current = context.enter();
        while self.region.bytes > bytes {
            self.region.bytes -= self.page_bytes;
            // SAFETY: this is one whole mapping, and no work is running in it.
            let _ = unsafe { context.device.driver.unmap_pages(self.end(), self.page_bytes) };
        }
    }

    fn end(&self) -> usize {
        self.region.address + self.region.bytes
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.shrink(0);
    }
}
