//! Matrix products, softmax and attention.
//!
//! These methods accept the general shapes that frameworks allow, and reshape the operands to the forms that the
//! operators take.

use lowtide_error::{Result, bail, ensure};

use super::Builder;
use crate::graph::NodeId;
use crate::op::{Attention, Op, ReduceOp, Summation};
use crate::types::{DType, ShapeText, broadcast_shapes};

impl Builder {
    /// Adds NumPy's `matmul`. Leading axes broadcast, and a vector operand is treated as a matrix whose extra axis is
    /// removed from the result.
    pub fn matmul(&mut self, a: NodeId, b: NodeId) -> Result<NodeId> {
        self.matmul_with(a, b, Summation::Rounded)
    }

    /// Like [`Builder::matmul`], but lets the caller require exact sums.
    pub fn matmul_with(&mut self, a: NodeId, b: NodeId, summation: Summation) -> Result<NodeId> {
        let (left, right) = (self.shape(a).to_vec(), self.shape(b).to_vec());
        let depth = right.len().checked_sub(1).map(|last| right[last.saturating_sub(1)]);
        ensure!(
            depth.is_some() && left.last() == depth.as_ref(),
            Input,
            "shapes {} and {} cannot be multiplied as matrices",
            ShapeText(&left),
            ShapeText(&right)
        );
        if left.len() == 1 {
            let row = self.unsqueeze(a, 0)?;
            let product = self.matmul_with(row, b, summation)?;
            return self.squeeze(product, &[right.len().saturating_sub(2)]);
        }
        if right.len() == 1 {
            let column = self.unsqueeze(b, 1)?;
            let product = self.matmul_with(a, column, summation)?;
            return self.squeeze(product, &[left.len() - 1]);
        }
        let mut shape = broadcast_shapes(&left[..left.len() - 2], &right[..right.len() - 2])?;
        shape.extend([left[left.len() - 2], right[right.len() - 1]]);
        match self.common_dtype("a matrix product", &[a, b])? {
            dtype if depth == Some(0) => self.full(dtype, &shape, 0.0),
            DType::F32 | DType::F16 | DType::BF16 => self.in_f32("MatMul", [a, b], |builder, operands| {
                builder.push(Op::MatMul(summation), &operands, DType::F32, shape)
            }),
            // Products of f64 and integers are rare in models, so they use a multiplication and a reduction, which is
            // exact but slow.
            _ => {
                let (a, b) = (self.unsqueeze(a, left.len())?, self.unsqueeze(b, right.len() - 2)?);
                let products = self.mul(a, b)?;
                self.reduce(ReduceOp::Sum, products, &[shape.len() - 1], false)
            }
        }
    }

    /// Computes the softmax along `axis`, or its logarithm if `log` is set.
    pub fn softmax(&mut self, x: NodeId, axis: usize, log: bool) -> Result<NodeId> {
        self.along_rows("softmax", x, axis, Op::Softmax { axis, log })
    }

    /// Reshapes `vector`, which has one element for each index of `axis` of `x`, so that it broadcasts against `x`.
    pub fn along_axis(&mut self, vector: NodeId, x: NodeId, axis: usize) -> Result<NodeId> {
        let (size, expected) = (self.check_axis(x, axis)?, self.ty(vector).elements());
        ensure!(
            size == expected,
            Input,
            "the layer expects {expected} channels on axis {axis}, but was given shape {}",
            ShapeText(self.shape(x))
        );
        let mut shape = vec![1; self.rank(x) - axis];
        shape[0] = size;
        self.reshape(vector, &shape)
    }

    /// Computes `softmax(query · keyᵀ * scale + bias) · value` over the last two axes. Leading axes broadcast.
    pub fn attention(&mut self, operands: [NodeId; 3], bias: Option<NodeId>, options: Attention) -> Result<NodeId> {
        let [query, key, value] = operands.map(|id| self.shape(id).to_vec());
        let shapes = format!("{}, {} and {}", ShapeText(&query), ShapeText(&key), ShapeText(&value));
        let ([query_batch @ .., queries, depth], [key_batch @ .., keys, key_depth], [value_batch @ .., values, width]) =
            (&query[..], &key[..], &value[..])
        else {
            bail!(Input, "attention needs matrices, but was given shapes {shapes}");
        };
        ensure!(depth == key_depth && keys == values && *depth > 0, Input, "attention cannot combine shapes {shapes}");
        let mut batch = broadcast_shapes(&broadcast_shapes(query_batch, key_batch)?, value_batch)?;
        if let Some(bias) = bias {
            batch = broadcast_shapes(&batch, &self.shape(bias)[..self.rank(bias).saturating_sub(2)])?;
        }
        let result = [&batch[..], &[*queries, *width]].concat();
        let (heads, outer) = batch.split_last().map_or((1, 1), |(heads, outer)| (*heads, outer.iter().product()));
        self.in_f32("attention", operands, |builder, operands| {
            if *keys == 0 {
                return builder.full(DType::F32, &result, 0.0);
            }
            let mut flattened = Vec::new();
            for operand in operands {
                let matrix = builder.shape(operand)[builder.rank(operand) - 2..].to_vec();
                let spread = builder.broadcast(operand, &[&batch[..], &matrix].concat())?;
                flattened.push(builder.reshape(spread, &[outer, heads, matrix[0], matrix[1]])?);
            }
            if let Some(bias) = bias {
                let bias = builder.cast(bias, DType::F32)?;
                let spread = builder.broadcast(bias, &[&batch[..], &[*queries, *keys]].concat())?;
                flattened.push(builder.reshape(spread, &[outer, heads, *queries, *keys])?);
            }
            let mixed =
                builder.push(Op::Attention(options), &flattened, DType::F32, vec![outer, heads, *queries, *width])?;
            builder.reshape(mixed, &result)
        })
    }

    /// Adds an f32 operator that works along `axis` and preserves the shape. `what` names it in errors.
    pub(super) fn along_rows(&mut self, what: &str, x: NodeId, axis: usize, op: Op) -> Result<NodeId> {
        self.check_axis(x, axis)?;
        self.in_f32(what, [x], |builder, [x]| builder.push(op, &[x], DType::F32, builder.shape(x).to_vec()))
    }
}
