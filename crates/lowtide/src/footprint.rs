//! The memory that a model needs, worked out before anything runs. Runtimes charge by the same arithmetic.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use lowtide_compile::{Backend, Buffer, Plan, Precision, Step, Target, Weight};
use lowtide_cpu::{CpuBackend, CpuOptions};
use lowtide_ir::{Result, TensorType, Tree};
use lowtide_memory::Bytes;

use crate::argument::result_device;
use crate::source::{Compiled, Source};
use crate::weights::block_bytes;
use crate::{Argument, Device, ModelOptions, RuntimeOptions, guarded};

/// What a runtime with this one model holds on its device, at one set of input shapes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MemoryPlan {
    pub device: Device,
    pub precision: Precision,
    /// A GPU's context and code, or the stacks of the CPU's threads. For a GPU it is an estimate.
    pub device_bytes: usize,
    pub weights_bytes: usize,
    /// The compiled steps.
    pub plan_bytes: usize,
    /// Intermediate tensors and scratch, for all concurrent calls together.
    pub arena_bytes: usize,
    /// A memory limit of this size is enough. It exceeds the sum of the above only where the file holds more than the
    /// model uses, since loading takes all of it for a moment.
    pub total_bytes: usize,
    /// The results of one call. They are the caller's, and are not in the total.
    pub output_bytes: usize,
    pub outputs: Tree<TensorType>,
    pub steps: usize,
}

/// Plans a model for `arguments`, which may be [placeholders](crate::Tensor::placeholder). It reads no weights, and
/// needs no GPU to plan for one. The options' memory limit is not applied.
pub fn plan(
    path: impl AsRef<Path>,
    runtime: &RuntimeOptions,
    model: &ModelOptions,
    arguments: &[Argument],
) -> Result<MemoryPlan> {
    guarded(|| {
        runtime.check()?;
        let (source, device, lanes) = (Source::open(path.as_ref(), model)?, runtime.device, runtime.concurrency);
        let target: Arc<dyn Target> = match device {
            Device::Cpu => cpu_backend(runtime)?.target(model.precision)?,
            Device::Cuda(_) => lowtide_cuda::planning_target(model.precision),
        };
        let Compiled { plan, outputs } = source.compile(arguments, device, result_device(arguments), &*target)?;
        let (device_bytes, weights_bytes) = (device_bytes(&*target, lanes), block_bytes(&plan.weights, &*target));
        let (plan_bytes, arena_bytes) =
            (plan_bytes(&plan, device, &*target, lanes), arena_bytes(&plan, &*target).saturating_mul(lanes));
        let running = weights_bytes.saturating_add(plan_bytes).saturating_add(arena_bytes);
        Ok(MemoryPlan {
            device,
            precision: plan.precision,
            device_bytes,
            weights_bytes,
            plan_bytes,
            arena_bytes,
            total_bytes: device_bytes.saturating_add(running.max(source.loading_bytes(device, plan.precision))),
            output_bytes: plan.outputs.iter().map(|port| port.ty.bytes()).sum(),
            outputs,
            steps: plan.steps.len(),
        })
    })
}

pub(crate) fn cpu_backend(options: &RuntimeOptions) -> Result<CpuBackend> {
    CpuBackend::new(CpuOptions { threads: options.threads_per_call(), isa: None })
}

pub(crate) fn device_bytes(target: &dyn Target, lanes: usize) -> usize {
    target.device_bytes() + lanes * target.lane_bytes()
}

/// Of one lane.
pub(crate) fn arena_bytes(plan: &Plan, target: &dyn Target) -> usize {
    plan.arena_bytes.checked_next_multiple_of(target.page_bytes()).unwrap_or(usize::MAX)
}

/// On the device.
pub(crate) fn plan_bytes(plan: &Plan, device: Device, target: &dyn Target, lanes: usize) -> usize {
    lanes * target.executable_bytes(plan) + if device == Device::Cpu { heap_bytes(plan) } else { 0 }
}

/// An upper estimate of the plan itself, with the shapes and recipes that its parts point to.
pub(crate) fn heap_bytes(plan: &Plan) -> usize {
    plan.steps.len() * (size_of::<Step>() + 512)
        + plan.buffers.len() * (size_of::<Buffer>() + 64)
        + plan.weights.len() * (size_of::<Weight>() + 1536)
        + plan.weights.iter().map(Weight::literal_bytes).sum::<usize>()
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "memory needed on {} in {}", self.device, self.precision)?;
        let device = if self.device == Device::Cpu { "threads" } else { "context and code (estimated)" };
        let parts = [
            ("weights", self.weights_bytes),
            ("arena", self.arena_bytes),
            ("plan", self.plan_bytes),
            (device, self.device_bytes),
        ];
        let unused =
            ("more while loading", self.total_bytes.saturating_sub(parts.iter().map(|(_, bytes)| bytes).sum()));
        for (label, bytes) in parts.into_iter().chain(Some(unused).filter(|(_, bytes)| *bytes > 0)) {
            writeln!(f, "  {label:<30}{:>12}", Bytes(bytes))?;
        }
        writeln!(f, "  {:<30}{:>12}", "total", Bytes(self.total_bytes))?;
        write!(f, "  {:<30}{:>12}", "results (yours, each call)", Bytes(self.output_bytes))
    }
}
