//! Builds graphs, checking operands, inferring types and folding constants as each node is added.
//!
//! This module appends nodes and merges identical ones (common subexpression elimination). Its children provide a
//! method for each operator. They also express common layers in terms of those operators, so that every importer
//! produces the same graph for the same layer. Operands that do not fit give an `Input` error that says what was
//! expected.
//!
//! Methods for operators that compute only in f32 also accept f16 and bf16. They widen the operands, and round the
//! result back.

mod checks;
mod convolution;
mod einsum;
mod elementwise;
mod image;
mod layers;
mod movement;
mod normalization;
mod pooling;
mod rebuild;
mod recurrent;
mod resize;

use std::any::TypeId;
use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use lowtide_error::{Result, ensure};
use lowtide_memory::Workspace;

pub use self::elementwise::Operand;
pub use self::image::{ChannelOrder, Image, ImageLayout};
pub use self::movement::PadMode;
pub use self::recurrent::{Activate, Activated, Cell, Recurrence, RecurrentState};
pub use self::resize::{Coordinates, Interpolation, Rounding};
use crate::array::Array;
use crate::budget::Budget;
use crate::constant::{CONSTANT_BYTES, Constant, FREELY_FOLDED_BYTES, MAX_FOLDED_BYTES};
use crate::fingerprint::fingerprint;
use crate::graph::{Graph, Node, NodeId};
use crate::op::Op;
use crate::types::{DType, Scalar, TensorType};

/// The largest number of nodes that a graph may have.
pub const MAX_NODES: usize = 1 << 19;

/// A formula with at most this many elements is evaluated at once, so that shape arithmetic can read it cheaply.
const MAX_TABULATED_ELEMENTS: usize = 1 << 16;

/// An estimate of one node's memory, including its entry in `by_fingerprint` and the allocator's overhead for its
/// operand list and its shape.
const NODE_BYTES: usize = size_of::<Node>() + 128;

/// Creates a [`Graph`], one node at a time.
#[derive(Default)]
pub struct Builder {
    graph: Graph,
    origin: Arc<str>,
    /// Every node by its fingerprint, so that a computation that the source repeats is added only once.
    by_fingerprint: HashMap<u128, NodeId>,
    budget: Budget,
    /// The total size of the constants that the importer supplied, not counting those computed from them.
    given_bytes: usize,
    /// The nodes that depend on no input, but were not folded because their value would be too large.
    too_large: HashSet<NodeId>,
}

impl Builder {
    /// Creates a builder whose memory is not counted against any runtime's limit.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates a builder that reserves its memory in `workspace` before allocating it.
    pub fn within(workspace: &Workspace) -> Self {
        Self { budget: Budget::within(workspace), ..Self::default() }
    }

    /// Returns the graph, with `outputs` as its results.
    pub fn finish(mut self, outputs: Vec<NodeId>) -> Graph {
        self.graph.memory = Arc::new(self.budget.take_reservation());
        self.graph.outputs = outputs;
        self.graph
    }

    /// Returns the builder's budget. Importers also charge it for the work that they do between adding nodes.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Sets the name of the source model's layer that the following nodes come from.
    pub fn set_origin(&mut self, origin: impl Into<Arc<str>>) {
        self.origin = origin.into();
    }

    /// Returns a node that has been added.
    pub fn node(&self, id: NodeId) -> &Node {
        &self.graph[id]
    }

    /// See [`Graph::behind_views`].
    pub fn behind_views(&self, id: NodeId) -> &Node {
        self.graph.behind_views(id)
    }

    /// Returns a node's shape and element type.
    pub fn ty(&self, id: NodeId) -> &TensorType {
        &self.graph[id].ty
    }

    /// Returns a node's shape.
    pub fn shape(&self, id: NodeId) -> &[usize] {
        &self.ty(id).shape
    }

    /// Returns a node's number of axes.
    pub fn rank(&self, id: NodeId) -> usize {
        self.ty(id).rank()
    }

    /// Returns a node's element type.
    pub fn dtype(&self, id: NodeId) -> DType {
        self.ty(id).dtype
    }

