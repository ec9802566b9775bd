//! Checks a plan's use of memory without trusting the planner.
//!
//! It shares no code with it, and works out from the kernels alone when each buffer is in use. Kernels index memory
//! unchecked, so every plan passes through here before it runs.

use std::collections::BTreeMap;

use lowtide_error::{Result, ensure};

use crate::{ALIGNMENT, BufferId, Operand, Place, Plan};

pub fn check(plan: &Plan) -> Result<()> {
    let mut written = vec![false; plan.buffers.len()];
    let mut last_use = vec![None; plan.buffers.len()];
    for port in &plan.inputs {
        (written[port.buffer.0], last_use[port.buffer.0]) = (true, Some(0));
    }
    for (index, step) in plan.steps.iter().enumerate() {
        for operand in step.kernel.inputs() {
            check_bounds(plan, operand)?;
            let is_weight = matches!(plan.buffer(operand.buffer).place, Place::Weight(_));
            ensure!(is_weight || written[operand.buffer.0], Internal, "step {index} reads a buffer that nothing wrote");
            last_use[operand.buffer.0] = Some(index);
        }
        check_bounds(plan, step.kernel.output())?;
        for target in [step.kernel.output().buffer].into_iter().chain(step.scratch) {
            let writable = matches!(plan.buffer(target).place, Place::Arena { .. } | Place::Output(_));
            ensure!(writable, Internal, "step {index} writes to an input or a weight");
            (written[target.0], last_use[target.0]) = (true, Some(index));
        }
    }
    for port in plan.outputs.iter().filter(|port| port.ty.elements() > 0) {
        ensure!(written[port.buffer.0], Internal, "nothing writes an output");
        last_use[port.buffer.0] = Some(plan.steps.len());
    }

    // Replays the plan, holding the ranges of the arena whose contents are still needed.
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

fn check_bounds(plan: &Plan, operand: &Operand) -> Result<()> {
    let (extent, buffer) = (operand.layout.extent(), plan.buffer(operand.buffer));
    ensure!(
        !extent.is_empty() && extent.start >= 0 && extent.end as usize * operand.dtype.size() <= buffer.bytes,
        Internal,
        "an operand is empty or reaches outside the buffer of {}",
        buffer.origin
    );
    Ok(())
}

/// From each range's start to its end and its buffer.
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
