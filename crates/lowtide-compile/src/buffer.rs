//! The buffers that a plan's kernels read and write, and where each of them lives.

use std::ops::RangeInclusive;
use std::sync::Arc;

/// The alignment in bytes of every weight and of every buffer in the arena. The caller's inputs and outputs are aligned
/// only to their element size.
pub const ALIGNMENT: usize = 256;

/// An index into [`Plan::buffers`](crate::Plan::buffers).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub usize);

/// A range of memory that kernels read or write. They never touch a byte outside it.
#[derive(Clone, Debug)]
pub struct Buffer {
    pub place: Place,
    pub bytes: usize,
    /// The source model's layer that produces the buffer's contents.
    pub origin: Arc<str>,
}

/// Where a buffer lives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// In the arena of the lane that runs the call, `offset` bytes from its start.
    Arena {
        offset: usize,
        /// The buffer's live range, which is the steps during which no other buffer may use its bytes.
        alive: RangeInclusive<usize>,
    },
    /// In the weight with this index in [`Plan::weights`](crate::Plan::weights).
    Weight(usize),
    /// In the caller's input with this index, whose address may differ in each call.
    Input(usize),
    /// In the caller's output with this index.
    Output(usize),
}
