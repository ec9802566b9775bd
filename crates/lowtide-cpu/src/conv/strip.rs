//! The microkernels of lanewise convolution. Each computes a *strip* of up to seven pixels of one output row, with all
//! their channels.
//!
//! The input is channels-last, and channels occupy the lanes. For each vector of channels, the packed filter holds
//! `[tap row][tap column][input of the group][lane]`.
//!
//! ```text
//! for each vector of channels:
//!     for each row of taps (and each input of a group):
//!         load that row's weights
//!         for each input column under the strip:
//!             load it once, and add it to every pixel whose window covers it
//!     store the seven sums through the epilogue
//! ```
//!
//! Common window sizes and strides have fully unrolled instances of this sliding loop. [`any_window`] handles the rest,
//! and loads each tap separately.

use std::ops::Range;

use super::layer::Layer;
use crate::epilogue::{Epilogue, Pixels};
use crate::simd::{MAX_LANES, Vector, inlined, lines, prefetch_far, prefetch_owned, unroll};

/// The number of pixels in a strip. Their sums and a row of up to seven weights fit in 16 registers.
pub const STRIP: usize = 7;

/// The value of [`InputRows::before_wrap`] when the rows are in a whole tensor instead of a ring buffer. Such rows may
/// not be in cache, so they are prefetched.
pub const NO_WRAP: usize = usize::MAX;

// These are the ways in which a lane finds its input. In a depthwise layer it is in the same lane. With several groups
// in a vector it is fetched by a permutation. With one group in a vector it is broadcast to all the lanes.
const SAME_LANE: u8 = 0;
const PERMUTED: u8 = 1;
const BROADCAST: u8 = 2;

/// For each input of a group, the lane from which each output lane takes it. The entries are the bits of integers, as
/// [`Vector::permute`] requires.
pub type Permutations = [[f32; MAX_LANES]; MAX_LANES];

/// The addresses of the input rows under a window. They are evenly spaced, except that in a ring buffer they wrap
/// around once. The ring has as many rows as the window.
#[derive(Clone, Copy)]
pub struct InputRows {
    /// The row under the window's first row of taps, which may be in the padding.
    pub first: *const f32,
    /// The number of rows before the ring wraps around.
    pub before_wrap: usize,
}

/// The inputs, weights and outputs of one strip.
pub struct Strip<'a> {
    pub layer: &'a Layer,
    pub permutations: &'a Permutations,
    /// The input rows, starting at the first pixel's leftmost tap (the *corner*), which may be in the padding.
    pub rows: InputRows,
    /// The distance between the input columns that the strip reads, which is 1 or the dilation.
    pub spacing: usize,
    /// The rows of taps that are inside the input.
    pub taps_y: Range<usize>,
    /// The columns that are inside the input, counted from the corner in steps of `spacing`.
    pub columns: Range<usize>,
    pub filter: *const f32,
    pub pixels: Pixels,
    pub epilogue: &'a Epilogue,
}

impl Strip<'_> {
    #[inline(always)]
    fn column_stride(&self) -> isize {
        self.spacing as isize * self.layer.input.strides[2]
    }

    /// A mask whose bit `i` is set if column `first + i` is inside the input.
    #[inline(always)]
    fn present(&self, first: usize) -> u32 {
        let below = |column: usize| (1u32 << column.saturating_sub(first).min(31)) - 1;
        below(self.columns.end) & !below(self.columns.start)
    }

    #[inline(always)]
    fn row(&self, tap_y: usize) -> *const f32 {
        let Layer { input, window: [down, _], .. } = self.layer;
        let back = std::hint::select_unpredictable(tap_y < self.rows.before_wrap, 0, down.size as isize);
        self.rows.first.wrapping_offset((tap_y as isize - back) * down.dilation as isize * input.strides[1])
    }
}

