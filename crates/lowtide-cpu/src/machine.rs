//! Describes the processor that jobs are tuned for, and divides a job's work among its threads.
//!
//! Each job estimates its cost in cycles. Small jobs stay on the calling thread, and large ones are cut into several
//! tasks for each thread, so that a slow thread does not delay the rest.

use lowtide_compile::ALIGNMENT;

use crate::simd::Simd;

/// The least work, in cycles, that is worth handing to another thread.
const CYCLES_FOR_A_THREAD: usize = 8_000;
/// This many tasks for each thread are enough to even out differences in the threads' speeds.
const TASKS_FOR_A_THREAD: usize = 8;
/// The longest task, which takes a few milliseconds. An interrupt is noticed only between tasks.
const CYCLES_FOR_A_TASK: usize = 10_000_000;

/// Everything apart from the kernel that the choice of a job depends on.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub simd: Simd,
    pub threads: usize,
    /// Prefers the methods that need the least memory, which rules out Winograd convolution.
    pub is_frugal: bool,
}

impl Machine {
    /// The number of threads to use for work of about this many cycles.
    pub fn threads_for(self, cycles: usize) -> usize {
        (cycles / CYCLES_FOR_A_THREAD).clamp(1, self.threads)
    }

    /// Divides `units` pieces of work, each of about `cycles_each` cycles, into tasks.
    pub fn split(self, units: usize, cycles_each: usize) -> Split {
        let cycles = units.saturating_mul(cycles_each);
        let threads = self.threads_for(cycles).min(units);
        let each = (cycles / threads / CYCLES_FOR_A_THREAD).clamp(1, TASKS_FOR_A_THREAD);
        let tasks = if threads == 1 { 1 } else { threads * each };
        let tasks = tasks.max((cycles / CYCLES_FOR_A_TASK).min(u32::MAX as usize));
        Split { units, tasks: tasks.min(units), threads, scratch_each: 0 }
    }
}

/// How a job's units are grouped into tasks, and how many threads run them. It never affects the results.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    pub units: usize,
    pub tasks: usize,
    pub threads: usize,
    /// The bytes of scratch for each thread.
    pub scratch_each: usize,
}

impl Split {
    /// A split for units that are large enough to be tasks of their own.
    pub fn one_task_per_unit(units: usize, threads: usize) -> Self {
        Self { units, tasks: units.min(u32::MAX as usize), threads: threads.min(units), scratch_each: 0 }
    }

    /// Gives each thread at least this many bytes of scratch, aligned to [`ALIGNMENT`].
    pub fn with_scratch(self, bytes: usize) -> Self {
        Self { scratch_each: bytes.next_multiple_of(ALIGNMENT), ..self }
    }

    /// The scratch of all the threads together.
    pub fn scratch_bytes(&self) -> usize {
        self.threads * self.scratch_each
    }
}
