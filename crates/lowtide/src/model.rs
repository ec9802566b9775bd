//! The public handle of a loaded model: loading it, calling it and closing it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use lowtide_compile::Precision;
use lowtide_error::{Result, bail, error};
use lowtide_import::Description;
use lowtide_ir::{TensorType, Tree};
use lowtide_os::{fork, page_size};

use crate::argument::{Argument, Value, result_device};
use crate::device::Device;
use crate::files::ModelFile;
use crate::guard::guarded;
use crate::loaded::{Host, Loaded, Prepared};
use crate::options::{ModelOptions, RuntimeOptions};
use crate::report::MemoryReport;
use crate::resources::lanes::LaneGuard;
use crate::runtime::Runtime;
use crate::source::Source;
use crate::tensor::Tensor;

/// A model in a [`Runtime`]. Any number of threads may call it. Dropping it closes it.
///
/// The first call at each set of input shapes makes a plan, and claims its memory or is refused. Later calls allocate
/// nothing but their results.
pub struct Model {
    runtime: Runtime,
    /// It came from [`load`], so closing it closes its runtime too.
    owns_runtime: bool,
    loaded: Arc<Loaded>,
    files: Arc<[ModelFile]>,
}

/// One step of a plan, and how long it took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepTime {
    /// The layer of the model file that the step comes from.
    pub layer: Arc<str>,
    /// The kind of kernel, such as `conv`.
    pub kernel: &'static str,
    /// The shape of the step's result, as the kernel sees it.
    pub shape: Vec<usize>,
    /// The arithmetic in its products, at two operations for each multiply-add.
    pub flops: u64,
    /// How long the step took.
    pub time: Duration,
}

/// Loads a model in a runtime of its own, which closes with it.
pub fn load(path: impl AsRef<Path>, runtime: &RuntimeOptions, model: &ModelOptions) -> Result<Model> {
    let mut model = Runtime::new(runtime)?.load(path, model)?;
    model.owns_runtime = true;
    Ok(model)
}

impl Runtime {
    /// Opens a model file, whatever its format. From here on, what happens to the file changes no result.
    pub fn load(&self, path: impl AsRef<Path>, options: &ModelOptions) -> Result<Model> {
        guarded(|| {
            // No lane is held while the file is read, so that other models go on running.
            let target = self.acquire_lane()?.backend()?.target(options.precision)?;
            let source = Source::open(path.as_ref(), options, self.ledgers(), || self.empty_caches())?;
            let loaded = Arc::new(Loaded::new(source, target, self)?);
            // The runtime may have fallen asleep meanwhile, and this model must not be missed when it next does.
            let _lane = self.acquire_lane()?;
            self.engine().add(&loaded)?;
            let files = loaded.source().map(|source| source.files.loaded()).unwrap_or_default();
            Ok(Model { runtime: self.clone(), owns_runtime: false, loaded, files })
        })
    }
}

