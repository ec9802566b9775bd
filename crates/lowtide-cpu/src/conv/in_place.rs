//! Packs a filter straight from its stored bytes into its final buffer, using the lane's threads.
//!
//! The result has the layout that [`super::packing`] describes. A source that has one row for each output channel is
//! transposed, and the tasks divide its panels. A source that has its output channels side by side is only cut into
//! panels, and the tasks divide its terms.
//!
//! Nothing here allocates, because glibc would keep a `malloc` arena for each worker that did.

use std::ops::Range;

use lowtide_compile::FilterPart;
use lowtide_ir::{DType, widen};
use lowtide_os::HUGE_PAGE;

use super::packing::{Packing, Panel, interleave};
use crate::ranges::{part, pieces};
use crate::simd::{MAX_LANES, Vector, dispatch};
use crate::threads::ThreadPool;

/// Packing is limited by memory bandwidth, so more threads would not help.
const MAX_THREADS: usize = 8;
/// The least data that is worth a task of its own.
const TASK_BYTES: usize = 64 << 10;
/// The number of terms that [`from_columns`] copies together. With more, their cache lines would evict each other.
const TERMS_AT_ONCE: usize = 8;

/// What the tasks share. [`pack_in_place`] builds it after checking that the part lies within its bytes, and that its
/// panels lie within `packed`.
struct Work<'a> {
    packing: Packing,
    part: &'a FilterPart<'a>,
    panels: Range<usize>,
    /// The start of the whole packed filter.
    packed: *mut f32,
}

// SAFETY: only `packed` is not `Sync`. It is written only by the unsafe functions below, whose callers give each thread
// a different part of it.
unsafe impl Sync for Work<'_> {}

/// Packs one part of a filter into `packed`, which is the buffer of the whole filter. Returns false if a task panicked.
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
    // If several threads faulted on a new huge page together, the operating system would clear a page for each. So
    // every page is first touched by one thread.
    let pages = written.len().div_ceil(HUGE_PAGE / size_of::<f32>());
    let tasks = bytes.len().min(written.len() * size_of::<f32>()) / TASK_BYTES;
    // SAFETY: the assertion above bounds the source and the panels. `distribute` gives each page, term or panel to one
    // task, and a `FilterPart` without term strides holds rows of f32.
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
    /// Makes a page resident by writing the float before index `end`.
    ///
    /// # Safety
    /// That float must lie in this part's panels, and no other thread may use it.
    unsafe fn prefault(&self, end: usize) {
        // SAFETY: the caller guarantees that float `end - 1` is inside the buffer and is not shared.
        unsafe { self.packed.add(end - 1).write_volatile(0.0) }
    }

    /// Loads `count` weights, at most `LANES`, starting at element `first` of the source, and widens them to f32.
    #[inline(always)]
    fn load<V: Vector>(&self, first: usize, count: usize) -> V {
        let size = self.part.dtype.size();
        let bytes = &self.part.bytes[first * size..][..count * size];
        if self.part.dtype == DType::F32 {
            // SAFETY: `bytes` is a slice of `count` floats, and the load needs no alignment.
            return unsafe { V::load_some(bytes.as_ptr().cast(), count) };
        }
        let (mut halves, mut lanes) = ([0u16; MAX_LANES], [0.0; MAX_LANES]);
        let half_bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut halves);
        // For a whole vector the length is a constant, so the compiler needs no call to `memcpy`.
        if count == V::LANES {
            half_bytes[..2 * V::LANES].copy_from_slice(bytes)
        } else {
            half_bytes[..2 * count].copy_from_slice(bytes)
        }
        widen(self.part.dtype, &halves[..V::LANES], &mut lanes[..V::LANES]);
        V::from_array(&lanes)
    }

    /// The scale factors of some output channels, if the filter has any.
    #[inline(always)]
    fn factors<V: Vector>(&self, rows: Range<usize>) -> Option<V> {
        Some(V::from_slice(&self.part.scale?[rows]))
    }
}

/// Packs some panels, counted from the part's first, of an f32 source that has one row for each output channel.
///
/// # Safety
/// The source must have that form, `panels` must be within the part, and no other thread may write those panels.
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
            // SAFETY: the panel is one of the part's, so `pack_in_place` checked both its source rows and its place in
            // `packed`. The caller gives it to this thread alone.
            unsafe {
                interleave(&work.packing.shape, source, count, factors, target, [stride, stride - columns.start])
            };
        }
    }
}

/// Packs some terms of a source that has its output channels side by side, as a panel does.
///
/// # Safety
/// `terms` must be within the filter's depth, and no other thread may write those rows of the part's panels.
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
                    // SAFETY: `pack_in_place` checked that the panel is inside `packed`. The store ends with row
                    // `term`, which the caller gives to this thread alone.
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
