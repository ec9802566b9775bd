//! What every importer gives the runtime.

use std::path::{Path, PathBuf};

use lowtide_error::Result;
use lowtide_ir::{Builder, DType, NodeId, Storage, Tree};

use crate::heap_size::{HeapSize, heap_size};

/// Opens the files of a model. The runtime supplies one that guards against files changing under it.
pub trait Files {
    fn open(&self, path: &Path) -> Result<Storage>;

    /// Where `path` leads, through any symbolic links.
    fn real_path(&self, path: &Path) -> std::io::Result<PathBuf> {
        path.canonicalize()
    }
}

/// Choices that the file leaves to the user.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ImportOptions {
    /// The TorchScript method or SavedModel signature to run, in place of the format's default.
    pub entry: Option<String>,
    /// The graph's inputs by name, in place of those that the file declares or implies.
    pub inputs: Option<Vec<String>>,
    /// The graph's outputs by name, likewise.
    pub outputs: Option<Vec<String>>,
}

/// A model file, parsed and ready to be traced at any input shapes. Weights stay in the file.
pub trait Program: Send + Sync {
    fn description(&self) -> &Description;

    /// Every operator that the entry point may reach, once each, sorted by name.
    fn operators(&self) -> Vec<OperatorUse>;

    /// Evaluates the program on `arguments`, adding its tensor operations to `builder`.
    ///
    /// There is one argument for each of [`Description::inputs`]; `None` stands for an optional one that was left out.
    fn trace(&self, builder: &mut Builder, arguments: &[Option<Tree<NodeId>>]) -> Result<Tree<NodeId>>;
}

/// A program as an importer gives it, which can count its own memory.
pub(crate) trait Counted: Program + HeapSize {}

impl<T: Program + HeapSize> Counted for T {}

/// What a file says about itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Description {
    /// Such as `TorchScript (version 3)`.
    pub format: String,
    pub inputs: Vec<Parameter>,
    pub outputs: Vec<Parameter>,
    /// Bytes of all tensors in the file.
    pub stored_bytes: u64,
    /// What the user should know, such as a model saved in training mode being run in evaluation mode.
    pub notes: Vec<String>,
}

/// One input or output, as far as the file declares it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Parameter {
    pub name: String,
    /// The type in the source's words when it is not a plain tensor, such as `int` or `List[Tensor]`.
    pub annotation: Option<String>,
    pub dtype: Option<DType>,
    pub shape: Option<Vec<Dimension>>,
    /// The program has a default for it.
    pub optional: bool,
    /// Its values decide a shape or a branch, so it must be traced as a constant.
    pub decides_shape: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    Fixed(usize),
    /// Chosen by the caller. The name may be empty.
    Free(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OperatorUse {
    pub name: String,
    pub supported: bool,
    /// Where it first appears.
    pub location: String,
}

heap_size! {
    Description { format, inputs, outputs, notes }
    Parameter { name, annotation, shape }
    OperatorUse { name, location }
}

impl HeapSize for Dimension {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::Fixed(_) => 0,
            Self::Free(name) => name.heap_bytes(),
        }
    }
}
