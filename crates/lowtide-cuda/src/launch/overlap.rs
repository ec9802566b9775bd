//! Finds the steps that need not wait for the one before, such as the three projections of an attention, or the phases
//! of a transposed convolution.

use std::ops::Range;

use lowtide_compile::{BufferId, Operand, Place, Plan, Step};
use lowtide_ir::Layout;

/// More than this gain nothing, and the bound keeps the search linear.
const MOST_AT_ONCE: usize = 4;

/// Whether step `index` can run beside all the steps from `first` to it.
pub fn is_independent(plan: &Plan, first: usize, index: usize) -> bool {
    let (earlier, step) = (&plan.steps[first..index], &plan.steps[index]);
    let disturbs = |writer: &Step, other: &Step| {
        let used = || other.kernel.inputs().into_iter().map(|input| input.buffer).chain(other.scratch);
        let mut written = [writer.kernel.output().buffer].into_iter().chain(writer.scratch);
        written.any(|buffer| used().any(|other| may_overlap(plan, buffer, other)))
    };
    let conflicts = |other: &Step| {
        disturbs(other, step) || disturbs(step, other) || may_collide(plan, step.kernel.output(), other.kernel.output())
    };
    (1..MOST_AT_ONCE).contains(&earlier.len()) && !earlier.iter().any(conflicts)
}

fn may_overlap(plan: &Plan, a: BufferId, b: BufferId) -> bool {
    let range = |id| match plan.buffer(id).place {
        Place::Arena { offset, .. } => offset..offset + plan.buffer(id).bytes,
        _ => Range::default(),
    };
    a == b || intersect(&range(a), &range(b))
}

/// Two steps may fill parts of one buffer. Reading beside a writer is another matter, as it could cache a stale line.
fn may_collide(plan: &Plan, a: &Operand, b: &Operand) -> bool {
    let share_buffer = a.buffer == b.buffer && a.dtype == b.dtype;
    may_overlap(plan, a.buffer, b.buffer) && !(share_buffer && interleave(&a.layout, &b.layout))
}

/// Whether each keeps to its own part of some period, and so they share no element.
fn interleave(a: &Layout, b: &Layout) -> bool {
    a.strides.iter().filter(|&&period| period > 0).any(|&period| {
        part_of_period(a, period).zip(part_of_period(b, period)).is_some_and(|(a, b)| !intersect(&a, &b))
    })
}

/// A range that holds the remainder of every element's position, unless they wrap around.
fn part_of_period(layout: &Layout, period: isize) -> Option<Range<isize>> {
    let start = layout.offset.rem_euclid(period);
    let mut axes = layout.shape.iter().zip(&layout.strides);
    let last = axes.try_fold(start, |last, (&size, stride)| {
        last.checked_add(stride.rem_euclid(period).checked_mul(size as isize - 1)?)
    })?;
    (last < period).then_some(start..last + 1)
}

fn intersect<T: Ord>(a: &Range<T>, b: &Range<T>) -> bool {
    a.start < b.end && b.start < a.end
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use lowtide_ir::Span;

    use super::*;

    #[test]
    fn the_phases_of_a_concatenated_picture_interleave() {
        let half = Layout::contiguous(&[2, 6, 6, 8]).sliced(3, Span::new(4, 4));
        let every_other = |start| Span { start, len: 3, step: 2 };
        let phase = |index: usize| half.sliced(1, every_other(index / 2)).sliced(2, every_other(index % 2));
        for (a, b) in (0..16).map(|pair| (pair / 4, pair % 4)) {
            assert_eq!(interleave(&phase(a), &phase(b)), a != b, "phases {a} and {b}");
        }
    }

    #[test]
    fn views_that_share_an_element_never_interleave() {
        let spans = |size: usize| {
            let all = (0..size).flat_map(move |start| [-1, 1, 2, 3].map(|step| (start, step)));
            let all = all.flat_map(move |(start, step)| (1..=size).map(move |len| Span { start, len, step }));
            all.filter(move |span| {
                (0..size as isize).contains(&(span.start as isize + span.step * (span.len as isize - 1)))
            })
        };
        let whole = &Layout::contiguous(&[3, 4]);
        let views = spans(3).flat_map(|rows| spans(4).map(move |columns| whole.sliced(0, rows).sliced(1, columns)));
        let views: Vec<_> = views.map(|view| (view.positions().collect::<HashSet<_>>(), view)).collect();
        for ((a_elements, a), (b_elements, b)) in views.iter().flat_map(|a| views.iter().map(move |b| (a, b))) {
            assert!(!interleave(a, b) || a_elements.is_disjoint(b_elements), "{a:?} and {b:?}");
        }
    }
}
