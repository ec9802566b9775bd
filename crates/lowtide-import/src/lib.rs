//! Reads model files and traces them to lowtide graphs.

#![forbid(unsafe_code)]

mod aten;
mod disk;
mod folder;
mod onnx;
mod program;
mod protobuf;
mod recognise;
mod tensorflow;
mod torch_export;
mod torchscript;
mod zip;

use std::path::Path;

pub use aten::supported_operators;
pub use disk::DiskFiles;
use lowtide_ir::Result;
pub use onnx::supported_operators as supported_onnx_operators;
pub use program::{Description, Dimension, Files, ImportOptions, OperatorUse, Parameter, Program};
use recognise::Format;
pub use tensorflow::supported_operators as supported_tensorflow_operators;

/// Opens a model file, or a SavedModel folder. The format is told from the content, never from the name.
pub fn open(path: &Path, files: &dyn Files, options: &ImportOptions) -> Result<Box<dyn Program>> {
    match recognise::recognise(path, files)? {
        Format::TorchScript(archive) => torchscript::open(&archive, options),
        Format::TorchExport(archive) => torch_export::open(&archive, options),

        Format::Onnx(file) => onnx::open(file, path, files, options),

        Format::TensorFlow(file) => tensorflow::open(&file, files, options),
    }
}
