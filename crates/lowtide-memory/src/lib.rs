//! Counting memory, taking it from the kernel, and reading the kernel's own count.

mod cgroup;
mod float_mode;
pub mod fork;
pub mod interrupt;
mod ledger;
mod mapping;
mod process;
mod size;
mod thread;
mod workspace;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use cgroup::host_room;
pub use float_mode::{FloatMode, FloatModeGuard};
pub use ledger::{Charge, Entry, Ledger, OverLimit, Purpose};
pub use mapping::{HUGE_PAGE, Mapping, page_size};
pub use process::{ProcessMemory, trim_heap};
pub use size::{Bytes, NotASize};
pub use thread::Thread;
pub use workspace::{FREE_WORKSPACE_BYTES, Reservation, Workspace};

/// Locks despite an earlier panic, which has been reported. State is only changed once the work has succeeded.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