    /// Computes a node's elements, or returns `None` if they depend on an input. It does the work immediately, so it is
    /// meant for small values such as shapes and conditions.
    pub fn value(&self, id: NodeId) -> Result<Option<Array>> {
        ensure!(
            !self.too_large.contains(&id),
            Unsupported,
            "a shape, branch or index comes from a constant that passes the limit on folding, {} MiB",
            self.max_folded_bytes() >> 20
        );
        let Some(constant) = &self.graph[id].constant else { return Ok(None) };
        let (cost, ty) = (constant.cost(), constant.ty());
        // Callers usually convert the elements to a list, so room for 16 bytes each is charged too.
        let bytes = cost.bytes.saturating_add(16 * ty.elements());
        let lease = self.budget.spend(cost.work.saturating_add(ty.elements())).and_then(|()| self.budget.lease(bytes));
        let _lease = lease.map_err(|error| error.at(format_args!("a constant of type {ty}")))?;
        constant.read().map(Some)
    }

    /// Adds the graph's next input.
    pub fn input(&mut self, ty: TensorType) -> NodeId {
        let id = self.append(Op::Input(self.graph.inputs.len()), Vec::new(), ty, None);
        self.graph.inputs.push(id);
        id
    }

    /// Adds a constant, or returns the existing node that has the same fingerprint.
    pub fn constant(&mut self, constant: Constant) -> NodeId {
        let key = constant.fingerprint();
        if let Some(&id) = self.by_fingerprint.get(&key) {
            return id;
        }
        self.given_bytes = self.given_bytes.saturating_add(constant.ty().bytes());
        let id = self.append(Op::Constant, Vec::new(), constant.ty().clone(), Some(constant));
        self.by_fingerprint.insert(key, id);
        id
    }

    /// Adds a constant whose elements are already in memory.
    pub fn literal(&mut self, array: Array) -> NodeId {
        let (bytes, nodes_before) = (array.ty().bytes(), self.graph.nodes.len());
        let id = self.constant(Constant::literal(array));
        let is_new = self.graph.nodes.len() > nodes_before;
        self.budget.record(32 + bytes / 16, if is_new { CONSTANT_BYTES + bytes } else { 0 });
        id
    }

    /// Adds a constant of rank 0.
    pub fn scalar(&mut self, dtype: DType, value: impl Into<Scalar>) -> NodeId {
        self.literal(Array::scalar(dtype, value))
    }

    /// Adds a tensor whose elements are all `value`. It is a broadcast scalar, so it takes no memory.
    pub fn full(&mut self, dtype: DType, shape: &[usize], value: impl Into<Scalar>) -> Result<NodeId> {
        let scalar = self.scalar(dtype, value);
        self.broadcast(scalar, shape)
    }

    /// Adds a constant whose row-major element `i` is `element(i)`. It serves for ranges, masks and index tables.
    pub fn tabulate(&mut self, dtype: DType, shape: &[usize], element: impl FnMut(usize) -> Scalar) -> Result<NodeId> {
        let ty = TensorType::new(dtype, shape)?;
        let affordable = self.budget.spend(2 * ty.elements()).and_then(|()| self.budget.lease(ty.bytes()).map(drop));
        affordable.map_err(|error| error.at(format_args!("a table of type {ty}")))?;
        Ok(self.literal(Array::from_fn(ty, element)))
    }

    /// Works like [`Builder::tabulate`] for a table that may be as large as a weight, such as a range or an identity
    /// matrix. A large one is not stored while the model is planned, and is later computed piece by piece.
    ///
    /// `captured` must hold every value that `element` captures, since it identifies the table.
    pub fn formula<F>(&mut self, dtype: DType, shape: &[usize], captured: impl Hash, element: F) -> Result<NodeId>
    where
        F: Fn(usize) -> Scalar + Send + Sync + 'static,
    {
        let ty = TensorType::new(dtype, shape)?;
        if ty.elements() <= MAX_TABULATED_ELEMENTS {
            return self.tabulate(dtype, shape, element);
        }
        self.budget.charge(32, CONSTANT_BYTES + size_of::<F>())?;
        let id = fingerprint(&(TypeId::of::<F>(), captured, &ty));
        Ok(self.constant(Constant::formula(ty, id, Arc::new(element))))
    }

    /// Adds a copy of another graph's node. `operands` must have the same types as the node's original operands.
    pub fn copy_node(&mut self, node: &Node, operands: &[NodeId]) -> Result<NodeId> {
        self.origin = node.origin.clone();
        match (&node.op, &node.constant) {
            (Op::Input(_), _) => Ok(self.input(node.ty.clone())),
            (Op::Constant, Some(constant)) => Ok(self.constant(constant.clone())),
            (Op::Permute(axes), _) => self.permute(operands[0], axes),
            (Op::Reshape, _) => self.reshape(operands[0], &node.ty.shape),
            _ => self.push(node.op.clone(), operands, node.ty.dtype, node.ty.shape.clone()),
        }
    }

