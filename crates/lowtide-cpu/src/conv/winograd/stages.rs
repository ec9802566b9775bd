//! The two-dimensional transforms of the inputs, the weights and the sums, on a grid of `H` by `W` points.
//!
//! Channels occupy the lanes. Each stage applies a transform from [`transform`] along one axis into the array
//! `halfway`, and then along the other. The point in row `i` and column `j` of the grid has plane number `j * H + i`.

use std::ops::Range;

use super::screen::{Energies, Patch, PatchMethod, SIDE};
use super::transform::{self, MAX_POINTS};
use super::{Planes, WinogradJob};
use crate::buffers::Buffers;
use crate::conv::layer::Layer;
use crate::conv::packing::Panel;
use crate::epilogue::{Epilogue, Pixels};
use crate::ranges::pieces;
use crate::simd::{MAX_LANES, Vector, prefetch_near, unroll};
use crate::window::first_tap;

/// Chooses each patch's method, and transforms one group of its input channels. For each block of channels there is a
/// plane for each point, with a row for each patch that passes the screen.
///
/// # Safety
/// `buffers` must be as [`Job::run`](crate::job::Job::run) requires, and `[H, W]` must be the job's grid. `patches`
/// must be one of its blocks, and `group` one of its groups. `planes` must be this thread's planes of inputs, and
/// `methods` must be writable for each patch.
#[inline(always)]
pub unsafe fn inputs<V: Vector, const H: usize, const W: usize>(
    job: &WinogradJob,
    buffers: &Buffers,
    patches: Range<usize>,
    group: usize,
    planes: Planes,
    methods: *mut PatchMethod,
) {
    let Layer { input, window, packing, .. } = &job.layer;
    let strides = [0, 1].map(|axis| window[axis].dilation as isize * input.strides[axis + 1]);
    let mut halfway = [[V::zero(); MAX_POINTS]; H];
    let mut row = 0;
    for (index, [image, y, x]) in job.corners(patches).enumerate() {
        let mut energies = Energies::<V>::new();
        let [top, left] = [first_tap(&window[0], y), first_tap(&window[1], x)];
        let first = input.at::<f32, 1>(buffers, [image]).wrapping_add(group * packing.shape.inputs);
        let corner = first.wrapping_offset(top * input.strides[1] + left * input.strides[2]);
        let inside = |axis: usize, first: isize, points: usize| {
            let is_inside =
                |point: usize| ((first + (point * window[axis].dilation) as isize) as usize) < input.shape[axis + 1];
            (0..points).fold(0u8, |mask, point| mask | u8::from(is_inside(point)) << point)
        };
        let (rows_inside, columns_inside) = (inside(0, top, H), inside(1, left, W));
        for (block, channels) in pieces(packing.shape.inputs, job.depth).enumerate() {
            for channel in channels.clone().step_by(V::LANES) {
                let lanes = channels.end - channel;
                // SAFETY: the masks restrict the loads to pixels inside the checked input, and `lanes` to the group's
                // channels. `row` is below the block's number of patches, for which the caller's planes have rows
                // padded to whole vectors.
                unsafe {
                    for (i, half) in halfway.iter_mut().enumerate() {
                        let source = corner.wrapping_offset(i as isize * strides[0]).wrapping_add(channel);
                        let present = if rows_inside >> i & 1 == 1 { columns_inside } else { 0 };
                        let mut line = [V::zero(); MAX_POINTS];
                        if present == (1 << W) - 1 && lanes >= V::LANES {
                            unroll!(j < W => { line[j] = V::load(source.offset(j as isize * strides[1])) });
                        } else {
                            unroll!(j < W => {
                                if present >> j & 1 == 1 {
                                    line[j] = V::load_some(source.wrapping_offset(j as isize * strides[1]), lanes);
                                }
                            });
                        }
                        // These loads would miss the cache, so the new columns of the next patch are fetched now.
                        if channel.is_multiple_of(MAX_LANES) {
                            (W..2 * W - 2).for_each(|j| prefetch_near(source.wrapping_offset(j as isize * strides[1])));
                        }
                        energies.add::<W>(i, &line);
                        *half = transform::inputs::<V, W>(line);
                    }
                    let target = planes.plane(block * H * W).at(row, channel - channels.start);
                    unroll!(j < W => {
                        let mut line = [V::zero(); MAX_POINTS];
                        for i in 0..H {
                            line[i] = halfway[i][j];
                        }
                        let line = transform::inputs::<V, H>(line);
                        for (i, value) in line.iter().enumerate().take(H) {
                            value.store(target.add((j * H + i) * planes.stride));
                        }
                    });
                }
            }
        }
        let (inside, outputs) = ([rows_inside, columns_inside], job.extent([H, W], [y, x]));
        let patch = Patch { corner, strides, inside, channels: packing.shape.inputs, outputs };
        // SAFETY: `patch` describes the pixels that were just loaded, and the caller guarantees an entry of `methods`
        // for each patch.
        unsafe {
            let method = energies.choose::<H, W>(&patch);
            methods.add(index).write(method);
            // If this patch is left to the direct method, the next one overwrites its row.
            row += usize::from(method != PatchMethod::Direct);
        }
    }
}

