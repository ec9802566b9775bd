//! Reductions and cumulative sums along the middle axis of a contiguous `[outer, count, inner]` tensor.
//!
//! A *line* is the `count` elements that share an outer and an inner index. If `inner` is 1, a line is contiguous and
//! is read a vector at a time. Otherwise neighbouring lines occupy the lanes of a vector, and the innermost loop runs
//! down `count`. Types other than f32, products, indices of extremes and cumulative sums go through one line at a time.
//!
//! Floats are summed in f64. The mean of equal values is then exactly that value, which matters in models that write a
//! normalisation as separate operators.

use std::ops::Range;

use lowtide_compile::{CumSum, Operand, Reduce};
use lowtide_ir::{DType, ReduceOp, Scalar};

use crate::buffers::View;
use crate::context::{Context, Outcome, Task};
use crate::element::Elements;
use crate::job::Job;
use crate::machine::{Machine, Split};
use crate::simd::loops::fold;
use crate::simd::{Simd, Vector, dispatch, inlined, math, unroll};

/// The number of neighbouring lines in a unit.
const BAND: usize = 64;
/// The number of f64 sums that are kept in registers at once.
const ACCUMULATORS: usize = 16;

/// The operands of a reduction or a cumulative sum. A unit is a band of lines at one outer index.
struct Lines {
    input: (View<3>, DType),
    output: (View<3>, DType),
    split: Split,
}

impl Lines {
    fn new(input: &Operand, output: &Operand, machine: Machine, lanes: usize) -> Self {
        let view = View::<3>::new(input);
        let [outer, count, inner] = view.shape;
        let split = machine.split(outer * inner.div_ceil(BAND), 20 + 4 * count * inner.min(BAND) / lanes);
        Self { input: (view, input.dtype), output: (View::new(output), output.dtype), split }
    }

    fn elements(&self, task: &Task) -> [Elements; 2] {
        [&self.input, &self.output].map(|&(view, dtype)| Elements { dtype, start: view.start(task.buffers) })
    }

    /// Yields the outer index and the range of inner indices of each unit.
    fn bands(&self, units: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let inner = self.input.0.shape[2];
        let bands = inner.div_ceil(BAND);
        units.map(move |unit| match bands {
            1 => (unit, 0..inner),
            _ => (unit / bands, unit % bands * BAND..inner.min((unit % bands + 1) * BAND)),
        })
    }
}

pub struct ReduceJob {
    simd: Simd,
    op: ReduceOp,
    is_vectorised: bool,
    lines: Lines,
}

impl ReduceJob {
    pub fn new(reduce: &Reduce, machine: Machine) -> Self {
        let Reduce { op, input, output } = reduce;
        let is_vectorised = (input.dtype, output.dtype) == (DType::F32, DType::F32) && *op != ReduceOp::Product;
        let lines = Lines::new(input, output, machine, if is_vectorised { machine.simd.lanes() } else { 1 });
        Self { simd: machine.simd, op: *op, is_vectorised, lines }
    }

    /// The general path, which handles any type and operator one line at a time.
    ///
    /// # Safety
    /// `task` must be [valid](crate::job) for this job.
    unsafe fn reduce_scalars(&self, task: Task) {
        let ([input, output], [_, count, inner]) = (self.lines.elements(&task), self.lines.input.0.shape);
        for (outer, columns) in self.lines.bands(task.units) {
            for column in columns {
                let line = (0..count).map(|row| (outer * count + row) * inner + column);
                // SAFETY: `outer`, `row` and `column` are within the shape of the checked, contiguous operands, and
                // this line belongs to this task alone.
                unsafe {
                    let result = match input.dtype {
                        DType::F32 => {
                            reduce_floats(self.op, line.map(|at| (*input.start.cast::<f32>().add(at)).into()))
                        }
                        dtype if dtype.is_float() => reduce_floats(self.op, line.map(|at| input.get(at).to_f64())),
                        _ => reduce_integers(self.op, line.map(|at| input.get(at).to_i64())),
                    };
                    output.set(outer * inner + column, result);
                }
            }
        }
    }
}

