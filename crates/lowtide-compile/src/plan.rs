//! The result of compiling a graph: the steps to run, and a place for every buffer.

use std::sync::Arc;

use lowtide_error::{Error, error};
use lowtide_ir::TensorType;

use crate::buffer::{Buffer, BufferId};
use crate::kernel::Kernel;
use crate::method::Method;
use crate::precision::Precision;
use crate::weight::Weight;

/// Everything that a back end needs to run a graph at one set of input shapes.
#[derive(Clone, Debug)]
pub struct Plan {
    pub precision: Precision,
    /// The steps, in the order in which they run.
    pub steps: Vec<Step>,
    pub buffers: Vec<Buffer>,
    pub weights: Vec<Weight>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// The size of the arena that one call needs.
    pub arena_bytes: usize,
}

/// One run of a kernel.
#[derive(Clone, Debug)]
pub struct Step {
    pub kernel: Kernel,
    /// How the target will run the kernel.
    pub method: Arc<dyn Method>,
    /// A buffer of [`Method::scratch_bytes`], unless that is 0. Its contents are arbitrary when the step starts.
    pub scratch: Option<BufferId>,
    /// The source model's layer that the step came from.
    pub origin: Arc<str>,
    /// The message for the caller, if the step ends in a check and that check fails.
    pub check_message: Option<Arc<str>>,
}

/// An input or output of the plan. Outputs are always contiguous.
#[derive(Clone, Debug)]
pub struct Port {
    pub ty: TensorType,
    /// The port's buffer. If it is in the arena, the port is *staged*: the caller's tensor is on the host, and the back
    /// end copies the whole buffer from it before the first step, or to it after the last.
    pub buffer: BufferId,
}

/// A reason for a step to fail on the values that it is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    IndexOutOfRange,
    DivisionByZero,
    FailedCheck,
}

impl Plan {
    pub(crate) fn empty(precision: Precision) -> Self {
        let (inputs, outputs) = (Vec::new(), Vec::new());
        Self { precision, steps: Vec::new(), buffers: Vec::new(), weights: Vec::new(), inputs, outputs, arena_bytes: 0 }
    }

    /// Returns the buffer that `id` refers to.
    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0]
    }

    /// Converts a fault that a back end detected in `step` to an error for the caller.
    pub fn fault(&self, step: usize, fault: Fault) -> Error {
        let Some(step) = self.steps.get(step) else {
            return error!(Internal, "{fault:?} in a step that does not exist");
        };
        let error = match (fault, &step.kernel) {
            (Fault::IndexOutOfRange, Kernel::Gather(gather)) => {
                error!(Input, "an index is out of range for a table of {} entries", gather.data.layout.shape[1])
            }
            (Fault::IndexOutOfRange, _) => error!(Input, "an index is out of range"),
            (Fault::DivisionByZero, _) => error!(Input, "an integer is divided by zero"),
            (Fault::FailedCheck, _) => error!(Input, "{}", step.check_message.as_deref().unwrap_or_default()),
        };
        let error = error.with_remedy("Check the values of the inputs");
        if step.origin.is_empty() { error } else { error.at(&step.origin) }
    }
}
