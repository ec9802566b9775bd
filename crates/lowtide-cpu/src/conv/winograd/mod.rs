//! 3x3 convolution with up to four times fewer products, by Winograd's method.
//!
//! The output is cut into patches of 2x2, 2x4 or 4x4 pixels. Inputs and weights are transformed to values at a grid of
//! points, and each point is an ordinary matrix product. Transformed weights would be up to four times as large, so they
//! are not kept: each block of them is made in cache, from the ordinary packed filter, just before it is used.
//!
//! Patches for which that would be inaccurate, as [`screen`] decides, are left to the direct method.

mod screen;
mod stages;
mod transform;

use std::ops::Range;

use self::screen::PatchMethod;
use super::dense::DenseJob;
use super::layer::{Layer, Line};
use super::packing::Panel;
use crate::buffers::Buffers;
use crate::context::{Context, Outcome, Task};
use crate::epilogue::Epilogue;
use crate::job::Job;
use crate::machine::{Machine, Split};
use crate::matrix::Matrix;
use crate::ranges::{even_size, part, pieces};
use crate::simd::{MAX_LANES, Vector, dispatch, inlined};
use crate::tile::{Prefetch, TILE_ROWS, multiply_panel, padded};
use crate::window;

const TAPS: usize = 9;
/// The points along the height and the width.
const GRIDS: [[usize; 2]; 3] = [[4, 4], [4, 6], [6, 6]];
/// With fewer input channels, the transforms cost more than they save.
const MIN_INPUTS: usize = 16;

/// The input channels, and the patches times the points, whose weights and sums fit the second-level cache together.
const MAX_DEPTH: usize = 64;
const MAX_ROWS: usize = 1080;

/// What a thread's transformed inputs may take.
const MAX_INPUT_BYTES: usize = 1280 << 10;
/// What all threads' scratch may take. Beyond it, memory counts for more than speed.
const MAX_SCRATCH_BYTES: usize = 16 << 20;
/// Lower tiles sum in another order, and a patch's bits should not depend on how many others are transformed.
const MIN_ROWS: usize = 3;

/// The start of a thread's scratch, which describes the transformed inputs that follow it.
#[repr(align(64))]
struct Header {
    /// A number for their block and their group.
    owner: usize,
    /// For each patch of the block.
    methods: [PatchMethod; MAX_ROWS / (GRIDS[0][0] * GRIDS[0][1])],
}

const HEADER_FLOATS: usize = size_of::<Header>() / size_of::<f32>();

pub struct WinogradJob {
    layer: Layer,
    grid: [usize; 2],
    /// The patches down and across an image.
    patches: [usize; 2],
    /// A unit is one block of patches times one panel.
    blocks: usize,
    /// The input channels that are multiplied at once.
    depth: usize,
    /// The filter is a single block, so each thread transforms it only once.
    reuses_weights: bool,
    /// Of the inputs, the weights and the sums in scratch.
    shapes: [PlaneShape; 3],
    split: Split,
    direct: DenseJob,
}

/// Like matrices at even distances.
#[derive(Clone, Copy)]
struct PlaneShape {
    count: usize,
    row_stride: usize,
    stride: usize,
}

impl PlaneShape {
    fn new(count: usize, rows: usize, columns: usize) -> Self {
        // An odd number of lines keeps the planes, which are written together, in different sets of the cache.
        Self { count, row_stride: padded(columns), stride: (rows * padded(columns)) | MAX_LANES }
    }

    fn floats(self) -> usize {
        self.count * self.stride
    }
}

#[derive(Clone, Copy)]
struct Planes {
    first: Matrix<f32>,
    stride: usize,
}

impl Planes {
    #[inline(always)]
    fn plane(self, index: usize) -> Matrix<f32> {
        Matrix { start: self.first.start.wrapping_add(index * self.stride), ..self.first }
    }
}

impl WinogradJob {
    /// `None` where the direct method is the better one.
    pub fn new(layer: Layer, machine: Machine) -> Option<Self> {
        let shape = layer.packing.shape;
        let is_eligible = layer.window.iter().all(|axis| axis.size == 3 && axis.stride == 1);
        if !is_eligible || machine.is_frugal || shape.inputs < MIN_INPUTS {
            return None;
        }
        let vectors = shape.outputs.div_ceil(machine.simd.lanes());
        let direct = layer.pixel_count() as f64 * (shape.row_len() * vectors) as f64 * 0.5;
        let jobs = GRIDS.into_iter().map(|grid| Self::with_grid(layer, machine, grid));
        let best = jobs
            .filter(|job| job.scratch_bytes() <= MAX_SCRATCH_BYTES)
            .min_by(|a, b| a.cycles().total_cmp(&b.cycles()));
        best.filter(|job| job.cycles() < direct)
    }

