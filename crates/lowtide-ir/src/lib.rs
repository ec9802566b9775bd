//! lowtide's intermediate representation (IR): static graphs over a small, closed set of operators.
//!
//! Importers add nodes through a [`Builder`], which checks operands, infers types and folds constants. The compiler
//! turns the resulting [`Graph`] into a plan. [`evaluate`] computes a graph directly, and so defines what each operator
//! means.
//!
//! Each module depends only on those before it in this list, which is also a good order to read them in:
//!
//! 1. `types`, `op`, `layout` and `array` define element types, operators, strided layouts and in-memory tensors.
//! 2. `tree` describes how a model nests its arguments and results, and `pixels` how a video frame arranges its bytes.
//! 3. `reference` implements every operator on arrays.
//! 4. `fingerprint`, `storage` and `stored` identify and read the bytes of a model file.
//! 5. `budget` limits the time and memory that a model file can make lowtide spend.
//! 6. `constant` represents weights as recipes over those bytes.
//! 7. `graph` holds the nodes, and `builder` creates them.
//! 8. `evaluate` runs a graph, and `display` prints one.

#![forbid(unsafe_code)]

mod array;
mod budget;
mod builder;
mod constant;
mod display;
pub mod evaluate;
mod fingerprint;
mod graph;
mod layout;
mod op;
mod pixels;
mod reference;
mod storage;
mod stored;
mod tree;
mod types;

pub use array::{Array, Element, widen};
pub use budget::{Budget, Lease, Spent};
pub use builder::{Activate, Activated, Cell, Recurrence, RecurrentState};
pub use builder::{
    Builder, ChannelOrder, Coordinates, Image, ImageLayout, Interpolation, MAX_NODES, Operand, PadMode, Rounding,
};
pub use constant::{Constant, Stream};
pub use display::WindowText;
pub use fingerprint::fingerprint;
pub use graph::{Graph, Node, NodeId};
pub use half::{bf16, f16};
pub use layout::{Layout, coalesce, inverse_permutation};
pub use op::{Attention, BinaryOp, Op, PoolKind, Real, ReduceOp, Span, Summation, UnaryOp, Window, WindowAxis};
pub use pixels::Pixels;
pub use storage::{ByteSource, Checksum, Decoder, Storage};
pub use tree::Tree;
pub use types::{DType, MAX_ELEMENTS, MAX_RANK, Scalar, ShapeText, TensorType, broadcast_shapes, resolve_axis};
