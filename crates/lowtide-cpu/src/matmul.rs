//! Batched products of two matrices that are both computed at run time: `[B1, B2, M, K] × [B1, B2, K, N]`.
//!
//! The operands may have any strides, and the output is contiguous. The right matrix is packed into scratch one panel
//! at a time, for the microkernel in [`crate::tile`]. The left matrix is packed only if its rows are not contiguous.
//!
//! ```text
//! for each matrix, block of rows and band of columns:      (one unit)
//!     for each block of terms:
//!         pack the left block, if it is strided
//!         for each panel of the band: pack it, and add the product to the output
//! ```

use lowtide_compile::MatMul;

use crate::buffers::View;
use crate::context::{Context, Outcome, Task};
use crate::copy::copy;
use crate::job::Job;
use crate::machine::{Machine, Split};
use crate::matrix::Matrix;
use crate::ranges::{even_size, part, pieces};
use crate::simd::Simd;
use crate::tile::{Prefetch, multiply_panel, padded};

/// The most terms in a block.
const MAX_DEPTH: usize = 256;
/// The most rows in a block. It is enough to amortise the packing of a panel.
const MAX_ROWS: usize = 192;
/// The number of columns in a unit when the left matrix must be packed, so that they share that cost.
const BAND: usize = 256;

pub struct MatMulJob {
    simd: Simd,
    left: View<4>,
    right: View<4>,
    output: View<4>,
    /// The number of blocks of rows. A unit is one block of rows by one band of columns, in one matrix.
    blocks: usize,
    /// The number of columns in a band.
    band: usize,
    /// The number of terms in a block.
    depth: usize,
    split: Split,
}

impl MatMulJob {
    pub fn new(kernel: &MatMul, machine: Machine) -> Self {
        let (left, output, simd) = (View::<4>::new(&kernel.left), View::<4>::new(&kernel.output), machine.simd);
        let ([outer, inner, rows, columns], terms) = (output.shape, left.shape[3]);
        let packs_left = left.strides[3] != 1;
        let (blocks, band) = (rows.div_ceil(MAX_ROWS), if packs_left { BAND } else { simd.panel() });
        let (depth, block_rows) = (even_size(terms, MAX_DEPTH), rows.div_ceil(blocks));
        let floats = depth * padded(columns.min(simd.panel())) + if packs_left { block_rows * depth } else { 0 };
        let cycles = (block_rows + 8) * terms * band.min(columns).div_ceil(simd.lanes()) / 2 + 100;
        let split = machine.split(outer * inner * blocks * columns.div_ceil(band), cycles).with_scratch(4 * floats);
        Self { simd, left, right: View::new(&kernel.right), output, blocks, band, depth, split }
    }

    /// Computes the task's units.
    ///
    /// # Safety
    /// `task` must be [valid](crate::job) for this job.
    unsafe fn run_task(&self, task: Task) {
        let ([_, inner, height, width], simd) = (self.output.shape, self.simd);
        let bands = width.div_ceil(self.band);
        let (mut scratch, panel_stride) = (task.scratch, padded(width.min(simd.panel())));
        let panel = Matrix::row_major(scratch.take(self.depth * panel_stride), panel_stride);
        let packed_rows = if self.left.strides[3] != 1 { height.div_ceil(self.blocks) } else { 0 };
        let packed_left = Matrix::row_major(scratch.take(packed_rows * self.depth), self.depth);
        for unit in task.units {
            let (batch, block, first) =
                (unit / bands / self.blocks, unit / bands % self.blocks, unit % bands * self.band);
            let [left, right, output] = [&self.left, &self.right, &self.output]
                .map(|view| view.matrix(task.buffers, [batch / inner, batch % inner]));
            let rows = part(height, self.blocks, block);
            for terms in pieces(self.left.shape[3], self.depth) {
                let mut left = left.from(rows.start, terms.start);
                // SAFETY: `rows`, `terms` and `columns` are within the checked operands, and this block of the output
                // belongs to this task alone. Both packed blocks were taken from private scratch at their largest size.
                unsafe {
                    if left.column_stride != 1 {
                        copy(simd, left, packed_left, [rows.len(), terms.len()]);
                        left = packed_left;
                    }
                    for columns in pieces(self.band.min(width - first), simd.panel()) {
                        let column = first + columns.start;
                        pack_panel(simd, right.from(terms.start, column), panel, [terms.len(), columns.len()]);
                        let extent = [rows.len(), terms.len(), columns.len()];
                        multiply_panel(
                            simd,
                            [left, panel, output.from(rows.start, column)],
                            extent,
                            terms.start > 0,
                            Prefetch::NONE,
                        );
                    }
                }
            }
        }
    }
}

impl Job for MatMulJob {
    fn name(&self) -> &'static str {
        "packed GEMM"
    }

    fn split(&self) -> Split {
        self.split
    }

    unsafe fn run(&self, context: &mut Context) -> Outcome {
        // SAFETY: `Context::run` made the task from this job's split.
        context.run_products(self.split, &|task| unsafe { self.run_task(task) })
    }
}

/// Copies a block into a panel, and fills the rest of each row's last vector with zeros, because the microkernel reads
/// whole vectors.
///
/// # Safety
/// The requirements of [`copy`] apply, and the panel's rows must be writable up to a whole number of vectors.
pub unsafe fn pack_panel(simd: Simd, source: Matrix<f32>, panel: Matrix<f32>, [rows, columns]: [usize; 2]) {
    let (mut zero, spare) = (0.0, columns.next_multiple_of(simd.lanes()) - columns);
    // SAFETY: the caller guarantees the block, and the `spare` floats after each row of the panel. With strides of 0,
    // the first copy reads only `zero`.
    unsafe {
        if spare > 0 {
            copy(simd, Matrix::new(&raw mut zero, 0, 0), panel.from(0, columns), [rows, spare]);
        }
        copy(simd, source, panel, [rows, columns]);
    }
}
