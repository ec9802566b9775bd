//! Builds graphs: checks operands, infers types, and folds constants as it goes.
//!
//! This module adds nodes. Its children give a method for each operator, and spell common layers in those operators so
//! that every importer gets the same graph. Operands that do not fit give an `Input` error that says what was expected.
//!
//! Operators that are f32 only also take f16 and bf16 here: those are widened, and the result is rounded back.

mod convolution;
mod einsum;
mod elementwise;
mod image;
mod layers;
mod movement;
mod pooling;
mod recurrent;
mod resize;

use std::collections::HashMap;
use std::sync::Arc;

pub use elementwise::Operand;
pub use image::{ChannelOrder, Image, ImageLayout};
pub use movement::PadMode;
pub use recurrent::{Activate, Activated, Cell, Recurrence, RecurrentState};
pub use resize::{Coordinates, Interpolation, Rounding};

use crate::{Array, Constant, DType, Graph, Node, NodeId, Op, Result, Scalar, TensorType, ensure, fingerprint};

/// The most nodes in a graph.
pub const MAX_NODES: usize = 1 << 19;

// These bound the time and memory that a hostile file can make one trace take.
/// Requests for nodes, those that give an existing node included.
const MAX_REQUESTS: usize = 4 * MAX_NODES;
const MAX_TABLE_BYTES: usize = 128 << 20;
/// Elements and products computed to decide shapes and branches.
const MAX_EVALUATION_WORK: usize = 1 << 26;

#[derive(Default)]
pub struct Builder {
    graph: Graph,
    origin: Arc<str>,
    /// Nodes by fingerprint, so that a computation that the source repeats is done once.
    seen: HashMap<u128, NodeId>,
    requests: usize,
    table_bytes: usize,
    evaluation_work: std::cell::Cell<usize>,
}

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn finish(mut self, outputs: Vec<NodeId>) -> Graph {
        self.graph.outputs = outputs;
        self.graph
    }

    /// Names the source layer that the following nodes come from.
    pub fn set_origin(&mut self, origin: impl Into<Arc<str>>) {
        self.origin = origin.into();
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.graph[id]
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
        let Some(constant) = &self.graph[id].constant else { return Ok(None) };
        self.evaluation_work.update(|work| work.saturating_add(constant.work()));
        ensure!(
            self.evaluation_work.get() <= MAX_EVALUATION_WORK,
            Unsupported,
            "deciding the model's shapes takes more than {MAX_EVALUATION_WORK} operations on constants"
        );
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
        let id = self.append(Op::Constant, Vec::new(), constant.ty().clone(), Some(constant));
        self.seen.insert(key, id);
        id
    }

    pub fn literal(&mut self, array: Array) -> NodeId {
        self.constant(Constant::literal(array))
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
        self.table_bytes = self.table_bytes.saturating_add(ty.bytes());
        ensure!(
            self.table_bytes <= MAX_TABLE_BYTES,
            Unsupported,
            "with one of {ty}, ranges and index tables pass 128 MiB"
        );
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
        self.requests += 1;
        ensure!(self.requests <= MAX_REQUESTS, Unsupported, "the model runs more than {MAX_REQUESTS} operations");
        let ty = TensorType::new(dtype, shape)?;
        if ty.elements() == 0 {
            return Ok(self.literal(Array::zeros(ty)));
        }
        let key = fingerprint(&(operands, &op, &ty));
        if let Some(&id) = self.seen.get(&key) {
            return Ok(id);
        }
        ensure!(self.graph.nodes.len() < MAX_NODES, Unsupported, "the graph has more than {MAX_NODES} operations");
        let constants: Option<Vec<_>> = operands.iter().map(|&id| self.graph[id].constant.clone()).collect();
        let constant = constants.map(|constants| Constant::apply(&op, constants, &ty)).transpose()?.flatten();
        let id = self.append(op, operands.to_vec(), ty, constant);
        self.seen.insert(key, id);
        Ok(id)
    }

    fn append(&mut self, op: Op, operands: Vec<NodeId>, ty: TensorType, constant: Option<Constant>) -> NodeId {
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
