//! The sizes of everything that the back end holds, known without a GPU.

use std::sync::Arc;

use lowtide_compile::{FilterShape, Kernel, Plan, Precision, ReadRows, Target, WriteBytes};
use lowtide_ir::Result;

use crate::card::Card;
use crate::{CudaOptions, launch, pack};

// The driver does not say beforehand what it will take. On an H100 with release 580 it counted 258 MiB against the
// process for these three together, with any of six models. Smaller cards take less.
const CONTEXT_BYTES: usize = 254 << 20;
const CODE_BYTES: usize = 8 << 20;
const LANE_BYTES: usize = 2 << 20;
const BYTES_PER_STEP: usize = 8 << 10;
const DEFAULT_STACK_BYTES: usize = 1 << 10;

/// How much of the context is lowtide's to account for.
#[derive(Clone, Copy)]
pub enum ContextCost {
    /// Someone else made it.
    Shared,
    /// With its stack limit at zero.
    Bare,
    WithStacks,
}

pub struct CudaTarget {
    pub card: Card,
    pub precision: Precision,
    pub context: ContextCost,
}

/// The target of an H100 whose context lowtide creates. It needs no driver.
pub fn planning_target(precision: Option<Precision>) -> Arc<dyn Target> {
    CudaOptions::default().planning_target(precision)
}

impl CudaOptions {
    /// The target of an H100 that is opened with these options. It needs no driver.
    pub fn planning_target(&self, precision: Option<Precision>) -> Arc<dyn Target> {
        let context = match (self.context, self.keep_stack_limit) {
            (Some(_), _) => ContextCost::Shared,
            (None, true) => ContextCost::WithStacks,
            (None, false) => ContextCost::Bare,
        };
        Arc::new(CudaTarget { card: Card::H100, precision: precision.unwrap_or(Precision::Tf32), context })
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

    fn scratch_bytes(&self, kernel: &Kernel) -> usize {
        launch::scratch_bytes(&self.card, self.precision, kernel)
    }

    fn executable_bytes(&self, plan: &Plan) -> usize {
        let stack_bytes = plan.steps.iter().map(|step| launch::stack_bytes(&step.kernel)).max().unwrap_or(0);
        plan.steps.len() * BYTES_PER_STEP + stack_bytes * self.card.resident_threads()
    }

    fn device_bytes(&self) -> usize {
        CODE_BYTES
            + match self.context {
                ContextCost::Shared => 0,
                ContextCost::Bare => CONTEXT_BYTES,
                ContextCost::WithStacks => CONTEXT_BYTES + DEFAULT_STACK_BYTES * self.card.resident_threads(),
            }
    }

    fn lane_bytes(&self) -> usize {
        LANE_BYTES
    }
}
