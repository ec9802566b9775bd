//! lowtide's intermediate representation: static graphs over a small closed set of operators.
//!
//! Importers add nodes through a [`Builder`], which infers their types and folds constants. [`evaluate`] defines what
//! each operator means.

#![forbid(unsafe_code)]

mod array;
mod budget;
mod builder;
mod constant;
pub mod evaluate;
mod graph;
mod layout;
mod op;
mod pixels;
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
pub use constant::{Constant, Stream, fingerprint};
pub use graph::{Graph, Node, NodeId};
pub use half::{bf16, f16};
pub use layout::{Layout, coalesce, inverse_permutation};
pub use op::{Attention, BinaryOp, Op, PoolKind, Real, ReduceOp, Span, Summation, UnaryOp, Window, WindowAxis};
pub use pixels::Pixels;
pub use storage::{ByteSource, Checksum, Decoder, Storage};
pub use tree::Tree;
pub use types::{DType, MAX_ELEMENTS, MAX_RANK, Scalar, ShapeText, TensorType, broadcast_shapes, resolve_axis};
