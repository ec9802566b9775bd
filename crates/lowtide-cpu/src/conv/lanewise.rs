//! Depthwise convolution, and groups so small that one vector holds them whole.

use super::layer::Layer;
use super::strip::{InputRows, NO_WRAP, Permutations, STRIP, Strip, convolve};
use crate::buffers::Buffers;
use crate::context::{Context, Outcome, Task};
use crate::epilogue::Epilogue;
use crate::job::Job;
use crate::machine::{Machine, Split};
use crate::ranges::{even_size, pieces};
use crate::simd::dispatch;
use crate::window::{advance, first_tap, steps_within, taps_inside};

/// The outputs of a unit, which stay in the first-level cache for the epilogue's second pass.
const UNIT_FLOATS: usize = 3 << 10;
/// Strips are spaced out only if that leaves them this many pixels.
const MIN_SPACED_PIXELS: usize = 3;

pub struct LanewiseJob {
    pub layer: Layer,
    permutations: Permutations,
    /// Between a strip's pixels. Those of a dilated layer share their inputs only with pixels that far away.
    spacing: usize,
    /// A unit is this many pixels of a row, with all their channels.
    unit_width: usize,
    split: Split,
}

impl LanewiseJob {
    pub fn new(layer: Layer, machine: Machine) -> Self {
        let ([images, height, width, channels], shape) = (layer.output.shape, layer.packing.shape);
        let across = layer.window[1];
        let spacing =
            if across.stride == 1 && across.dilation <= width / MIN_SPACED_PIXELS { across.dilation } else { 1 };
        let span = STRIP * spacing;
        let unit_width = even_size(width.div_ceil(span), UNIT_FLOATS / span / channels) * span;
        let cycles = channels.div_ceil(machine.simd.lanes()) * unit_width * (shape.row_len() + 8);
        let permutation =
            |input: usize, lane: usize| f32::from_bits((lane / shape.outputs * shape.inputs + input) as u32);
        Self {
            layer,
            permutations: std::array::from_fn(|input| std::array::from_fn(|lane| permutation(input, lane))),
            spacing,
            unit_width,
            split: machine.split(images * height * width.div_ceil(unit_width), cycles),
        }
    }

    unsafe fn run_task(&self, task: Task) {
        let Layer { input, output, window: [down, _], epilogue_spec, .. } = &self.layer;
        let [_, height, width, _] = output.shape;
        let (across, epilogue) = (width.div_ceil(self.unit_width), epilogue_spec.resolve(task.buffers));
        let (line, column) = (task.units.start / across, task.units.start % across);
        let mut at = [line / height, line % height, column * self.unit_width];
        for _ in task.units {
            let first =
                input.at::<f32, 1>(task.buffers, [at[0]]).wrapping_offset(first_tap(down, at[1]) * input.strides[1]);
            // SAFETY: the caller's promise, and no other unit has these pixels.
            unsafe { self.run_unit(task.buffers, at, InputRows { first, before_wrap: NO_WRAP }, &epilogue) };
            at = advance(at, self.unit_width, [height, width]);
        }
    }

    /// # Safety
    /// As [`Job::run`]. `rows` has all that this row of outputs reads, and no other thread has those outputs.
    pub unsafe fn run_row(&self, buffers: &Buffers, [image, y]: [usize; 2], rows: InputRows, epilogue: &Epilogue) {
        for x in (0..self.layer.output.shape[2]).step_by(self.unit_width) {
            // SAFETY: the caller's promise.
            unsafe { self.run_unit(buffers, [image, y, x], rows, epilogue) };
        }
    }

    unsafe fn run_unit(&self, buffers: &Buffers, at @ [_, y, x]: [usize; 3], rows: InputRows, epilogue: &Epilogue) {
        let Layer { input, output, window, packing, packed, .. } = &self.layer;
        let ([_, _, width, channels], simd) = (output.shape, packing.simd);
        let pixels = self.layer.pixels(buffers, at, self.unit_width.min(width - x));
        let (taps_y, filter) = (taps_inside(&window[0], y, input.shape[1]), buffers.address(*packed));
        let spacing = self.spacing;
        let steps = |distance: isize| steps_within(distance, spacing);
        // SAFETY: the caller's promise.
        unsafe {
            for part in pieces(pixels.count, STRIP * spacing) {
                for first in part.clone().take(spacing) {
                    let left = first_tap(&window[1], x + first);
                    let strip = Strip {
                        layer: &self.layer,
                        permutations: &self.permutations,
                        rows: InputRows { first: rows.first.wrapping_offset(left * input.strides[2]), ..rows },
                        spacing,
                        taps_y: taps_y.clone(),
                        columns: steps(-left)..steps(input.shape[2] as isize - left),
                        filter,
                        pixels: pixels.part(first, steps((part.end - first) as isize)).spaced(spacing),
                        epilogue,
                    };
                    dispatch!(simd, convolve(&strip));
                }
            }
            epilogue.finish(simd, [pixels], 0, channels);
        }
    }
}

impl Job for LanewiseJob {
    fn name(&self) -> &'static str {
        "depthwise"
    }

    fn split(&self) -> Split {
        self.split
    }

    unsafe fn run(&self, context: &mut Context) -> Outcome {
        // SAFETY: the caller's promise.
        context.run_products(self.split, &|task| unsafe { self.run_task(task) })
    }
}
