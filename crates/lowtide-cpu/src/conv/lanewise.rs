//! Depthwise convolution, and convolution with groups so small that a vector holds several whole groups.
//!
//! Such layers have too few terms for a matrix product. Instead each lane computes one output channel, from a
//! channels-last input and a filter that is packed one vector wide.
//!
//! ```text
//! for each image, output row and range of columns:         (one unit)
//!     for each strip of 7 pixels: compute all its channels (see `strip.rs`)
//!     apply the epilogue's second pass
//! ```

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

/// The number of outputs to aim for in a unit, so that they stay in the first-level cache for the epilogue's second
/// pass.
const UNIT_FLOATS: usize = 3 << 10;
/// The pixels of a strip are spaced by the dilation only if a row still gives each strip this many.
const MIN_SPACED_PIXELS: usize = 3;

pub struct LanewiseJob {
    pub layer: Layer,
    permutations: Permutations,
    /// The distance between the pixels of a strip. In a dilated layer, only pixels that are a dilation apart share
    /// their inputs.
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

    /// Computes the task's units.
    ///
    /// # Safety
    /// `task` must be [valid](crate::job) for this job.
    unsafe fn run_task(&self, task: Task) {
        let Layer { input, output, window: [down, _], epilogue_spec, .. } = &self.layer;
        let [_, height, width, _] = output.shape;
        let (across, epilogue) = (width.div_ceil(self.unit_width), epilogue_spec.resolve(task.buffers));
        let (line, column) = (task.units.start / across, task.units.start % across);
        let mut at = [line / height, line % height, column * self.unit_width];
        for _ in task.units {
            let first =
                input.at::<f32, 1>(task.buffers, [at[0]]).wrapping_offset(first_tap(down, at[1]) * input.strides[1]);
            // SAFETY: `first` locates the window's rows in the checked input, and the pixels at `at` belong to this
            // task alone.
            unsafe { self.run_unit(task.buffers, at, InputRows { first, before_wrap: NO_WRAP }, &epilogue) };
            at = advance(at, self.unit_width, [height, width]);
        }
    }

    /// Computes one whole row of the output, from input rows that the caller supplies.
    ///
    /// # Safety
    /// The requirements of [`Self::run_unit`] apply to every pixel of row `y` in this image.
    pub unsafe fn run_row(&self, buffers: &Buffers, [image, y]: [usize; 2], rows: InputRows, epilogue: &Epilogue) {
        for x in (0..self.layer.output.shape[2]).step_by(self.unit_width) {
            // SAFETY: `x` is within the row, and the caller guarantees the input rows and exclusive use of the whole
            // output row.
            unsafe { self.run_unit(buffers, [image, y, x], rows, epilogue) };
        }
    }

    /// Computes up to `unit_width` pixels, starting at the image, row and column `at`.
    ///
    /// # Safety
    /// `buffers` must be as [`Job::run`] requires, and `epilogue` must be this layer's. `rows` must locate column 0 of
    /// every input row that the window covers, apart from the padding. The pixels must be inside the output, and no
    /// other thread may use them.
    unsafe fn run_unit(&self, buffers: &Buffers, at @ [_, y, x]: [usize; 3], rows: InputRows, epilogue: &Epilogue) {
        let Layer { input, output, window, packing, packed, .. } = &self.layer;
        let ([_, _, width, channels], simd) = (output.shape, packing.simd);
        let pixels = self.layer.pixels(buffers, at, self.unit_width.min(width - x));
        let (taps_y, filter) = (taps_inside(&window[0], y, input.shape[1]), buffers.address(*packed));
        let spacing = self.spacing;
        let steps = |distance: isize| steps_within(distance, spacing);
        // SAFETY: `taps_y` and `columns` exclude the padding, so each strip reads only the rows that the caller
        // guarantees. The filter is this layer's, and the strips divide the caller's pixels among them.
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
        // SAFETY: `Context::run` made the task from this job's split.
        context.run_products(self.split, &|task| unsafe { self.run_task(task) })
    }
}
