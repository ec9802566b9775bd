//! Depthwise convolution, and groups so small that one vector holds several: each lane has inputs of its own.

use std::ops::Range;

use super::Layer;
use crate::epilogue::{Epilogue, Pixels};
use crate::job::{Buffers, Context, Job, Machine, Outcome, Split, Task, even_size, pieces};
use crate::simd::{MAX_LANES, Vector, dispatch, inlined, lines, prefetch_far, prefetch_owned, unroll};
use crate::window::{advance, first_tap, taps_inside};

/// The output pixels that are summed at once. With a row of seven weights, they fit in 16 registers.
const STRIP: usize = 7;

/// The outputs of a unit, which stay in the first-level cache for the epilogue's second pass.
const UNIT_FLOATS: usize = 3 << 10;

/// [`InputRows::before_wrap`] for a whole tensor, whose rows may be far from the cache.
const NO_WRAP: usize = usize::MAX;

pub struct LanewiseJob {
    pub layer: Layer,
    /// For each of a group's inputs, the lane where each output finds it. These are the bits of integers.
    picks: [[f32; MAX_LANES]; MAX_LANES / 2],
    /// A unit is this many pixels of a row, with all their channels.
    unit_width: usize,
    split: Split,
}

/// Where the rows under a window are: evenly spaced from the first on, even in the padding, but for one step back to
/// the start of a ring that has as many rows as the window.
#[derive(Clone, Copy)]
pub struct InputRows {
    pub first: *const f32,
    pub before_wrap: usize,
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
        let Layer { input, output, window: [down, _], recipe, .. } = &self.layer;
        let [_, height, width, _] = output.shape;
        let (across, epilogue) = (width.div_ceil(self.unit_width), recipe.resolve(task.buffers));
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
        // SAFETY: the caller's promise.
        unsafe {
            for part in pieces(pixels.count, STRIP) {
                let left = first_tap(&window[1], x + part.start);
                let strip = Strip {
                    job: self,
                    rows: InputRows { first: rows.first.wrapping_offset(left * input.strides[2]), ..rows },
                    taps_y: taps_y.clone(),
                    columns: (-left).max(0) as usize..(input.shape[2] as isize - left).max(0) as usize,
                    filter,
                    pixels: pixels.part(part.start, part.len()),
                    epilogue,
                };
                dispatch!(simd, convolve(&strip));
            }
            epilogue.finish(simd, pixels, 0, channels);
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
    /// From the first pixel's leftmost tap, the corner, as if the input went on into the padding.
    rows: InputRows,
    /// The rows of taps, and the input's columns counted from the corner, that are not padding.
    taps_y: Range<usize>,
    columns: Range<usize>,
    filter: *const f32,
    pixels: Pixels,
    epilogue: &'a Epilogue,
}

impl Strip<'_> {
    #[inline(always)]
    fn row(&self, tap_y: usize) -> *const f32 {
        let Layer { input, window: [down, _], .. } = &self.job.layer;
        let back = std::hint::select_unpredictable(tap_y < self.rows.before_wrap, 0, down.size as isize);
        self.rows.first.wrapping_offset((tap_y as isize - back) * down.dilation as isize * input.strides[1])
    }
}

#[inline(always)]
unsafe fn convolve<V: Vector>(strip: &Strip) {
    let Layer { window: [_, across], packing, .. } = &strip.job.layer;
    // SAFETY: the caller's promise.
    unsafe {
        match (packing.shape.outputs, across.dilation, across.size, across.stride) {
            (1, 1, 3, 1) => slide::<V, 3, 1>(strip),
            (1, 1, 3, 2) => slide::<V, 3, 2>(strip),
            (1, 1, 5, 1) => slide::<V, 5, 1>(strip),
            (1, 1, 5, 2) => slide::<V, 5, 2>(strip),
            (1, 1, 7, 1) => slide::<V, 7, 1>(strip),
            (1, ..) => V::enable(inlined!(|| any_window::<V, false>(strip))),
            _ => V::enable(inlined!(|| any_window::<V, true>(strip))),
        }
    }
}

