//! The three transforms in two dimensions, with `H` by `W` points and channels across the lanes.
//!
//! # Safety
//! Every function needs the plan's buffers, and scratch as [`WinogradJob`] lays it out.

use std::ops::Range;

use super::screen::{Energies, Patch, PatchMethod, SIDE};
use super::transform::{self, MAX_POINTS};
use super::{Planes, WinogradJob};
use crate::buffers::Buffers;
use crate::conv::layer::Layer;
use crate::conv::packing::Panel;
use crate::epilogue::{Epilogue, Pixels};
use crate::ranges::pieces;
use crate::simd::{Vector, unroll};
use crate::window::first_tap;

/// Chooses each patch's method, and writes one group of the inputs of those that are transformed: for each block of
/// channels, a plane for each point with a row for each such patch.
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
                // SAFETY: the caller's promise; only pixels inside the input are loaded.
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
        // SAFETY: these are the pixels that were just loaded, and the scratch has a method for each patch.
        unsafe {
            let method = energies.choose::<H, W>(&patch);
            methods.add(index).write(method);
            // The next patch takes the row of one that is left to the direct method.
            row += usize::from(method != PatchMethod::Direct);
        }
    }
}

/// Writes a plane for each point, with a row for each of `depth` input channels, from their first tap at `first`.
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
            // SAFETY: the caller's promise; a panel's rows can be read in whole vectors.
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

/// Stores the transformed patches' pixels for one panel, from a plane of sums for each point. Says whether all were
/// finite. [`Epilogue::finish`] must follow.
#[inline(always)]
pub unsafe fn outputs<V: Vector, const H: usize, const W: usize>(
    job: &WinogradJob,
    buffers: &Buffers,
    (patches, methods): (Range<usize>, &[PatchMethod]),
    (panel, epilogue): (&Panel, &Epilogue),
    planes: Planes,
) -> bool {
    let Layer { output, residual, window: [down, across], .. } = &job.layer;
    // Zero, until it meets an infinity or a NaN.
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
        // SAFETY: the caller's promise; only pixels inside the output are stored.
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
