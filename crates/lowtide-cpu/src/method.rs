//! Chooses the job that runs each kernel, and finds it again in the plan.
//!
//! A new kind of job needs an arm in both functions.

use std::sync::Arc;

use lowtide_compile::{Kernel, Method, Step};

use crate::job::{Job, downcast, into_method};
use crate::machine::Machine;
use crate::{attention, conv, gather, map, matmul, pooling, reduce, resample, rows};

/// Prepares the job for a kernel, in the form that a plan stores.
pub fn choose(kernel: &Kernel, machine: Machine) -> Arc<dyn Method> {
    match kernel {
        Kernel::Map(kernel) => into_method(map::MapJob::new(kernel, machine)),
        Kernel::Conv(kernel) => conv::choose(kernel, machine),
        Kernel::MatMul(kernel) => into_method(matmul::MatMulJob::new(kernel, machine)),
        Kernel::Pool(kernel) => into_method(pooling::PoolJob::new(kernel, machine)),
        Kernel::Reduce(kernel) => into_method(reduce::ReduceJob::new(kernel, machine)),
        Kernel::CumSum(kernel) => into_method(reduce::CumSumJob::new(kernel, machine)),
        Kernel::Rows(kernel) => into_method(rows::RowsJob::new(kernel, machine)),
        Kernel::Gather(kernel) => into_method(gather::GatherJob::new(kernel, machine)),
        Kernel::Resample(kernel) => into_method(resample::ResampleJob::new(kernel, machine)),
        Kernel::Attention(kernel) => into_method(attention::AttentionJob::new(kernel, machine)),
    }
}

/// The job that [`choose`] made for a step, or `None` if the step was planned for another kind of device.
pub fn job_of(step: &Step) -> Option<&dyn Job> {
    let method = &*step.method;
    match step.kernel {
        Kernel::Map(_) => downcast::<map::MapJob>(method),
        Kernel::Conv(_) => conv::job_of(method),
        Kernel::MatMul(_) => downcast::<matmul::MatMulJob>(method),
        Kernel::Pool(_) => downcast::<pooling::PoolJob>(method),
        Kernel::Reduce(_) => downcast::<reduce::ReduceJob>(method),
        Kernel::CumSum(_) => downcast::<reduce::CumSumJob>(method),
        Kernel::Rows(_) => downcast::<rows::RowsJob>(method),
        Kernel::Gather(_) => downcast::<gather::GatherJob>(method),
        Kernel::Resample(_) => downcast::<resample::ResampleJob>(method),
        Kernel::Attention(_) => downcast::<attention::AttentionJob>(method),
    }
}
