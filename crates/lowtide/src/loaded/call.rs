//! One call of a prepared plan: the only place where the runtime hands raw addresses to a back end.

use std::ops::Range;
use std::sync::MutexGuard;
use std::time::Duration;

use lowtide_compile::{Call, Executable};
use lowtide_error::{Result, ensure, error};
use lowtide_ir::ShapeText;
use lowtide_os::lock;

use super::plan_cache::Prepared;
use crate::argument::{Argument, for_each_tensor};
use crate::device::Device;
use crate::resources::lanes::{LaneGuard, Slot};
use crate::resources::overlap::{Span, check_apart};
use crate::tensor::Tensor;

impl Prepared {
    /// Grows the lane's arena for this plan, and gives the plan's executable for that lane, making it if there is none
    /// yet.
    pub fn ready(&self, lane: &mut LaneGuard) -> Result<MutexGuard<'_, Option<Box<dyn Executable>>>> {
        lane.grow_arena(self.arena_bytes)?;
        let mut executable = lock(&self.executables[lane.slot.index]);
        if executable.is_none() {
            *executable = Some(lane.open_lane()?.prepare(&self.plan, &self.weights.addresses)?);
        }
        Ok(executable)
    }

    /// Runs the plan that was found for `arguments` and for results on `device`.
    pub fn run(
        &self,
        lane: &mut LaneGuard,
        arguments: &[Argument],
        outputs: &mut [Tensor],
        device: Device,
        timings: Option<&mut [Duration]>,
    ) -> Result<()> {
        self.check_outputs(outputs, device)?;
        let mut executable = self.ready(lane)?;
        let executable = executable.as_deref_mut().ok_or_else(|| error!(Internal, "a plan is not ready"))?;
        let Slot { addresses, streams, spans, .. } = &mut lane.slot;
        addresses.clear();
        streams.clear();
        spans.clear();
        let mut checked = Ok(());
        let mut add = |tensor: &Tensor, is_output| match tensor.span() {
            Ok(Range { start, end }) => {
                let is_on_gpu = tensor.device() != Device::Cpu;
                addresses.push(start);
                spans.extend((start < end).then_some(Span { is_on_gpu, start, end, is_output }));
                streams.extend(tensor.stream().filter(|stream| is_on_gpu && !streams.contains(stream)));
            }
            Err(error) => checked = Err(error),
        };
        for_each_tensor(arguments, |input| add(input, false));
        outputs.iter().for_each(|output| add(output, true));
        checked.and_then(|()| check_apart(spans))?;
        let (addresses, streams) = (std::mem::take(addresses), std::mem::take(streams));
        let (inputs, outputs) = addresses.split_at(self.plan.inputs.len());
        // SAFETY: this lane prepared the executable, `self` holds its weights, and `ready` grew the arena. The plan was
        // compiled for these inputs' types, strides and devices, and the outputs were checked against it above. The
        // tensors are borrowed, the outputs exclusively, until the call returns.
        let result = unsafe { lane.open_lane()?.run(executable, Call { inputs, outputs, streams: &streams }, timings) };
        (lane.slot.addresses, lane.slot.streams) = (addresses, streams);
        result
    }

    fn check_outputs(&self, outputs: &[Tensor], device: Device) -> Result<()> {
        let (expected, given) = (self.plan.outputs.len(), outputs.len());
        ensure!(
            expected == given,
            Input,
            "the model gives {expected} tensors, but {given} were supplied for its output"
        );
        for (index, (port, output)) in self.plan.outputs.iter().zip(outputs).enumerate() {
            let (shape, dtype) = (output.shape(), output.dtype());
            ensure!(
                port.ty.dtype == dtype && port.ty.shape == shape,
                Input,
                "output {index} must be {}, not {}:{dtype}",
                port.ty,
                ShapeText(shape)
            );
            ensure!(
                output.is_writable() && output.is_contiguous(),
                Input,
                "output {index} must be writable and contiguous"
            );
            ensure!(output.device() == device, Input, "output {index} must be on {device} like the others");
        }
        Ok(())
    }
}
