//! 3x3 convolution with up to four times fewer multiplications, by Winograd's minimal filtering (Lavin and Gray, 2016).
//!
//! The channels-last output is cut into *patches* of 2x2, 2x4 or 4x4 pixels. Each patch's input and the weights are
//! transformed to values at a grid of 4x4, 4x6 or 6x6 *points*. At each point the convolution is an ordinary matrix
//! product, whose matrices are called *planes* and live in the thread's scratch:
//!
//! ```text
//! inputs[point]: [patch, input channel]  x  weights[point]: [input channel, output channel]
//!     = sums[point]: [patch, output channel]
//!
//! for each block of patches and panel of output channels:  (one unit)
//!     transform the block's inputs, unless the scratch still has them
//!     for each block of input channels:
//!         transform the weights, and multiply at every point
//!     transform the sums into output pixels
//! ```
//!
//! Transformed weights would be up to four times the size of the filter, so they are not stored. Each block of them is
//! made from the ordinary packed filter just before it is used.
//!
//! [`transform`] has the formulas, and [`stages`] applies them in two dimensions. [`screen`] finds the patches for
//! which the method would be inaccurate, and those are computed by the direct method of [`super::dense`].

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
/// The grids to choose from, as the numbers of points down and across.
const GRIDS: [[usize; 2]; 3] = [[4, 4], [4, 6], [6, 6]];
/// With fewer input channels, the transforms cost more than they save.
const MIN_INPUTS: usize = 16;

/// The most input channels in a block. This limit and the next keep the weights and the sums in the second-level cache
/// together.
const MAX_DEPTH: usize = 64;
/// The most rows in all the planes of sums together, which is the patches of a block times the points.
const MAX_ROWS: usize = 1080;

/// The most scratch for one thread's transformed inputs.
const MAX_INPUT_BYTES: usize = 1280 << 10;
/// The most scratch for all the threads together. Beyond it, the memory matters more than the speed, and the direct
/// method is used.
const MAX_SCRATCH_BYTES: usize = 16 << 20;
/// The fewest rows to multiply. Shorter tiles sum in a different order, and a patch's result should not depend on how
/// many other patches passed the screen.
const MIN_ROWS: usize = 3;

/// The start of a thread's scratch, which describes the transformed inputs that follow it.
#[repr(align(64))]
struct Header {
    /// Identifies the block of patches and the group that the inputs belong to.
    owner: usize,
    /// The method for each patch of the block.
    methods: [PatchMethod; MAX_ROWS / (GRIDS[0][0] * GRIDS[0][1])],
}

const HEADER_FLOATS: usize = size_of::<Header>() / size_of::<f32>();

pub struct WinogradJob {
    layer: Layer,
    grid: [usize; 2],
    /// The numbers of patches down and across an image.
    patches: [usize; 2],
    /// The number of blocks of patches. A unit is one block times one panel.
    blocks: usize,
    /// The number of input channels in a block.
    depth: usize,
    /// Set if the whole filter is a single block, which each thread then transforms only once.
    reuses_weights: bool,
    /// The layouts of the transformed inputs, the transformed weights and the sums.
    shapes: [PlaneShape; 3],
    split: Split,
    /// Computes the patches that the screen rejects.
    direct: DenseJob,
}

/// The layout of `count` matrices of equal size that are `stride` floats apart.
#[derive(Clone, Copy)]
struct PlaneShape {
    count: usize,
    row_stride: usize,
    stride: usize,
}

impl PlaneShape {
    fn new(count: usize, rows: usize, columns: usize) -> Self {
        // The planes are written together. A stride of an odd number of cache lines puts them in different cache sets.
        Self { count, row_stride: padded(columns), stride: (rows * padded(columns)) | MAX_LANES }
    }

    fn floats(self) -> usize {
        self.count * self.stride
    }
}