    /// Adds a node whose operands the caller has checked. It reuses an identical node, and folds the result if all
    /// operands are constant.
    fn push(&mut self, op: Op, operands: &[NodeId], dtype: DType, shape: Vec<usize>) -> Result<NodeId> {
        self.budget.spend(32 + 2 * operands.len())?;
        let ty = TensorType::new(dtype, shape)?;
        if ty.elements() == 0 {
            return Ok(self.literal(Array::zeros(ty)));
        }
        let key = fingerprint(&(operands, &op, &ty));
        if let Some(&id) = self.by_fingerprint.get(&key) {
            return Ok(id);
        }
        ensure!(
            self.graph.nodes.len() < MAX_NODES,
            Unsupported,
            "the graph has more than the limit of {MAX_NODES} operations"
        );
        self.budget.hold(steps_bytes(&op, operands.len(), &ty))?;
        let max_bytes = self.max_folded_bytes();
        let constants: Option<Vec<_>> = operands.iter().map(|&id| self.graph[id].constant.clone()).collect();
        let constant = constants
            .map(|constants| Constant::apply(&op, constants, &ty, max_bytes, &self.budget))
            .transpose()?
            .flatten();
        let lacks_value = |id: &NodeId| self.graph[*id].constant.is_none();
        let is_too_large = constant.is_none()
            && operands.iter().all(|id| !lacks_value(id) || self.too_large.contains(id))
            && (ty.bytes() > max_bytes || operands.iter().any(lacks_value));
        let id = self.append(op, operands.to_vec(), ty, constant);
        self.too_large.extend(is_too_large.then_some(id));
        self.by_fingerprint.insert(key, id);
        Ok(id)
    }

    /// Returns the size of the largest constant that may be folded. It grows by eight times the size of the supplied
    /// constants, because 4-bit weights expand that much as f32. A larger result is computed by the plan, where its
    /// memory is counted.
    fn max_folded_bytes(&self) -> usize {
        self.given_bytes.saturating_mul(8).saturating_add(FREELY_FOLDED_BYTES).min(MAX_FOLDED_BYTES)
    }

    fn append(&mut self, op: Op, operands: Vec<NodeId>, ty: TensorType, constant: Option<Constant>) -> NodeId {
        self.budget.record(32, NODE_BYTES + 8 * ty.rank());
        self.graph.nodes.push(Node { op, operands, ty, constant, origin: self.origin.clone() });
        NodeId(self.graph.nodes.len() as u32 - 1)
    }

    fn check_axis(&self, x: NodeId, axis: usize) -> Result<usize> {
        ensure!(axis < self.rank(x), Input, "axis {axis} does not exist in a tensor of type {}", self.ty(x));
        Ok(self.shape(x)[axis])
    }

    /// Returns the element type that all of `operands` share, or an error that names `what`.
    fn common_dtype(&self, what: impl std::fmt::Display, operands: &[NodeId]) -> Result<DType> {
        let dtype = self.dtype(operands[0]);
        for &operand in operands {
            let other = self.dtype(operand);
            ensure!(other == dtype, Input, "{what} needs one element type, but was given {dtype} and {other}");
        }
        Ok(dtype)
    }

    /// Casts the operands to f32, calls `build` on them, and casts its result back to their element type.
    fn in_f32<const N: usize>(
        &mut self,
        what: &str,
        mut operands: [NodeId; N],
        build: impl FnOnce(&mut Self, [NodeId; N]) -> Result<NodeId>,
    ) -> Result<NodeId> {
        let dtype = self.common_dtype(what, &operands)?;
        ensure!(
            matches!(dtype, DType::F32 | DType::F16 | DType::BF16),
            Unsupported,
            "{what} runs on f32, f16 and bf16, but was given {dtype}. Convert the model and its inputs to f32"
        );
        for operand in &mut operands {
            *operand = self.cast(*operand, DType::F32)?;
        }
        let result = build(self, operands)?;
        self.cast(result, dtype)
    }
}

/// Estimates the memory of the plan's steps for an operator that is lowered to many of them.
fn steps_bytes(op: &Op, operands: usize, ty: &TensorType) -> usize {
    match op {
        Op::Concat { .. } => 256 * operands,
        // Each phase of the stride becomes a step with a filter of its own.
        Op::ConvTranspose { window, .. } => {
            (window[0].stride.min(ty.shape[2]) * window[1].stride.min(ty.shape[3])).saturating_mul(4096)
        }
        _ => 0,
    }
}
