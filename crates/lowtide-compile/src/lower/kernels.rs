//! Lowers pooling, and the operators that work along an axis: reductions, running sums, gathers, resampling, softmax
//! and normalisation.
//!
//! Their kernels see a tensor as `[outer, middle, inner]`, where the middle is the axis that they work along. The split
//! follows the order in which the input is stored, so it usually needs no copy.

use lowtide_error::{Result, bail};
use lowtide_ir::{DType, Layout, NodeId, Op, PoolKind, ReduceOp, Window, coalesce};

use super::{Lowering, is_innermost};
use crate::fuse::{CHANNELS_LAST, Chain, pull_back, push_forward};
use crate::kernel::{CumSum, Gather, Kernel, Operand, Pool, Reduce, Resample, RowOp, Rows};

/// An order of axes, divided into those outside the axes that a kernel works along, those axes themselves (`middle`),
/// and those inside them.
struct Split {
    order: Vec<usize>,
    middle: std::ops::Range<usize>,
}

impl Split {
    /// Adapts `order` so that `axes` are adjacent, by gathering them at the innermost of them whose size is above 1.
    fn around(order: &[usize], axes: &[usize], shape: &[usize]) -> Self {
        let last =
            order.iter().rposition(|axis| axes.contains(axis) && shape[*axis] > 1).map_or(order.len(), |at| at + 1);
        let part = |range: &[usize], inside: bool| {
            range.iter().copied().filter(|axis| axes.contains(axis) == inside).collect()
        };
        let parts: [Vec<usize>; 3] = [part(&order[..last], false), part(order, true), part(&order[last..], false)];
        Self { middle: parts[0].len()..parts[0].len() + axes.len(), order: parts.concat() }
    }

    /// Adapts `order` so that `axis` is innermost.
    fn rows(order: &[usize], axis: usize) -> Self {
        let order: Vec<usize> = order.iter().copied().filter(|&other| other != axis).chain([axis]).collect();
        Self { middle: order.len() - 1..order.len(), order }
    }

    fn sizes(&self, shape: &[usize]) -> [usize; 3] {
        let parts = [0..self.middle.start, self.middle.clone(), self.middle.end..self.order.len()];
        parts.map(|part| self.order[part].iter().map(|&axis| shape[axis]).product())
    }

    /// Views an operand that has no gaps in this order as `[outer, middle, inner]`.
    fn flatten(&self, operand: &Operand) -> Result<Operand> {
        operand.permuted(&self.order).reshaped(&self.sizes(&operand.layout.shape))
    }
}