    fn with_grid(layer: Layer, machine: Machine, grid: [usize; 2]) -> Self {
        let (inputs, points, panels) = (layer.packing.shape.inputs, grid[0] * grid[1], layer.packing.panel_count());
        // A dilated layer is one plain layer for each phase of the dilation.
        let patches = [0, 1].map(|axis| {
            let (len, dilation) = (layer.output.shape[axis + 1], layer.window[axis].dilation);
            len.div_ceil((grid[axis] - 2) * dilation) * dilation.min(len)
        });
        let count = layer.output.shape[0] * patches[0] * patches[1];
        let reuses_weights = panels == 1 && inputs <= MAX_DEPTH;

        let most = (MAX_INPUT_BYTES / (points * inputs * size_of::<f32>())).clamp(1, MAX_ROWS / points);
        let threads = machine.threads_for(count.saturating_mul(points * inputs * panels));
        let mut blocks = count.div_ceil(most);
        if blocks * panels < 8 * threads {
            let even = (blocks..).find(|blocks| (blocks * panels).is_multiple_of(threads)).unwrap_or(blocks);
            blocks = even.min(blocks.max(count.div_ceil(TILE_ROWS)));
        }
        let (rows, depth) = (count.div_ceil(blocks), padded(even_size(inputs, MAX_DEPTH)));
        let width = layer.packing.panel(0).width;
        let shapes = [
            PlaneShape::new(points * inputs.div_ceil(depth), rows, depth),
            PlaneShape::new(points, depth, width),
            PlaneShape::new(points, rows, width),
        ];
        let floats = HEADER_FLOATS + shapes.iter().map(|shape| shape.floats()).sum::<usize>();
        let split = Split::one_task_per_unit(blocks * panels, threads).with_scratch(floats * size_of::<f32>());
        Self {
            layer,
            grid,
            patches,
            blocks,
            depth,
            reuses_weights,
            shapes,
            split,
            direct: DenseJob::new(layer, machine),
        }
    }

    fn patch_count(&self) -> usize {
        self.layer.output.shape[0] * self.patches[0] * self.patches[1]
    }

    /// An estimate for one group, in which a vector's multiply-add takes half a cycle.
    fn cycles(&self) -> f64 {
        let (shape, lanes) = (self.layer.packing.shape, self.layer.packing.simd.lanes());
        let [inputs, input_vectors, output_vectors, patches, blocks] = [
            shape.inputs,
            shape.inputs.div_ceil(lanes),
            shape.outputs.div_ceil(lanes),
            self.patch_count(),
            if self.reuses_weights { 2 } else { self.blocks },
        ]
        .map(|count| count as f64);
        let for_a_point = inputs * output_vectors * (0.55 * patches + 4.5 * blocks)
            + 6.0 * patches * (input_vectors + output_vectors);
        (self.grid[0] * self.grid[1]) as f64 * for_a_point
    }

    /// The image, row and column of each patch's first output pixel.
    #[inline(always)]
    fn corners(&self, patches: Range<usize>) -> impl Iterator<Item = [usize; 3]> + Clone {
        let position = move |axis: usize, index: usize| match self.layer.window[axis].dilation {
            1 => index * (self.grid[axis] - 2),
            dilation => index / dilation * dilation * (self.grid[axis] - 2) + index % dilation,
        };

        let mut next = window::position(patches.start, self.patches);
        patches.map(move |_| {
            let [image, row, column] = next;
            next = window::advance(next, 1, self.patches);
            [image, position(0, row), position(1, column)]
        })
    }

    /// The rows and columns of a patch that are inside the output, from its first pixel's.
    #[inline(always)]
    fn extent(&self, grid: [usize; 2], corner: [usize; 2]) -> [usize; 2] {
        let Layer { output, window, .. } = &self.layer;
        let along = |axis: usize| {
            let is_inside = |index: &usize| corner[axis] + index * window[axis].dilation < output.shape[axis + 1];
            (0..grid[axis] - 2).filter(is_inside).count()
        };
        [along(0), along(1)]
    }

    /// The output pixels of the patches with these corners.
    fn lines(&self, corners: impl Iterator<Item = [usize; 3]> + Clone) -> impl Iterator<Item = Line> + Clone {
        corners.flat_map(|[image, y, x]| {
            let ([height, count], dilation) = (self.extent(self.grid, [y, x]), self.layer.window[0].dilation);
            (0..height).map(move |row| Line { first: [image, y + row * dilation, x], count })
        })
    }

    /// Computes what the transforms have left of one panel of some patches, and finishes them all.
    ///
    /// # Safety
    /// As [`Job::run`], and no other thread has this panel of these patches.
    #[inline(never)]
    unsafe fn complete(
        &self,
        buffers: &Buffers,
        (patches, methods): (Range<usize>, &[PatchMethod]),
        (panel, epilogue): (&Panel, &Epilogue),
        is_finite: bool,
    ) {
        // The inputs were screened, so it is the weights that are infinite or have made a transform overflow. That
        // spoils outputs which are in fact finite.
        let needs_direct = |method: &PatchMethod| !is_finite || *method == PatchMethod::Direct;
        let corners = self.corners(patches);
        // SAFETY: the lines are inside the output, and belong to the caller's patches.
        unsafe {
            if methods.iter().any(needs_direct) {
                let left = corners.clone().zip(methods).filter(|(_, method)| needs_direct(method));
                self.direct.run_lines(buffers, *panel, epilogue, self.lines(left.map(|(corner, _)| corner)));
            }
            let runs = self.lines(corners).map(|line| self.layer.line(buffers, line));
            epilogue.finish(self.layer.packing.simd, runs, panel.channel, panel.width);
        }
    }

