//! The elementwise kernel, which interprets a fused expression one block at a time. It also does plain copies and
//! transposes.
//!
//! All operands have the same shape, and any strides. A *block* is a small matrix whose columns lie along the last
//! axis, and whose rows lie along one other axis. If an input is contiguous along another axis, that axis gives the
//! rows, so the block can be transposed in registers.
//!
//! ```text
//! for each index of the outer axes, for each block down and across:
//!     for each instruction:
//!         run one vector loop over the whole block
//! ```
//!
//! Intermediate values are blocks in scratch, called *registers*, which stay in the first-level cache. The cost of
//! interpreting an instruction is spread over hundreds of elements.

mod interpreter;
mod program;

use std::sync::OnceLock;

use lowtide_compile::{Action, Fault, Map, Operand, allocation_bytes};
use lowtide_ir::{DType, MAX_RANK};

use crate::buffers::{Buffers, View};
use crate::context::{Context, Failure, Outcome, Task};
use crate::copy::copy_elements;
use crate::job::Job;
use crate::machine::{Machine, Split};
use crate::matrix::Matrix;
use crate::ranges::even_size;
use crate::simd::{MAX_LANES, Simd};
use interpreter::Interpreter;
use program::Program;

/// The size that all the registers together should stay within, to fit the first-level cache.
const REGISTER_BYTES: usize = 16 << 10;
/// The number of elements to aim for in a block.
const MAX_BLOCK: usize = 1024;
/// The same for a plain copy, which needs no registers.
const MAX_COPIED_BLOCK: usize = 4096;

pub struct MapJob {
    simd: Simd,
    /// The inputs, followed by the output.
    operands: Box<[MapOperand]>,
    /// The sizes of the outer axes, followed by those of the axes of the blocks' rows and columns.
    shape: Box<[usize]>,
    /// The rows and columns of a full block.
    block: [usize; 2],
    /// `None` means that the kernel is a plain copy of the first input.
    program: Option<Program>,
    register_bytes: usize,
    /// A unit is one block.
    split: Split,
}

/// An operand whose axes have been put in the order of [`MapJob::shape`].
struct MapOperand {
    origin: View<0>,
    dtype: DType,
    strides: Box<[isize]>,
}

impl MapOperand {
    /// The block whose first element has this index.
    fn block(&self, buffers: &Buffers, index: &[usize]) -> Matrix<u8> {
        let offset: isize = index.iter().zip(&self.strides).map(|(&index, &stride)| index as isize * stride).sum();
        let start = self.origin.start::<u8>(buffers).wrapping_offset(offset * self.dtype.size() as isize);
        Matrix::new(start, self.strides[index.len() - 2], self.strides[index.len() - 1])
    }
}

impl MapJob {
    pub fn new(map: &Map, machine: Machine) -> Self {
        let (axes, transposes) = order_axes(map);
        let shape: Box<[usize]> =
            axes.iter().map(|axis| axis.map_or(1, |axis| map.output.layout.shape[axis])).collect();
        let stream = |operand: &Operand| MapOperand {
            origin: View::new(operand),
            dtype: operand.dtype,
            strides: axes.iter().map(|axis| axis.map_or(0, |axis| operand.layout.strides[axis])).collect(),
        };
        let is_copy = matches!(&map.code[..], [only] if only.action == Action::Load(0))
            && map.inputs[0].dtype == map.output.dtype
            && map.output.dtype != DType::Bool;
        let program = (!is_copy).then(|| Program::new(map));
        let limit = program.as_ref().map_or(MAX_COPIED_BLOCK, |program| {
            (REGISTER_BYTES / (program.registers * program.element_bytes)).clamp(256, MAX_BLOCK)
        });
        let [.., height, width] = shape[..] else { unreachable!("there are two axes at least") };
        let widest = if transposes { limit / height.min(2 * MAX_LANES) } else { limit };
        let cut = |len: usize, limit: usize| match even_size(len, limit) {
            size if size > MAX_LANES / 2 && (transposes || size > 4 * MAX_LANES) => {
                size.next_multiple_of(MAX_LANES).min(len)
            }
            size => size,
        };
        let columns = cut(width, widest);
        let block = [cut(height, limit / columns), columns];
        let blocks =
            shape[..shape.len() - 2].iter().product::<usize>() * height.div_ceil(block[0]) * width.div_ceil(columns);
        let cycles = 40 + (block[0] * columns).div_ceil(machine.simd.lanes()) * (2 * map.code.len() + 6);
        let register_bytes = program
            .as_ref()
            .map_or(0, |program| (block[0] * columns).next_multiple_of(MAX_LANES) * program.element_bytes);
        let scratch = program.as_ref().map_or(0, |program| program.registers * register_bytes);
        Self {
            simd: machine.simd,
            operands: map.inputs.iter().chain([&map.output]).map(stream).collect(),
            shape,
            block,
            program,
            register_bytes,
            split: machine.split(blocks, cycles).with_scratch(scratch),
        }
    }

