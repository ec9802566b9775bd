//! The memory planner, which gives each buffer an offset in the arena so that buffers that are live at the same time
//! never overlap.
//!
//! This is offline dynamic storage allocation: the size and the live range of every buffer are known beforehand, and
//! the aim is the smallest arena.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use crate::buffer::ALIGNMENT;

/// A buffer that needs a place in the arena.
#[derive(Clone, Debug)]
pub struct Request {
    pub bytes: usize,
    /// The buffer's live range, from the first step that uses it to the last.
    pub alive: RangeInclusive<usize>,
}

impl Request {
    fn padded(&self) -> usize {
        self.bytes.next_multiple_of(ALIGNMENT)
    }

    fn duration(&self) -> usize {
        self.alive.end() - self.alive.start() + 1
    }
}

/// First fit is used while the average buffer is live together with at most this many earlier ones. Real networks stay
/// below that.
const MAX_MEAN_OVERLAPS: usize = 128;

/// A sort key for first fit. Requests with a higher key are placed first.
type Priority = fn(&Request) -> (usize, usize);

/// Returns the largest number of bytes that are live at once. No placement can make the arena smaller than this.
pub fn lower_bound(requests: &[Request]) -> usize {
    let starts = requests.iter().map(|request| (*request.alive.start(), request.padded() as i128));
    let ends = requests.iter().map(|request| (request.alive.end() + 1, -(request.padded() as i128)));
    let mut changes: Vec<_> = starts.chain(ends).collect();
    changes.sort_unstable();
    let totals = changes.iter().scan(0, |alive, (_, change)| {
        *alive += change;
        Some(*alive)
    });
    totals.max().unwrap_or(0).try_into().unwrap_or(usize::MAX)
}

/// Returns an offset for each request, and the size of the arena.
///
/// Finding the best placement is NP-hard. First fit usually comes close to it in at least one of a few orders, so those
/// are tried until one reaches the lower bound. First fit takes time for each pair of buffers that are live together,
/// so a graph with very many such pairs is placed in a single pass instead.
pub fn place(requests: &[Request]) -> (Vec<usize>, usize) {
    if overlaps(requests) > MAX_MEAN_OVERLAPS * requests.len() {
        return in_order_of_time(requests);
    }
    let priorities: [Priority; 4] = [
        |request| (request.bytes, 0),
        |request| (request.bytes.saturating_mul(request.duration()), 0),
        |request| (request.bytes, *request.alive.end()),
        |request| (*request.alive.end(), request.bytes),
    ];
    let bound = lower_bound(requests);
    let mut best = first_fit(requests, priorities[0]);
    for priority in &priorities[1..] {
        if best.1 > bound {
            best = std::cmp::min_by_key(best, first_fit(requests, *priority), |(_, size)| *size);
        }
    }
    best
}

/// Lists the start and the end of every live range as (step, is a start, request), sorted by step with ends before
/// starts. A range ends at the step after its last use.
fn events(requests: &[Request]) -> Vec<(usize, bool, usize)> {
    let both = |(index, Request { alive, .. }): (usize, &Request)| {
        [(*alive.start(), true, index), (alive.end() + 1, false, index)]
    };
    let mut events: Vec<_> = requests.iter().enumerate().flat_map(both).collect();
    events.sort_unstable();
    events
}

/// Counts the pairs of requests that are live at the same time.
fn overlaps(requests: &[Request]) -> usize {
    let step = |(alive, pairs): (usize, usize), (_, starts, _)| {
        if starts { (alive + 1, pairs + alive) } else { (alive - 1, pairs) }
    };
    events(requests).into_iter().fold((0, 0), step).1
}

/// Places the requests as a best-fit allocator would: each takes the smallest gap that is large enough when its live
/// range starts.
fn in_order_of_time(requests: &[Request]) -> (Vec<usize>, usize) {
    // Free gaps are indexed both from start to end and by (length, start). The last gap is unbounded. Offsets are
    // `u128` so that no sum can overflow.
    let (mut gaps, mut by_length) = (BTreeMap::from([(0, u128::MAX)]), BTreeSet::from([(u128::MAX, 0)]));
    let (mut offsets, mut size) = (vec![0u128; requests.len()], 0);
    for (_, starts, index) in events(requests).into_iter().filter(|&(.., index)| requests[index].bytes > 0) {
        let bytes = requests[index].padded() as u128;
        let (mut start, mut end) = (offsets[index], offsets[index] + bytes);
        let mut take = |gaps: &mut BTreeMap<u128, u128>, start: u128| {
            gaps.remove(&start).inspect(|end| _ = by_length.remove(&(end - start, start)))
        };
        if !starts {
            end = take(&mut gaps, end).unwrap_or(end);
            if let Some((&before, _)) = gaps.range(..start).next_back().filter(|(_, until)| **until == start) {
                take(&mut gaps, before);
                start = before;
            }
        } else if let Some(&(length, first)) = by_length.range((bytes, 0)..).next() {
            gaps.remove(&first);
            by_length.remove(&(length, first));
            (offsets[index], start, end) = (first, first + bytes, first + length);
            size = size.max(start);
        }
        if start < end {
            gaps.insert(start, end);
            by_length.insert((end - start, start));
        }
    }
    let narrow = |bytes: u128| usize::try_from(bytes).unwrap_or(usize::MAX);
    (offsets.into_iter().map(narrow).collect(), narrow(size))
}

/// Places the requests in order of `priority`, each at the lowest offset that is free for its whole live range.
fn first_fit(requests: &[Request], priority: Priority) -> (Vec<usize>, usize) {
    let mut order: Vec<usize> = (0..requests.len()).collect();
    order.sort_by_key(|&index| Reverse(priority(&requests[index])));
    let (mut offsets, mut size) = (vec![0usize; requests.len()], 0);
    // Placed buffers are grouped by the length of their live range: class `k` holds (first step, index) of those that
    // live for at most 2^k steps. That limits how far back a search for conflicts must look, so long graphs are planned
    // in about linear time.
    let mut placed: Vec<BTreeSet<(usize, usize)>> = Vec::new();
    let mut taken = Vec::new();
    for index in order {
        let request = &requests[index];
        let (first, last) = (*request.alive.start(), *request.alive.end());
        taken.clear();
        for (class, members) in placed.iter().enumerate() {
            let nearby = members.range((first.saturating_sub(1 << class), 0)..=(last, usize::MAX));
            let conflicts = nearby.map(|&(_, other)| other).filter(|&other| *requests[other].alive.end() >= first);
            taken.extend(
                conflicts.map(|other| (offsets[other], offsets[other].saturating_add(requests[other].padded()))),
            );
        }
        taken.sort_unstable();
        let mut offset = 0usize;
        for &(start, end) in &taken {
            if offset.saturating_add(request.padded()) <= start {
                break;
            }
            offset = offset.max(end);
        }
        offsets[index] = offset;
        size = size.max(offset.saturating_add(request.padded()));
        let class = request.duration().next_power_of_two().ilog2() as usize;
        placed.resize_with(placed.len().max(class + 1), BTreeSet::new);
        placed[class].insert((first, index));
    }
    (offsets, size)
}

/// Places every buffer separately, with at least `gap` unused bytes on both sides, so that tests can detect stray
/// writes.
pub fn place_apart(requests: &[Request], gap: usize) -> (Vec<usize>, usize) {
    let gap = gap.next_multiple_of(ALIGNMENT);
    let mut end = gap;
    let next = |request: &Request| {
        let offset = end;
        end += request.padded() + gap;
        offset
    };
    (requests.iter().map(next).collect(), end)
}
