//! An inference runtime that tells you the memory first, never exceeds it, and gives it all back.
//!
//! ```no_run
//! use lowtide::{ModelOptions, RuntimeOptions, Tensor};
//!
//! # fn main() -> lowtide::Result<()> {
//! let options = RuntimeOptions::default().with_memory_limit(256 << 20);
//! let model = lowtide::load("face.pt", &options, &ModelOptions::default())?;
//! let pixels = vec![0f32; 3 * 112 * 112];
//! let features = model.run_one(&Tensor::from_slice(&pixels, &[1, 3, 112, 112])?)?;
//! println!("{}", model.memory());
//! model.close();
//! println!("{:?}", features.as_slice::<f32>()?);
//! # Ok(())
//! # }
//! ```

mod arena_map;
mod argument;
mod batch;
mod call;
mod device;
mod engine;
mod feeds;
mod files;
mod footprint;
mod gate;
mod idle;
mod lanes;
mod ledgers;
mod loaded;
mod model;
mod opened;
mod options;
mod plan_cache;
mod program;
mod report;
mod residency;
mod runtime;
mod sizes;
mod source;
mod tensor;
mod weights;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

pub use arena_map::{ArenaBlock, ArenaMap, ArenaStep, BlockRole};
pub use argument::{Argument, Value};
pub use batch::{LargestBatch, largest_batch};
pub use device::Device;
pub use feeds::{Batch, Feed, FeedGroup, Frame, Frames};
pub use files::ModelFile;
pub use footprint::{MemoryPlan, plan};
pub use lowtide_compile::Precision;
use lowtide_error::error;
pub use lowtide_error::{Error, ErrorKind, Result, Shortfall};
pub use lowtide_import::{Description, Dimension, OperatorUse, Parameter};
pub use lowtide_ir::{
    Array, ChannelOrder, DType, Element, Image, ImageLayout, Interpolation, MAX_RANK, Rounding, Scalar, ShapeText,
    TensorType, Tree, bf16, f16,
};
pub use lowtide_memory::{Bytes, Entry, Purpose};
pub use lowtide_os::ProcessMemory;
pub use lowtide_os::interrupt::interruptible;
use lowtide_os::{fork, lock};
pub use lowtide_video::{BatchRow, Codec, FeedOptions, FeedState, FeedStats, Pixels, Region, Transport, redact};
pub use model::{Model, StepTime};
pub use options::{ModelOptions, RuntimeOptions};
pub use report::MemoryReport;
pub use runtime::Runtime;
pub use tensor::{Blob, Tensor};

/// Loads a model in a runtime of its own, which closes with it.
pub fn load(path: impl AsRef<Path>, runtime: &RuntimeOptions, model: &ModelOptions) -> Result<Model> {
    let mut model = Runtime::new(runtime)?.load(path, model)?;
    model.owns_runtime = true;
    Ok(model)
}

/// What a model file holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    pub description: Description,
    /// Every operator that the model may reach. One that is not supported matters only if a call does reach it.
    pub operators: Vec<OperatorUse>,
}

/// Reads a model file's description, without its weights.
pub fn inspect(path: impl AsRef<Path>, options: &ModelOptions) -> Result<Inspection> {
    guarded(|| {
        let source = source::Source::open(path.as_ref(), options, &ledgers::Ledgers::new(Device::Cpu, None), || false)?;
        Ok(Inspection { description: Description::clone(&source.description), operators: source.operators()? })
    })
}

/// Keeps forks waiting, sets the caller's floating-point mode aside, and turns a panic into an error: lowtide lives in
/// someone else's process.
fn guarded<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let _inside = fork::enter();
    let _mode = lowtide_os::FloatMode::Standard.enter();
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(error!(Internal, "lowtide failed: {}. Please report this", text.unwrap_or("a panic with no message")))
    })
}