/// Computes a strip with the microkernel that suits the layer's window and groups.
///
/// # Safety
/// All the layer's input channels must be readable at every position in `taps_y` and `columns`. `filter` must be the
/// layer's lanewise packed filter. `pixels` must meet the requirements of [`Epilogue::store`] for all the output
/// channels.
#[inline(always)]
pub unsafe fn convolve<V: Vector>(strip: &Strip) {
    let Layer { window: [_, across], packing, .. } = strip.layer;
    let lookup = match (packing.shape.inputs, packing.shape.outputs) {
        (1, 1) => Some(SAME_LANE),
        (inputs, outputs) => (inputs == outputs).then_some(if outputs < V::LANES { PERMUTED } else { BROADCAST }),
    };
    // SAFETY: the strip is passed on unchanged, and each pattern makes the constants match the layer.
    unsafe {
        match (lookup, across.dilation == strip.spacing, across.size, across.stride) {
            (Some(SAME_LANE), true, 3, 1) => slide::<V, SAME_LANE, 3, 1>(strip),
            (Some(SAME_LANE), true, 3, 2) => slide::<V, SAME_LANE, 3, 2>(strip),
            (Some(SAME_LANE), true, 5, 1) => slide::<V, SAME_LANE, 5, 1>(strip),
            (Some(SAME_LANE), true, 5, 2) => slide::<V, SAME_LANE, 5, 2>(strip),
            (Some(SAME_LANE), true, 7, 1) => slide::<V, SAME_LANE, 7, 1>(strip),
            (Some(PERMUTED), true, 3, 1) => slide::<V, PERMUTED, 3, 1>(strip),
            (Some(PERMUTED), true, 3, 2) => slide::<V, PERMUTED, 3, 2>(strip),
            (Some(BROADCAST), true, 3, 1) => slide::<V, BROADCAST, 3, 1>(strip),
            (Some(BROADCAST), true, 3, 2) => slide::<V, BROADCAST, 3, 2>(strip),
            (Some(SAME_LANE), true, _, 1) => V::enable(inlined!(|| slide_any_size::<V, 1>(strip))),
            (Some(SAME_LANE), true, _, 2) => V::enable(inlined!(|| slide_any_size::<V, 2>(strip))),
            (Some(SAME_LANE), ..) => V::enable(inlined!(|| any_window::<V, false>(strip))),
            _ => V::enable(inlined!(|| any_window::<V, true>(strip))),
        }
    }
}

/// The sliding loop for a window of `SIZE` columns, in a layer with as many inputs as outputs.
///
/// # Safety
/// The requirements of [`convolve`] apply, and the constants must match the layer.
#[inline(always)]
unsafe fn slide<V: Vector, const LOOKUP: u8, const SIZE: usize, const STRIDE: usize>(strip: &Strip) {
    let (channels, span) = (strip.layer.input.shape[3], (STRIP - 1) * STRIDE + SIZE);
    let is_regular = strip.columns.start <= SIZE / 2 && strip.columns.end >= span - SIZE / 2;
    let regular = if is_regular { channels - channels % V::LANES } else { 0 };
    // SAFETY: the caller guarantees that the strip's rows and columns are readable, and its pixels writable. `regular` is
    // a whole number of vectors, and is nonzero only if `is_regular` found the inner columns to be inside the input.
    unsafe {
        if regular > 0 {
            V::enable(inlined!(|| slide_channels::<V, LOOKUP, SIZE, STRIDE, true>(strip, 0..regular)));
        }
        if regular < channels {
            V::enable(inlined!(|| slide_channels::<V, LOOKUP, SIZE, STRIDE, false>(strip, regular..channels)));
        }
    }
}

