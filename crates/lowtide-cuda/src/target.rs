//! The sizes of everything that the back end holds, known without a GPU.

use std::sync::Arc;

use lowtide_compile::{FilterShape, Kernel, Method, Plan, Precision, ReadRows, Target, WriteBytes};
use lowtide_error::Result;

use crate::card::Card;
use crate::{launch, pack};

// The driver does not say beforehand what it will take. On an H100 with release 580 it counted 258 MiB against the
// process for these three together, with any of six models. Smaller cards take less.
const CONTEXT_BYTES: usize = 254 << 20;
const CODE_BYTES: usize = 8 << 20;
const LANE_BYTES: usize = 2 << 20;
const BYTES_PER_STEP: usize = 8 << 10;
const DEFAULT_STACK_BYTES: usize = 1 << 10;

/// How much of the context counts against a runtime's limit.
#[derive(Clone, Copy, PartialEq)]
pub enum ContextCost {
    /// It was there before the runtime.
    Shared,
    /// With its stack limit at zero.
    Bare,
    WithStacks,
}

impl ContextCost {
    pub fn of(lowers_stack_limit: bool) -> Self {
        if lowers_stack_limit { Self::Bare } else { Self::WithStacks }
    }

    pub fn bytes(self, card: &Card) -> usize {
        match self {
            Self::Shared => 0,
            Self::Bare => CONTEXT_BYTES,
            Self::WithStacks => CONTEXT_BYTES + DEFAULT_STACK_BYTES * card.resident_threads(),
        }
    }
}

pub struct CudaTarget {
    pub card: Card,
    pub precision: Precision,
    pub context: ContextCost,
}

/// The scratch bytes of a step. Its launches are chosen when a lane prepares the plan.
struct Scratch(usize);

impl Method for Scratch {
    fn name(&self) -> String {
        "cuda".to_owned()
    }

    fn scratch_bytes(&self) -> usize {
        self.0
    }
}

impl Target for CudaTarget {
    fn precision(&self) -> Precision {
        self.precision
    }

    fn page_bytes(&self) -> usize {
        self.card.page_bytes
    }

    fn packed_filter_bytes(&self, shape: &FilterShape) -> usize {
        pack::packed_bytes(shape, self.precision)
    }

    fn pack_filter(&self, shape: &FilterShape, read: &mut ReadRows, write: &mut WriteBytes) -> Result<()> {
        pack::pack(shape, self.precision, read, write)
    }

    fn choose(&self, kernel: &Kernel) -> Arc<dyn Method> {
        Arc::new(Scratch(launch::scratch_bytes(&self.card, self.precision, kernel)))
    }

    fn executable_bytes(&self, plan: &Plan) -> usize {
        let stack_bytes = plan.steps.iter().map(|step| launch::stack_bytes(&step.kernel)).max().unwrap_or(0);
        // The driver raises the limit for a kernel that declares a need, unless the default already meets it.
        let paid_bytes = if self.context == ContextCost::WithStacks { DEFAULT_STACK_BYTES } else { 0 };
        plan.steps.len() * BYTES_PER_STEP + stack_bytes.saturating_sub(paid_bytes) * self.card.resident_threads()
    }

    fn device_bytes(&self) -> usize {
        CODE_BYTES + self.context.bytes(&self.card)
    }

    fn lane_bytes(&self) -> usize {
        LANE_BYTES
    }
}
