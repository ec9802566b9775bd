//! Depthwise convolution, and groups so small that one vector holds several: each lane has inputs of its own.

use std::ops::Range;

use super::Layer;
use crate::epilogue::{Epilogue, Pixels};
use crate::job::{Context, Job, Machine, Outcome, Split, Task, even_size, pieces};
use crate::simd::{MAX_LANES, Vector, dispatch, inlined, lines, prefetch_far, prefetch_owned, unroll};
use crate::window::{advance, first_tap, taps_inside};

/// The output pixels that are summed at once. With a row of seven weights, they fit in 16 registers.
const STRIP: usize = 7;

/// The outputs of a unit, which stay in the first-level cache for the epilogue's second pass.
const UNIT_FLOATS: usize = 3 << 10;

pub struct LanewiseJob {
    layer: Layer,
    /// For each of a group's inputs, the lane where each output finds it. These are the bits of integers.
    picks: [[f32; MAX_LANES]; MAX_LANES / 2],
    /// A unit is this many pixels of a row, with all their channels.
    unit_width: usize,
    split: Split,
}

impl LanewiseJob {
    pub fn new(layer: Layer, machine: Machine) -> Self {
        let ([images, height, width, channels], shape) = (layer.output.shape, layer.packing.shape);
        let unit_width = even_size(width.div_ceil(STRIP), UNIT_FLOATS / STRIP / channels) * STRIP;
        let cycles = channels.div_ceil(machine.simd.lanes()) * unit_width * (shape.row_len() + 8);
        let pick = |input: usize, lane: usize| f32::from_bits((lane / shape.outputs * shape.inputs + input) as u32);
        Self {
            layer,
            picks: std::array::from_fn(|input| std::array::from_fn(|lane| pick(input, lane))),
            unit_width,
            split: machine.split(images * height * width.div_ceil(unit_width), cycles),
        }
    }

    unsafe fn run_task(&self, task: Task) {
        let Layer { input, output, window, packing, .. } = &self.layer;
        let ([_, height, width, channels], simd) = (output.shape, packing.simd);
        let (across, epilogue) = (width.div_ceil(self.unit_width), self.layer.recipe.resolve(task.buffers));
        let (line, column) = (task.units.start / across, task.units.start % across);
        let mut at = [line / height, line % height, column * self.unit_width];
        for _ in task.units {
            let [image, y, x] = at;
            let pixels = self.layer.pixels(task.buffers, at, self.unit_width.min(width - x));
            let row =
                input.at::<f32, 1>(task.buffers, [image]).wrapping_offset(first_tap(&window[0], y) * input.strides[1]);
            let taps_y = taps_inside(&window[0], y, input.shape[1]);
            let filter = task.buffers.address(self.layer.packed);
            // SAFETY: the caller's promise, and no other unit has these pixels.
            unsafe {
                for part in pieces(pixels.count, STRIP) {
                    let left = first_tap(&window[1], x + part.start);
                    let strip = Strip {
                        job: self,
                        corner: row.wrapping_offset(left * input.strides[2]),
                        taps_y: taps_y.clone(),
                        columns: (-left).max(0) as usize..(input.shape[2] as isize - left).max(0) as usize,
                        filter,
                        pixels: pixels.part(part.start, part.len()),
                        epilogue: &epilogue,
                    };
                    dispatch!(simd, convolve(&strip));
                }
                epilogue.finish(simd, pixels, 0, channels);
            }
            at = advance(at, self.unit_width, [height, width]);
        }
    }
}

impl Job for LanewiseJob {
    fn split(&self) -> Split {
        self.split
    }

    unsafe fn run(&self, context: &mut Context) -> Outcome {
        // SAFETY: the caller's promise.
        context.run(self.split, &|task| unsafe { self.run_task(task) })
    }
}

struct Strip<'a> {
    job: &'a LanewiseJob,
    /// The first pixel's top left tap, as if the input went on into the padding.
    corner: *const f32,
    /// The rows of taps, and the input's columns counted from the corner, that are not padding.
    taps_y: Range<usize>,
    columns: Range<usize>,
    filter: *const f32,
    pixels: Pixels,
    epilogue: &'a Epilogue,
}

#[inline(always)]
unsafe fn convolve<V: Vector>(strip: &Strip) {
    let Layer { window: [_, across], packing, .. } = &strip.job.layer;
    // SAFETY: the caller's promise.
    unsafe {
        match (packing.shape.outputs, across.dilation, across.size, across.stride) {
            (1, 1, 3, 1) => V::enable(inlined!(|| slide::<V, 3, 1>(strip))),
            (1, 1, 3, 2) => V::enable(inlined!(|| slide::<V, 3, 2>(strip))),
            (1, 1, 5, 1) => V::enable(inlined!(|| slide::<V, 5, 1>(strip))),
            (1, 1, 5, 2) => V::enable(inlined!(|| slide::<V, 5, 2>(strip))),
            (1, 1, 7, 1) => V::enable(inlined!(|| slide::<V, 7, 1>(strip))),
            (1, ..) => V::enable(inlined!(|| any_window::<V, false>(strip))),
            _ => V::enable(inlined!(|| any_window::<V, true>(strip))),
        }
    }
}

