//! Finds the steps that need not wait for the previous one, such as an attention's query, key and value projections.
//!
//! A step is independent of another if neither writes memory that the other uses. Whole buffers are compared, so steps
//! that fill different parts of one buffer still wait. That is deliberate: overlapping the phases of a transposed
//! convolution makes a U-Net slower.

use std::ops::Range;

use lowtide_compile::{BufferId, Place, Plan, Step};

/// Overlapping more steps than this gains nothing, and the bound keeps the search linear in the plan's length.
const MAX_CONCURRENT_STEPS: usize = 4;

/// Whether step `index` can run at the same time as all the steps in `first..index`.
pub fn is_independent(plan: &Plan, first: usize, index: usize) -> bool {
    let (earlier, step) = (&plan.steps[first..index], &plan.steps[index]);
    let conflicts = |writer: &Step, other: &Step| {
        let touched = || other.kernel.inputs().into_iter().map(|input| input.buffer).chain(written(other));
        // A check never overlaps, so that the caller gets its message and not the fault that it guards against.
        writer.check_message.is_some()
            || written(writer).any(|buffer| touched().any(|other| may_overlap(plan, buffer, other)))
    };
    (1..MAX_CONCURRENT_STEPS).contains(&earlier.len())
        && !earlier.iter().any(|it| conflicts(it, step) || conflicts(step, it))
}

fn written(step: &Step) -> impl Iterator<Item = BufferId> {
    [step.kernel.output().buffer].into_iter().chain(step.scratch)
}

fn may_overlap(plan: &Plan, a: BufferId, b: BufferId) -> bool {
    let range = |id| match plan.buffer(id).place {
        Place::Arena { offset, .. } => offset..offset + plan.buffer(id).bytes,
        _ => Range::default(),
    };
    a == b || (range(a).start < range(b).end && range(b).start < range(a).end)
}