    /// Computes the task's blocks, and stops at the first fault.
    ///
    /// # Safety
    /// `task` must be [valid](crate::job) for this job.
    unsafe fn run_task(&self, mut task: Task) -> Result<(), Fault> {
        let rank = self.shape.len();
        let step = |axis: usize| if axis + 2 < rank { 1 } else { self.block[axis + 2 - rank] };
        let (mut index, mut rest) = ([0; MAX_RANK + 2], task.units.start);
        let index = &mut index[..rank];
        for axis in (0..rank).rev() {
            if rest > 0 {
                let count = self.shape[axis].div_ceil(step(axis));
                (index[axis], rest) = (rest % count * step(axis), rest / count);
            }
        }
        let registers = self.program.as_ref().map_or(0, |program| program.registers);
        let mut interpreter = Interpreter::new(self, task.scratch.take(registers * self.register_bytes));
        for _ in task.units {
            let extent = [rank - 2, rank - 1].map(|axis| step(axis).min(self.shape[axis] - index[axis]));
            let block = |stream: usize| self.operands[stream].block(task.buffers, index);
            // SAFETY: `index` and `extent` keep the block within the shape of the checked operands, and it belongs to
            // this task alone. The registers were taken from private scratch, and each holds a full block.
            unsafe {
                match &self.program {
                    Some(program) => interpreter.run(program, extent, &block)?,
                    None => {
                        let (size, output) = (self.operands[0].dtype.size(), block(self.operands.len() - 1));
                        copy_elements(self.simd, size, block(0), output, extent);
                    }
                }
            }
            for axis in (0..rank).rev() {
                index[axis] += step(axis);
                if index[axis] < self.shape[axis] {
                    break;
                }
                index[axis] = 0;
            }
        }
        Ok(())
    }
}

/// Orders the axes so that the one for the blocks' rows is next to last. `None` stands for an added axis of size 1. It
/// also returns whether some input must be transposed within a block.
fn order_axes(map: &Map) -> (Vec<Option<usize>>, bool) {
    let shape = &map.output.layout.shape;
    let Some(last) = shape.len().checked_sub(1) else { return (vec![None; 2], false) };
    // An input that is contiguous along another axis is read along that one.
    let crossing =
        map.inputs.iter().map(|input| &input.layout.strides).find_map(|strides| {
            (0..last).find(|&axis| strides[axis] == 1 && shape[axis] > 1 && strides[last].abs() > 1)
        });
    let is_large_enough = |axis: &usize| shape[*axis] * shape[last] >= 64;
    let rows = (crossing.filter(is_large_enough))
        .or_else(|| last.checked_sub(1).filter(is_large_enough))
        .or_else(|| (0..last).max_by_key(|&axis| shape[axis]));
    let outer = (0..last).map(Some).filter(|&axis| axis != rows);
    (outer.chain([rows, Some(last)]).collect(), rows.is_some() && rows == crossing)
}

impl Job for MapJob {
    fn name(&self) -> &'static str {
        if self.program.is_some() { "interpreted" } else { "copy" }
    }

    fn split(&self) -> Split {
        self.split
    }

    fn heap_bytes(&self) -> usize {
        let axes = (self.operands.len() + 1) * allocation_bytes(size_of_val(&*self.shape));
        let code = self.program.as_ref().map_or(0, |program| allocation_bytes(size_of_val(&*program.steps)));
        allocation_bytes(size_of_val(&*self.operands)) + axes + code
    }

    unsafe fn run(&self, context: &mut Context) -> Outcome {
        let first_fault = OnceLock::new();
        context.run(self.split, &|task| {
            // SAFETY: `Context::run` made the task from this job's split.
            if let Err(fault) = unsafe { self.run_task(task) } {
                first_fault.get_or_init(|| fault);
            }
        })?;
        first_fault.into_inner().map_or(Ok(()), |fault| Err(Failure::Fault(fault)))
    }
}