impl Job for ReduceJob {
    fn name(&self) -> &'static str {
        if self.is_vectorised { "vector" } else { "scalar" }
    }

    fn split(&self) -> Split {
        self.lines.split
    }

    unsafe fn run(&self, context: &mut Context) -> Outcome {
        // SAFETY: `Context::run` made the task from this job's split, and `new` sets `is_vectorised` only for f32.
        context.run(self.lines.split, &|task| unsafe {
            if self.is_vectorised {
                dispatch!(self.simd, reduce_vectors(self, task))
            } else {
                self.reduce_scalars(task)
            }
        })
    }
}

fn reduce_floats(op: ReduceOp, values: impl ExactSizeIterator<Item = f64>) -> Scalar {
    let count = values.len() as f64;
    match op {
        ReduceOp::Sum => Scalar::Float(values.sum()),
        ReduceOp::Mean => Scalar::Float(values.sum::<f64>() / count),
        ReduceOp::Product => Scalar::Float(values.product()),
        _ => extreme(op, values),
    }
}

fn reduce_integers(op: ReduceOp, values: impl ExactSizeIterator<Item = i64>) -> Scalar {
    let count = values.len() as f64;
    match op {
        ReduceOp::Sum => Scalar::Int(values.fold(0, i64::wrapping_add)),
        ReduceOp::Mean => Scalar::Float(values.fold(0, i64::wrapping_add) as f64 / count),
        ReduceOp::Product => Scalar::Int(values.fold(1, i64::wrapping_mul)),
        _ => extreme(op, values),
    }
}

/// Finds the first largest or smallest value, or its index. A NaN takes precedence over any number.
fn extreme<T: Copy + PartialOrd + Into<Scalar>>(op: ReduceOp, values: impl Iterator<Item = T>) -> Scalar {
    let seeks_largest = matches!(op, ReduceOp::Max | ReduceOp::ArgMax);
    let is_nan = |value: T| value.partial_cmp(&value).is_none();
    let best = values.enumerate().reduce(|best, next| {
        let holds = if seeks_largest { best.1 >= next.1 } else { best.1 <= next.1 };
        if holds || is_nan(best.1) { best } else { next }
    });
    let Some((index, value)) = best else { unreachable!("every operand has an element") };
    if matches!(op, ReduceOp::Max | ReduceOp::Min) { value.into() } else { Scalar::Int(index as i64) }
}

/// The vectorised path for f32.
///
/// # Safety
/// `task` must be [valid](crate::job) for `job`, whose input and output must be f32.
#[inline(always)]
unsafe fn reduce_vectors<V: Vector>(job: &ReduceJob, task: Task) {
    // SAFETY: the job and its task are passed on unchanged, to functions with the same requirements.
    unsafe {
        match job.op {
            ReduceOp::Max => find_extremes::<V>(job, task, f32::NEG_INFINITY, math::larger),
            ReduceOp::Min => find_extremes::<V>(job, task, f32::INFINITY, math::smaller),
            _ => sum_lines(job, task),
        }
    }
}

/// Computes the maximum or the minimum of each line.
///
/// # Safety
/// The requirements of [`reduce_vectors`] apply.
#[inline(always)]
unsafe fn find_extremes<V: Vector>(job: &ReduceJob, task: Task, neutral: f32, combine: impl Fn(V, V) -> V + Copy) {
    let [input, output] = job.lines.elements(&task).map(|elements| elements.start.cast::<f32>());
    let [_, count, inner] = job.lines.input.0.shape;
    for (outer, columns) in job.lines.bands(task.units) {
        // SAFETY: the operands are checked and contiguous, every access ends at `count` or `columns.end`, and this band
        // belongs to this task alone.
        unsafe {
            let (source, target) = (input.add(outer * count * inner), output.add(outer * inner));
            if inner == 1 {
                *target = fold(count, neutral, inlined!(|at, lanes| V::load_some(source.add(at), lanes)), combine);
                continue;
            }
            for first in columns.clone().step_by(4 * V::LANES) {
                let (width, mut extremes) = (columns.end - first, [V::splat(neutral); 4]);
                for row in 0..count {
                    unroll!(vector < 4 => {
                        let at = vector * V::LANES;
                        if at < width {
                            let value = V::load_some(source.add(row * inner + first + at), width - at);
                            extremes[vector] = combine(value, extremes[vector]);
                        }
                    });
                }
                unroll!(vector < 4 => {
                    let at = vector * V::LANES;
                    if at < width {
                        extremes[vector].store_some(target.add(first + at), width - at);
                    }
                });
            }
        }
    }
}

