//! Packs a filter from where it lies in memory to where it will stay, on the pool. Nothing here allocates, since that
//! would leave a malloc arena behind each worker.

use std::ops::Range;

use lowtide_compile::FilterPart;
use lowtide_ir::{DType, widen};
use lowtide_os::HUGE_PAGE;

use super::packing::{Packing, Panel, interleave};
use crate::ranges::{part, pieces};
use crate::simd::{MAX_LANES, Vector, dispatch};
use crate::threads::ThreadPool;

/// More threads would only wait for memory.
const MAX_THREADS: usize = 8;
const TASK_BYTES: usize = 64 << 10;
/// The terms that are copied side by side from a filter that is stored by columns. More would evict each other.
const TERMS_AT_ONCE: usize = 8;

struct Work<'a> {
    packing: Packing,
    part: &'a FilterPart<'a>,
    panels: Range<usize>,
    /// The whole filter's.
    packed: *mut f32,
}

// SAFETY: each task writes a part of `packed` that no other touches.
unsafe impl Sync for Work<'_> {}

/// Returns false if a task panicked.
#[must_use]
pub fn pack_in_place(packing: Packing, source: &FilterPart, packed: &mut [f32], pool: &mut ThreadPool) -> bool {
    let FilterPart { rows, bytes, term_strides, .. } = source;
    let panels = packing.panels_of(rows);
    let (first, last) = (packing.panel(panels.start), packing.panel(panels.end - 1));
    let written = first.offset..last.offset + last.stride * packing.depth;
    assert!(source.is_within_its_bytes() && written.end + MAX_LANES <= packed.len());
    if rows.end == packing.shape.rows() {
        packed[written.end..].fill(0.0);
    }
    let work = &Work { packing, part: source, panels, packed: packed.as_mut_ptr() };
    let mut distribute = |units: usize, most_tasks: usize, run: &(dyn Fn(Range<usize>) + Sync)| {
        let tasks = most_tasks.clamp(1, units);
        if tasks == 1 {
            run(0..units);
            return true;
        }
        pool.run(tasks as u32, tasks.min(MAX_THREADS), &|task, _, _| run(part(units, tasks, task)))
    };
    // Threads that meet a new huge page together would each have the kernel clear one.
    let pages = written.len().div_ceil(HUGE_PAGE / size_of::<f32>());
    let tasks = bytes.len().min(written.len() * size_of::<f32>()) / TASK_BYTES;
    // SAFETY: the assertion above bounds all that is read and written, and no two tasks have the same units.
    unsafe {
        distribute(pages, pages, &|some| {
            some.for_each(|page| work.prefault(written.start + part(written.len(), pages, page).end))
        }) && if let Some(strides) = *term_strides {
            distribute(packing.depth, tasks, &|terms| dispatch!(packing.simd, from_columns(work, strides, terms)))
        } else {
            distribute(work.panels.len(), tasks, &|panels| dispatch!(packing.simd, from_rows(work, panels)))
        }
    }
}

impl Work<'_> {
    unsafe fn prefault(&self, end: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.packed.add(end - 1).write_volatile(0.0) }
    }

    /// Up to a vector of weights, from the element with this index on.
    #[inline(always)]
    fn load<V: Vector>(&self, first: usize, count: usize) -> V {
        let size = self.part.dtype.size();
        let bytes = &self.part.bytes[first * size..][..count * size];
        if self.part.dtype == DType::F32 {
            // SAFETY: the slice has these lanes.
            return unsafe { V::load_some(bytes.as_ptr().cast(), count) };
        }
        let (mut halves, mut lanes) = ([0u16; MAX_LANES], [0.0; MAX_LANES]);
        let half_bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut halves);
        // A copy of a known length needs no call.
        if count == V::LANES {
            half_bytes[..2 * V::LANES].copy_from_slice(bytes)
        } else {
            half_bytes[..2 * count].copy_from_slice(bytes)
        }
        widen(self.part.dtype, &halves[..V::LANES], &mut lanes[..V::LANES]);
        V::from_array(&lanes)
    }

    #[inline(always)]
    fn factors<V: Vector>(&self, rows: Range<usize>) -> Option<V> {
        Some(V::from_slice(&self.part.scale?[rows]))
    }
}

#[inline(always)]
unsafe fn from_rows<V: Vector>(work: &Work, panels: Range<usize>) {
    for Panel { offset, stride, channel, width, .. } in
        panels.map(|index| work.packing.panel(work.panels.start + index))
    {
        for columns in pieces(width, V::LANES) {
            let rows = channel + columns.start..channel + columns.end;
            let first = (rows.start - work.part.rows.start) * work.packing.depth;
            let source = work.part.bytes.as_ptr().cast::<f32>().wrapping_add(first);
            let target = work.packed.wrapping_add(offset + columns.start);
            let (count, factors) = (rows.len(), work.factors::<V>(rows));
            // SAFETY: the caller's promise.
            unsafe {
                interleave(&work.packing.shape, source, count, factors, target, [stride, stride - columns.start])
            };
        }
    }
}

/// Columns are already in a panel's order, and only need cutting.
#[inline(always)]
unsafe fn from_columns<V: Vector>(
    work: &Work,
    [input_stride, row_stride, tap_stride]: [usize; 3],
    terms: Range<usize>,
) {
    let shape = work.packing.shape;
    for some in pieces(terms.len(), TERMS_AT_ONCE) {
        let first = terms.start + some.start;
        let starts: [usize; TERMS_AT_ONCE] = std::array::from_fn(|index| {
            let (tap, input) = ((first + index) / shape.inputs, (first + index) % shape.inputs);
            input * input_stride + tap / shape.width * row_stride + tap % shape.width * tap_stride
        });
        for Panel { offset, stride, channel, width, .. } in work.panels.clone().map(|index| work.packing.panel(index)) {
            for columns in pieces(width, V::LANES) {
                let rows = channel + columns.start..channel + columns.end;
                let (row, factors) = (rows.start - work.part.rows.start, work.factors::<V>(rows));
                for (term, &start) in (first..).zip(&starts[..some.len()]) {
                    let weights = work.load::<V>(row + start, columns.len());
                    // SAFETY: the caller's promise; the store ends with the panel's row.
                    unsafe {
                        let target = work.packed.add(offset + term * stride + columns.start);
                        (if let Some(factors) = factors { weights * factors } else { weights })
                            .store_some(target, stride - columns.start);
                    }
                }
            }
        }
    }
}
