//! The memory that a model needs, worked out before anything runs.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use lowtide_compile::{Backend, Precision, Step, Target};
use lowtide_cuda::PlanningTargets;
use lowtide_error::{Result, error};
use lowtide_ir::{TensorType, Tree};
use lowtide_memory::{Bytes, FREE_WORKSPACE_BYTES, Workspace};

use crate::argument::result_device;
use crate::ledgers::Ledgers;
use crate::opened::cpu_backend;
use crate::sizes::{arena_bytes, device_bytes, host_plan_bytes, plan_bytes};
use crate::source::{Compiled, Source};
use crate::weights::block_bytes;
use crate::{ArenaMap, Argument, Device, ModelOptions, RuntimeOptions, guarded};

/// What a runtime with this one model holds on its device, at one set of input shapes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MemoryPlan {
    pub device: Device,
    /// The GPU that it is for: a card's name, or `any known card`.
    pub card: Option<String>,
    pub precision: Precision,
    /// A GPU's context and code, or the stacks of the CPU's threads. For a GPU it is an estimate.
    pub device_bytes: usize,
    /// What the model holds at any shape, and keeps when it is trimmed.
    pub weights_bytes: usize,
    /// The parsed file, from which plans are made. It is part of `weights_bytes` on the CPU, and of `host_bytes` on a GPU.
    pub program_bytes: usize,
    /// The compiled steps.
    pub plan_bytes: usize,
    /// Intermediate tensors and scratch, for all concurrent calls together.
    pub arena_bytes: usize,
    /// A memory limit of this size is enough. It exceeds the sum of the above only where loading or planning takes
    /// more for a moment: the file holds more than the model uses, or the graph has many thousands of operations.
    pub total_bytes: usize,
    /// For a GPU, the most that lowtide takes on the host, apart from the driver and NVRTC. Most of it is the file's copy,
    /// which goes at the first call. It is 0 for the CPU, whose total covers everything.
    pub host_bytes: usize,
    /// The results of one call. They are the caller's, and are not in the total.
    pub output_bytes: usize,
    pub outputs: Tree<TensorType>,
    pub steps: usize,
    /// The most scratch that one kernel takes, for all concurrent calls together. It is part of `arena_bytes`.
    pub scratch_bytes: usize,
    /// The arena of one call: where memory peaks, what is alive there, and how tightly it is packed.
    pub arena: ArenaMap,
}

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
    /// Several where the card is not known. The largest context comes first.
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
            let cuda = runtime.for_cuda();
            let PlanningTargets { card, targets } = cuda.planning_targets(runtime.card.as_deref(), model.precision)?;
            (Device::Cuda(cuda.ordinal), Some(card), targets)
        };
        Ok(Self { source, targets, card, device, lanes: runtime.concurrency, ledgers })
    }

    /// The plan of the target that needs the most.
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
        let largest = running.max(source.loading_bytes(device, plan.precision));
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

impl MemoryPlan {
    /// The fields that are estimates. A GPU's driver does not say beforehand what its context and a recorded call will
    /// take, so those are the allowances that a runtime charges. Kernels choose their scratch to suit the card.
    pub fn estimates(&self) -> &'static [&'static str] {
        match self.device {
            Device::Cpu => &[],
            _ => &["device_bytes", "plan_bytes", "scratch_bytes", "total_bytes"],
        }
    }

    /// The table's labels and bytes. An indented label is part of the row before it.
    pub fn rows(&self) -> Vec<(String, usize)> {
        let mark = if self.estimates().is_empty() { "" } else { " (estimated)" };
        let device = if self.device == Device::Cpu { "threads" } else { "context and code" };
        let parts = [self.weights_bytes, self.arena_bytes, self.plan_bytes, self.device_bytes];
        let loading = parts.into_iter().fold(self.total_bytes, usize::saturating_sub);
        let mut rows = vec![("weights".to_owned(), self.weights_bytes)];
        rows.extend((self.device == Device::Cpu).then(|| ("  parsed program".to_owned(), self.program_bytes)));
        rows.extend([
            ("arena".to_owned(), self.arena_bytes),
            (format!("  scratch, at most{mark}"), self.scratch_bytes),
            (format!("plan{mark}"), self.plan_bytes),
            (format!("{device}{mark}"), self.device_bytes),
        ]);
        rows.extend((loading > 0).then(|| ("more while loading or planning".to_owned(), loading)));
        rows.push((format!("total{mark}"), self.total_bytes));
        rows.extend((self.host_bytes > 0).then(|| ("on the host, at most".to_owned(), self.host_bytes)));
        rows.push(("results (yours, each call)".to_owned(), self.output_bytes));
        rows
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "memory needed on {} in {}", self.device, self.precision)?;
        self.card.iter().try_for_each(|card| write!(f, ", for {card}"))?;
        self.rows().iter().try_for_each(|(label, bytes)| write!(f, "\n  {label:<30}{:>12}", Bytes(*bytes)))
    }
}
