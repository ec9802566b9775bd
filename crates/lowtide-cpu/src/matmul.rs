//! Batched products of two computed matrices. The right one is packed a panel at a time.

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

const MAX_DEPTH: usize = 256;
/// Enough rows to pay for packing a panel.
const MAX_ROWS: usize = 192;
/// The columns that share one packing of a strided left operand.
const BAND: usize = 256;

pub struct MatMulJob {
    simd: Simd,
    left: View<4>,
    right: View<4>,
    output: View<4>,
    /// A unit is one block of rows by one band of columns, of one matrix.
    blocks: usize,
    band: usize,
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
                // SAFETY: the caller's promise; the scratch holds both packed blocks, and no other unit has this output.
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
        // SAFETY: the caller's promise.
        context.run_products(self.split, &|task| unsafe { self.run_task(task) })
    }
}

/// Copies a block, and clears the rest of its last vectors, which the tiles read whole.
///
/// # Safety
/// As [`copy`], and the panel's rows are whole vectors.
pub unsafe fn pack_panel(simd: Simd, source: Matrix<f32>, panel: Matrix<f32>, [rows, columns]: [usize; 2]) {
    let (mut zero, spare) = (0.0, columns.next_multiple_of(simd.lanes()) - columns);
    // SAFETY: the caller's promise.
    unsafe {
        if spare > 0 {
            copy(simd, Matrix::new(&raw mut zero, 0, 0), panel.from(0, columns), [rows, spare]);
        }
        copy(simd, source, panel, [rows, columns]);
    }
}
