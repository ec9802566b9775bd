//! Counts memory against a limit.
//!
//! Whatever lowtide is about to allocate is first charged to a [`Ledger`], which refuses what does not fit. Heap that is
//! needed only for a moment is reserved in a [`Workspace`], which draws on a ledger. [`Memory`] is an allocated block.

#![forbid(unsafe_code)]

mod block;
mod ledger;
mod size;
mod workspace;

pub use block::Memory;
pub use ledger::{Charge, Entry, Ledger, OverLimit, Purpose};
pub use size::{Bytes, NotASize};
pub use workspace::{FREE_WORKSPACE_BYTES, Reservation, Workspace};
