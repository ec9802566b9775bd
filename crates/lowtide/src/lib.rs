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
//!
//! # Features
//!
//! All are on by default. With `default-features = false, features = ["onnx"]`, only ONNX on the CPU is built.
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda` | NVIDIA GPUs |
//! | `video` | Cameras and videos, as feeds |
//! | `onnx`, `tensorflow`, `torchscript`, `torch-export` | That model format |

// The files, from the bottom up. Each uses only those before it.
//
// 1. What callers give and get: `device`, `tensor`, `argument`, `options` and `report`. `guard` wraps every entry point.
// 2. `files` reads a model's files so that no later change to them can alter a result.
// 3. `resources` has what a runtime's models share: the ledgers, the open device and the lanes.
// 4. `source` parses those files, and traces and compiles them for a call's arguments.
// 5. `loaded` is an open model, with its weights and its plans. `planner` and `inspect` use a source without loading it.
// 6. `engine` holds a runtime's models, resources and `open_feeds`, and `idle` puts it to sleep.
// 7. The public handles: `runtime`, `model` and `feeds`.

mod argument;
mod device;
mod engine;
#[cfg(feature = "video")]
mod feeds;
mod files;
mod guard;
mod idle;
mod inspect;
mod loaded;
mod model;
#[cfg(feature = "video")]
mod open_feeds;
mod options;
mod planner;
mod report;
mod resources;
mod runtime;
mod source;
mod tensor;

pub use argument::{Argument, Value};
pub use device::Device;
#[cfg(feature = "video")]
pub use feeds::{Batch, Feed, FeedGroup, Frame, Frames};
pub use files::ModelFile;
pub use inspect::{Inspection, inspect};
pub use lowtide_compile::Precision;
pub use lowtide_error::{Error, ErrorKind, Result, Shortfall, redact};
pub use lowtide_import::{Description, Dimension, OperatorUse, Parameter};
pub use lowtide_ir::{
    Array, ChannelOrder, DType, Element, Image, ImageLayout, Interpolation, MAX_RANK, Pixels, Rounding, Scalar,
    ShapeText, TensorType, Tree, bf16, f16,
};
pub use lowtide_memory::{Bytes, Entry, Purpose};
pub use lowtide_os::ProcessMemory;
pub use lowtide_os::interrupt::interruptible;
#[cfg(feature = "video")]
pub use lowtide_video::{BatchRow, Codec, FeedOptions, FeedState, FeedStats, Region, Transport};
pub use model::{Model, StepTime, load};
pub use options::{ModelOptions, RuntimeOptions};
pub use planner::{
    ArenaBlock, ArenaMap, ArenaStep, BlockRole, LargestBatch, MemoryPlan, Stage, largest_batch, listing, plan,
};
pub use report::MemoryReport;
pub use runtime::Runtime;
pub use tensor::{Blob, Tensor};
