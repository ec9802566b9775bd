//! Chooses the job that runs a kernel, and stores it in the plan.
//!
//! A job holds no addresses and no mutable state, so all the lanes that run a plan share one copy of it.

use std::any::Any;

use lowtide_compile::{Kernel, Method, Step, allocation_bytes};

use crate::job::{Job, Machine};
use crate::{attention, conv, gather, map, matmul, pooling, reduce, resample, rows};

/// The CPU's [`Method`] for a step, which is the prepared job itself.
pub struct CpuMethod(Box<dyn Job>);

impl CpuMethod {
    pub fn choose(kernel: &Kernel, machine: Machine) -> Self {
        Self(match kernel {
            Kernel::Map(kernel) => Box::new(map::MapJob::new(kernel, machine)),
            Kernel::Conv(kernel) => conv::prepare(kernel, machine),
            Kernel::MatMul(kernel) => Box::new(matmul::MatMulJob::new(kernel, machine)),
            Kernel::Pool(kernel) => Box::new(pooling::PoolJob::new(kernel, machine)),
            Kernel::Reduce(kernel) => Box::new(reduce::ReduceJob::new(kernel, machine)),
            Kernel::CumSum(kernel) => Box::new(reduce::CumSumJob::new(kernel, machine)),
            Kernel::Rows(kernel) => Box::new(rows::RowsJob::new(kernel, machine)),
            Kernel::Gather(kernel) => Box::new(gather::GatherJob::new(kernel, machine)),
            Kernel::Resample(kernel) => Box::new(resample::ResampleJob::new(kernel, machine)),
            Kernel::Attention(kernel) => Box::new(attention::AttentionJob::new(kernel, machine)),
        })
    }

    /// The job of a step, or `None` if the step was planned for another kind of device.
    pub fn job_of(step: &Step) -> Option<&dyn Job> {
        (&*step.method as &dyn Any).downcast_ref::<Self>().map(|method| &*method.0)
    }
}

impl Method for CpuMethod {
    fn name(&self) -> String {
        match self.0.split().threads {
            1 => self.0.name().to_owned(),
            threads => format!("{}, {threads} threads", self.0.name()),
        }
    }

    fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes()
    }

    fn heap_bytes(&self) -> usize {
        allocation_bytes(size_of_val(&*self.0)) + self.0.heap_bytes()
    }
}
