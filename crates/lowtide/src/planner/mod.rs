//! Works out the memory that a model needs, before anything runs.
//!
//! It compiles the same plan as a runtime would, and sizes it with the same functions, so the total is exact.

mod arena_map;
mod largest_batch;
mod listing;
mod memory_plan;

use std::path::Path;
use std::sync::Arc;

use lowtide_compile::{Backend, Step, Target};
use lowtide_error::{Result, error};
use lowtide_memory::{FREE_WORKSPACE_BYTES, Workspace};

pub use self::arena_map::{ArenaBlock, ArenaMap, ArenaStep, BlockRole};
pub use self::largest_batch::{LargestBatch, largest_batch};
pub use self::listing::{Stage, listing};
pub use self::memory_plan::MemoryPlan;
use crate::argument::{Argument, result_device};
use crate::device::Device;
use crate::guard::guarded;
use crate::options::{ModelOptions, RuntimeOptions};
use crate::resources::cuda;
use crate::resources::ledgers::Ledgers;
use crate::resources::open_device::cpu_backend;
use crate::resources::sizes::{arena_bytes, block_bytes, device_bytes, host_plan_bytes, plan_bytes};
use crate::source::{Compiled, Source};

/// Plans a model for `arguments`, which may be [placeholders](crate::Tensor::placeholder). It reads no weights, and
/// needs no GPU to plan for one: see [`RuntimeOptions::card`]. The options' memory limit is not applied.
pub fn plan(
    path: impl AsRef<Path>,
    runtime: &RuntimeOptions,
    model: &ModelOptions,
    arguments: &[Argument],
) -> Result<MemoryPlan> {
    guarded(|| Planner::open(path.as_ref(), runtime, model)?.plan(arguments))
}

/// Plans one model at any number of shapes.
pub(crate) struct Planner {
    pub source: Source,
    /// The one target to plan for, or one for each known card where the card is not known. The card with the largest
    /// context comes first.
    targets: Vec<Arc<dyn Target>>,
    card: Option<String>,
    device: Device,
    lanes: usize,
    ledgers: Ledgers,
}

impl Planner {
    pub fn open(path: &Path, runtime: &RuntimeOptions, model: &ModelOptions) -> Result<Self> {
        runtime.check()?;
        let ledgers = Ledgers::new(Device::Cpu, None);
        let source = Source::open(path, model, &ledgers, || false)?;
        let (device, card, targets) = if runtime.device == Device::Cpu && runtime.card.is_none() {
            (Device::Cpu, None, vec![cpu_backend(runtime)?.target(model.precision)?])
        } else {
            let (card, targets) = cuda::planning_targets(runtime, model.precision)?;
            (Device::Cuda(runtime.device.ordinal()), Some(card), targets)
        };
        Ok(Self { source, targets, card, device, lanes: runtime.concurrency, ledgers })
    }

    /// Plans for each target, and gives the plan that needs the most.
    pub fn plan(&self, arguments: &[Argument]) -> Result<MemoryPlan> {
        let (mut largest, mut left) = (None::<MemoryPlan>, self.targets.iter().map(Arc::as_ref).collect::<Vec<_>>());
        while let Some(&target) = left.first() {
            let (compiled, workspace_bytes) = self.ledgers.with_workspace(
                "planning",
                &self.source.name,
                || false,
                |workspace| Ok((self.rehearse(arguments, target, workspace)?, workspace.peak())),
            )?;
            // Cards differ in their context and scratch. With the same scratch, one with a smaller context needs less.
            let needs_other_scratch = |other: &&dyn Target| {
                let differs = |step: &Step| other.choose(&step.kernel).scratch_bytes() != step.method.scratch_bytes();
                other.precision() != target.precision() || compiled.plan.steps.iter().any(differs)
            };
            left = left.into_iter().skip(1).filter(needs_other_scratch).collect();
            let plan = self.footprint(compiled, target, workspace_bytes);
            largest = largest.filter(|largest| largest.total_bytes >= plan.total_bytes).or(Some(plan));
        }
        largest.ok_or_else(|| error!(Internal, "there is no device to plan for"))
    }

    /// Compiles a plan, and reserves in `workspace` all that a runtime would until the weights are made.
    fn rehearse(&self, arguments: &[Argument], target: &dyn Target, workspace: &Workspace) -> Result<Compiled> {
        let compiled = self.source.compile(arguments, self.device, result_device(arguments), target, workspace)?;
        let _planned = workspace.reserve_peak()?;
        compiled.plan.weights.iter().try_for_each(|weight| weight.rehearse(target, workspace))?;
        Ok(compiled)
    }

    /// Adds up what a runtime would charge for this plan.
    fn footprint(
        &self,
        Compiled { plan, outputs, .. }: Compiled,
        target: &dyn Target,
        workspace_bytes: usize,
    ) -> MemoryPlan {
        let (source, device, lanes) = (&self.source, self.device, self.lanes);
        let (device_bytes, weights_bytes) = (device_bytes(target, lanes), block_bytes(&plan.weights, target));
        let (plan_bytes, arena_bytes) =
            (plan_bytes(&plan, device, target, lanes), arena_bytes(&plan, target).saturating_mul(lanes));
        let running = weights_bytes.saturating_add(plan_bytes).saturating_add(arena_bytes);
        let mut loading = source.loading_bytes(device, plan.precision);
        if device == Device::Cpu && source.files.has_decoded_weights() {
            // Without room to hold a transposed weight twice, it would be decoded again for each slab of it.
            let transposed = plan.weights.iter().filter(|weight| weight.is_stored_transposed());
            loading = loading.max(weights_bytes) + transposed.map(|weight| weight.bytes).max().unwrap_or(0);
        }
        let largest = running.max(loading);
        let (program_bytes, workspace_bytes) = (source.heap_bytes(), workspace_bytes.max(source.parsing_bytes));
        let (weights_bytes, beside_largest, host_bytes) = if device == Device::Cpu {
            (weights_bytes + program_bytes, program_bytes + workspace_bytes.saturating_sub(FREE_WORKSPACE_BYTES), 0)
        } else {
            (weights_bytes, 0, program_bytes + workspace_bytes + source.files.bytes() + host_plan_bytes(&plan, device))
        };
        let arena = ArenaMap::of(&plan);
        MemoryPlan {
            device,
            card: self.card.clone(),
            precision: plan.precision,
            device_bytes,
            weights_bytes,
            program_bytes,
            plan_bytes,
            arena_bytes,
            total_bytes: largest.saturating_add(device_bytes + beside_largest),
            host_bytes,
            output_bytes: plan.outputs.iter().map(|port| port.ty.bytes()).sum(),
            outputs,
            steps: plan.steps.len(),
            scratch_bytes: arena.scratch_bytes().saturating_mul(lanes),
            arena,
        }
    }
}
