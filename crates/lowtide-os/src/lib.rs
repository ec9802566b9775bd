//! What lowtide asks of the operating system and the processor, behind safe interfaces.
//!
//! Everything here is written for a guest in someone else's process. Memory and threads go back completely when they
//! are dropped, a fork is safe at any moment, and no setting of the process or of the caller's thread stays changed.
//! The one exception is `supervisor`, which is for a command that owns its process.
//!
//! Each file wraps one facility, and can be read alone. `fork` and `interrupt` are the two that shape the other crates.

mod cgroup;
mod file;
mod float_mode;
pub mod fork;
pub mod interrupt;
mod lock;
mod mapping;
mod poll;
mod process;
pub mod procfs;
#[cfg(target_os = "linux")]
pub mod supervisor;
mod thread;
mod thread_heap;

pub use cgroup::{Cgroup, Room, host_room};
pub use file::{effective_user, open_nonblocking};
pub use float_mode::{FloatMode, FloatModeGuard};
pub use lock::lock;
pub use mapping::{HUGE_PAGE, Mapping, page_size};
pub use poll::{PollEntry, poll_until};
pub use process::{ProcessMemory, trim_heap};
pub use thread::{Thread, thread_id, thread_time};
pub use thread_heap::trim_thread_heap;
