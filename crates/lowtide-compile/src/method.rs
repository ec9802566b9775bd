//! A target's choice of how to run one kernel, which the plan stores with the step.

use std::any::Any;
use std::fmt;

/// How a target runs one kernel: the algorithm, its tiling and the scratch memory that these need.
///
/// [`Target::choose`](crate::Target::choose) makes it once, while planning. Every lane that runs the plan shares it,
/// and downcasts it to the back end's own type.
pub trait Method: Any + Send + Sync {
    /// A few words for a printed plan, such as `winograd, 2 threads`.
    fn name(&self) -> String;

    /// The size of the step's scratch buffer.
    fn scratch_bytes(&self) -> usize;

    /// The host memory that the method points to, not counting the value itself.
    fn heap_bytes(&self) -> usize {
        0
    }
}

impl dyn Method {
    /// All the host memory that a step's method takes: its `Arc`, and what it points to.
    pub fn total_bytes(&self) -> usize {
        let reference_counts = 2 * size_of::<usize>();
        allocation_bytes(reference_counts + size_of_val(self)) + self.heap_bytes()
    }
}

impl fmt::Debug for dyn Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}

/// What glibc's `malloc` takes for a block of `bytes`: it adds a header of 8 bytes and rounds up to 16, or to 32 for
/// the smallest blocks.
pub fn allocation_bytes(bytes: usize) -> usize {
    (bytes + 8).next_multiple_of(16).max(32)
}
