//! Choices for a runtime and for a model. Start from `default()` and set the fields that you need.

use std::path::PathBuf;
use std::time::Duration;

use lowtide_compile::Precision;
use lowtide_cpu::MAX_THREADS;
use lowtide_error::{Result, ensure};
use lowtide_import::ImportOptions;
use lowtide_ir::Image;

use crate::device::Device;

/// The choices for a [`Runtime`](crate::Runtime).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RuntimeOptions {
    /// Where the models run. The default is the CPU.
    pub device: Device,
    /// The most bytes that the runtime may hold on its device. Results are the caller's, and do not count. Without a
    /// limit, the room that is left in the process's cgroup caps the host's memory.
    pub memory_limit: Option<usize>,
    /// CPU threads for each call, the caller's included. By default the process's cores are shared out among
    /// `concurrency` calls.
    pub threads: Option<usize>,
    /// How many calls run at once, each in an arena of its own. Further callers wait their turn.
    pub concurrency: usize,
    /// After so long without a call, the runtime gives back everything: arenas, plans, weights, threads and the GPU's
    /// context. The next call reads the weights again from the model's file, which is kept open.
    pub idle_timeout: Option<Duration>,
    /// A `CUcontext` to run in, in place of the device's primary context. It must outlive the runtime and its results.
    pub cuda_context: Option<usize>,
    /// True by default. If false, a CUDA context that lowtide creates has its stack limit at zero until the runtime
    /// closes or sleeps. That saves memory, but other code's GPU kernels with recursion or indirect calls then crash.
    pub keep_cuda_stack_limit: bool,
    /// The GPU that [`plan`](crate::plan()) is for, such as `T4` or `RTX 4090`, whatever the device. By default that is the
    /// card that is present, and without one all known cards. A runtime ignores it.
    pub card: Option<String>,
    /// Folders in which to look for NVRTC before the usual places.
    pub nvrtc_folders: Vec<PathBuf>,
}

impl Default for RuntimeOptions {
    fn default() -> Self {
        Self {
            device: Device::Cpu,
            memory_limit: None,
            threads: None,
            concurrency: 1,
            idle_timeout: None,
            cuda_context: None,
            keep_cuda_stack_limit: true,
            card: None,
            nvrtc_folders: Vec::new(),
        }
    }
}

impl RuntimeOptions {
    /// Sets [`RuntimeOptions::device`].
    pub fn with_device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Sets [`RuntimeOptions::memory_limit`].
    pub fn with_memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// Sets [`RuntimeOptions::threads`].
    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Sets [`RuntimeOptions::concurrency`].
    pub fn with_concurrency(self, concurrency: usize) -> Self {
        Self { concurrency, ..self }
    }

    /// Sets [`RuntimeOptions::idle_timeout`].
    pub fn with_idle_timeout(self, timeout: Duration) -> Self {
        Self { idle_timeout: Some(timeout), ..self }
    }

    /// Sets [`RuntimeOptions::card`].
    pub fn with_card(self, name: impl Into<String>) -> Self {
        Self { card: Some(name.into()), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            self.idle_timeout.is_none_or(|timeout| timeout >= Duration::from_millis(1)),
            Input,
            "the idle timeout must be at least a millisecond. Leave it out to keep the memory"
        );
        for (name, count) in [("threads", self.threads.unwrap_or(1)), ("concurrency", self.concurrency)] {
            ensure!((1..=MAX_THREADS).contains(&count), Input, "{name} must be from 1 to {MAX_THREADS}, not {count}");
        }
        ensure!(
            self.cuda_context.is_none() || self.device != Device::Cpu,
            Input,
            "a CUDA context was given, but the device is cpu. Set the device to cuda"
        );
        Ok(())
    }

    pub(crate) fn threads_per_call(&self) -> usize {
        // This respects the process's affinity and its cgroup's quota.
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        self.threads.unwrap_or_else(|| (cores() / self.concurrency).max(1))
    }
}

/// The choices for loading one model.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ModelOptions {
    /// The default is f32 on the CPU, which has no other, and tf32 on a GPU that has it.
    pub precision: Option<Precision>,
    /// Makes the model take pictures, which are resized and normalised on its device.
    pub image: Option<Image>,
    /// The inputs that `image` applies to. Empty means the first.
    pub image_inputs: Vec<String>,
    /// The TorchScript method or SavedModel signature to run, in place of the format's default.
    pub entry: Option<String>,
    /// An ONNX or TensorFlow graph's inputs by name, in place of those that the file declares or implies.
    pub inputs: Option<Vec<String>>,
    /// The graph's outputs by name, in place of those that the file declares or implies.
    pub outputs: Option<Vec<String>>,
}

impl ModelOptions {
    /// Sets [`ModelOptions::precision`].
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision: Some(precision), ..self }
    }

    /// Sets [`ModelOptions::image`].
    pub fn with_image(self, image: Image) -> Self {
        Self { image: Some(image), ..self }
    }

    pub(crate) fn for_import(&self) -> ImportOptions {
        ImportOptions { entry: self.entry.clone(), inputs: self.inputs.clone(), outputs: self.outputs.clone() }
    }
}
