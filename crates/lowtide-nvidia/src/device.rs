//! Queries about a GPU. None of them needs or creates a context, so none takes GPU memory.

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

/// One GPU, as the CUDA driver sees it.
#[derive(Clone, Copy)]
pub struct Device {
    /// The driver that it belongs to.
    pub driver: &'static Driver,
    /// The `CUdevice`.
    pub id: c_int,
}

impl Device {
    /// Finds the GPU with this number, counting only those that `CUDA_VISIBLE_DEVICES` shows.
    pub fn new(driver: &'static Driver, ordinal: usize) -> Result<Self> {
        let (mut count, mut id) = (0, 0);
        // SAFETY: the call only writes `count`.
        unsafe { driver.device_count(&mut count) }?;
        ensure!(
            ordinal < count as usize,
            Device,
            "there is no GPU number {ordinal}: this process sees {count}, numbered from 0. Check the device's name and \
             CUDA_VISIBLE_DEVICES"
        );
        // SAFETY: the ordinal was checked against the count, and the call only writes `id`.
        unsafe { driver.device(&mut id, ordinal as c_int) }?;
        Ok(Self { driver, id })
    }

    /// The product name, such as `NVIDIA H100`.
    pub fn name(self) -> Result<String> {
        self.text(Driver::device_name)
    }

    /// The PCI address, by which NVML identifies the GPU.
    pub fn bus_id(self) -> Result<String> {
        self.text(Driver::device_bus_id)
    }

    /// The size of the GPU's whole memory.
    pub fn memory_bytes(self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: the call only writes `bytes`.
        unsafe { self.driver.device_memory(&mut bytes, self.id) }.map(|()| bytes)
    }

    /// Whether any code in the process has retained the GPU's primary context.
    pub fn has_primary_context(self) -> Result<bool> {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: the call only writes `flags` and `active`.
        unsafe { self.driver.primary_state(self.id, &mut flags, &mut active) }.map(|()| active != 0)
    }

    /// Reads the GPU's size and limits. Fails if it is too old for lowtide, or lacks virtual memory management.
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
        // SAFETY: the call reads the properties and only writes `page_bytes`.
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
        // SAFETY: the call only writes `value`.
        unsafe { self.driver.device_attribute(&mut value, attribute, self.id) }.map(|()| value as usize)
    }

    fn text(self, query: unsafe fn(&Driver, *mut u8, c_int, c_int) -> Result<()>) -> Result<String> {
        let mut text = [0; 256];
        // SAFETY: both queries write at most the capacity that they are given, which leaves the last byte zero.
        unsafe { query(self.driver, text.as_mut_ptr(), text.len() as c_int - 1, self.id) }?;
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
    }
}