/// Transforms `depth` input channels of a panel. There is a plane for each point, with a row for each channel.
///
/// # Safety
/// `[H, W]` must be the job's grid, and `planes` this thread's planes of weights. `first` must point to the panel's row
/// for the first tap of an input channel. `depth` must not exceed `job.depth`, or the channels that remain.
#[inline(always)]
pub unsafe fn weights<V: Vector, const H: usize, const W: usize>(
    job: &WinogradJob,
    panel: &Panel,
    first: *const f32,
    depth: usize,
    planes: Planes,
) {
    let tap_stride = job.layer.packing.shape.inputs * panel.stride;
    for row in 0..depth {
        for column in (0..panel.width).step_by(V::LANES) {
            // SAFETY: the caller guarantees `depth` channels of all nine taps, and planes with that many rows. The rows
            // of both the panel and the planes can be accessed in whole vectors.
            unsafe {
                let (source, mut target) = (first.add(row * panel.stride + column), planes.plane(0).at(row, column));
                let mut halfway = [[V::zero(); MAX_POINTS]; 3];
                unroll!(i < 3 => {
                    let line = source.add(3 * i * tap_stride);
                    let taps = [V::load(line), V::load(line.add(tap_stride)), V::load(line.add(2 * tap_stride))];
                    halfway[i] = transform::taps::<V, W>(taps);
                });
                unroll!(j < W => {
                    for value in &transform::taps::<V, H>([halfway[0][j], halfway[1][j], halfway[2][j]])[..H] {
                        value.store(target);
                        target = target.wrapping_add(planes.stride);
                    }
                });
            }
        }
    }
}

/// Transforms the sums into one panel of the output pixels, and returns whether all of them were finite. The caller
/// must run [`Epilogue::finish`] afterwards.
///
/// # Safety
/// `buffers` must be as [`Job::run`](crate::job::Job::run) requires, and `[H, W]` must be the job's grid. `planes` must
/// be this thread's planes of sums for this block of patches. The panel and the epilogue must be the layer's, and no
/// other thread may use the panel's channels of these patches.
#[inline(always)]
pub unsafe fn outputs<V: Vector, const H: usize, const W: usize>(
    job: &WinogradJob,
    buffers: &Buffers,
    (patches, methods): (Range<usize>, &[PatchMethod]),
    (panel, epilogue): (&Panel, &Epilogue),
    planes: Planes,
) -> bool {
    let Layer { output, residual, window: [down, across], .. } = &job.layer;
    // Each result is multiplied by zero and added to this, so it stays zero unless a result is infinite or NaN.
    let mut finite_probe = V::zero();
    let mut halfway = [[V::zero(); MAX_POINTS]; SIDE];
    let line_of = |first: Pixels, index: usize| Pixels {
        output: first.output.wrapping_offset((index * down.dilation) as isize * output.strides[1]),
        residual: first.residual.wrapping_offset((index * down.dilation) as isize * residual.strides[1]),
        ..first.spaced(across.dilation)
    };
    let mut following = job.corners(patches.start + 1..patches.end);
    let mut row = 0;
    for ([image, y, x], method) in job.corners(patches).zip(methods) {
        if let Some(next) = following.next().map(|corner| job.layer.pixels(buffers, corner, 0)) {
            (0..H - 2).for_each(|index| epilogue.prefetch::<SIDE>(line_of(next, index), panel.channel, panel.width));
        }
        let &PatchMethod::Transformed { empty_windows } = method else { continue };
        let [height, width] = job.extent([H, W], [y, x]);
        let first = job.layer.pixels(buffers, [image, y, x], width.min(W - 2));
        let line = |index: usize| line_of(first, index);
        // SAFETY: the caller's planes have a row, padded to whole vectors, for each transformed patch. `height` and
        // `width` restrict the stores to pixels inside the output, of which the caller guarantees exclusive use.
        unsafe {
            for column in (0..panel.width).step_by(V::LANES) {
                let mut source = planes.plane(0).at(row, column);
                unroll!(j < W => {
                    let mut line = [V::zero(); MAX_POINTS];
                    for value in &mut line[..H] {
                        *value = V::load(source);
                        source = source.wrapping_add(planes.stride);
                    }
                    for (half, value) in halfway.iter_mut().zip(transform::outputs::<V, H>(line)) {
                        half[j] = value;
                    }
                });
                for (index, half) in halfway.iter().enumerate().take(height) {
                    let [a, b, c, d] = transform::outputs::<V, W>(*half);
                    finite_probe = (a + b + (c + d)).mul_add(V::zero(), finite_probe);
                    let mut sums = [[a], [b], [c], [d]];
                    if empty_windows != 0 {
                        unroll!(pixel < SIDE => {
                            if empty_windows >> (SIDE * index + pixel) & 1 == 1 {
                                sums[pixel] = [V::zero()];
                            }
                        });
                    }
                    epilogue.store(sums, line(index), panel.channel + column, panel.width - column);
                }
            }
        }
        row += 1;
    }
    finite_probe.fold(V::add) == 0.0
}
