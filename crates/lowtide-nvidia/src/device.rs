//! What the driver says about a GPU. None of it needs a context.

use std::ffi::{CStr, c_int};

use lowtide_error::{Result, ensure};

use crate::driver::{self, Driver, PageProperties};

/// Turing is the first architecture with the `mma.sync` and `ldmatrix` instructions that the kernels use.
const OLDEST_ARCHITECTURE: usize = 75;

/// The PCI address of GPU `ordinal`, by which NVML identifies it. Asking creates no context.
pub fn bus_id(ordinal: usize) -> Result<String> {
    Device::new(Driver::get()?, ordinal)?.bus_id()
}

/// The size and limits of a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Properties {
    /// The compute capability, such as 90 for sm_90.
    pub architecture: usize,
    /// The number of streaming multiprocessors.
    pub multiprocessors: usize,
    /// The most threads that can be resident on one multiprocessor.
    pub threads_per_multiprocessor: usize,
    /// The most shared memory that one block may have.
    pub shared_bytes: usize,
    /// The granularity in which the driver maps memory.
    pub page_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct Device {
    pub driver: &'static Driver,
    pub id: c_int,
}

impl Device {
    pub fn new(driver: &'static Driver, ordinal: usize) -> Result<Self> {
        let (mut count, mut id) = (0, 0);
        // SAFETY: it only writes the result.
        unsafe { driver.device_count(&mut count) }?;
        ensure!(
            ordinal < count as usize,
            Device,
            "there is no GPU number {ordinal}: this process sees {count}, numbered from 0. Check the device's name and \
             CUDA_VISIBLE_DEVICES"
        );
        // SAFETY: as above.
        unsafe { driver.device(&mut id, ordinal as c_int) }?;
        Ok(Self { driver, id })
    }

    pub fn name(self) -> Result<String> {
        self.text(Driver::device_name)
    }

    pub fn bus_id(self) -> Result<String> {
        self.text(Driver::device_bus_id)
    }

    pub fn memory_bytes(self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: it only writes the result.
        unsafe { self.driver.device_memory(&mut bytes, self.id) }.map(|()| bytes)
    }

    /// Whether anything in the process holds its primary context.
    pub fn has_primary_context(self) -> Result<bool> {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: it only writes the results.
        unsafe { self.driver.primary_state(self.id, &mut flags, &mut active) }.map(|()| active != 0)
    }

    /// Refuses a card that cannot run lowtide.
    pub fn properties(self) -> Result<Properties> {
        let architecture =
            10 * self.attribute(driver::DEVICE_CAPABILITY_MAJOR)? + self.attribute(driver::DEVICE_CAPABILITY_MINOR)?;
        ensure!(
            architecture >= OLDEST_ARCHITECTURE,
            Device,
            "the {} is sm_{architecture}, and lowtide needs sm_{OLDEST_ARCHITECTURE} (Turing) or later. Use the CPU",
            self.name()?
        );
        ensure!(
            self.attribute(driver::DEVICE_HAS_VIRTUAL_MEMORY)? != 0,
            Device,
            "the {} lacks virtual memory management. On a virtual GPU, enable unified memory; or use the CPU",
            self.name()?
        );
        let mut page_bytes = 0;
        // SAFETY: it only writes the result.
        unsafe { self.driver.page_bytes(&mut page_bytes, &PageProperties::on(self.id), 0) }?;
        Ok(Properties {
            architecture,
            multiprocessors: self.attribute(driver::DEVICE_MULTIPROCESSORS)?,
            threads_per_multiprocessor: self.attribute(driver::DEVICE_THREADS_PER_MULTIPROCESSOR)?,
            shared_bytes: self.attribute(driver::DEVICE_SHARED_BYTES_PER_BLOCK)?,
            page_bytes,
        })
    }

    fn attribute(self, attribute: c_int) -> Result<usize> {
        let mut value = 0;
        // SAFETY: it only writes the result.
        unsafe { self.driver.device_attribute(&mut value, attribute, self.id) }.map(|()| value as usize)
    }

    fn text(self, query: unsafe fn(&Driver, *mut u8, c_int, c_int) -> Result<()>) -> Result<String> {
        let mut text = [0; 256];
        // SAFETY: the query writes no more than the capacity that it is given.
        unsafe { query(self.driver, text.as_mut_ptr(), text.len() as c_int - 1, self.id) }?;
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
    }
}
