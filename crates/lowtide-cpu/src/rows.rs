//! Softmax and normalisation of contiguous rows, and the folds over a row that they share with other kernels.
//!
//! Normalisation uses the corrected two-pass algorithm (Chan, Golub and LeVeque, 1983). A small epsilon magnifies any
//! error in the mean of a nearly flat row, so the first pass only estimates it, as a *center*. The second sums the
//! deviations from that as well as their squares, which gives the rest of the mean. The first pass measures from the
//! row's first element, so that a flat row's center is exact and its sum cannot overflow.

use lowtide_compile::{RowOp, Rows};

use crate::buffers::View;
use crate::context::{Context, Outcome, Task};
use crate::job::Job;
use crate::machine::{Machine, Split};
use crate::ranges::pieces;
use crate::short_rows;
use crate::simd::loops::{fold, map};
use crate::simd::{Simd, Vector, dispatch, inlined, math};

/// Elements that are summed in f32 before the sum moves to f64.
const SUMMED_AT_ONCE: usize = 2048;

/// Short rows go through each pass together, so that the processor can overlap their chains of slow operations.
const ROWS_AT_ONCE: usize = 8;
const CACHED_FLOATS: usize = 4 << 10;

pub struct RowsJob {
    simd: Simd,
    op: RowOp,
    input: View<2>,
    output: View<2>,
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
        // SAFETY: the caller's promise.
        context.run(self.split, &|task| unsafe { dispatch!(self.simd, transform(self, task)) })
    }
}

/// As [`fold`], with an error that does not grow with the length.
#[inline(always)]
fn sum<V: Vector>(len: usize, term: impl Fn(usize, usize) -> V) -> f64 {
    let mut total = 0.0;
    for first in (0..len).step_by(SUMMED_AT_ONCE) {
        let len = SUMMED_AT_ONCE.min(len - first);
        total += f64::from(fold(len, 0.0, inlined!(|at, lanes| term(first + at, lanes)), V::add));
    }
    total
}

#[inline(always)]
unsafe fn transform<V: Vector>(job: &RowsJob, task: Task) {
    let len = job.input.shape[1];
    let (input, output) = (job.input.start::<f32>(task.buffers), job.output.start::<f32>(task.buffers));
    if short_rows::is_worthwhile(len, job.input.shape[0], job.simd) {
        let starts = [input, output].map(|start| start.wrapping_add(task.units.start * len));
        // SAFETY: the caller's promise, and no other task has these rows.
        return unsafe { short_rows::transform::<V>(job.simd, job.op, task.buffers, starts, [task.units.len(), len]) };
    }
    let at_once = (CACHED_FLOATS / len).clamp(1, ROWS_AT_ONCE);
    for rows in pieces(task.units.len(), at_once) {
        // SAFETY: the caller's promise, and no other task has these rows.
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

#[inline(always)]
unsafe fn softmax<V: Vector>(source: *const f32, target: *mut f32, len: usize, log: bool) {
    // SAFETY: the caller's promise.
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
            // Beside one dominant term, which is 1, the others would be rounded out of the total. Its result is theirs.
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
    // SAFETY: the caller vouches for `rows` rows of `len` at both ends, and the vectors are padded to whole ones.
    unsafe {
        for (row, center) in centers.iter_mut().enumerate().take(if centered { rows } else { 0 }) {
            let (first, origin) = (source.add(row * len), *source.add(row * len));
            let total = sum(len, inlined!(|at, lanes| V::load_some(first.add(at), lanes) - V::splat(origin)));
            *center = (f64::from(origin) + total * share) as f32;
        }
        for row in 0..rows {
            let (mut total, mut squares) = (0.0, 0.0);
            // A long row is read from memory only once for both sums.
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
