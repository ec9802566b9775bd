//! Depthwise convolution, and groups so small that one vector holds several: each lane has inputs of its own.

use std::ops::Range;

use super::Layer;
use crate::epilogue::{Epilogue, Pixels};
use crate::job::{Context, Job, Machine, Outcome, Split, Task};
use crate::simd::{MAX_LANES, Vector, dispatch, unroll};

/// The output pixels that are summed at once. With a row of seven weights, they fit in 16 registers.
const STRIP: usize = 7;

pub struct LanewiseJob {
    layer: Layer,
    /// For each lane, its group's first input, counted from the vector's. These are the bits of integers.
    first_inputs: [f32; MAX_LANES],
    /// A unit is one strip of a row, with all its channels.
    split: Split,
}

impl LanewiseJob {
    pub fn new(layer: Layer, machine: Machine) -> Self {
        let ([images, height, width, channels], shape) = (layer.output.shape, layer.packing.shape);
        let cycles = channels.div_ceil(machine.simd.lanes()) * STRIP * (shape.row_len() + 8);
        Self {
            layer,
            first_inputs: std::array::from_fn(|lane| f32::from_bits((lane / shape.outputs * shape.inputs) as u32)),
            split: machine.split(images * height * width.div_ceil(STRIP), cycles),
        }
    }

    unsafe fn run_task(&self, task: Task) {
        let Layer { input, output, window, packing, .. } = &self.layer;
        let ([_, height, width, channels], simd) = (output.shape, packing.simd);
        let (strips, epilogue) = (width.div_ceil(STRIP), self.layer.recipe.resolve(task.buffers));
        for unit in task.units {
            let (image, y, x) = (unit / strips / height, unit / strips % height, unit % strips * STRIP);
            let (top, left) = (window[0].source(y, 0), window[1].source(x, 0));
            let corner = top * input.strides[1] + left * input.strides[2];
            let strip = Strip {
                job: self,
                corner: input.at::<f32, 1>(task.buffers, [image]).wrapping_offset(corner),
                taps_y: crate::pooling::taps_inside(&window[0], y, input.shape[1]),
                columns: (-left).max(0) as usize..(input.shape[2] as isize - left).max(0) as usize,
                filter: task.buffers.address(self.layer.packed),
                pixels: self.layer.pixels(task.buffers, [image, y, x], STRIP.min(width - x)),
                epilogue: &epilogue,
            };
            // SAFETY: the caller's promise, and no other unit has these pixels.
            unsafe {
                dispatch!(simd, convolve(&strip));
                epilogue.finish(simd, &strip.pixels, 0, channels);
            }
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
    pixels: Pixels<STRIP>,
    epilogue: &'a Epilogue,
}

#[inline(always)]
unsafe fn convolve<V: Vector>(strip: &Strip) {
    let Layer { window: [_, across], packing, .. } = &strip.job.layer;
    let channels = packing.shape.rows();
    let whole = channels - channels % V::LANES;
    macro_rules! sliding {
        ($(($size:literal, $stride:literal)),*) => {
            match (packing.shape.outputs, across.dilation, across.size, across.stride) {
                // SAFETY: the caller's promise.
                $((1, 1, $size, $stride) => unsafe {
                    V::enable(#[inline(always)] || slide::<V, $size, $stride>(strip, whole));
                    whole
                })*
                _ => 0,
            }
        };
    }
    let done = sliding!((3, 1), (3, 2), (5, 1), (5, 2), (7, 1));
    // SAFETY: the caller's promise.
    unsafe {
        if packing.shape.outputs == 1 {
            any_window::<V, false>(strip, done..channels);
        } else {
            any_window::<V, true>(strip, done..channels);
        }
    }
}

/// Depthwise with a common window, for the first `channels`: each input is loaded once for all the taps that read it.
#[inline(always)]
unsafe fn slide<V: Vector, const SIZE: usize, const STRIDE: usize>(strip: &Strip, channels: usize) {
    let Layer { input, window: [down, _], .. } = &strip.job.layer;
    let (row_stride, pixel_stride) = (down.dilation as isize * input.strides[1], input.strides[2]);
    let below = |column: usize| (1u32 << column.min(31)) - 1;
    let present = below(strip.columns.end) & !below(strip.columns.start);
    for channel in (0..channels).step_by(V::LANES) {
        let mut sums = [[V::zero()]; STRIP];
        // SAFETY: the caller's promise; only taps inside the input are loaded.
        unsafe {
            for tap_y in strip.taps_y.clone() {
                let filter = strip.filter.add((channel * down.size + tap_y * V::LANES) * SIZE);
                let mut weights = [V::zero(); SIZE];
                unroll!(tap < SIZE => { weights[tap] = V::load(filter.add(tap * V::LANES)) });
                let mut source = strip.corner.wrapping_offset(tap_y as isize * row_stride).wrapping_add(channel);
                unroll!(long column < (STRIP - 1) * STRIDE + SIZE => {
                    if present >> column & 1 == 1 {
                        let value = V::load(source);
                        for (pixel, [sum]) in sums.iter_mut().enumerate() {
                            if let Some(&weight) = weights.get(column.wrapping_sub(pixel * STRIDE)) {
                                *sum = value.mul_add(weight, *sum);
                            }
                        }
                    }
                    source = source.wrapping_offset(pixel_stride);
                });
                let _ = source;
            }
            strip.epilogue.store(sums, (&strip.pixels, strip.pixels.count), channel, V::LANES);
        }
    }
}

/// With `GROUPED`, each lane picks its input out of the vector of its groups' inputs.
#[inline(always)]
unsafe fn any_window<V: Vector, const GROUPED: bool>(strip: &Strip, channels: Range<usize>) {
    let Layer { input, window: [down, across], packing, .. } = &strip.job.layer;
    let shape = packing.shape;
    let (inputs, outputs) = if GROUPED { (shape.inputs, shape.outputs) } else { (1, 1) };
    let pixel_stride = across.stride as isize * input.strides[2];
    let mut picks = [[0.0; MAX_LANES]; MAX_LANES / 2];
    for (index, pick) in picks.iter_mut().enumerate().take(inputs) {
        *pick = strip.job.first_inputs.map(|first| f32::from_bits(first.to_bits() + index as u32));
    }
    for channel in channels.clone().step_by(V::LANES) {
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
                    unroll!(pixel < STRIP => {
                        if strip.columns.contains(&(column + pixel * across.stride)) {
                            values[pixel] = V::load_some(source.wrapping_offset(pixel as isize * pixel_stride), lanes);
                        }
                    });
                    let tap = tap_y * across.size + tap_x;
                    let filter = strip.filter.add(channel * shape.row_len() + tap * inputs * V::LANES);
                    for (index, pick) in picks[..inputs].iter().enumerate() {
                        let (weight, pick) = (V::load(filter.add(index * V::LANES)), V::from_array(pick));
                        unroll!(pixel < STRIP => {
                            let value = if GROUPED { values[pixel].permute(pick) } else { values[pixel] };
                            sums[pixel][0] = value.mul_add(weight, sums[pixel][0]);
                        });
                    }
                }
            }
            strip.epilogue.store(sums, (&strip.pixels, strip.pixels.count), channel, channels.end - channel);
        }
    }
}