/// Depthwise with a common window: each input is loaded once for all the taps that read it.
#[inline(always)]
unsafe fn slide<V: Vector, const SIZE: usize, const STRIDE: usize>(strip: &Strip) {
    let (channels, span) = (strip.job.layer.input.shape[3], (STRIP - 1) * STRIDE + SIZE);
    let is_regular = strip.columns.start <= SIZE / 2 && strip.columns.end >= span - SIZE / 2;
    let regular = if is_regular { channels - channels % V::LANES } else { 0 };
    // SAFETY: the caller's promise.
    unsafe {
        if regular > 0 {
            V::enable(inlined!(|| slide_channels::<V, SIZE, STRIDE, true>(strip, 0..regular)));
        }
        if regular < channels {
            V::enable(inlined!(|| slide_channels::<V, SIZE, STRIDE, false>(strip, regular..channels)));
        }
    }
}

/// With `REGULAR` the channels are whole vectors, and only half a window at each end can be padding, which saves most of
/// the tests.
#[inline(always)]
unsafe fn slide_channels<V: Vector, const SIZE: usize, const STRIDE: usize, const REGULAR: bool>(
    strip: &Strip,
    channels: Range<usize>,
) {
    let Layer { input, window: [down, _], .. } = &strip.job.layer;
    let (row_stride, pixel_stride) = (down.dilation as isize * input.strides[1], input.strides[2]);
    let below = |column: usize| (1u32 << column.min(31)) - 1;
    let present = below(strip.columns.end) & !below(strip.columns.start);
    let next_outputs = strip.pixels.part(strip.pixels.count, 0).output;
    let next_columns = (strip.pixels.count * STRIDE + SIZE - 1) as isize * pixel_stride;
    let next_inputs = strip.row(down.size - 1).wrapping_offset(next_columns);
    let (first_row, wrap_step) = (strip.row(strip.taps_y.start), (1 - down.size as isize) * row_stride);
    for channel in channels.clone().step_by(V::LANES) {
        // The processor does not foresee steps from pixel to pixel, and the lines may be in another core's cache. So
        // each turn asks for its share of what is new to the next strip.
        lines(next_outputs.wrapping_add(channel * STRIP), STRIP * V::LANES).for_each(prefetch_owned);
        if strip.rows.before_wrap == NO_WRAP {
            unroll!(row < STRIDE => {
                let first = next_inputs.wrapping_offset(-(row as isize) * row_stride);
                lines(first.wrapping_add(channel * STRIP * STRIDE), STRIP * STRIDE * V::LANES).for_each(prefetch_far);
            });
        }
        let (mut sums, lanes) = ([[V::zero()]; STRIP], if REGULAR { V::LANES } else { channels.end - channel });
        let mut row = first_row.wrapping_add(channel);
        // SAFETY: the caller's promise; only taps inside the input are loaded, and only the channels that it has.
        unsafe {
            for tap_y in strip.taps_y.clone() {
                let filter = strip.filter.add((channel * down.size + tap_y * V::LANES) * SIZE);
                let mut weights = [V::zero(); SIZE];
                unroll!(tap < SIZE => { weights[tap] = V::load(filter.add(tap * V::LANES)) });
                // Opaque, or the compiler works out every column's address and test beforehand, and spills them.
                let (pixel_stride, whole) = match REGULAR {
                    true => (pixel_stride, present),
                    false => std::hint::black_box((pixel_stride, if lanes >= V::LANES { present } else { 0 })),
                };
                let mut source = row.wrapping_offset(-pixel_stride);
                unroll!(long column < (STRIP - 1) * STRIDE + SIZE => {
                    source = source.wrapping_offset(pixel_stride);
                    let is_inner = REGULAR && (SIZE / 2..(STRIP - 1) * STRIDE + SIZE - SIZE / 2).contains(&column);
                    let value = if is_inner || whole >> column & 1 == 1 {
                        V::load(source)
                    } else if REGULAR {
                        V::zero()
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
                row = row.wrapping_offset(if tap_y + 1 == strip.rows.before_wrap { wrap_step } else { row_stride });
            }
            strip.epilogue.store(sums, strip.pixels, channel, lanes);
        }
    }
}

/// With `GROUPED`, each lane picks its input out of the vector of its groups' inputs.
#[inline(always)]
unsafe fn any_window<V: Vector, const GROUPED: bool>(strip: &Strip) {
    let Layer { input, output, window: [_, across], packing, .. } = &strip.job.layer;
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
                let row = strip.row(tap_y);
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