/// Runs the sliding loop on a range of channels. `REGULAR` removes most of the tests for padding.
///
/// # Safety
/// The requirements of [`slide`] apply. With `REGULAR`, the channels must be whole vectors, and only the `SIZE / 2`
/// columns at each end of the strip may be padding.
#[inline(always)]
unsafe fn slide_channels<V: Vector, const LOOKUP: u8, const SIZE: usize, const STRIDE: usize, const REGULAR: bool>(
    strip: &Strip,
    channels: Range<usize>,
) {
    let Layer { input, window: [down, _], packing, .. } = strip.layer;
    let inputs = if LOOKUP == SAME_LANE { 1 } else { packing.shape.inputs };
    let (row_stride, pixel_stride) = (down.dilation as isize * input.strides[1], strip.column_stride());
    let present = strip.present(0);
    let next_outputs = strip.pixels.part(strip.pixels.count, 0).output;
    let next_columns = (strip.pixels.count * STRIDE + SIZE - 1) as isize * pixel_stride;
    let next_inputs = strip.row(down.size - 1).wrapping_offset(next_columns);
    let (first_row, wrap_step) = (strip.row(strip.taps_y.start), (1 - down.size as isize) * row_stride);
    for channel in channels.clone().step_by(V::LANES) {
        // The hardware prefetcher does not follow the jumps from pixel to pixel, and the lines may be in another core's
        // cache. So each iteration prefetches its share of the next strip's outputs and new inputs.
        lines(next_outputs.wrapping_add(channel * STRIP), STRIP * V::LANES).for_each(prefetch_owned);
        if strip.rows.before_wrap == NO_WRAP {
            unroll!(row < STRIDE => {
                let first = next_inputs.wrapping_offset(-(row as isize) * row_stride);
                lines(first.wrapping_add(channel * STRIP * STRIDE), STRIP * STRIDE * V::LANES).for_each(prefetch_far);
            });
        }
        let (mut sums, lanes) = ([[V::zero()]; STRIP], if REGULAR { V::LANES } else { channels.end - channel });
        let mut row = first_row.wrapping_add(channel);
        // SAFETY: the loop reads only rows in `taps_y`, and only columns that `present` or `REGULAR` shows to be
        // inside. A partial vector goes through `load_edge`. The caller guarantees those inputs, the filter, which is
        // padded to whole vectors, and the output pixels.
        unsafe {
            for tap_y in strip.taps_y.clone() {
                for index in 0..inputs {
                    let filter =
                        strip.filter.add((channel * down.size + tap_y * V::LANES) * SIZE * inputs + index * V::LANES);
                    let mut weights = [V::zero(); SIZE];
                    unroll!(tap < SIZE => { weights[tap] = V::load(filter.add(tap * inputs * V::LANES)) });
                    let permutation =
                        if LOOKUP == PERMUTED { V::from_array(&strip.permutations[index]) } else { V::zero() };
                    // Without `black_box`, the compiler computes every column's address and test ahead of the loop, and
                    // spills them.
                    let (pixel_stride, whole) = match REGULAR {
                        true => (pixel_stride, present),
                        false => std::hint::black_box((pixel_stride, if lanes >= V::LANES { present } else { 0 })),
                    };
                    let mut source =
                        row.wrapping_offset(-pixel_stride).wrapping_add(if LOOKUP == BROADCAST { index } else { 0 });
                    unroll!(long column < (STRIP - 1) * STRIDE + SIZE => {
                        source = source.wrapping_offset(pixel_stride);
                        let is_inner = REGULAR && (SIZE / 2..(STRIP - 1) * STRIDE + SIZE - SIZE / 2).contains(&column);
                        let value = if is_inner || whole >> column & 1 == 1 {
                            if LOOKUP == BROADCAST { V::splat(*source) } else { V::load(source) }
                        } else if REGULAR || LOOKUP == BROADCAST {
                            V::zero()
                        } else {
                            std::hint::cold_path();
                            load_edge(source, present >> column, lanes)
                        };
                        let value = if LOOKUP == PERMUTED { value.permute(permutation) } else { value };
                        add_column::<V, SIZE, STRIDE>(&mut sums, value, column, &weights);
                    });
                }
                row = row.wrapping_offset(if tap_y + 1 == strip.rows.before_wrap { wrap_step } else { row_stride });
            }
            strip.epilogue.store(sums, strip.pixels, channel, lanes);
        }
    }
}

/// The sliding loop for a depthwise window of any width, which takes each row four taps at a time.
///
/// # Safety
/// The requirements of [`convolve`] apply. The layer must be depthwise, with a stride of `STRIDE`.
#[inline(always)]
unsafe fn slide_any_size<V: Vector, const STRIDE: usize>(strip: &Strip) {
    const TAPS: usize = 4;
    let Layer { input, window: [_, across], packing, .. } = strip.layer;
    let grouped = across.size - across.size % TAPS;
    for channel in (0..input.shape[3]).step_by(V::LANES) {
        let (mut sums, lanes) = ([[V::zero()]; STRIP], input.shape[3] - channel);
        // SAFETY: `tap_y` is in `taps_y`, the taps stay below the window's width, and `lanes` ends with the input's
        // channels. The caller guarantees those inputs, the filter and the output pixels.
        unsafe {
            for tap_y in strip.taps_y.clone() {
                let row = strip.row(tap_y).wrapping_add(channel);
                let filter = strip.filter.add(channel * packing.depth + tap_y * across.size * V::LANES);
                for first in (0..grouped).step_by(TAPS) {
                    add_taps::<V, TAPS, STRIDE>(&mut sums, strip, [row, filter], first, lanes);
                }
                for tap in grouped..across.size {
                    add_taps::<V, 1, STRIDE>(&mut sums, strip, [row, filter], tap, lanes);
                }
            }
            strip.epilogue.store(sums, strip.pixels, channel, lanes);
        }
    }
}

