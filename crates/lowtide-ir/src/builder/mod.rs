//! Builds graphs: checks operands, infers types, and folds constants as it goes.
//!
//! This module adds nodes. Its children give a method for each operator, and spell common layers in those operators so
//! that every importer gets the same graph. Operands that do not fit give an `Input` error that says what was expected.
//!
//! Operators that are f32 only also take f16 and bf16 here: those are widened, and the result is rounded back.

mod checks;
mod convolution;
mod einsum;
mod elementwise;
mod image;
mod layers;
mod movement;
mod normalization;
mod pooling;
mod recurrent;
mod resize;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub use elementwise::Operand;
pub use image::{ChannelOrder, Image, ImageLayout};
use lowtide_error::{Result, ensure};
use lowtide_memory::Workspace;
pub use movement::PadMode;
pub use recurrent::{Activate, Activated, Cell, Recurrence, RecurrentState};
pub use resize::{Coordinates, Interpolation, Rounding};

use crate::constant::FREELY_FOLDED_BYTES;
use crate::constant::{CONSTANT_BYTES, MAX_FOLDED_BYTES};
use crate::{Array, Budget, Constant, DType, Graph, Node, NodeId, Op, Scalar, TensorType, fingerprint};

/// The most nodes in a graph.
pub const MAX_NODES: usize = 1 << 19;

/// A node, with its entry in `seen` and the allocator's share of its two lists.
const NODE_BYTES: usize = size_of::<Node>() + 128;

#[derive(Default)]
pub struct Builder {
    graph: Graph,
    origin: Arc<str>,
    /// Nodes by fingerprint, so that a computation that the source repeats is done once.
    seen: HashMap<u128, NodeId>,
    budget: Budget,
    /// Of the constants that were given, as opposed to computed.
    given_bytes: usize,
    /// Nodes that depend on no input, and have no value only because one would be too large.
    too_large: HashSet<NodeId>,
}

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    /// A builder whose memory is reserved in `workspace` before it is taken.
    pub fn within(workspace: &Workspace) -> Self {
        Self { budget: Budget::within(workspace), ..Self::default() }
    }

    pub fn finish(mut self, outputs: Vec<NodeId>) -> Graph {
        self.graph.memory = Arc::new(self.budget.take_reservation());
        self.graph.outputs = outputs;
        self.graph
    }

    /// Importers draw on it too, for what they do between requests for nodes.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Names the source layer that the following nodes come from.
    pub fn set_origin(&mut self, origin: impl Into<Arc<str>>) {
        self.origin = origin.into();
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.graph[id]
    }

    /// As [`Graph::behind_views`].
    pub fn behind_views(&self, id: NodeId) -> &Node {
        self.graph.behind_views(id)
    }

    pub fn ty(&self, id: NodeId) -> &TensorType {
        &self.graph[id].ty
    }

    pub fn shape(&self, id: NodeId) -> &[usize] {
        &self.ty(id).shape
    }

    pub fn rank(&self, id: NodeId) -> usize {
        self.ty(id).rank()
    }

    pub fn dtype(&self, id: NodeId) -> DType {
        self.ty(id).dtype
    }

    /// The node's elements, if they depend on no input. This computes them, so use it for shapes and conditions.
    pub fn value(&self, id: NodeId) -> Result<Option<Array>> {
        ensure!(
            !self.too_large.contains(&id),
            Unsupported,
            "a shape, branch or index comes from a constant that passes the limit on folding, {} MiB",
            self.max_folded_bytes() >> 20
        );
        let Some(constant) = &self.graph[id].constant else { return Ok(None) };
        let (cost, ty) = (constant.cost(), constant.ty());
        // Callers make lists of what they read.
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

    pub fn constant(&mut self, constant: Constant) -> NodeId {
        let key = constant.fingerprint();
        if let Some(&id) = self.seen.get(&key) {
            return id;
        }
        self.given_bytes = self.given_bytes.saturating_add(constant.ty().bytes());
        let id = self.append(Op::Constant, Vec::new(), constant.ty().clone(), Some(constant));
        self.seen.insert(key, id);
        id
    }

    pub fn literal(&mut self, array: Array) -> NodeId {
        let (bytes, nodes_before) = (array.ty().bytes(), self.graph.nodes.len());
        let id = self.constant(Constant::literal(array));
        let is_new = self.graph.nodes.len() > nodes_before;
        self.budget.record(32 + bytes / 16, if is_new { CONSTANT_BYTES + bytes } else { 0 });
        id
    }

    pub fn scalar(&mut self, dtype: DType, value: impl Into<Scalar>) -> NodeId {
        self.literal(Array::scalar(dtype, value))
    }

    /// A tensor whose elements are all `value`. It takes no memory.
    pub fn full(&mut self, dtype: DType, shape: &[usize], value: impl Into<Scalar>) -> Result<NodeId> {
        let scalar = self.scalar(dtype, value);
        self.broadcast(scalar, shape)
    }

    /// A constant whose row-major element `i` is `element(i)`: ranges, masks and index tables.
    pub fn tabulate(&mut self, dtype: DType, shape: &[usize], element: impl FnMut(usize) -> Scalar) -> Result<NodeId> {
        let ty = TensorType::new(dtype, shape)?;
        let affordable = self.budget.spend(2 * ty.elements()).and_then(|()| self.budget.lease(ty.bytes()).map(drop));
        affordable.map_err(|error| error.at(format_args!("a table of type {ty}")))?;
        Ok(self.literal(Array::from_fn(ty, element)))
    }

    /// Adds a copy of another graph's node, on operands of the types that its own had.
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

    /// Adds a node whose operands the caller has checked.
    fn push(&mut self, op: Op, operands: &[NodeId], dtype: DType, shape: Vec<usize>) -> Result<NodeId> {
        self.budget.spend(32 + 2 * operands.len())?;
        let ty = TensorType::new(dtype, shape)?;
        if ty.elements() == 0 {
            return Ok(self.literal(Array::zeros(ty)));
        }
        let key = fingerprint(&(operands, &op, &ty));
        if let Some(&id) = self.seen.get(&key) {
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
        self.seen.insert(key, id);
        Ok(id)
    }

    /// Eight times the graph's constants, since 4-bit weights become f32. A larger result is left to the plan, where its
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

    /// The element type that all of `operands` share.
    fn common_dtype(&self, what: impl std::fmt::Display, operands: &[NodeId]) -> Result<DType> {
        let dtype = self.dtype(operands[0]);
        for &operand in operands {
            let other = self.dtype(operand);
            ensure!(other == dtype, Input, "{what} needs one element type, but was given {dtype} and {other}");
        }
        Ok(dtype)
    }

    /// Runs `build` on the operands as f32, and gives its result in their element type.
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

/// For the operators that become many steps of a plan, the memory of those steps.
fn steps_bytes(op: &Op, operands: usize, ty: &TensorType) -> usize {
    match op {
        Op::Concat { .. } => 256 * operands,
        // Each phase of the stride has a step and a filter.
        Op::ConvTranspose { window, .. } => {
            (window[0].stride.min(ty.shape[2]) * window[1].stride.min(ty.shape[3])).saturating_mul(4096)
        }
        _ => 0,
    }
}
