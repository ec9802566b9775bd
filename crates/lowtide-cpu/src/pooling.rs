//! Max and average pooling on channels-last `[N, H, W, C]` tensors.
//!
//! Channels occupy the lanes of a vector. The loops go over output pixels, then blocks of up to four vectors of
//! channels, then the rows and columns of the window. Taps in the padding are left out of the loop bounds.

use lowtide_compile::Pool;
use lowtide_ir::{PoolKind, Window};

use crate::buffers::View;
use crate::context::{Context, Outcome, Task};
use crate::job::Job;
use crate::machine::{Machine, Split};
use crate::simd::{Simd, Vector, dispatch, math, unroll};
use crate::window::{advance, first_tap, interior, position, taps_inside};

pub struct PoolJob {
    simd: Simd,
    input: View<4>,
    output: View<4>,
    window: Window,
    kind: PoolKind,
    /// A unit is one output pixel.
    split: Split,
}

impl PoolJob {
    pub fn new(pool: &Pool, machine: Machine) -> Self {
        let (output, simd) = (View::<4>::new(&pool.output), machine.simd);
        let taps = pool.window[0].size.saturating_mul(pool.window[1].size);
        let cycles = taps.saturating_mul(3 * output.shape[3].div_ceil(simd.lanes())).saturating_add(30);
        let split = machine.split(output.shape[..3].iter().product(), cycles);
        Self { simd, input: View::new(&pool.input), output, window: pool.window, kind: pool.kind, split }
    }
}

impl Job for PoolJob {
    fn name(&self) -> &'static str {
        "direct"
    }

    fn split(&self) -> Split {
        self.split
    }

    unsafe fn run(&self, context: &mut Context) -> Outcome {
        // SAFETY: `Context::run` made the task from this job's split.
        context.run(self.split, &|task| unsafe { dispatch!(self.simd, pool(self, task)) })
    }
}

/// The part of one output pixel's window that is inside the input.
struct Patch {
    /// Channel 0 of the first tap that is inside.
    first: *const f32,
    /// The numbers of rows and columns of taps.
    counts: [usize; 2],
    strides: [isize; 2],
    /// The divisor of an average, or `None` for a maximum.
    divisor: Option<f32>,
    target: *mut f32,
}

/// Computes the task's pixels.
///
/// # Safety
/// `task` must be [valid](crate::job) for `job`.
#[inline(always)]
unsafe fn pool<V: Vector>(job: &PoolJob, task: Task) {
    let PoolJob { input, output, window, .. } = job;
    let [_, height, width, channels] = output.shape;
    let mut at = position(task.units.start, [height, width]);
    let (inner, mut left) = (interior(&window[1], input.shape[2], width), task.units.len());
    while left > 0 {
        // Neighbouring windows that do not reach the side padding have the same taps, so one patch is moved along them.
        let run = if inner.contains(&at[2]) { left.min(inner.end - at[2]) } else { 1 };
        let taps = [0, 1].map(|axis| taps_inside(&window[axis], at[axis + 1], input.shape[axis + 1]));
        let offset = |axis: usize| {
            (first_tap(&window[axis], at[axis + 1]) + (taps[axis].start * window[axis].dilation) as isize)
                * input.strides[axis + 1]
        };
        let padded =
            |axis: usize| taps_inside(&window[axis], at[axis + 1], input.shape[axis + 1] + window[axis].padding[1]).end;
        let mut patch = Patch {
            first: input.at::<f32, 1>(task.buffers, [at[0]]).wrapping_offset(offset(0) + offset(1)),
            counts: [taps[0].len(), taps[1].len()],
            strides: [0, 1].map(|axis| window[axis].dilation as isize * input.strides[axis + 1]),
            divisor: match job.kind {
                PoolKind::Max => None,
                PoolKind::Average { count_padding: true } => Some((padded(0) * padded(1)) as f32),
                PoolKind::Average { count_padding: false } => Some((taps[0].len() * taps[1].len()) as f32),
            },
            target: output.at(task.buffers, at),
        };
        let wide = channels - channels % (4 * V::LANES);
        for _ in 0..run {
            // SAFETY: `taps_inside` and `interior` keep the patch within the checked input, both loops end at
            // `channels`, and the output pixel belongs to this task alone.
            unsafe {
                for channel in (0..wide).step_by(4 * V::LANES) {
                    combine::<V, 4>(&patch, channel, V::LANES);
                }
                for channel in (wide..channels).step_by(V::LANES) {
                    combine::<V, 1>(&patch, channel, channels - channel);
                }
            }
            patch.first = patch.first.wrapping_offset(window[1].stride as isize * input.strides[2]);
            patch.target = patch.target.wrapping_offset(output.strides[2]);
        }
        (at, left) = (advance(at, run, [height, width]), left - run);
    }
}

/// Pools `VECTORS` vectors of channels, starting at `channel`. Each vector has `min(lanes, LANES)` channels.
///
/// # Safety
/// Those channels must be readable at every tap of the patch, and writable by this thread alone at its target.
#[inline(always)]
unsafe fn combine<V: Vector, const VECTORS: usize>(patch: &Patch, channel: usize, lanes: usize) {
    let neutral = V::splat(if patch.divisor.is_some() { 0.0 } else { f32::NEG_INFINITY });
    let mut totals = [neutral; VECTORS];
    // SAFETY: `y` and `x` stay within the patch's counts, and the caller guarantees these channels at each tap and at
    // the target.
    unsafe {
        for y in 0..patch.counts[0] as isize {
            // Summing each row separately keeps the rounding error of a large window small.
            let mut row = [neutral; VECTORS];
            for x in 0..patch.counts[1] as isize {
                let source = patch.first.wrapping_offset(y * patch.strides[0] + x * patch.strides[1]).add(channel);
                unroll!(vector < VECTORS => {
                    let value = V::load_some(source.add(vector * V::LANES), lanes);
                    match patch.divisor {
                        Some(_) => row[vector] = row[vector] + value,
                        None => totals[vector] = math::larger(value, totals[vector]),
                    }
                });
            }
            if patch.divisor.is_some() {
                unroll!(vector < VECTORS => { totals[vector] = totals[vector] + row[vector] });
            }
        }
        unroll!(vector < VECTORS => {
            let result = match patch.divisor {
                Some(divisor) => totals[vector] / V::splat(divisor),
                None => totals[vector],
            };
            result.store_some(patch.target.add(channel + vector * V::LANES), lanes);
        });
    }
}
