//! Verifies a plan's use of memory, without trusting the passes that made it.
//!
//! Kernels index memory without bounds checks, so every plan is checked before it runs. The checker shares no code with
//! the planner, and works out from the kernels alone when each buffer is live. It proves that:
//!
//! - every operand lies inside its buffer, and every buffer inside the arena, a weight or the caller's tensor;
//! - the operands of each kernel have the shapes, strides and types that the kernel assumes (`operands`);
//! - packed filters, biases, slopes, scales and scratch are as large as the kernel needs (`implicit`);
//! - nothing is read before it is written, and no input or weight is written;
//! - buffers that are live at the same time never overlap.
//!
//! It reads no weights. The indices of a resampling table are checked by the builder, and those of a gather by its kernel.

mod implicit;
mod operands;

use std::collections::BTreeMap;

use lowtide_error::{Result, ensure, error};

use crate::backend::Target;
use crate::buffer::{ALIGNMENT, Buffer, BufferId, Place};
use crate::kernel::Operand;
use crate::plan::{Plan, Step};

/// Checks a plan that was compiled for `target`. A failure is an `Internal` error, because it is a bug in the compiler.
pub fn check(plan: &Plan, target: &dyn Target) -> Result<()> {
    check_external_buffers(plan)?;
    for (index, step) in plan.steps.iter().enumerate() {
        check_step(plan, step, target)
            .map_err(|error| error.at(format_args!("step {index} ({})", step.kernel.name())))?;
    }
    check_overlaps(plan, &last_uses(plan)?)
}

fn buffer(plan: &Plan, id: BufferId) -> Result<&Buffer> {
    plan.buffers.get(id.0).ok_or_else(|| error!(Internal, "buffer {} does not exist", id.0))
}

/// Checks that each buffer outside the arena is no larger than the memory that a call binds to it.
fn check_external_buffers(plan: &Plan) -> Result<()> {
    for (index, Buffer { place, bytes, .. }) in plan.buffers.iter().enumerate() {
        let is_bound = match *place {
            Place::Arena { .. } => true,
            Place::Weight(weight) => plan.weights.get(weight).is_some_and(|weight| *bytes <= weight.bytes),
            Place::Input(port) => plan.inputs.get(port).is_some_and(|port| port.buffer.0 == index),
            Place::Output(port) => plan.outputs.get(port).is_some_and(|port| port.buffer.0 == index),
        };
        ensure!(is_bound, Internal, "buffer {index} does not match its weight or port");
    }
    for port in &plan.inputs {
        buffer(plan, port.buffer)?;
    }
    for port in &plan.outputs {
        ensure!(buffer(plan, port.buffer)?.bytes == port.ty.bytes(), Internal, "an output's buffer has the wrong size");
    }
    Ok(())
}

fn check_step(plan: &Plan, step: &Step, target: &dyn Target) -> Result<()> {
    for operand in step.kernel.inputs().into_iter().chain([step.kernel.output()]) {
        check_bounds(plan, operand)?;
        ensure!(step.scratch != Some(operand.buffer), Internal, "its scratch is also an operand");
    }
    operands::check(&step.kernel, plan.precision)?;
    implicit::check(plan, step, target)
}

fn check_bounds(plan: &Plan, Operand { buffer: id, dtype, layout }: &Operand) -> Result<()> {
    let (extent, buffer) = (layout.extent(), buffer(plan, *id)?);
    ensure!(
        layout.strides.len() == layout.rank()
            && !extent.is_empty()
            && extent.start >= 0
            && extent.end as usize <= buffer.bytes / dtype.size(),
        Internal,
        "an operand is empty or reaches outside the buffer of {}",
        buffer.origin
    );
    Ok(())
}

/// Returns the last step that uses each buffer, and checks on the way that each is written before it is read.
fn last_uses(plan: &Plan) -> Result<Vec<Option<usize>>> {
    let mut written = vec![false; plan.buffers.len()];
    let mut last_use = vec![None; plan.buffers.len()];
    for port in &plan.inputs {
        (written[port.buffer.0], last_use[port.buffer.0]) = (true, Some(0));
    }
    for (index, step) in plan.steps.iter().enumerate() {
        for operand in step.kernel.inputs() {
            let is_weight = matches!(plan.buffer(operand.buffer).place, Place::Weight(_));
            ensure!(is_weight || written[operand.buffer.0], Internal, "step {index} reads a buffer that nothing wrote");
            last_use[operand.buffer.0] = Some(index);
        }
        let output = step.kernel.output().buffer;
        let writable = matches!(plan.buffer(output).place, Place::Arena { .. } | Place::Output(_));
        ensure!(writable, Internal, "step {index} writes to an input or a weight");
        (written[output.0], last_use[output.0]) = (true, Some(index));
        // A kernel leaves garbage in its scratch, so a later step must not read what was there.
        if let Some(scratch) = step.scratch {
            (written[scratch.0], last_use[scratch.0]) = (false, Some(index));
        }
    }
    for port in plan.outputs.iter().filter(|port| port.ty.elements() > 0) {
        ensure!(written[port.buffer.0], Internal, "nothing writes an output");
        last_use[port.buffer.0] = Some(plan.steps.len());
    }
    Ok(last_use)
}

/// Replays the plan, tracking the ranges of the arena whose contents are still needed.
fn check_overlaps(plan: &Plan, last_use: &[Option<usize>]) -> Result<()> {
    let mut occupied = Occupied::default();
    plan.inputs.iter().try_for_each(|port| occupied.claim(plan, port.buffer))?;
    let mut finished = vec![Vec::new(); plan.steps.len() + 1];
    for (buffer, step) in last_use.iter().enumerate() {
        step.iter().for_each(|&step| finished[step].push(BufferId(buffer)));
    }
    for (step, finished) in plan.steps.iter().zip(finished) {
        [step.kernel.output().buffer].into_iter().chain(step.scratch).try_for_each(|id| occupied.claim(plan, id))?;
        finished.into_iter().for_each(|id| occupied.release(plan, id));
    }
    Ok(())
}

/// The live ranges of the arena. Each start offset maps to the range's end and its buffer.
#[derive(Default)]
struct Occupied(BTreeMap<usize, (usize, BufferId)>);

impl Occupied {
    fn claim(&mut self, plan: &Plan, id: BufferId) -> Result<()> {
        let buffer = plan.buffer(id);
        let (Place::Arena { offset, .. }, 1..) = (&buffer.place, buffer.bytes) else { return Ok(()) };
        let end = offset.saturating_add(buffer.bytes);
        ensure!(
            offset.is_multiple_of(ALIGNMENT) && end <= plan.arena_bytes,
            Internal,
            "the buffer of {} is misaligned or outside the arena",
            buffer.origin
        );
        if let Some((_, &(other_end, other))) = self.0.range(..end).next_back() {
            let [first, second] = [id, other].map(|id| &plan.buffer(id).origin);
            ensure!(other == id || other_end <= *offset, Internal, "the buffers of {first} and {second} overlap");
        }
        self.0.insert(*offset, (end, id));
        Ok(())
    }

    fn release(&mut self, plan: &Plan, id: BufferId) {
        if let (Place::Arena { offset, .. }, 1..) = (&plan.buffer(id).place, plan.buffer(id).bytes) {
            self.0.remove(offset);
        }
    }
}
