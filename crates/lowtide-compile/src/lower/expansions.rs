//! Fuses a 1x1 convolution into the convolution after it, if the target can run both without storing the tensor between
//! them.
//!
//! This works on finished steps. The tensor must have exactly two uses: the step that writes it, and the next step,
//! which reads it.

use lowtide_ir::WindowAxis;

use super::Lowering;
use crate::kernel::{Conv, Expansion, Kernel};

impl Lowering<'_> {
    pub(super) fn join_expansions(&mut self) {
        let mut uses = vec![0; self.plan.buffers.len()];
        let kernels = self.plan.steps.iter().map(|step| &step.kernel);
        let operands = kernels.flat_map(|kernel| kernel.inputs().into_iter().chain([kernel.output()]));
        let ports = self.plan.inputs.iter().chain(&self.plan.outputs).map(|port| port.buffer);
        operands.map(|operand| operand.buffer).chain(ports).for_each(|buffer| uses[buffer.0] += 1);

        for step in std::mem::take(&mut self.plan.steps) {
            let first = self.plan.steps.last().filter(|first| uses[first.kernel.output().buffer.0] == 2);
            let joined = first.and_then(|first| join(&first.kernel, &step.kernel));
            let step = match joined.filter(|conv| self.target.takes_expansion(conv)) {
                Some(conv) => {
                    self.plan.steps.pop();
                    self.step(Kernel::Conv(conv), step.origin)
                }
                None => step,
            };
            self.plan.steps.push(step);
        }
    }
}

fn join(first: &Kernel, second: &Kernel) -> Option<Conv> {
    let (Kernel::Conv(first), Kernel::Conv(second)) = (first, second) else { return None };
    let Conv { input, filter, packed, window, epilogue, output, expansion, .. } = first;
    let is_pointwise =
        *window == [WindowAxis::POINT; 2] && filter.groups == 1 && input.layout.shape[..3] == output.layout.shape[..3];
    let is_alone = expansion.is_none() && epilogue.residual.is_none();
    (is_pointwise && is_alone && *output == second.input && input.buffer != second.output.buffer).then(|| Conv {
        input: input.clone(),
        expansion: Some(Expansion {
            filter: *filter,
            packed: *packed,
            bias: epilogue.bias,
            activation: epilogue.activation,
        }),
        ..second.clone()
    })
}
