//! The interface between the importers and the runtime.
//!
//! Every importer turns a file into a [`Program`]. The runtime asks it for its [`Description`], and traces it once for
//! each new set of input shapes.

use std::path::{Path, PathBuf};

use lowtide_error::Result;
use lowtide_ir::{Builder, DType, NodeId, Storage, Tree};

use crate::heap_size::{HeapSize, heap_size};

/// Opens the files of a model. The runtime supplies one that guards against files changing under it.
pub trait Files {
    /// Opens the regular file at `path` for reading.
    fn open(&self, path: &Path) -> Result<Storage>;

    /// Resolves `path` through any symbolic links.
    fn real_path(&self, path: &Path) -> std::io::Result<PathBuf> {
        path.canonicalize()
    }
}

/// Choices that the file leaves to the user.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ImportOptions {
    /// The TorchScript method or SavedModel signature to run, instead of the format's default.
    pub entry: Option<String>,
    /// The names of the tensors to use as inputs, instead of those that the file declares or implies.
    pub inputs: Option<Vec<String>>,
    /// The names of the tensors to use as outputs, instead of those that the file declares or implies.
    pub outputs: Option<Vec<String>>,
}

/// A model file, parsed and ready to be traced at any input shapes. Weights stay in the file.
pub trait Program: Send + Sync {
    /// The format, inputs and outputs that the file declares.
    fn description(&self) -> &Description;

    /// Every operator that the entry point may reach, once each, sorted by name.
    fn operators(&self) -> Vec<OperatorUse>;

    /// Evaluates the program on `arguments`, adding its tensor operations to `builder`.
    ///
    /// There is one argument for each of [`Description::inputs`]; `None` stands for an optional one that was left out.
    fn trace(&self, builder: &mut Builder, arguments: &[Option<Tree<NodeId>>]) -> Result<Tree<NodeId>>;
}

/// A [`Program`] that can also measure its heap memory. Importers return this.
pub(crate) trait MeasuredProgram: Program + HeapSize {}

impl<T: Program + HeapSize> MeasuredProgram for T {}

/// What a file says about itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Description {
    /// The format's name for display, such as `TorchScript (version 3)`.
    pub format: String,
    /// The inputs, in the order of a call's arguments.
    pub inputs: Vec<Parameter>,
    /// The outputs, as far as they are known without tracing.
    pub outputs: Vec<Parameter>,
    /// The total size of the tensors in the file.
    pub stored_bytes: u64,
    /// Remarks for the user, for example that a model saved in training mode runs in evaluation mode.
    pub notes: Vec<String>,
}

/// One input or output, as far as the file declares it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Parameter {
    /// The name by which a caller passes the input, or finds the output.
    pub name: String,
    /// The declared type in the framework's notation, such as `int` or `List[Tensor]`. It is `None` for a plain tensor.
    pub annotation: Option<String>,
    /// The element type, if the file declares one.
    pub dtype: Option<DType>,
    /// The size of each axis, if the file declares the rank.
    pub shape: Option<Vec<Dimension>>,
    /// Whether a caller may leave it out.
    pub optional: bool,
    /// Whether its values decide a shape or a branch. If so, it must be traced as a constant.
    pub decides_shape: bool,
}

/// The declared size of one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    /// The axis always has this size.
    Fixed(usize),
    /// The caller chooses the size. This is the file's name for it, which may be empty.
    Free(String),
}

/// An operator that a model uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OperatorUse {
    /// The framework's name for the operator, such as `aten::conv2d`.
    pub name: String,
    /// Whether lowtide can lower it.
    pub supported: bool,
    /// The layer or node where it first appears.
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
