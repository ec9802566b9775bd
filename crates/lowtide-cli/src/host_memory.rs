//! Checks that the machine or container has room for an input.
//!
//! Inputs lie outside the runtime's limit, so nothing else would refuse one. The kernel would grant the address space,
//! and then kill the process when it used it.

use std::fmt::Display;

use lowtide::{Bytes, Result};
use lowtide_error::bail;

/// Anything smaller passes unchecked, since reading the kernel's figures would slow a run over many small pictures.
const SMALL_BYTES: usize = 4 << 20;

/// Fails with a `MemoryLimit` error that names `what`, if there are not this many bytes left.
pub fn check(bytes: usize, what: impl Display) -> Result<()> {
    if bytes < SMALL_BYTES {
        return Ok(());
    }
    match lowtide_os::host_room().into_iter().chain(lowtide_os::procfs::available_bytes()).min() {
        Some(room) if bytes > room => bail!(
            MemoryLimit,
            "no room for {what}: {} is needed, and this machine or container has {} left. Use a smaller input",
            Bytes(bytes),
            Bytes(room)
        ),
        _ => Ok(()),
    }
}
