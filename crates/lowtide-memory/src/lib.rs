//! Counting memory, taking it from the kernel, and reading the kernel's own count.

pub mod fork;
mod ledger;
mod mapping;
mod process;
mod size;
mod thread;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use ledger::{Charge, Entry, Ledger, OverLimit, Purpose};
pub use mapping::{HUGE_PAGE, Mapping, page_size};
pub use process::{ProcessMemory, trim_heap};
pub use size::{Bytes, NotASize};
pub use thread::Thread;

/// Locks despite an earlier panic, which has been reported. State is only changed once the work has succeeded.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