/// Adds `TAPS` taps of one row to the sums, starting with tap `first`.
///
/// # Safety
/// `row` must be readable for `min(lanes, LANES)` floats at each of the strip's `columns`, and `filter` for
/// `first + TAPS` vectors.
#[inline(always)]
unsafe fn add_taps<V: Vector, const TAPS: usize, const STRIDE: usize>(
    sums: &mut [[V; 1]; STRIP],
    strip: &Strip,
    [row, filter]: [*const f32; 2],
    first: usize,
    lanes: usize,
) {
    let (present, stride, mut weights) = (strip.present(first), strip.column_stride(), [V::zero(); TAPS]);
    let whole = if lanes >= V::LANES { present } else { 0 };
    let mut source = row.wrapping_offset((first as isize - 1) * stride);
    // SAFETY: only columns that are set in `present` are loaded, and a whole vector only if `lanes` allows it. The
    // caller guarantees those columns and these taps of the filter.
    unsafe {
        unroll!(tap < TAPS => { weights[tap] = V::load(filter.add((first + tap) * V::LANES)) });
        unroll!(long column < (STRIP - 1) * STRIDE + TAPS => {
            source = source.wrapping_offset(stride);
            let value = if whole >> column & 1 == 1 { V::load(source) } else { load_edge(source, present >> column, lanes) };
            add_column::<V, TAPS, STRIDE>(sums, value, column, &weights);
        });
    }
}

/// Loads a partial vector if the lowest bit of `present` is set. Otherwise the column is padding, and it returns zeros.
///
/// # Safety
/// If that bit is set, `lanes` must be less than `LANES`, and `source` must be readable for `lanes` floats.
#[inline(always)]
unsafe fn load_edge<V: Vector>(source: *const f32, present: u32, lanes: usize) -> V {
    // SAFETY: the bit is set, so the caller guarantees `lanes` readable floats, which are less than a vector.
    if present & 1 == 1 { unsafe { V::load_first(source, lanes) } } else { V::zero() }
}

/// Multiplies one input column by the right tap for each pixel whose window covers it, and adds it to that pixel's sum.
#[inline(always)]
fn add_column<V: Vector, const TAPS: usize, const STRIDE: usize>(
    sums: &mut [[V; 1]; STRIP],
    value: V,
    column: usize,
    weights: &[V; TAPS],
) {
    for (pixel, [sum]) in sums.iter_mut().enumerate() {
        if let Some(&weight) = weights.get(column.wrapping_sub(pixel * STRIDE)) {
            *sum = value.mul_add(weight, *sum);
        }
    }
}

/// The fallback for any window. With `GROUPED`, each lane takes its input from the loaded vector by a permutation.
///
/// # Safety
/// The requirements of [`convolve`] apply. Without `GROUPED`, the layer must be depthwise.
#[inline(always)]
unsafe fn any_window<V: Vector, const GROUPED: bool>(strip: &Strip) {
    let Layer { input, output, window: [_, across], packing, .. } = strip.layer;
    let shape = packing.shape;
    let (inputs, outputs) = if GROUPED { (shape.inputs, shape.outputs) } else { (1, 1) };
    let (pixel_stride, tap_step) = (across.stride as isize * strip.column_stride(), across.dilation / strip.spacing);
    for channel in (0..output.shape[3]).step_by(V::LANES) {
        let mut sums = [[V::zero()]; STRIP];
        let first_input = (channel >> outputs.ilog2()) * inputs;
        let lanes = input.shape[3] - first_input;
        // SAFETY: `tap_y` is in `taps_y`, `is_inside` tests each column, and `lanes` ends with the input's channels.
        // The caller guarantees those inputs, the filter, which is padded to whole vectors, and the output pixels.
        unsafe {
            for tap_y in strip.taps_y.clone() {
                let row = strip.row(tap_y);
                for tap_x in 0..across.size {
                    let column = tap_x * tap_step;
                    let source = row.wrapping_offset(column as isize * strip.column_stride()).wrapping_add(first_input);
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
                    for (index, permutation) in strip.permutations[..inputs].iter().enumerate() {
                        let (weight, permutation) = (V::load(filter.add(index * V::LANES)), V::from_array(permutation));
                        unroll!(pixel < STRIP => {
                            let value = if GROUPED { values[pixel].permute(permutation) } else { values[pixel] };
                            sums[pixel][0] = value.mul_add(weight, sums[pixel][0]);
                        });
                    }
                }
            }
            strip.epilogue.store(sums, strip.pixels, channel, output.shape[3] - channel);
        }
    }
}
