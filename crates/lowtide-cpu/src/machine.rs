//! x

use lowtide_compile::ALIGNMENT;

use crate::simd::Simd;

/// Work of fewer cycles than this is not worth another thread.
const CYCLES_FOR_A_THREAD: usize = 8_000;
/// Enough tasks to even out the threads' speeds.
const TASKS_FOR_A_THREAD: usize = 8;
/// A few milliseconds. An interrupt is noticed between tasks, so long work is cut into tasks no longer than this.
const CYCLES_FOR_A_TASK: usize = 10_000_000;

/// All that a job is tuned for.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub simd: Simd,
    pub threads: usize,
    /// Takes the methods that need the least memory, which leaves out Winograd's.
    pub is_frugal: bool,
}

impl Machine {
    /// The threads that work of about this many cycles should use.
    pub fn threads_for(self, cycles: usize) -> usize {
        (cycles / CYCLES_FOR_A_THREAD).clamp(1, self.threads)
    }

    /// Shares out `units` like pieces of work.
    pub fn split(self, units: usize, cycles_each: usize) -> Split {
        let cycles = units.saturating_mul(cycles_each);
        let threads = self.threads_for(cycles).min(units);
        let each = (cycles / threads / CYCLES_FOR_A_THREAD).clamp(1, TASKS_FOR_A_THREAD);
        let tasks = if threads == 1 { 1 } else { threads * each };
        let tasks = tasks.max((cycles / CYCLES_FOR_A_TASK).min(u32::MAX as usize));
        Split { units, tasks: tasks.min(units), threads, scratch_each: 0 }
    }
}

/// How a job's units of work are shared out. It never affects the results.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    pub units: usize,
    pub tasks: usize,
    pub threads: usize,
    pub scratch_each: usize,
}

impl Split {
    /// One task for each unit, for units that are large.
    pub fn one_task_per_unit(units: usize, threads: usize) -> Self {
        Self { units, tasks: units.min(u32::MAX as usize), threads: threads.min(units), scratch_each: 0 }
    }

    /// Gives each thread this many bytes, at the start of the step's scratch.
    pub fn with_scratch(self, bytes: usize) -> Self {
        Self { scratch_each: bytes.next_multiple_of(ALIGNMENT), ..self }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.threads * self.scratch_each
    }
}