    unsafe fn run_unit(&self, task: &Task, unit: usize) {
        let simd = self.layer.packing.simd;
        // SAFETY: the caller's promise.
        unsafe { dispatch!(simd, choose_grid(self, task, unit)) }
    }

    /// Multiplies one block of channels at every point, and meanwhile fetches the taps that start at `next`.
    #[inline(never)]
    unsafe fn multiply(
        &self,
        [inputs, weights, sums]: [Planes; 3],
        extent: [usize; 3],
        block: usize,
        next: (*const f32, usize),
    ) {
        let (points, terms) = (self.grid[0] * self.grid[1], extent[0].div_ceil(TILE_ROWS) * extent[1]);
        let (tap_stride, tap_bytes) = (self.layer.packing.shape.inputs * next.1, extent[1] * next.1 * size_of::<f32>());
        for tap in 0..TAPS {
            let points = part(points, TAPS, tap);
            let mut prefetch = Prefetch::over(next.0.wrapping_add(tap * tap_stride), tap_bytes, points.len() * terms);
            for point in points {
                let matrices = [
                    inputs.plane(block * self.grid[0] * self.grid[1] + point),
                    weights.plane(point),
                    sums.plane(point),
                ];
                // SAFETY: the caller's promise.
                unsafe { multiply_panel(self.layer.packing.simd, matrices, extent, block > 0, prefetch) };
                prefetch = prefetch.after(terms);
            }
        }
    }
}

#[inline(always)]
unsafe fn choose_grid<V: Vector>(job: &WinogradJob, task: &Task, unit: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match job.grid {
            [4, 4] => V::enable(inlined!(|| convolve::<V, 4, 4>(job, task, unit))),
            [4, 6] => V::enable(inlined!(|| convolve::<V, 4, 6>(job, task, unit))),
            _ => V::enable(inlined!(|| convolve::<V, 6, 6>(job, task, unit))),
        }
    }
}

#[inline(always)]
unsafe fn convolve<V: Vector, const H: usize, const W: usize>(job: &WinogradJob, task: &Task, unit: usize) {
    let Layer { packing, packed, epilogue_spec, .. } = &job.layer;
    let (panels, channels) = (packing.panel_count(), packing.shape.inputs);
    let (block, [panel, next_panel]) = (unit / panels, [unit, unit + 1].map(|unit| packing.panel(unit % panels)));
    let (patches, filter) =
        (part(job.patch_count(), job.blocks, block), task.buffers.address::<f32>(*packed).cast_const());
    let mut scratch = task.scratch;
    let header = scratch.take::<Header>(1);
    let planes @ [inputs, weights, sums] = job.shapes.map(|shape| Planes {
        first: Matrix::row_major(scratch.take(shape.floats()), shape.row_stride),
        stride: shape.stride,
    });
    // SAFETY: the scratch has the header and the planes that `with_grid` sized for a block, whose methods are written
    // before they are read. No other unit has these patches of this panel.
    unsafe {
        let wanted = block * packing.shape.groups + panel.group;
        let methods = (&raw mut (*header).methods).cast::<PatchMethod>();
        if (&raw mut (*header).owner).replace(wanted) != wanted || task.is_first {
            V::enable(inlined!(|| stages::inputs::<V, H, W>(
                job,
                task.buffers,
                patches.clone(),
                panel.group,
                inputs,
                methods
            )));
        }
        let methods = std::slice::from_raw_parts(methods, patches.len());
        let rows =
            methods.iter().filter(|&&method| method != PatchMethod::Direct).count().max(MIN_ROWS).min(patches.len());
        for (index, terms) in pieces(channels, job.depth).enumerate() {
            let first = filter.add(panel.offset + terms.start * panel.stride);
            if task.is_first || !job.reuses_weights {
                V::enable(inlined!(|| stages::weights::<V, H, W>(job, &panel, first, terms.len(), weights)));
            }
            let next = if terms.end < channels {
                (first.add(terms.len() * panel.stride), panel.stride)
            } else {
                (filter.add(next_panel.offset), next_panel.stride)
            };
            job.multiply(planes, [rows, terms.len(), panel.width], index, next);
        }
        let epilogue = epilogue_spec.resolve(task.buffers);
        let (patches, target) = ((patches, methods), (&panel, &epilogue));
        let is_finite =
            V::enable(inlined!(|| stages::outputs::<V, H, W>(job, task.buffers, patches.clone(), target, sums)));
        job.complete(task.buffers, patches, target, is_finite);
    }
}

impl Job for WinogradJob {
    fn name(&self) -> &'static str {
        "Winograd"
    }

    fn split(&self) -> Split {
        self.split
    }

    unsafe fn run(&self, context: &mut Context) -> Outcome {
        // SAFETY: the caller vouches for the buffers and the scratch, and each unit goes to one task.
        context
            .run_products(self.split, &|task| task.units.clone().for_each(|unit| unsafe { self.run_unit(&task, unit) }))
    }
}