/// Computes the sum or the mean of each line. [`Vector`] has no f64, so the compiler is left to vectorise these loops.
///
/// # Safety
/// The requirements of [`reduce_vectors`] apply.
#[inline(always)]
unsafe fn sum_lines(job: &ReduceJob, task: Task) {
    let [input, output] = job.lines.elements(&task).map(|elements| elements.start.cast::<f32>());
    let [_, count, inner] = job.lines.input.0.shape;
    let share = if job.op == ReduceOp::Mean { 1.0 / count as f64 } else { 1.0 };
    for (outer, columns) in job.lines.bands(task.units) {
        // SAFETY: the operands are checked and contiguous, so both slices lie within them. These output columns belong
        // to this task alone, and no output element is an input.
        let (source, target) = unsafe {
            let source = std::slice::from_raw_parts(input.add(outer * count * inner), count * inner);
            (source, std::slice::from_raw_parts_mut(output.add(outer * inner + columns.start), columns.len()))
        };
        if inner == 1 {
            target[0] = (sum_row(source) * share) as f32;
            continue;
        }
        for (first, target) in columns.step_by(ACCUMULATORS).zip(target.chunks_mut(ACCUMULATORS)) {
            let mut sums = [0.0; ACCUMULATORS];
            // To keep the loop a fixed width, accumulators past the band's end sum whatever follows it, and are
            // discarded. The last rows have too little after them for that, so a second loop adds them.
            let (mut at, mut last) = (first, [0.0; ACCUMULATORS]);
            while let Some(terms) = source.get(at..).and_then(<[f32]>::first_chunk) {
                add_terms(&mut sums, terms);
                at += inner;
            }
            for at in (at..source.len()).step_by(inner) {
                last.iter_mut().zip(&source[at..]).for_each(|(sum, &term)| *sum += f64::from(term));
            }
            let results: [f32; ACCUMULATORS] =
                std::array::from_fn(|chain| ((sums[chain] + last[chain]) * share) as f32);
            target.copy_from_slice(&results[..target.len()]);
        }
    }
}

#[inline(always)]
fn sum_row(row: &[f32]) -> f64 {
    let (chunks, rest) = row.as_chunks();
    let mut total = rest.iter().map(|&term| f64::from(term)).sum();
    if !chunks.is_empty() {
        let mut sums = [0.0; ACCUMULATORS];
        for terms in chunks {
            add_terms(&mut sums, terms);
        }
        total += sums.iter().sum::<f64>();
    }
    total
}

#[inline(always)]
fn add_terms(sums: &mut [f64; ACCUMULATORS], terms: &[f32; ACCUMULATORS]) {
    for (sum, &term) in sums.iter_mut().zip(terms) {
        *sum += f64::from(term);
    }
}

pub struct CumSumJob(Lines);

impl CumSumJob {
    pub fn new(kernel: &CumSum, machine: Machine) -> Self {
        Self(Lines::new(&kernel.input, &kernel.output, machine, 1))
    }

    /// Computes the cumulative sums of the task's lines.
    ///
    /// # Safety
    /// `task` must be [valid](crate::job) for this job.
    unsafe fn run_task(&self, task: Task) {
        let ([input, output], [_, count, inner]) = (self.0.elements(&task), self.0.input.0.shape);
        for (outer, columns) in self.0.bands(task.units) {
            for column in columns {
                let mut sum = Scalar::Int(0);
                for at in (0..count).map(|row| (outer * count + row) * inner + column) {
                    // SAFETY: `at` is within the shape of the checked, contiguous operands, and this line belongs to
                    // this task alone.
                    unsafe {
                        sum = match input.get(at) {
                            Scalar::Float(value) => Scalar::Float(sum.to_f64() + value),
                            value => Scalar::Int(sum.to_i64().wrapping_add(value.to_i64())),
                        };
                        output.set(at, sum);
                    }
                }
            }
        }
    }
}

impl Job for CumSumJob {
    fn name(&self) -> &'static str {
        "scalar"
    }

    fn split(&self) -> Split {
        self.0.split
    }

    unsafe fn run(&self, context: &mut Context) -> Outcome {
        // SAFETY: `Context::run` made the task from this job's split.
        context.run(self.0.split, &|task| unsafe { self.run_task(task) })
    }
}
