//! Lowers PyTorch's ATen operators to the IR, for both TorchScript and torch.export.
//!
//! To add an operator, add an entry to its family's table in [`ops`]. CONTRIBUTING.md has a worked example.
//!
//! Read the files in this order:
//!
//! 1. [`refusal`], [`dtype`] and [`number`] hold the shared errors, the element types, and Python's arithmetic.
//! 2. [`tensors`] models PyTorch's mutable, aliasing tensors on top of the immutable graph.
//! 3. [`signature`] binds a call's arguments to names, and [`call`] and [`formula`] let a lowering read them.
//! 4. [`entry`] defines a row of the operator tables, and [`ops`] holds the tables.
//! 5. [`catalogue`] finds an operator by name and runs it.

mod call;
mod catalogue;
mod dtype;
mod entry;
mod formula;
pub(crate) mod number;
mod ops;
mod refusal;
mod signature;
mod tensors;

pub(crate) use call::{describe, known_number};
pub use catalogue::supported_operators;
pub(crate) use catalogue::{Binding, CATALOGUE_BYTES, Catalogue};
pub(crate) use dtype::dtype_from_code;
pub(crate) use refusal::{EXPORT_UNQUANTISED, keeps_state, missing_operator, reject_renaming, uses_autocast};
pub(crate) use tensors::{StoredTensor, Tensor, Tensors, Value};
