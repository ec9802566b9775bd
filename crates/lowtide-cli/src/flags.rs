//! The flags that several commands share.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use clap::Args;
use lowtide::{Bytes, Device, Error, Inspection, ModelOptions, Precision, RuntimeOptions};

static OWNS_PROCESS: AtomicBool = AtomicBool::new(false);

/// Declares that the process exists only to run the command. No other code then uses the GPU's context, so the command
/// can save memory by lowering the context's stack limit.
pub fn own_process() {
    OWNS_PROCESS.store(true, Ordering::Relaxed);
}

/// Which file to open, and which part of it.
#[derive(Args)]
pub struct ModelFlags {
    /// A TorchScript, torch.export, ONNX or TensorFlow file, or a SavedModel folder
    #[arg(value_name = "MODEL")]
    pub path: PathBuf,
    /// The TorchScript method or SavedModel signature to run
    #[arg(long, value_name = "NAME", help_heading = "Part of the model")]
    entry: Option<String>,
    /// The graph's inputs, in place of those that the file declares
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', help_heading = "Part of the model")]
    inputs: Option<Vec<String>>,
    /// The graph's outputs, likewise
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', help_heading = "Part of the model")]
    outputs: Option<Vec<String>>,
}

impl ModelFlags {
    pub fn options(&self) -> ModelOptions {
        let mut options = ModelOptions::default();
        (options.entry, options.inputs, options.outputs) =
            (self.entry.clone(), self.inputs.clone(), self.outputs.clone());
        options
    }

    pub fn inspect(&self) -> Result<Inspection, Error> {
        lowtide::inspect(&self.path, &self.options())
    }
}

#[derive(Args)]
#[command(next_help_heading = "Runtime")]
pub struct RuntimeFlags {
    /// cpu, cuda or cuda:N
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// CPU threads [default: one for each core]
    #[arg(long, value_name = "COUNT")]
    threads: Option<usize>,
    /// Refuse to hold more than this on the device, as in 512M or "1.5 GiB"
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<Bytes>,
    /// f32, tf32 or f16 [default: f32 on the CPU, tf32 on a GPU]
    #[arg(long, value_parser = parse_precision)]
    pub precision: Option<Precision>,
}

impl RuntimeFlags {
    pub fn options(&self) -> RuntimeOptions {
        let mut options = RuntimeOptions::default().with_device(self.device);
        (options.threads, options.memory_limit) = (self.threads, self.memory_limit.map(|limit| limit.0));
        options.keep_cuda_stack_limit = !OWNS_PROCESS.load(Ordering::Relaxed);
        options
    }
}

fn parse_precision(text: &str) -> Result<Precision, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "f32" | "fp32" | "float32" => Ok(Precision::F32),
        "tf32" => Ok(Precision::Tf32),
        "f16" | "fp16" | "float16" | "half" => Ok(Precision::F16),
        _ => Err("use f32, tf32 or f16"),
    }
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds =
        text.trim().trim_end_matches('s').parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("write a number of seconds, such as 2 or 0.5")
}
