//! A 1x1 convolution fused with the depthwise one after it, as in the inverted residual blocks of MobileNet.
//!
//! The 1x1 convolution *expands* the input to many channels. That wide tensor is never stored whole. Each thread keeps
//! only the rows under the depthwise window, in a ring buffer of `[window rows, width, channels]` in its scratch, which
//! stays in cache.
//!
//! ```text
//! for each image and output row:                           (one unit)
//!     for each input row under the window that is not yet in the ring:
//!         expand it into slot `row % window rows`, one panel at a time
//!     compute the output row from the ring (see `lanewise.rs`)
//! ```

use lowtide_compile::{BufferId, Conv, Expansion};

use super::lanewise::LanewiseJob;
use super::layer::Layer;
use super::packing::Packing;
use super::strip::InputRows;
use crate::buffers::View;
use crate::context::{Context, Outcome, Task};
use crate::epilogue::{Epilogue, EpilogueSpec, Pixels};
use crate::job::Job;
use crate::machine::{Machine, Split};
use crate::matrix::Matrix;
use crate::simd::MAX_LANES;
use crate::tile::{Prefetch, TILE_ROWS, multiply_rows};
use crate::window::{first_tap, taps_inside};

/// The 1x1 filter is read again for each row, so it must be small enough to stay in the second-level cache.
const MAX_FILTER_BYTES: usize = 96 << 10;
/// A smaller intermediate tensor would stay in cache without fusion, so fusing it gains no speed.
const MIN_SAVED_BYTES: usize = 256 << 10;
/// A larger intermediate tensor is fused even if that is slower. Otherwise a smaller input, for which fusion is not
/// faster, could need much more memory than a larger one.
const MAX_INTERMEDIATE_BYTES: usize = 2 << 20;
/// Shorter rows would leave the tiles of the 1x1 convolution partly empty.
const MIN_WIDTH: usize = 24;
/// Each thread begins by expanding rows that its neighbour also expands. At most one row in this many may be repeated
/// so.
const MIN_ROWS_FOR_EACH_SHARED: usize = 8;

pub struct ExpandedJob {
    input: View<4>,
    packed: BufferId,
    packing: Packing,
    epilogue_spec: EpilogueSpec,
    /// The second convolution, whose input view describes the ring.
    depthwise: LanewiseJob,
    /// A unit is a row of outputs.
    split: Split,
}

/// Where a thread's previous task ended. If its next task starts at `next_unit`, the ring already holds the rows before
/// `next_row`.
#[derive(Clone, Copy)]
struct Progress {
    next_unit: usize,
    next_row: usize,
}

impl ExpandedJob {
    pub fn new(conv: &Conv, expansion: Expansion, machine: Machine) -> Self {
        let (input, mut layer) = (View::<4>::new(&conv.input), Layer::new(conv, machine));
        let ([images, _, width, _], channels, [down, _]) = (input.shape, expansion.filter.outputs, conv.window);
        let pitch = (width * channels).next_multiple_of(MAX_LANES);
        (layer.input.shape[3], layer.input.strides) = (channels, [0, pitch as isize, channels as isize, 1]);
        let terms = width * down.stride * expansion.filter.inputs / 2 + layer.output.shape[2] * conv.filter.row_len();
        let split = machine.split(images * layer.output.shape[1], terms * channels.div_ceil(machine.simd.lanes()));
        Self {
            input,
            packed: expansion.packed,
            packing: Packing::new(&expansion.filter, machine.simd),
            epilogue_spec: EpilogueSpec::without_residual(expansion.bias, expansion.activation),
            depthwise: LanewiseJob::new(layer, machine),
            split: split.with_scratch(down.size * pitch * size_of::<f32>() + size_of::<Progress>()),
        }
    }

    /// Whether to fuse this convolution with its expansion. Fusion must save some memory, and must also either be
    /// faster or save a lot of memory.
    pub fn is_worthwhile(conv: &Conv, machine: Machine) -> bool {
        let (Some(expansion), [down, _]) = (conv.expansion, conv.window) else { return false };
        if !Packing::new(&conv.filter, machine.simd).is_lanewise || down.size == 1 || down.dilation > 1 {
            return false;
        }
        let Self { input, packing, split, .. } = Self::new(conv, expansion, machine);
        let [images, height, width, _] = input.shape;
        let saved = images * height * width * expansion.filter.outputs * size_of::<f32>();
        let smaller_end = conv.input.layout.elements().min(conv.output.layout.elements()) * size_of::<f32>();
        let shared_rows = (split.threads - 1) * down.size.saturating_sub(down.stride);
        let is_faster =
            saved >= MIN_SAVED_BYTES && width >= MIN_WIDTH && shared_rows * MIN_ROWS_FOR_EACH_SHARED <= images * height;
        packing.bytes() <= MAX_FILTER_BYTES
            && split.scratch_bytes() + smaller_end <= saved
            && (is_faster || saved > MAX_INTERMEDIATE_BYTES || machine.is_frugal)
    }

