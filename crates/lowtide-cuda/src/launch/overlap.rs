//! Finds the steps that need not wait for the one before, such as the three projections of an attention.
//!
//! Steps that fill parts of one buffer still wait. Overlapping the phases of transposed convolutions slows a U-Net down.

use std::ops::Range;

use lowtide_compile::{BufferId, Place, Plan, Step};

/// More than this gain nothing, and the bound keeps the search linear.
const MOST_AT_ONCE: usize = 4;

/// Whether step `index` can run beside all the steps from `first` to it.
pub fn is_independent(plan: &Plan, first: usize, index: usize) -> bool {
    let (earlier, step) = (&plan.steps[first..index], &plan.steps[index]);
    let disturbs = |writer: &Step, other: &Step| {
        let touched = || other.kernel.inputs().into_iter().map(|input| input.buffer).chain(written(other));
        // A check finishes first, so that the caller gets its message and not the fault that it guards against.
        writer.check_message.is_some()
            || written(writer).any(|buffer| touched().any(|other| may_overlap(plan, buffer, other)))
    };
    (1..MOST_AT_ONCE).contains(&earlier.len()) && !earlier.iter().any(|it| disturbs(it, step) || disturbs(step, it))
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
