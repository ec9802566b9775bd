//! One call of a prepared plan: the only place where the runtime hands raw addresses to a back end.

use std::sync::MutexGuard;
use std::time::Duration;

use lowtide_compile::{Call, Executable};
use lowtide_ir::{Result, ShapeText, ensure, error};

use crate::argument::for_each_tensor;
use crate::lanes::Held;
use crate::loaded::Prepared;
use crate::{Argument, Device, Tensor, lock};

impl Prepared {
    /// Makes this plan ready to run in a lane, if it is not yet.
    pub fn ready(&self, held: &mut Held) -> Result<MutexGuard<'_, Option<Box<dyn Executable>>>> {
        held.grow_arena(self.arena_bytes)?;
        let mut executable = lock(&self.executables[held.slot.index]);
        if executable.is_none() {
            *executable = Some(held.lane()?.prepare(&self.plan, &self.weights.addresses)?);
        }
        Ok(executable)
    }

    /// Runs the plan that was found for `arguments` and for results on `device`.
    pub fn run(
        &self,
        held: &mut Held,
        arguments: &[Argument],
        outputs: &mut [Tensor],
        device: Device,
        timings: Option<&mut [Duration]>,
    ) -> Result<()> {
        self.check_outputs(outputs, device)?;
        let mut executable = self.ready(held)?;
        let executable = executable.as_deref_mut().ok_or_else(|| error!(Internal, "a plan is not ready"))?;
        let (mut addresses, mut streams) =
            (std::mem::take(&mut held.slot.addresses), std::mem::take(&mut held.slot.streams));
        addresses.clear();
        streams.clear();
        let mut checked = Ok(());
        let mut add = |tensor: &Tensor, later_outputs: &[Tensor]| match check_apart(tensor, later_outputs) {
            Ok(address) => {
                addresses.push(address);
                streams.extend(
                    tensor.stream().filter(|stream| tensor.device() != Device::Cpu && !streams.contains(stream)),
                );
            }
            Err(error) => checked = Err(error),
        };
        for_each_tensor(arguments, |input| add(input, outputs));
        outputs.iter().enumerate().for_each(|(index, output)| add(output, &outputs[index + 1..]));
        checked?;
        let (inputs, outputs) = addresses.split_at(self.plan.inputs.len());
        // SAFETY: this lane prepared the executable, `self` holds its weights, and `ready` grew the arena. The plan was
        // compiled for these inputs' types, strides and devices, and the outputs were checked against it above. The
        // tensors are borrowed, the outputs exclusively, until the call returns.
        let result = unsafe { held.lane()?.run(executable, Call { inputs, outputs, streams: &streams }, timings) };
        (held.slot.addresses, held.slot.streams) = (addresses, streams);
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

/// The tensor's lowest address, unless it shares memory with one of `outputs`.
fn check_apart(tensor: &Tensor, outputs: &[Tensor]) -> Result<usize> {
    let span = tensor.span()?;
    for output in outputs.iter().filter(|output| output.device() == tensor.device()) {
        let other = output.span()?;
        let apart = span.start.max(other.start) >= span.end.min(other.end);
        ensure!(apart, Input, "an output shares memory with an input or another output. Give it memory of its own");
    }
    Ok(span.start)
}
