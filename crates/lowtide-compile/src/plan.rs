//! A compiled graph: steps to run in order, and a place for every buffer.

use std::ops::RangeInclusive;
use std::sync::Arc;

use lowtide_error::{Error, error};
use lowtide_ir::TensorType;

use crate::method::Method;
use crate::{Kernel, Precision, Weight};

/// Every buffer in the arena, and every weight, starts at a multiple of this. The caller's inputs and outputs are
/// aligned to their elements only.
pub const ALIGNMENT: usize = 256;

#[derive(Clone, Debug)]
pub struct Plan {
    pub precision: Precision,
    pub steps: Vec<Step>,
    pub buffers: Vec<Buffer>,
    pub weights: Vec<Weight>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub arena_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub kernel: Kernel,
    /// How the target will run the kernel.
    pub method: Arc<dyn Method>,
    /// A buffer of [`Method::scratch_bytes`], unless that is 0. Its contents are arbitrary when the step starts.
    pub scratch: Option<BufferId>,
    /// The source's layer.
    pub origin: Arc<str>,
    /// What to tell the caller if the step ends in a check, and that fails.
    pub check_message: Option<Arc<str>>,
}

/// An index into [`Plan::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub usize);

/// Kernels touch no byte outside a buffer.
#[derive(Clone, Debug)]
pub struct Buffer {
    pub place: Place,
    pub bytes: usize,
    /// The source's layer that makes it.
    pub origin: Arc<str>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Arena {
        offset: usize,
        /// The steps during which it must be left alone.
        alive: RangeInclusive<usize>,
    },
    /// An index into [`Plan::weights`].
    Weight(usize),
    /// The caller's memory, which may be elsewhere in each call.
    Input(usize),
    Output(usize),
}

/// An input or output of the plan. Outputs are contiguous.
#[derive(Clone, Debug)]
pub struct Port {
    pub ty: TensorType,
    /// A buffer in the arena is *staged*: the caller's memory is on the host, and the back end copies the whole buffer
    /// from it before the first step, or to it after the last.
    pub buffer: BufferId,
}

/// Why a step can fail on the values that it is given.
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

    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0]
    }

    /// The error for a fault in a step.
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
