//! Whether the machine can hold an input. Inputs lie outside the runtime's limit, so nothing else refuses them, and
//! the kernel would grant the addresses and then kill the process for using them.

use std::fmt::Display;

use lowtide::{Bytes, Result};
use lowtide_error::bail;

/// Below this the kernel is not asked, since asking would slow a run over many small pictures.
const SMALL_BYTES: usize = 4 << 20;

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