impl Model {
    /// Runs the model, and gives what its source gives: a tensor, or a tuple, list or dict.
    ///
    /// Results are on the GPU if an argument is, and otherwise on the host. They are complete when this returns.
    pub fn run(&self, arguments: &[Argument]) -> Result<Value<'static>> {
        let device = result_device(arguments);
        self.with_plan(arguments, device, |prepared, lane| {
            let mut outputs = allocate_outputs(prepared, lane, device)?;
            prepared.run(lane, arguments, &mut outputs, device, None)?;
            let mut outputs = outputs.into_iter();
            prepared.outputs.try_map(&mut |_| outputs.next().ok_or_else(|| error!(Internal, "an output is missing")))
        })
    }

    /// [`Model::run`] for a model that takes one tensor and gives one.
    pub fn run_one(&self, input: &Tensor) -> Result<Tensor<'static>> {
        match self.run(&[input.into()])? {
            Tree::Tensor(output) => Ok(output),
            _ => bail!(Input, "{} does not give a bare tensor. Use run()", self.name()),
        }
    }

    /// Runs the model into the caller's tensors, in the order of [`Tree::tensors`]. At a planned shape it allocates
    /// nothing. The outputs are contiguous, on one device, and of the types that [`Model::output_types`] gives.
    pub fn run_into(&self, arguments: &[Argument], outputs: &mut [Tensor]) -> Result<()> {
        let device = outputs.first().map_or_else(|| result_device(arguments), Tensor::device);
        self.with_plan(arguments, device, |prepared, lane| prepared.run(lane, arguments, outputs, device, None))
    }

    /// What [`Model::run`] would give, with types in place of tensors. It plans as a call does, and takes
    /// [placeholders](Tensor::placeholder).
    pub fn output_types(&self, arguments: &[Argument]) -> Result<Arc<Tree<TensorType>>> {
        self.with_plan(arguments, result_device(arguments), |prepared, _| Ok(prepared.outputs.clone()))
    }

    /// [`Model::output_types`] if it is known already. It never plans, and never waits for another call.
    pub fn planned_output_types(&self, arguments: &[Argument]) -> Option<Arc<Tree<TensorType>>> {
        let _inside = fork::enter();
        self.loaded.planned_outputs(arguments, result_device(arguments))
    }

    /// Takes now all that calls with these arguments, which may be [placeholders](Tensor::placeholder), will need on
    /// every lane: a service that does not fit then fails when it starts. Smaller shapes then need room only
    /// for their own plans, and on a GPU their scratch. The memory stays until [`Runtime::trim`] or the idle timeout.
    pub fn reserve(&self, arguments: &[Argument]) -> Result<()> {
        guarded(|| {
            let _pass = self.loaded.enter()?;
            let (prepared, lane) = self.prepare(arguments, result_device(arguments))?;
            drop(lane);
            // One lane at a time, so that calls go on in the others.
            for index in 0..self.runtime.lanes().count() {
                let lane = &mut self.runtime.lanes().acquire_nth(index)?;
                drop(prepared.ready(lane)?);
                if self.runtime.device() == Device::Cpu {
                    // The kernel backs a page only once it is written.
                    let arena = lane.open_lane()?.arena();
                    (0..prepared.arena_bytes).step_by(page_size()).try_for_each(|page| arena.write(page, &[0]))?;
                }
            }
            Ok(())
        })
    }

    /// Runs the model once, timing each step.
    pub fn profile(&self, arguments: &[Argument]) -> Result<Vec<StepTime>> {
        let device = result_device(arguments);
        self.with_plan(arguments, device, |prepared, lane| {
            let (mut outputs, steps) = (allocate_outputs(prepared, lane, device)?, &prepared.plan.steps);
            let mut times = vec![Duration::ZERO; steps.len()];
            prepared.run(lane, arguments, &mut outputs, device, Some(&mut times))?;
            let timed = steps.iter().zip(times).map(|(step, time)| StepTime {
                layer: step.origin.clone(),
                kernel: step.kernel.name(),
                shape: step.kernel.output().layout.shape.clone(),
                flops: step.kernel.flops(),
                time,
            });
            Ok(timed.collect())
        })
    }

    /// The file's name, as reports show it.
    pub fn name(&self) -> &str {
        &self.loaded.name
    }

    /// The model's format, inputs and outputs, as its file declares them.
    pub fn description(&self) -> &Description {
        &self.loaded.description
    }

    /// The files that it was loaded from. Two loads with the same options and digests are the same model.
    pub fn files(&self) -> &[ModelFile] {
        &self.files
    }

    /// The arithmetic that its convolutions and matrix products use.
    pub fn precision(&self) -> Precision {
        self.loaded.target.precision()
    }

    /// The runtime that the model is in.
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// Reports the memory of the model's whole runtime.
    pub fn memory(&self) -> MemoryReport {
        self.runtime.memory()
    }

    /// Waits for calls in progress, and gives back the model's weights, its plans, and the part of the arenas that no
    /// other model needs. A model from [`load`] closes its runtime too. Closing twice does nothing.
    pub fn close(&self) {
        if self.owns_runtime {
            self.runtime.close();
        } else if !self.is_closed() {
            self.runtime.engine().unload(&self.loaded);
        }
    }

    /// Whether the model, or its runtime, has been closed.
    pub fn is_closed(&self) -> bool {
        let _inside = fork::enter();
        self.loaded.source().is_none()
    }

    /// Finds or makes the plan for `arguments`, takes a lane, and runs `body` with both. The model cannot close
    /// meanwhile.
    fn with_plan<T>(
        &self,
        arguments: &[Argument],
        results: Device,
        body: impl FnOnce(&Prepared, &mut LaneGuard) -> Result<T>,
    ) -> Result<T> {
        guarded(|| {
            let _pass = self.loaded.enter()?;
            let (prepared, mut lane) = self.prepare(arguments, results)?;
            body(&prepared, &mut lane)
        })
    }

    fn prepare(&self, arguments: &[Argument], results: Device) -> Result<(Arc<Prepared>, LaneGuard<'_>)> {
        self.loaded.prepare(arguments, results, &self.runtime)
    }
}

fn allocate_outputs(prepared: &Prepared, lane: &LaneGuard, device: Device) -> Result<Vec<Tensor<'static>>> {
    let backend = lane.backend()?;
    prepared.plan.outputs.iter().map(|port| Tensor::allocate(&port.ty, device, &*backend)).collect()
}

impl Drop for Model {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Model({:?} on {})", self.name(), self.runtime.device())
    }
}
