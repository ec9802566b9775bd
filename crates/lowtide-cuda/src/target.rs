//! The GPU's [`Target`], which tells the planner the size of everything that the back end will hold. It needs no GPU.
//!
//! The driver does not say beforehand what a context, code or a graph will take, so those are fixed upper estimates.

use std::sync::Arc;

use lowtide_compile::{FilterShape, Kernel, Method, Plan, Precision, ReadRows, Target, WriteBytes};
use lowtide_error::Result;

use crate::card::Card;
use crate::launch::{self, CudaMethod};
use crate::pack;

// On an H100 with driver release 580, the context, the code and one lane together counted as 258 MiB against the
// process, with any of six models. Smaller cards take less.
const CONTEXT_BYTES: usize = 254 << 20;
const CODE_BYTES: usize = 8 << 20;
const LANE_BYTES: usize = 2 << 20;
/// The estimate for one step's nodes in a graph.
const BYTES_PER_STEP: usize = 8 << 10;
/// The stack that a new context gives to each thread that the card can hold.
const DEFAULT_STACK_BYTES: usize = 1 << 10;

/// How much of the context counts against a runtime's limit.
#[derive(Clone, Copy, PartialEq)]
pub enum ContextCost {
    /// None of it, because it existed before the runtime.
    Shared,
    /// The context alone, because its stack limit is lowered to zero.
    Bare,
    /// The context and its default stacks.
    WithStacks,
}

impl ContextCost {
    /// The cost of a context that the runtime pays for.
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

/// One kind of card at one precision.
pub struct CudaTarget {
    pub card: Card,
    pub precision: Precision,
    pub context: ContextCost,
}

impl Target for CudaTarget {
    fn precision(&self) -> Precision {
        self.precision
    }

    fn page_bytes(&self) -> usize {
        self.card.page_bytes
    }

    fn keeps_weights_on_host(&self) -> bool {
        false
    }

    fn packed_filter_bytes(&self, shape: &FilterShape) -> usize {
        pack::packed_bytes(shape, self.precision)
    }

    fn pack_filter(&self, shape: &FilterShape, read: &mut ReadRows, write: &mut WriteBytes) -> Result<()> {
        pack::pack(shape, self.precision, read, write)
    }

    fn choose(&self, kernel: &Kernel) -> Arc<dyn Method> {
        Arc::new(CudaMethod::choose(&self.card, self.precision, kernel))
    }

    fn executable_bytes(&self, plan: &Plan) -> usize {
        let stack_bytes = plan.steps.iter().map(|step| launch::stack_bytes(&step.kernel)).max().unwrap_or(0);
        // The driver enlarges every thread's stack for a kernel that needs more than the context's limit.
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
