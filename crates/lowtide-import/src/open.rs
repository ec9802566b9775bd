//! The crate's entry point: recognises a file's format, and hands the file to that format's importer.
//!
//! Parsing and tracing share one [`Budget`], which bounds the work and the memory that an untrusted file can cost.
//! This file does the bookkeeping between the two, so that no importer has to.

use std::path::Path;

use lowtide_error::Result;
use lowtide_ir::{Budget, Builder, NodeId, Spent, Tree};

use crate::heap_size::HeapSize;
use crate::program::{Description, Files, ImportOptions, MeasuredProgram, OperatorUse, Program};
use crate::recognise::{Format, recognise};

/// Opens a model file, or a SavedModel folder. The format is recognised from the content, never from the name.
pub fn open(path: &Path, files: &dyn Files, options: &ImportOptions) -> Result<Box<dyn Program>> {
    open_within(path, files, options, &Budget::default())
}

/// Like [`open`], but charges the work and memory of parsing to `budget`. The bytes that are still charged afterwards
/// are the memory of the parsed program.
pub fn open_within(
    path: &Path,
    files: &dyn Files,
    options: &ImportOptions,
    budget: &Budget,
) -> Result<Box<dyn Program>> {
    let program = parse(path, files, options, budget)?;
    // The parsers charged estimates. Replace those by the measured size of what they kept.
    let (estimate, counted) = (budget.spent(), program.heap_bytes());
    // The margin covers the structures that hold the program, and the fragmentation that freed blocks leave.
    let kept = counted + counted / 8 + 1024;
    budget.release(estimate.bytes.saturating_sub(kept));
    budget.hold(kept.saturating_sub(estimate.bytes))?;
    let table_bytes = counted / 3;
    let spent = Spent { bytes: estimate.bytes.max(counted) - table_bytes, ..estimate };
    Ok(Box::new(Parsed { program, spent, table_bytes }))
}

fn parse(path: &Path, files: &dyn Files, options: &ImportOptions, budget: &Budget) -> Result<Box<dyn MeasuredProgram>> {
    match recognise(path, files, budget)? {
        #[cfg(feature = "torchscript")]
        Format::TorchScript(archive) => crate::torchscript::open(&archive, options),
        #[cfg(feature = "torch-export")]
        Format::TorchExport(archive) => crate::torch_export::open(&archive, options),
        #[cfg(feature = "onnx")]
        Format::Onnx(file) => crate::onnx::open(file, path, files, options, budget),
        #[cfg(feature = "tensorflow")]
        Format::TensorFlow(file) => crate::tensorflow::open(&file, files, options, budget),
        #[cfg(not(all(feature = "onnx", feature = "tensorflow", feature = "torch-export", feature = "torchscript")))]
        other => Err(other.importer_left_out()),
    }
}

/// Wraps a program so that every trace starts with the cost of parsing already charged. The two then stay within one
/// budget together.
struct Parsed {
    program: Box<dyn Program>,
    spent: Spent,
    /// The estimated memory of the temporary tables in which a trace looks up the program's names and nodes.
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
