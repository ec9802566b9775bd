//! Weighted sums of a few neighbours along one axis, which implement resizing and adaptive pooling.
//!
//! The input is `[A, B, size, inner]`, and the output is a contiguous `[A, B, len, inner]`. Two `[len, taps]` tables
//! give the input rows and the weights for each output row. The loops go over output rows, then vectors along `inner`,
//! then taps. A tap whose weight is zero is skipped, so that an infinity under it does not become NaN.

use lowtide_compile::Resample;
use lowtide_ir::DType;

use crate::buffers::View;
use crate::context::{Context, Outcome, Task};
use crate::job::Job;
use crate::machine::{Machine, Split};
use crate::ranges::pieces;
use crate::simd::{MAX_LANES, Simd, Vector, dispatch, unroll};

pub struct ResampleJob {
    simd: Simd,
    input: View<4>,
    indices: View<2>,
    weights: View<2>,
    output: View<4>,
    dtype: DType,
    /// A unit is one row of `inner` output elements.
    split: Split,
}

impl ResampleJob {
    pub fn new(resample: &Resample, machine: Machine) -> Self {
        let (output, indices, simd) =
            (View::<4>::new(&resample.output), View::<2>::new(&resample.indices), machine.simd);
        let cycles = (indices.shape[1] + 1) * 3 * output.shape[3].div_ceil(simd.lanes());
        Self {
            simd,
            input: View::new(&resample.input),
            indices,
            weights: View::new(&resample.weights),
            output,
            dtype: resample.input.dtype,
            split: machine.split(output.shape[..3].iter().product(), cycles),
        }
    }
}

impl Job for ResampleJob {
    fn name(&self) -> &'static str {
        "weighted taps"
    }

    fn split(&self) -> Split {
        self.split
    }

    unsafe fn run(&self, context: &mut Context) -> Outcome {
        // SAFETY: `Context::run` made the task from this job's split.
        context.run(self.split, &|task| unsafe { dispatch!(self.simd, resample(self, task)) })
    }
}

/// An element type that can be read directly, so that a picture need not be converted to f32 first.
trait Sample: Copy + Into<f32> {
    /// Loads `min(count, LANES)` elements as floats, and sets the other lanes to zero.
    ///
    /// # Safety
    /// `from` must be readable for that many elements.
    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const Self, count: usize) -> V {
        let mut lanes = [0.0; MAX_LANES];
        for (lane, value) in lanes.iter_mut().enumerate().take(count.min(V::LANES)) {
            // SAFETY: `lane` is below `min(count, LANES)`, and the caller guarantees that many elements.
            *value = unsafe { *from.add(lane) }.into();
        }
        V::from_array(&lanes)
    }
}

impl Sample for f32 {
    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const f32, count: usize) -> V {
        // SAFETY: `Sample::load` requires the same `min(count, LANES)` readable floats as `load_some` does.
        unsafe { V::load_some(from, count) }
    }
}

impl Sample for u8 {}
impl Sample for u16 {}

/// Calls the instance of the kernel for the input's element type.
///
/// # Safety
/// `task` must be [valid](crate::job) for `job`.
#[inline(always)]
unsafe fn resample<V: Vector>(job: &ResampleJob, task: Task) {
    // SAFETY: the task is passed on unchanged, and `T` matches `dtype`, which on the CPU is u8, u16 or f32.
    unsafe {
        match job.dtype {
            DType::U8 => resample_from::<V, u8>(job, task),
            DType::U16 => resample_from::<V, u16>(job, task),
            _ => resample_from::<V, f32>(job, task),
        }
    }
}

/// Computes the task's rows.
///
/// # Safety
/// `task` must be [valid](crate::job) for `job`, and `T` must be the input's element type.
#[inline(always)]
unsafe fn resample_from<V: Vector, T: Sample>(job: &ResampleJob, task: Task) {
    let ([_, planes, len, inner], taps, stride) = (job.output.shape, job.indices.shape[1], job.input.strides[2]);
    let (indices, weights) = (job.indices.start::<i32>(task.buffers), job.weights.start::<f32>(task.buffers));
    let output = job.output.start::<f32>(task.buffers);
    for line in task.units.start / len..task.units.end.div_ceil(len) {
        let source = job.input.at::<T, 2>(task.buffers, [line / planes, line % planes]);
        for unit in task.units.start.max(line * len)..task.units.end.min((line + 1) * len) {
            let first = (unit - line * len) * taps;
            // SAFETY: the operands are checked, and `Resample` requires the indices in its table to be in range. Every
            // column is below `inner`, and output row `unit` belongs to this task alone.
            unsafe {
                let terms = (first..first + taps)
                    .map(|tap| (source.offset(*indices.add(tap) as isize * stride).cast_const(), *weights.add(tap)))
                    .filter(|&(_, weight)| weight != 0.0);
                let target = output.add(unit * inner);
                if inner <= 3 {
                    for index in 0..inner {
                        *target.add(index) = terms.clone().map(|(row, weight)| weight * (*row.add(index)).into()).sum();
                    }
                    continue;
                }
                let wide = inner - inner % (4 * V::LANES);
                for columns in pieces(wide, 4 * V::LANES) {
                    weighted_sum::<V, T, 4>(terms.clone(), target, columns.start, V::LANES);
                }
                for column in (wide..inner).step_by(V::LANES) {
                    weighted_sum::<V, T, 1>(terms.clone(), target, column, inner - column);
                }
            }
        }
    }
}

/// Computes `VECTORS` vectors of one output row, starting at `column`. Each has `min(lanes, LANES)` elements.
///
/// # Safety
/// Those columns must be readable in the row of every term, and writable by this thread alone in `target`.
#[inline(always)]
unsafe fn weighted_sum<V: Vector, T: Sample, const VECTORS: usize>(
    terms: impl Iterator<Item = (*const T, f32)>,
    target: *mut f32,
    column: usize,
    lanes: usize,
) {
    let mut sums = [V::zero(); VECTORS];
    // SAFETY: these are exactly the columns that the caller guarantees in each term's row and in the target.
    unsafe {
        for (row, weight) in terms {
            unroll!(vector < VECTORS => {
                let value = T::load::<V>(row.add(column + vector * V::LANES), lanes);
                sums[vector] = value.mul_add(V::splat(weight), sums[vector]);
            });
        }
        unroll!(vector < VECTORS => { sums[vector].store_some(target.add(column + vector * V::LANES), lanes) });
    }
}
