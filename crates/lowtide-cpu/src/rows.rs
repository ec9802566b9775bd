//! Softmax and normalisation of each row of a contiguous `[rows, len]` matrix.
//!
//! Each pass goes along a row a vector at a time. Softmax finds the maximum, stores and sums the exponentials, and then
//! scales them. Rows that are too short for this are left to [`short_rows`].
//!
//! Normalisation uses the corrected two-pass algorithm (Chan, Golub and LeVeque, 1983). A small epsilon magnifies any
//! error in the mean of a nearly constant row, so the first pass only gives an estimate of the mean, called the
//! *center*. The second pass sums the deviations from the center as well as their squares, which gives the correction
//! to the mean. The first pass subtracts the row's first element from every term, so that a constant row has an exact
//! center and its sum cannot overflow.

use lowtide_compile::{RowOp, Rows};

use crate::buffers::View;
use crate::context::{Context, Outcome, Task};
use crate::job::Job;
use crate::machine::{Machine, Split};
use crate::ranges::pieces;
use crate::short_rows;
use crate::simd::loops::{fold, map};
use crate::simd::{Simd, Vector, dispatch, inlined, math};

/// The number of elements that are summed in f32 before the partial sum is added to an f64 total.
const SUMMED_AT_ONCE: usize = 2048;

/// Up to this many rows go through each pass together, so that the processor can overlap their slow, dependent
/// operations such as the square root.
const ROWS_AT_ONCE: usize = 8;
/// Rows are grouped only as far as they fit in this many floats, to stay in the first-level cache between passes.
const CACHED_FLOATS: usize = 4 << 10;

pub struct RowsJob {
    simd: Simd,
    op: RowOp,
    input: View<2>,
    output: View<2>,
    /// A unit is one row.
    split: Split,
}

impl RowsJob {
    pub fn new(rows: &Rows, machine: Machine) -> Self {
        let (input, simd) = (View::<2>::new(&rows.input), machine.simd);
        let split = machine.split(input.shape[0], 80 + 12 * input.shape[1] / simd.lanes());
        Self { simd, op: rows.op, input, output: View::new(&rows.output), split }
    }
}

impl Job for RowsJob {
    fn name(&self) -> &'static str {
        if short_rows::is_worthwhile(self.input.shape[1], self.input.shape[0], self.simd) {
            "transposed"
        } else {
            "row by row"
        }
    }

    fn split(&self) -> Split {
        self.split
    }

    unsafe fn run(&self, context: &mut Context) -> Outcome {
        // SAFETY: `Context::run` made the task from this job's split.
        context.run(self.split, &|task| unsafe { dispatch!(self.simd, transform(self, task)) })
    }
}

/// Sums terms as [`fold`] does, but in blocks, so that the rounding error does not grow with the length.
#[inline(always)]
fn sum<V: Vector>(len: usize, term: impl Fn(usize, usize) -> V) -> f64 {
    let mut total = 0.0;
    for first in (0..len).step_by(SUMMED_AT_ONCE) {
        let len = SUMMED_AT_ONCE.min(len - first);
        total += f64::from(fold(len, 0.0, inlined!(|at, lanes| term(first + at, lanes)), V::add));
    }
    total
}

/// Computes the task's rows.
///
/// # Safety
/// `task` must be [valid](crate::job) for `job`.
#[inline(always)]
unsafe fn transform<V: Vector>(job: &RowsJob, task: Task) {
    let len = job.input.shape[1];
    let (input, output) = (job.input.start::<f32>(task.buffers), job.output.start::<f32>(task.buffers));
    if short_rows::is_worthwhile(len, job.input.shape[0], job.simd) {
        let starts = [input, output].map(|start| start.wrapping_add(task.units.start * len));
        // SAFETY: the units are rows of the checked, contiguous operands, and belong to this task alone. The scale and
        // the bias are weights of at least `len` floats.
        return unsafe { short_rows::transform::<V>(job.simd, job.op, task.buffers, starts, [task.units.len(), len]) };
    }
    let at_once = (CACHED_FLOATS / len).clamp(1, ROWS_AT_ONCE);
    for rows in pieces(task.units.len(), at_once) {
        // SAFETY: these rows of the checked, contiguous operands belong to this task alone. `RowOp::Normalize` pads the
        // scale and the bias to a multiple of 64 floats.
        unsafe {
            let first = (task.units.start + rows.start) * len;
            let (source, target) = (input.add(first).cast_const(), output.add(first));
            match job.op {
                RowOp::Softmax { log } => {
                    for row in 0..rows.len() {
                        softmax::<V>(source.add(row * len), target.add(row * len), len, log);
                    }
                }
                RowOp::Normalize { epsilon, centered, scale, bias } => {
                    let vectors =
                        [scale, bias].map(|vector| vector.map(|id| task.buffers.address::<f32>(id).cast_const()));
                    normalize::<V>(source, target, [rows.len(), len], epsilon, centered, vectors);
                }
            }
        }
    }
}

