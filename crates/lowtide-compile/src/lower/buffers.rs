//! Creates the plan's buffers for inputs, outputs, weights and intermediate tensors, and finally places those that live
//! in the arena.

use std::sync::Arc;

use lowtide_error::{Result, ensure};
use lowtide_ir::{Constant, DType, Layout, NodeId};

use super::Lowering;
use crate::arena::{self, Request};
use crate::buffer::{Buffer, BufferId, Place};
use crate::kernel::Operand;
use crate::options::Options;
use crate::plan::Port;
use crate::weight::Weight;

/// The place of an arena buffer until [`Lowering::place_arena`] assigns its offset, which needs all the steps.
const UNPLACED: Place = Place::Arena { offset: 0, alive: 0..=0 };

impl Lowering<'_> {
    pub(super) fn bind_inputs(&mut self, options: &Options) -> Result<()> {
        for (index, &id) in self.graph.inputs().iter().enumerate() {
            let (ty, given) = (&self.graph[id].ty, options.inputs.get(index));
            let mut layout = Layout::contiguous(&ty.shape);
            if let Some(strides) = given.and_then(|input| input.strides.as_ref()) {
                ensure!(strides.len() == ty.rank(), Input, "{strides:?} is not a stride for each axis of {ty}");
                layout.strides.clone_from(strides);
            }
            let extent = layout.extent();
            layout.offset = -extent.start;
            let place = if given.is_some_and(|input| input.staged) { UNPLACED } else { Place::Input(index) };
            let buffer = self.buffer(id, place, extent.len() * ty.dtype.size());
            self.plan.inputs.push(Port { ty: ty.clone(), buffer });
            self.values[id.index()] = Some(Operand { buffer, dtype: ty.dtype, layout });
        }
        Ok(())
    }

    /// Creates the output ports, and registers each as the preferred destination of its node.
    pub(super) fn bind_outputs(&mut self, options: &Options) -> Vec<Operand> {
        let graph = self.graph;
        let bind = |(index, &id): (usize, &NodeId)| {
            let ty = &graph[id].ty;
            let place = if options.staged_outputs.get(index) == Some(&true) { UNPLACED } else { Place::Output(index) };
            let buffer = self.buffer(id, place, ty.bytes());
            self.plan.outputs.push(Port { ty: ty.clone(), buffer });
            let output = Operand { buffer, dtype: ty.dtype, layout: Layout::contiguous(&ty.shape) };
            self.homes.entry(id).or_insert_with(|| output.clone());
            output
        };
        graph.outputs().iter().enumerate().map(bind).collect()
    }

    pub(super) fn scratch_buffer(&mut self, origin: Arc<str>, bytes: usize) -> BufferId {
        self.add_buffer(Buffer { place: UNPLACED, bytes, origin })
    }

    /// Creates an arena buffer for `layout`, which must have no gaps.
    pub(super) fn temporary(&mut self, id: NodeId, dtype: DType, layout: Layout) -> Operand {
        Operand { buffer: self.buffer(id, UNPLACED, layout.elements() * dtype.size()), dtype, layout }
    }

    pub(super) fn plain_weight(&mut self, constant: &Constant) -> BufferId {
        self.weight(Weight::plain(constant.clone()))
    }

    /// Returns the buffer of `weight`, adding it to the plan unless an equal weight is already there.
    pub(super) fn weight(&mut self, weight: Weight) -> BufferId {
        *self.weights.entry(weight.key).or_insert_with(|| {
            let place = Place::Weight(self.plan.weights.len());
            self.plan.buffers.push(Buffer { place, bytes: weight.bytes, origin: "weight".into() });
            self.plan.weights.push(weight);
            BufferId(self.plan.buffers.len() - 1)
        })
    }

    fn buffer(&mut self, id: NodeId, place: Place, bytes: usize) -> BufferId {
        self.add_buffer(Buffer { place, bytes, origin: self.graph[id].origin.clone() })
    }

    fn add_buffer(&mut self, buffer: Buffer) -> BufferId {
        self.plan.buffers.push(buffer);
        BufferId(self.plan.buffers.len() - 1)
    }

    /// Finds each arena buffer's live range, and has the memory planner assign the offsets.
    pub(super) fn place_arena(&mut self, guard_bytes: usize) {
        let plan = &mut self.plan;
        let mut lives: Vec<Option<(usize, usize)>> = vec![None; plan.buffers.len()];
        let mut touch = |buffer: BufferId, step: usize| lives[buffer.0].get_or_insert((step, step)).1 = step;
        plan.inputs.iter().for_each(|port| touch(port.buffer, 0));
        for (index, step) in plan.steps.iter().enumerate() {
            let operands = step.kernel.inputs().into_iter().chain([step.kernel.output()]);
            operands.map(|operand| operand.buffer).chain(step.scratch).for_each(|buffer| touch(buffer, index));
        }
        plan.outputs.iter().for_each(|port| touch(port.buffer, plan.steps.len().saturating_sub(1)));

        let mut buffers: Vec<_> =
            plan.buffers.iter_mut().zip(lives).filter(|(buffer, _)| buffer.place == UNPLACED).collect();
        let request = |(buffer, life): &(&mut Buffer, Option<(usize, usize)>)| match *life {
            Some((first, last)) => Request { bytes: buffer.bytes, alive: first..=last },
            None => Request { bytes: 0, alive: 0..=0 },
        };
        let requests: Vec<Request> = buffers.iter().map(request).collect();
        let (offsets, size) =
            if guard_bytes > 0 { arena::place_apart(&requests, guard_bytes) } else { arena::place(&requests) };
        for (((buffer, _), Request { bytes, alive }), offset) in buffers.iter_mut().zip(requests).zip(offsets) {
            (buffer.bytes, buffer.place) = (bytes, Place::Arena { offset, alive });
        }
        plan.arena_bytes = size;
    }
}
