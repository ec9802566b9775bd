//! GPU memory that other code allocated, such as a PyTorch tensor. None of this needs an open runtime.

use std::ffi::c_uint;

use lowtide_error::{Result, ensure};

use crate::context::Context;
use crate::device::Device;
use crate::driver::{self, Driver, Handle};
use crate::owned::Owned;

/// Gives the number of the GPU that holds the `bytes` bytes at `address`.
///
/// It refuses an address that is not GPU memory, and a range that overruns its allocation. A framework's allocator cuts
/// many tensors from one allocation, so an overrun into a neighbouring tensor cannot be detected.
pub fn device_of_pointer(address: usize, bytes: usize) -> Result<usize> {
    locate(Driver::get()?, address, bytes).map(|(ordinal, _)| ordinal)
}

/// Fills `bytes` from `address` on GPU `ordinal`. The copy follows the work that is queued in `stream`, or in the
/// default stream if none is given.
pub fn copy_to_host(ordinal: usize, address: usize, stream: Option<usize>, bytes: &mut [u8]) -> Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    let driver = Driver::get()?;
    let (found, owner) = locate(driver, address, bytes.len())?;
    ensure!(found == ordinal, Input, "the address {address:#x} is on GPU {found}, not on GPU {ordinal}");
    // Memory from a pool or from `cuMemMap` belongs to no context, so the primary one is used to copy it.
    let context = if owner == Handle::NULL {
        Context::primary(Device::new(driver, ordinal)?)
    } else {
        Context::borrowed(driver, owner)
    }?;
    let (current, stream) = (context.enter()?, Handle(stream.unwrap_or(0)));
    let own_stream = (!context.can_follow(&current, stream)?).then(|| Owned::stream(&context)).transpose()?;
    let stream = own_stream.as_ref().map_or(stream, Owned::raw);
    // SAFETY: `locate` checked the source range, and the copy is waited for while `bytes` is still borrowed.
    unsafe {
        current.copy_to_host(bytes.as_mut_ptr(), address, bytes.len(), stream)?;
        current.synchronize_stream(stream)
    }
}

/// Checks that a range is GPU memory, and gives the number of its GPU and the context that owns it.
fn locate(driver: &Driver, address: usize, bytes: usize) -> Result<(usize, Handle)> {
    let names = [
        driver::POINTER_MEMORY_TYPE,
        driver::POINTER_DEVICE_ORDINAL,
        driver::POINTER_CONTEXT,
        driver::POINTER_RANGE_START,
        driver::POINTER_RANGE_BYTES,
    ];
    // Some attributes are 32 bits wide. They fill the low half of their word, since the host is little-endian.
    let mut values = [0usize; 5];
    let places = values.each_mut().map(std::ptr::from_mut);
    // SAFETY: each place is a word, no attribute is wider, and the driver never dereferences the address.
    unsafe { driver.pointer_attributes(names.len() as c_uint, names.as_ptr(), places.as_ptr(), address) }?;
    let [kind, ordinal, context, start, size] = values;
    ensure!(
        kind == driver::MEMORY_TYPE_DEVICE,
        Input,
        "the address {address:#x} is not GPU memory. Pass host memory as a CPU tensor, and check that it was not freed"
    );
    let left = (start + size).saturating_sub(address);
    ensure!(
        size == 0 || bytes <= left,
        Input,
        "a tensor needs {bytes} bytes at {address:#x}, but that GPU allocation ends after {left}. Check its shape, \
         strides and element type"
    );
    Ok((ordinal, Handle(context)))
}