    /// Computes the task's output rows.
    ///
    /// # Safety
    /// `task` must be [valid](crate::job) for this job.
    unsafe fn run_task(&self, task: Task) {
        let Layer { input: ring, output, window: [down, _], epilogue_spec, .. } = &self.depthwise.layer;
        let (expanding, finishing) = (self.epilogue_spec.resolve(task.buffers), epilogue_spec.resolve(task.buffers));
        let slot = |row: isize| row.rem_euclid(down.size as isize);
        let mut scratch = task.scratch;
        let (rows, progress) = (scratch.take::<f32>(down.size * ring.strides[1] as usize), scratch.take::<Progress>(1));
        let address = |slot: isize| rows.wrapping_offset(slot * ring.strides[1]);
        // SAFETY: the ring and `progress` were taken from private scratch, and `progress` is read only after this
        // thread's previous task wrote it. `taps_inside` yields rows of the input, each of which is in the ring before
        // `run_row` reads it. These output rows belong to this task alone.
        unsafe {
            let continues = !task.is_first && (*progress).next_unit == task.units.start;
            let mut next_row = if continues { (*progress).next_row } else { 0 };
            for unit in task.units.clone() {
                let (image, y) = (unit / output.shape[1], unit % output.shape[1]);
                let (top, taps) = (first_tap(down, y), taps_inside(down, y, ring.shape[1]));
                next_row = if y == 0 { 0 } else { next_row };
                for row in taps.map(|tap| (top + tap as isize) as usize) {
                    if row >= next_row {
                        self.expand(&task, [image, row], address(slot(row as isize)), &expanding);
                        next_row = row + 1;
                    }
                }
                let rows = InputRows { first: address(slot(top)), before_wrap: down.size - slot(top) as usize };
                self.depthwise.run_row(task.buffers, [image, y], rows, &finishing);
            }
            *progress = Progress { next_unit: task.units.end, next_row };
        }
    }

    /// Applies the 1x1 convolution to one row of the input.
    ///
    /// # Safety
    /// `task` must be [valid](crate::job) for this job, and the row must be inside the input. `target` must be a slot
    /// of this thread's ring, and `epilogue` must be the expansion's.
    unsafe fn expand(&self, task: &Task, [image, row]: [usize; 2], target: *mut f32, epilogue: &Epilogue) {
        let Self { input, packing, .. } = self;
        let (count, channels, panels) = (input.shape[2], packing.shape.outputs, packing.panel_count());
        let left = Matrix::new(input.at(task.buffers, [image, row]), input.strides[2], 1);
        let pixels = Pixels::without_residual(count, Matrix::row_major(target, channels));
        // Each panel prefetches its share of the next input row.
        let share = (count * input.strides[2].unsigned_abs()).div_ceil(panels);
        let next: *const f32 = input.at(task.buffers, [image, row + 1]);
        // SAFETY: the caller guarantees the input row, and a slot of `count * channels` floats. Each panel lies in the
        // expansion's packed filter, which `Packing::bytes` lets be read in whole vectors.
        unsafe {
            for index in 0..panels {
                let (panel, filter) = (packing.panel(index), task.buffers.address::<f32>(self.packed));
                let weights = Matrix::row_major(filter.add(panel.offset), panel.stride);
                let terms = count.div_ceil(TILE_ROWS) * packing.depth;
                let prefetch = Prefetch::over(next.wrapping_add(index * share), share * size_of::<f32>(), terms);
                let columns = panel.channel..panel.channel + panel.width;
                multiply_rows(packing.simd, [left, weights], packing.depth, pixels, columns, epilogue, prefetch);
            }
            epilogue.finish(packing.simd, [pixels], 0, channels);
        }
    }
}

impl Job for ExpandedJob {
    fn name(&self) -> &'static str {
        "pointwise and depthwise"
    }

    fn split(&self) -> Split {
        self.split
    }

    unsafe fn run(&self, context: &mut Context) -> Outcome {
        // SAFETY: `Context::run` made the task from this job's split.
        context.run_products(self.split, &|task| unsafe { self.run_task(task) })
    }
}