impl Lowering<'_> {
    /// Returns `id`'s value with no gaps and in the order of `split`, copying it if necessary.
    fn dense(&mut self, id: NodeId, split: &Split) -> Result<Operand> {
        self.arranged(id, &split.order, |layout| layout.permuted(&split.order).is_contiguous())
    }

    /// Returns `id`'s value as `[outer, middle, inner]` with `axes` in the middle, and the split that was used.
    fn split(&mut self, id: NodeId, axes: &[usize]) -> Result<(Operand, Split)> {
        let layout = self.value(id)?.layout;
        let split = Split::around(&layout.order(), axes, &layout.shape);
        Ok((split.flatten(&self.dense(id, &split)?)?, split))
    }

    pub(super) fn reduce(&mut self, id: NodeId, op: ReduceOp, axes: &[usize]) -> Result<Operand> {
        let (input, split) = self.split(self.graph[id].operands[0], axes)?;
        let dtype = match op {
            ReduceOp::ArgMax | ReduceOp::ArgMin => DType::I64,
            // The total of terms that are stored as f16 can easily overflow f16, so it is stored in the node's own
            // type.
            ReduceOp::Sum | ReduceOp::Product => self.graph[id].ty.dtype,
            ReduceOp::Mean | ReduceOp::Max | ReduceOp::Min => input.dtype,
        };
        let result = self.dense_result(id, &split.order, dtype);
        self.push(id, Kernel::Reduce(Reduce { op, input, output: split.flatten(&result)? }))?;
        Ok(result)
    }

    pub(super) fn cumsum(&mut self, id: NodeId, axis: usize) -> Result<Operand> {
        let (input, split) = self.split(self.graph[id].operands[0], &[axis])?;
        let result = self.dense_result(id, &split.order, input.dtype);
        self.push(id, Kernel::CumSum(CumSum { input, output: split.flatten(&result)? }))?;
        Ok(result)
    }

    pub(super) fn gather(&mut self, id: NodeId, axis: usize, from_end: bool) -> Result<Operand> {
        let operands = &self.graph[id].operands;
        let (data, split) = self.split(operands[0], &[axis])?;
        let index_rank = self.graph[operands[1]].ty.rank();
        let indices = self.arranged(operands[1], &(0..index_rank).collect::<Vec<_>>(), Layout::is_contiguous)?;
        let result_axes = |&source: &usize| match source.cmp(&axis) {
            std::cmp::Ordering::Less => source..source + 1,
            std::cmp::Ordering::Equal => axis..axis + index_rank,
            std::cmp::Ordering::Greater => source + index_rank - 1..source + index_rank,
        };
        let order: Vec<usize> = split.order.iter().flat_map(result_axes).collect();
        let (result, count) = (self.dense_result(id, &order, data.dtype), indices.layout.elements());
        let output = result.permuted(&order).reshaped(&[data.layout.shape[0], count, data.layout.shape[2]])?;
        self.push(id, Kernel::Gather(Gather { data, indices: indices.reshaped(&[count])?, from_end, output }))?;
        Ok(result)
    }

    pub(super) fn resample(&mut self, id: NodeId, axis: usize) -> Result<Operand> {
        let operands = &self.graph[id].operands;
        let source = self.value(operands[0])?.layout;
        let split = Split::around(&source.order(), &[axis], &source.shape);
        let [outer, size, inner] = split.sizes(&source.shape);
        // The outer axes keep two strides, so that a batch of frames with padded rows can be read without a copy.
        let view = |layout: &Layout| {
            let layout = layout.permuted(&split.order);
            let before = ..split.middle.start;
            let mut outside =
                Layout { shape: layout.shape[before].to_vec(), strides: layout.strides[before].to_vec(), offset: 0 };
            coalesce(&mut [&mut outside]);
            let view = layout.reshaped(&[outside.shape[0], outer / outside.shape[0], size, inner])?;
            is_innermost(&view, 3).then_some(view)
        };
        let input = self.arranged(operands[0], &split.order, |layout| view(layout).is_some())?;
        let Some(input) = view(&input.layout).map(|layout| input.with(layout)) else {
            bail!(Internal, "a copy is not dense")
        };
        let mut table = |index: usize| self.arranged(operands[index], &[0, 1], Layout::is_contiguous);
        let (indices, weights) = (table(1)?, table(2)?);
        let result = self.dense_result(id, &split.order, self.storage(id, &[&input]));
        let shape = [input.layout.shape[0], input.layout.shape[1], indices.layout.shape[0], inner];
        let output = result.permuted(&split.order).reshaped(&shape)?;
        self.push(id, Kernel::Resample(Resample { input, indices, weights, output }))?;
        Ok(result)
    }

    pub(super) fn softmax(&mut self, id: NodeId, axis: usize, log: bool) -> Result<Operand> {
        let source = self.graph[id].operands[0];
        let split = Split::rows(&self.value(source)?.layout.order(), axis);
        let input = self.dense(source, &split)?;
        let result = self.dense_result(id, &split.order, self.storage(id, &[&input]));
        self.push_rows(id, RowOp::Softmax { log }, &split, [&input, &result])?;
        Ok(result)
    }

    pub(super) fn normalize(&mut self, tail: NodeId, chain: &Chain) -> Result<Operand> {
        let (graph, head) = (self.graph, &self.graph[chain.head]);
        let Op::Normalize { axis, epsilon, centered } = head.op else { bail!(Internal, "a chain lost its head") };
        let forward = |split: &Split| push_forward(graph, &chain.views, Layout::ordered(&head.ty.shape, &split.order));
        let mut split = Split::rows(&self.value(head.operands[0])?.layout.order(), axis);
        if forward(&split).is_none() {
            split = Split::rows(&(0..head.ty.rank()).collect::<Vec<_>>(), axis);
        }
        let Some(layout) = forward(&split) else {
            bail!(Internal, "a normalisation cannot be laid out as it was fused")
        };
        let input = self.dense(head.operands[0], &split)?;
        let result = self.dense_result(tail, &layout.order(), self.storage(tail, &[&input]));
        let Some(output) = pull_back(graph, &chain.views, result.layout.clone()) else {
            bail!(Internal, "a view was lost")
        };
        let [scale, bias] =
            [&chain.scale, &chain.bias].map(|vector| vector.as_ref().map(|vector| self.plain_weight(vector)));
        let op = RowOp::Normalize { epsilon: epsilon.0, centered, scale, bias };
        self.push_rows(chain.head, op, &split, [&input, &result.with(output)])?;
        Ok(result)
    }

    fn push_rows(&mut self, id: NodeId, op: RowOp, split: &Split, operands: [&Operand; 2]) -> Result<()> {
        let [input, output] =
            operands.map(|operand| operand.permuted(&split.order).reshaped(&split.sizes(&operand.layout.shape)[..2]));
        self.push(id, Kernel::Rows(Rows { op, input: input?, output: output? }))
    }

    pub(super) fn pool(&mut self, id: NodeId, window: Window, kind: PoolKind) -> Result<Operand> {
        let input = self.arranged(self.graph[id].operands[0], &CHANNELS_LAST, |layout| is_innermost(layout, 1))?;
        let dtype = self.storage(id, &[&input]);
        let result = self.result(id, &CHANNELS_LAST, dtype, |home| is_innermost(&home.layout, 1));
        let (input, output) = (input.permuted(&CHANNELS_LAST), result.permuted(&CHANNELS_LAST));
        self.push(id, Kernel::Pool(Pool { input, kind, window, output }))?;
        Ok(result)
    }
}
