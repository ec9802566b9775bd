//! One TensorFlow node, as its lowering sees it.
//!
//! [`Call`] holds the builder, and reads inputs by position. Attributes are read from its `node`. The methods that
//! return numbers compute an input's elements while tracing, so the operator's table entry must list that input with
//! `static_inputs`.

use std::collections::HashMap;

use lowtide_error::{Result, bail, ensure, error};
use lowtide_ir::{Array, BinaryOp, Builder, DType, NodeId, Scalar, resolve_axis};

use super::Operator;
use crate::tensorflow::proto::{DataType, NodeDef};
use crate::tensorflow::value::Value;

/// Each result of `SpaceToBatchND` in this trace, and what it was made from.
pub(in crate::tensorflow) type Tiled = HashMap<NodeId, Tiling>;

/// The operands of one `SpaceToBatchND`.
#[derive(Clone)]
pub(in crate::tensorflow) struct Tiling {
    pub source: NodeId,
    pub block: Vec<usize>,
    pub padding: Vec<[usize; 2]>,
}

pub(in crate::tensorflow) struct Call<'a> {
    pub builder: &'a mut Builder,
    pub node: &'a NodeDef,
    pub operator: &'a Operator,
    pub inputs: &'a [Value],
    /// Inside an undecided branch, this is a boolean scalar that is true when the node runs.
    pub condition: Option<NodeId>,
    pub tiled: &'a mut Tiled,
    /// Extra work to charge to the budget. A lowering adds to it if its time grows with its operands.
    pub work: usize,
}

