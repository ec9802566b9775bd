//! Counting memory, taking it from the kernel, and reading the kernel's own count.

pub mod fork;
mod ledger;
mod mapping;
mod process;
mod size;
mod thread;

pub use ledger::{Charge, Entry, Ledger, OverLimit, Purpose};
pub use mapping::{HUGE_PAGE, Mapping, page_size};
pub use process::{ProcessMemory, trim_heap};
pub use size::{Bytes, NotASize};
pub use thread::Thread;
