//! The gather kernel, which copies the rows of a table that a list of indices selects.
//!
//! The table is `[outer, size, inner]` and the output is `[outer, count, inner]`, both contiguous. The loops go over
//! `outer` and then over the indices, copying `inner` elements at a time. The indices come from the user's data, so
//! each is checked as it is read.

use std::sync::atomic::{AtomicBool, Ordering};

use lowtide_compile::{Fault, Gather};
use lowtide_ir::DType;

use crate::buffers::View;
use crate::context::{Context, Failure, Outcome, Task};
use crate::job::Job;
use crate::machine::{Machine, Split};

pub struct GatherJob {
    data: View<3>,
    indices: View<1>,
    output: View<3>,
    has_long_indices: bool,
    from_end: bool,
    row_bytes: usize,
    /// A unit is one row of the output.
    split: Split,
}

impl GatherJob {
    pub fn new(gather: &Gather, machine: Machine) -> Self {
        let output = View::<3>::new(&gather.output);
        let row_bytes = output.shape[2] * gather.data.dtype.size();
        Self {
            data: View::new(&gather.data),
            indices: View::new(&gather.indices),
            output,
            has_long_indices: gather.indices.dtype == DType::I64,
            from_end: gather.from_end,
            row_bytes,
            split: machine.split(output.shape[0] * output.shape[1], 5 + row_bytes / 8),
        }
    }

    /// Copies the task's rows. It stops and returns false at the first index that is out of range.
    ///
    /// # Safety
    /// `task` must be [valid](crate::job) for this job, and `row_bytes` must equal `self.row_bytes`.
    #[inline(always)]
    unsafe fn copy_rows(&self, task: Task, row_bytes: usize) -> bool {
        let [data, output] = [&self.data, &self.output].map(|view| view.start::<u8>(task.buffers));
        let (indices, size, count) =
            (self.indices.start::<i32>(task.buffers), self.data.shape[1], self.output.shape[1]);
        let (mut outer, mut position) = (task.units.start / count, task.units.start % count);
        for unit in task.units {
            // SAFETY: the operands are checked and contiguous. `position < count`, `index` is tested against `size`
            // before it is used, and output row `unit` belongs to this task alone.
            unsafe {
                let index = if self.has_long_indices {
                    *indices.cast::<i64>().add(position)
                } else {
                    (*indices.add(position)).into()
                };
                let index = if self.from_end && index < 0 { index + size as i64 } else { index };
                if !(0..size as i64).contains(&index) {
                    return false;
                }
                let source = data.add((outer * size + index as usize) * row_bytes);
                source.copy_to_nonoverlapping(output.add(unit * row_bytes), row_bytes);
            }
            (outer, position) = if position + 1 == count { (outer + 1, 0) } else { (outer, position + 1) };
        }
        true
    }
}

impl Job for GatherJob {
    fn name(&self) -> &'static str {
        "row copies"
    }

    fn split(&self) -> Split {
        self.split
    }

    unsafe fn run(&self, context: &mut Context) -> Outcome {
        let failed = AtomicBool::new(false);
        context.run(self.split, &|task| {
            // SAFETY: `Context::run` made the task from this job's split, and both branches pass the value of
            // `self.row_bytes`.
            let in_range = unsafe {
                // Rows of one float are common, and a constant size lets the compiler replace `memcpy` with a move.
                if self.row_bytes == 4 { self.copy_rows(task, 4) } else { self.copy_rows(task, self.row_bytes) }
            };
            if !in_range {
                failed.store(true, Ordering::Relaxed);
            }
        })?;
        if failed.into_inner() { Err(Failure::Fault(Fault::IndexOutOfRange)) } else { Ok(()) }
    }
}