/// Depthwise with a common window: each input is loaded once for all the taps that read it.
#[inline(always)]
unsafe fn slide<V: Vector, const SIZE: usize, const STRIDE: usize>(strip: &Strip) {
    let Layer { input, window: [down, _], .. } = &strip.job.layer;
    let (row_stride, pixel_stride, channels) =
        (down.dilation as isize * input.strides[1], input.strides[2], input.shape[3]);
    let below = |column: usize| (1u32 << column.min(31)) - 1;
    let present = below(strip.columns.end) & !below(strip.columns.start);
    let next_outputs = strip.pixels.part(strip.pixels.count, 0).output;
    let next_columns = (strip.pixels.count * STRIDE + SIZE - 1) as isize * pixel_stride;
    let next_inputs = strip.corner.wrapping_offset((down.size - 1) as isize * row_stride + next_columns);
    for channel in (0..channels).step_by(V::LANES) {
        // The processor does not foresee steps from pixel to pixel, and the lines may be in another core's cache. So
        // each turn asks for its share of what is new to the next strip.
        lines(next_outputs.wrapping_add(channel * STRIP), STRIP * V::LANES).for_each(prefetch_owned);
        unroll!(row < STRIDE => {
            let first = next_inputs.wrapping_offset(-(row as isize) * row_stride);
            lines(first.wrapping_add(channel * STRIP * STRIDE), STRIP * STRIDE * V::LANES).for_each(prefetch_far);
        });
        let (mut sums, lanes) = ([[V::zero()]; STRIP], channels - channel);
        // SAFETY: the caller's promise; only taps inside the input are loaded, and only the channels that it has.
        unsafe {
            for tap_y in strip.taps_y.clone() {
                let filter = strip.filter.add((channel * down.size + tap_y * V::LANES) * SIZE);
                let mut weights = [V::zero(); SIZE];
                unroll!(tap < SIZE => { weights[tap] = V::load(filter.add(tap * V::LANES)) });
                // Opaque, or the compiler works out every column's address and test beforehand, and spills them.
                let (pixel_stride, whole) =
                    std::hint::black_box((pixel_stride, if lanes >= V::LANES { present } else { 0 }));
                let mut source =
                    strip.corner.wrapping_offset(tap_y as isize * row_stride - pixel_stride).wrapping_add(channel);
                unroll!(long column < (STRIP - 1) * STRIDE + SIZE => {
                    source = source.wrapping_offset(pixel_stride);
                    let value = if whole >> column & 1 == 1 {
                        V::load(source)
                    } else {
                        std::hint::cold_path();
                        if present >> column & 1 == 1 { V::load_first(source, lanes) } else { V::zero() }
                    };
                    for (pixel, [sum]) in sums.iter_mut().enumerate() {
                        if let Some(&weight) = weights.get(column.wrapping_sub(pixel * STRIDE)) {
                            *sum = value.mul_add(weight, *sum);
                        }
                    }
                });
            }
            strip.epilogue.store(sums, strip.pixels, channel, lanes);
        }
    }
}

/// With `GROUPED`, each lane picks its input out of the vector of its groups' inputs.
#[inline(always)]
unsafe fn any_window<V: Vector, const GROUPED: bool>(strip: &Strip) {
    let Layer { input, output, window: [down, across], packing, .. } = &strip.job.layer;
    let shape = packing.shape;
    let (inputs, outputs) = if GROUPED { (shape.inputs, shape.outputs) } else { (1, 1) };
    let pixel_stride = across.stride as isize * input.strides[2];
    for channel in (0..output.shape[3]).step_by(V::LANES) {
        let mut sums = [[V::zero()]; STRIP];
        let first_input = (channel >> outputs.ilog2()) * inputs;
        let lanes = input.shape[3] - first_input;
        // SAFETY: the caller's promise; only taps inside the input are loaded, and only the channels that it has.
        unsafe {
            for tap_y in strip.taps_y.clone() {
                let row = strip.corner.wrapping_offset((tap_y * down.dilation) as isize * input.strides[1]);
                for tap_x in 0..across.size {
                    let column = tap_x * across.dilation;
                    let source = row.wrapping_offset(column as isize * input.strides[2]).wrapping_add(first_input);
                    let mut values = [V::zero(); STRIP];
                    let is_inside = |pixel: usize| strip.columns.contains(&(column + pixel * across.stride));
                    if is_inside(0) && is_inside(STRIP - 1) && lanes >= V::LANES {
                        unroll!(pixel < STRIP => { values[pixel] = V::load(source.offset(pixel as isize * pixel_stride)) });
                    } else {
                        unroll!(pixel < STRIP => {
                            if is_inside(pixel) {
                                values[pixel] = V::load_some(source.wrapping_offset(pixel as isize * pixel_stride), lanes);
                            }
                        });
                    }
                    let tap = tap_y * across.size + tap_x;
                    let filter = strip.filter.add(channel * packing.depth + tap * inputs * V::LANES);
                    for (index, pick) in strip.job.picks[..inputs].iter().enumerate() {
                        let (weight, pick) = (V::load(filter.add(index * V::LANES)), V::from_array(pick));
                        unroll!(pixel < STRIP => {
                            let value = if GROUPED { values[pixel].permute(pick) } else { values[pixel] };
                            sums[pixel][0] = value.mul_add(weight, sums[pixel][0]);
                        });
                    }
                }
            }
            strip.epilogue.store(sums, strip.pixels, channel, output.shape[3] - channel);
        }
    }
}
