//! Reads model files and traces them to lowtide graphs.
//!
//! [`open()`] parses a file into a [`Program`], and leaves the weights in the file. [`Program::trace`] then runs the
//! program on the shapes of one call's inputs. Shapes, branches and loops are resolved on the way, and each tensor
//! operator is *lowered*: expressed in the primitives of [`lowtide_ir::Builder`]. Files are not trusted, so parsing and
//! tracing count their work and memory against a [`lowtide_ir::Budget`], and fail when it runs out.
//!
//! # Features
//!
//! Each importer is a Cargo feature, and all are on by default: `onnx`, `tensorflow`, `torchscript` and `torch-export`.
//! A file whose importer was left out is refused with an error that names the feature.
//!
//! # Reading order
//!
//! Each row uses only the rows above it.
//!
//! | Modules | What they hold |
//! |---|---|
//! | `heap_size`, `program`, `disk` | The interface that every importer implements, and how it gets at files |
//! | `inflate`, `zip`, `protobuf`, `repeated` | Readers of the container formats |
//! | `not_a_model`, `recognise`, `folder` | Which format a file has, and where a model's other files may lie |
//! | `formula`, `functions`, `selection` | Lowerings that the frameworks share |
//! | `aten` | PyTorch's operators, for both of its formats |
//! | `onnx`, `tensorflow`, `torch_export`, `torchscript` | The importers, each with a reading order in its `mod.rs` |
//! | `open` | The entry point |

#![forbid(unsafe_code)]
// An importer uses only part of the shared modules. The build with every importer is the one that finds unused code.
#![cfg_attr(
    not(all(feature = "onnx", feature = "tensorflow", feature = "torch-export", feature = "torchscript")),
    allow(unused)
)]

#[cfg(any(feature = "torch-export", feature = "torchscript"))]
mod aten;
mod disk;
#[cfg(any(feature = "onnx", feature = "tensorflow"))]
mod folder;
mod formula;
mod functions;
mod heap_size;
#[cfg(any(feature = "torch-export", feature = "torchscript"))]
mod inflate;
mod not_a_model;
#[cfg(feature = "onnx")]
mod onnx;
mod open;
mod program;
#[cfg(any(feature = "onnx", feature = "tensorflow"))]
mod protobuf;
mod recognise;
#[cfg(any(feature = "onnx", feature = "tensorflow"))]
mod repeated;
mod selection;
#[cfg(feature = "tensorflow")]
mod tensorflow;
#[cfg(feature = "torch-export")]
mod torch_export;
#[cfg(feature = "torchscript")]
mod torchscript;
#[cfg(any(feature = "torch-export", feature = "torchscript"))]
mod zip;

#[cfg(any(feature = "torch-export", feature = "torchscript"))]
pub use aten::supported_operators;
pub use disk::DiskFiles;
#[cfg(feature = "onnx")]
pub use onnx::supported_operators as supported_onnx_operators;
pub use open::{open, open_within};
pub use program::{Description, Dimension, Files, ImportOptions, OperatorUse, Parameter, Program};
#[cfg(feature = "tensorflow")]
pub use tensorflow::supported_operators as supported_tensorflow_operators;