impl<'a> Call<'a> {
    pub fn value(&self, index: usize) -> Result<&'a Value> {
        self.inputs.get(index).ok_or_else(|| error!(Model, "input {index} is missing. The file is damaged"))
    }

    pub fn input(&self, index: usize) -> Result<NodeId> {
        self.value(index)?.tensor()
    }

    /// The first `N` inputs.
    pub fn first<const N: usize>(&self) -> Result<[NodeId; N]> {
        let mut ids = [self.input(0)?; N];
        for (index, id) in ids.iter_mut().enumerate() {
            *id = self.input(index)?;
        }
        Ok(ids)
    }

    /// All inputs, of which there is at least one.
    pub fn all(&self) -> Result<Vec<NodeId>> {
        (0..self.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    pub fn shape(&self, id: NodeId) -> Vec<usize> {
        self.builder.shape(id).to_vec()
    }

    /// The elements of an input that the operator's table entry lists among its `static_inputs`.
    pub fn known(&self, index: usize) -> Result<Array> {
        let value = self.value(index)?;
        debug_assert!(
            self.operator.is_static_input(index, self.inputs.len()),
            "{} does not list {index}",
            self.operator.name
        );
        value.known(self.builder)
    }

    pub fn ints(&self, index: usize) -> Result<Vec<i64>> {
        let known = self.known(index)?;
        ensure!(known.dtype().is_integer(), Model, "input {index} must hold integers, not {}", known.dtype());
        Ok(known.to_i64s())
    }

    pub fn number(&self, index: usize) -> Result<Scalar> {
        let known = self.known(index)?;
        ensure!(known.ty().elements() == 1, Input, "input {index} must be one number, not {}", known.ty());
        Ok(known.get(0))
    }

    pub fn int(&self, index: usize) -> Result<i64> {
        self.number(index).map(Scalar::to_i64)
    }

    pub fn size(&self, index: usize) -> Result<usize> {
        to_size(self.int(index)?)
    }

    pub fn sizes(&self, index: usize) -> Result<Vec<usize>> {
        self.ints(index)?.into_iter().map(to_size).collect()
    }

    /// Reads an `[n, 2]` matrix of amounts before and after each axis, such as a padding.
    pub fn size_pairs(&self, index: usize) -> Result<Vec<[usize; 2]>> {
        match self.sizes(index)?.as_chunks() {
            (pairs, []) => Ok(pairs.to_vec()),
            _ => bail!(Input, "input {index} must have two columns"),
        }
    }

    /// Reads an input that names one axis of `x`.
    pub fn axis(&self, index: usize, x: NodeId) -> Result<usize> {
        resolve_axis(self.int(index)?, self.builder.rank(x))
    }

    pub fn axes(&self, index: usize, x: NodeId) -> Result<Vec<usize>> {
        self.ints(index)?.into_iter().map(|axis| resolve_axis(axis, self.builder.rank(x))).collect()
    }

    pub fn dtype_or(&self, attribute: &str, default: DataType) -> Result<DType> {
        self.node.data_type_or(attribute, default)?.dtype()
    }

    /// Like [`Builder::check`], but the check passes in a branch that is not taken.
    pub fn check(&mut self, holds: NodeId, message: &str) -> Result<()> {
        // On booleans, `a <= b` means that `a` implies `b`.
        let holds = self.condition.map_or(Ok(holds), |runs| self.builder.binary(BinaryOp::LessEqual, runs, holds))?;
        self.builder.check(holds, message)
    }

    /// A constant with the element type of `x`.
    pub fn number_like(&mut self, x: NodeId, value: f64) -> NodeId {
        self.builder.scalar(self.builder.dtype(x), value)
    }

    /// The numbers `0..size` along `axis`, in a tensor whose other axes have size 1.
    pub fn positions(&mut self, size: usize, axis: usize, rank: usize) -> Result<NodeId> {
        let shape: Vec<usize> = (0..rank).map(|other| if other == axis { size } else { 1 }).collect();
        self.tabulate(DType::I64, &shape, |position| Scalar::Int(position as i64))
    }

    pub fn tabulate(&mut self, dtype: DType, shape: &[usize], element: impl FnMut(usize) -> Scalar) -> Result<NodeId> {
        self.builder.tabulate(dtype, shape, element)
    }

    /// Whether `data_format` puts the channels straight after the batch.
    pub fn is_channels_first(&self) -> Result<bool> {
        match self.node.text_or("data_format", "NHWC")? {
            "NHWC" | "NDHWC" | "CHANNELS_LAST" => Ok(false),
            "NCHW" | "NCDHW" | "CHANNELS_FIRST" => Ok(true),
            other => bail!(Unsupported, "data format {other} is not supported"),
        }
    }

    /// Runs `build` on `x` as `[N, C, ..]`, and gives its result in the node's data format.
    pub fn with_channels_first(
        &mut self,
        x: NodeId,
        build: impl FnOnce(&mut Self, NodeId) -> Result<NodeId>,
    ) -> Result<NodeId> {
        let rank = self.builder.rank(x);
        ensure!(rank >= 3, Input, "it expects a batch of images, but was given {}", self.builder.ty(x));
        if self.is_channels_first()? {
            return build(self, x);
        }
        let x = self.move_axis(x, rank - 1, 1)?;
        let result = build(self, x)?;
        self.move_axis(result, 1, rank - 1)
    }

    pub fn move_axis(&mut self, x: NodeId, from: usize, to: usize) -> Result<NodeId> {
        let mut order: Vec<usize> = (0..self.builder.rank(x)).filter(|&axis| axis != from).collect();
        order.insert(to.min(order.len()), from);
        self.builder.permute(x, &order)
    }
}

/// Converts to a size. It refuses negative numbers, and those large enough to overflow a sum of sizes.
pub(super) fn to_size(value: i64) -> Result<usize> {
    let size = usize::try_from(value).ok().filter(|&size| size <= lowtide_ir::MAX_ELEMENTS);
    size.ok_or_else(|| error!(Input, "{value} is not a valid size"))
}

pub(super) fn tensors(ids: impl IntoIterator<Item = NodeId>) -> Vec<Value> {
    ids.into_iter().map(Value::Tensor).collect()
}
