//! Reads model files and traces them to lowtide graphs.

#![forbid(unsafe_code)]

mod aten;
mod disk;
mod folder;
mod formula;
mod functions;
mod heap_size;
mod inflate;
mod listed;
mod onnx;
mod program;
mod protobuf;
mod recognise;
mod selection;
mod tensorflow;
mod torch_export;
mod torchscript;
mod zip;

use std::path::Path;

pub use aten::supported_operators;
pub use disk::DiskFiles;
use heap_size::HeapSize;
use lowtide_error::Result;
use lowtide_ir::{Budget, Builder, NodeId, Spent, Tree};
pub use onnx::supported_operators as supported_onnx_operators;
pub use program::{Description, Dimension, Files, ImportOptions, OperatorUse, Parameter, Program};
use recognise::Format;
pub use tensorflow::supported_operators as supported_tensorflow_operators;

/// Opens a model file, or a SavedModel folder. The format is told from the content, never from the name.
pub fn open(path: &Path, files: &dyn Files, options: &ImportOptions) -> Result<Box<dyn Program>> {
    open_within(path, files, options, &Budget::default())
}

/// [`open`], drawing on `budget`. What the budget still holds afterwards is the memory of the parsed program.
pub fn open_within(
    path: &Path,
    files: &dyn Files,
    options: &ImportOptions,
    budget: &Budget,
) -> Result<Box<dyn Program>> {
    let program = match recognise::recognise(path, files, budget)? {
        Format::TorchScript(archive) => torchscript::open(&archive, options),
        Format::TorchExport(archive) => torch_export::open(&archive, options),
        Format::Onnx(file) => onnx::open(file, path, files, options, budget),
        Format::TensorFlow(file) => tensorflow::open(&file, files, options, budget),
    }?;
    let (estimate, counted) = (budget.spent(), program.heap_bytes());
    // The margin is for the structures that hold the program, and for the gaps that freed blocks leave among its own.
    let kept = counted + counted / 8 + 1024;
    budget.release(estimate.bytes.saturating_sub(kept));
    budget.hold(kept.saturating_sub(estimate.bytes))?;
    let table_bytes = counted / 3;
    let spent = Spent { bytes: estimate.bytes.max(counted) - table_bytes, ..estimate };
    Ok(Box::new(Parsed { program, spent, table_bytes }))
}

/// Starts every trace with what parsing took, so that the two together stay within one budget.
struct Parsed {
    program: Box<dyn Program>,
    spent: Spent,
    /// For the tables that a trace makes of the program's names and nodes.
    table_bytes: usize,
}

impl Program for Parsed {
    fn description(&self) -> &Description {
        self.program.description()
    }

    fn operators(&self) -> Vec<OperatorUse> {
        self.program.operators()
    }

    fn trace(&self, builder: &mut Builder, arguments: &[Option<Tree<NodeId>>]) -> Result<Tree<NodeId>> {
        builder.budget().inherit(self.spent)?;
        let _tables = builder.budget().lease(self.table_bytes)?;
        self.program.trace(builder, arguments)
    }
}