/// Computes the softmax of one row, or its logarithm.
///
/// # Safety
/// `source` must be readable, and `target` writable by this thread alone, for `len` floats.
#[inline(always)]
unsafe fn softmax<V: Vector>(source: *const f32, target: *mut f32, len: usize, log: bool) {
    // SAFETY: `fold`, `sum` and `map!` access only the first `len` floats, which the caller guarantees in both rows.
    unsafe {
        let shift = fold(len, f32::NEG_INFINITY, inlined!(|at, lanes| V::load_some(source.add(at), lanes)), V::max);
        let total = sum(
            len,
            inlined!(|at, lanes| {
                let power = math::exp(V::load_some(source.add(at), lanes) - V::splat(shift));
                power.store_some(target.add(at), lanes);
                power
            }),
        ) as f32;
        if log {
            // The largest term is 1. If it dominates, the others are mostly rounded out of the total, although they
            // alone decide its logarithm. So they are summed again without it.
            let log_total = if total < 1.5 {
                let others = sum(
                    len,
                    inlined!(|at, lanes| {
                        let term = V::load_some(target.add(at), lanes);
                        V::select(term.less(V::splat(0.75)), term, V::zero())
                    }),
                );
                others.ln_1p() as f32
            } else {
                total.ln()
            };
            let (shift, log_total) = (V::splat(shift), V::splat(log_total));
            map!(V, [x] = [source], target, len => x - shift - log_total);
        } else {
            let factor = V::splat(1.0 / total);
            map!(V, [x] = [target], target, len => x * factor);
        }
    }
}

/// Normalises up to [`ROWS_AT_ONCE`] rows, and applies the scale and the bias.
///
/// # Safety
/// `source` must be readable, and `target` writable by this thread alone, for `rows * len` floats. The scale and the
/// bias must be readable for `len` floats rounded up to whole vectors.
#[inline(always)]
unsafe fn normalize<V: Vector>(
    source: *const f32,
    target: *mut f32,
    [rows, len]: [usize; 2],
    epsilon: f32,
    centered: bool,
    [scale, bias]: [Option<*const f32>; 2],
) {
    let share = 1.0 / len as f64;
    let [mut centers, mut factors, mut shifts] = [[0.0; ROWS_AT_ONCE]; 3];
    // SAFETY: `row < rows`, and accesses to a row end at `len`, which are the bounds that the caller guarantees. Only
    // the scale and the bias are read in whole vectors, and they are padded for that.
    unsafe {
        for (row, center) in centers.iter_mut().enumerate().take(if centered { rows } else { 0 }) {
            let (first, origin) = (source.add(row * len), *source.add(row * len));
            let total = sum(len, inlined!(|at, lanes| V::load_some(first.add(at), lanes) - V::splat(origin)));
            *center = (f64::from(origin) + total * share) as f32;
        }
        for row in 0..rows {
            let (mut total, mut squares) = (0.0, 0.0);
            // Both sums take one block at a time, so that a long row is read from memory only once.
            for part in pieces(len, SUMMED_AT_ONCE) {
                let (first, center) = (source.add(row * len + part.start), V::splat(centers[row]));
                squares += sum(
                    part.len(),
                    inlined!(|at, lanes| {
                        let deviation = V::load_some(first.add(at), lanes) - center;
                        deviation * deviation
                    }),
                );
                if centered {
                    total += sum(part.len(), inlined!(|at, lanes| V::load_some(first.add(at), lanes) - center));
                }
            }
            let rest = total * share;
            factors[row] = 1.0 / ((squares * share - rest * rest) as f32 + epsilon).sqrt();
            shifts[row] = -rest as f32 * factors[row];
        }
        for row in 0..rows {
            let (center, factor, shift) = (V::splat(centers[row]), V::splat(factors[row]), V::splat(shifts[row]));
            for at in (0..len).step_by(V::LANES) {
                let mut value = (V::load_some(source.add(row * len + at), len - at) - center).mul_add(factor, shift);
                if let Some(scale) = scale {
                    value = value * V::load(scale.add(at));
                }
                if let Some(bias) = bias {
                    value = value + V::load(bias.add(at));
                }
                value.store_some(target.add(row * len + at), len - at);
            }
        }
    }
}