/// The addresses of the matrices that a [`PlaneShape`] describes.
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
    /// Chooses the cheapest grid. Returns `None` if the method does not apply, or if the direct one is estimated to be
    /// faster.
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
        // A dilated layer is treated as several undilated ones, one for each offset within the dilation.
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

    /// Estimates the cycles for one group, counting half a cycle for each vector multiply-add.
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

    /// The numbers of a patch's rows and columns that are inside the output, given the position of its first pixel.
    #[inline(always)]
    fn extent(&self, grid: [usize; 2], corner: [usize; 2]) -> [usize; 2] {
        let Layer { output, window, .. } = &self.layer;
        let along = |axis: usize| {
            let is_inside = |index: &usize| corner[axis] + index * window[axis].dilation < output.shape[axis + 1];
            (0..grid[axis] - 2).filter(is_inside).count()
        };
        [along(0), along(1)]
    }

    /// The rows of output pixels in the patches with these corners.
    fn lines(&self, corners: impl Iterator<Item = [usize; 3]> + Clone) -> impl Iterator<Item = Line> + Clone {
        corners.flat_map(|[image, y, x]| {
            let ([height, count], dilation) = (self.extent(self.grid, [y, x]), self.layer.window[0].dilation);
            (0..height).map(move |row| Line { first: [image, y + row * dilation, x], count })
        })
    }

    /// Computes by the direct method the patches that were not transformed, and then applies the epilogue's second pass
    /// to all the patches.
    ///
    /// # Safety
    /// `buffers` must be as [`Job::run`] requires, and the panel and the epilogue must be this layer's. The patches
    /// must exist, and no other thread may use the panel's channels of them.
    #[inline(never)]
    unsafe fn complete(
        &self,
        buffers: &Buffers,
        (patches, methods): (Range<usize>, &[PatchMethod]),
        (panel, epilogue): (&Panel, &Epilogue),
        is_finite: bool,
    ) {
        // The inputs passed the screen, so a result that is not finite comes from weights that are infinite or that
        // overflowed in a transform. That can spoil outputs which should be finite, so every patch is then recomputed.
        let needs_direct = |method: &PatchMethod| !is_finite || *method == PatchMethod::Direct;
        let corners = self.corners(patches);
        // SAFETY: `extent` cuts the lines off at the edges of the output, and the caller guarantees exclusive use of
        // this panel of these patches.
        unsafe {
            if methods.iter().any(needs_direct) {
                let left = corners.clone().zip(methods).filter(|(_, method)| needs_direct(method));
                self.direct.run_lines(buffers, *panel, epilogue, self.lines(left.map(|(corner, _)| corner)));
            }
            let runs = self.lines(corners).map(|line| self.layer.line(buffers, line));
            epilogue.finish(self.layer.packing.simd, runs, panel.channel, panel.width);
        }
    }

    /// Computes one panel of one block of patches.
    ///
    /// # Safety
    /// `task` must be [valid](crate::job) for this job, and `unit` must be one of its units.
    unsafe fn run_unit(&self, task: &Task, unit: usize) {
        let simd = self.layer.packing.simd;
        // SAFETY: the task and the unit are passed on unchanged, to a function with the same requirements.
        unsafe { dispatch!(simd, choose_grid(self, task, unit)) }
    }

    /// Multiplies one block of input channels at every point, and meanwhile prefetches the next block's weights. `next`
    /// gives their address and the stride of their panel.
    ///
    /// # Safety
    /// The planes must be this thread's scratch, laid out as `self.shapes`. `extent`, which is patches, input channels
    /// and output channels, must fit in a plane, and `block` must be one of the blocks of input channels.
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
                // SAFETY: `point` and `block` select planes that `self.shapes` has, the caller guarantees that `extent`
                // fits in them, and their rows are padded to whole vectors.
                unsafe { multiply_panel(self.layer.packing.simd, matrices, extent, block > 0, prefetch) };
                prefetch = prefetch.after(terms);
            }
        }
    }
}

/// Calls the instance of the kernel for the job's grid.
///
/// # Safety
/// The requirements of [`WinogradJob::run_unit`] apply.
#[inline(always)]
unsafe fn choose_grid<V: Vector>(job: &WinogradJob, task: &Task, unit: usize) {
    // SAFETY: the task and the unit are passed on unchanged, and the arms cover the three `GRIDS`.
    unsafe {
        match job.grid {
            [4, 4] => V::enable(inlined!(|| convolve::<V, 4, 4>(job, task, unit))),
            [4, 6] => V::enable(inlined!(|| convolve::<V, 4, 6>(job, task, unit))),
            _ => V::enable(inlined!(|| convolve::<V, 6, 6>(job, task, unit))),
        }
    }
}

/// Computes one unit on a grid of `H` by `W` points.
///
/// # Safety
/// The requirements of [`WinogradJob::run_unit`] apply, and `[H, W]` must be the job's grid.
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
    // SAFETY: the header and the planes were taken from private scratch, and `with_grid` sized them for the largest
    // block. `stages::inputs` wrote `methods`, either now or in this thread's previous unit. The weights are within
    // this layer's filter, and this panel of these patches belongs to this task alone.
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
        // SAFETY: `Context::run` made the task from this job's split, and `unit` is one of its units.
        context
            .run_products(self.split, &|task| task.units.clone().for_each(|unit| unsafe { self.run_unit(&task, unit) }))
    }
}
