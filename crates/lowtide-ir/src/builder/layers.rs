//! Matrix products, normalisation and attention.

use crate::{Attention, Builder, DType, NodeId, Op, Real, ReduceOp, Result, ShapeText, UnaryOp};
use crate::{broadcast_shapes, ensure};

impl Builder {
    /// NumPy's `matmul`: leading axes broadcast, and a vector gains an axis that the result loses again.
    pub fn matmul(&mut self, a: NodeId, b: NodeId) -> Result<NodeId> {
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
            let product = self.matmul(row, b)?;
            return self.squeeze(product, &[right.len().saturating_sub(2)]);
        }
        if right.len() == 1 {
            let column = self.unsqueeze(b, 1)?;
            let product = self.matmul(a, column)?;
            return self.squeeze(product, &[left.len() - 1]);
        }
        let mut shape = broadcast_shapes(&left[..left.len() - 2], &right[..right.len() - 2])?;
        shape.extend([left[left.len() - 2], right[right.len() - 1]]);
        match self.common_dtype("a matrix product", &[a, b])? {
            dtype if depth == Some(0) => self.full(dtype, &shape, 0.0),
            DType::F32 | DType::F16 | DType::BF16 => self
                .in_f32("MatMul", [a, b], |builder, operands| builder.push(Op::MatMul, &operands, DType::F32, shape)),
            // Rare in models, so exact and slow will do.
            _ => {
                let (a, b) = (self.unsqueeze(a, left.len())?, self.unsqueeze(b, right.len() - 2)?);
                let products = self.mul(a, b)?;
                self.reduce(ReduceOp::Sum, products, &[shape.len() - 1], false)
            }
        }
    }

    pub fn softmax(&mut self, x: NodeId, axis: usize, log: bool) -> Result<NodeId> {
        self.along_rows("softmax", x, axis, Op::Softmax { axis, log })
    }

    /// Normalises over the axes from `first_axis` on: to zero mean and unit variance if `centered` (layer norm), and
    /// otherwise to a unit mean square (RMS norm). The caller applies any scale and bias.
    pub fn normalize(&mut self, x: NodeId, first_axis: usize, epsilon: f64, centered: bool) -> Result<NodeId> {
        self.check_axis(x, first_axis)?;
        let shape = self.shape(x).to_vec();
        let rows = self.reshape(x, &[&shape[..first_axis], &[shape[first_axis..].iter().product()]].concat())?;
        let rows = self.normalize_axis(rows, first_axis, epsilon, centered)?;
        self.reshape(rows, &shape)
    }

    /// As [`Builder::normalize`], along one axis.
    pub fn normalize_axis(&mut self, x: NodeId, axis: usize, epsilon: f64, centered: bool) -> Result<NodeId> {
        self.along_rows("normalisation", x, axis, Op::Normalize { axis, epsilon: Real(epsilon as f32), centered })
    }

    /// Normalises each of `groups` groups of channels of `[N, C, ..]`. Instance norm has a group for each channel.
    pub fn group_norm(&mut self, x: NodeId, groups: usize, epsilon: f64) -> Result<NodeId> {
        let (channels, shape) = (self.check_axis(x, 1)?, self.shape(x).to_vec());
        ensure!(groups > 0 && channels % groups == 0, Input, "{channels} channels do not make {groups} groups");
        let rows = self.reshape(x, &[shape[0], groups, shape[1..].iter().product::<usize>() / groups])?;
        let rows = self.normalize(rows, 2, epsilon, true)?;
        self.reshape(rows, &shape)
    }

    /// Batch norm with fixed `[mean, variance]` and optional `[scale, bias]`, all vectors along `axis`.
    pub fn batch_norm(
        &mut self,
        x: NodeId,
        axis: usize,
        [mean, variance]: [NodeId; 2],
        [scale, bias]: [Option<NodeId>; 2],
        epsilon: f64,
    ) -> Result<NodeId> {
        let dtype = self.dtype(x);
        ensure!(dtype.is_float(), Input, "batch norm expects floats, but was given {dtype}");
        let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
        let (mean, variance) = (self.cast(mean, wide)?, self.cast(variance, wide)?);
        let variance = self.add(variance, epsilon)?;
        let mut factor = self.unary(UnaryOp::Rsqrt, variance)?;
        if let Some(scale) = scale {
            let scale = self.cast(scale, wide)?;
            factor = self.mul(factor, scale)?;
        }
        let bias = bias.unwrap_or_else(|| self.scalar(wide, 0.0));
        let (bias, moved_mean) = (self.cast(bias, wide)?, self.mul(mean, factor)?);
        let shift = self.sub(bias, moved_mean)?;
        let (factor, shift) = (self.along_axis(factor, x, axis)?, self.along_axis(shift, x, axis)?);
        let x = self.cast(x, wide)?;
        let scaled = self.mul(x, factor)?;
        let shifted = self.add(scaled, shift)?;
        self.cast(shifted, dtype)
    }

    /// Shapes `vector`, with one element for each index of `axis` of `x`, so that it broadcasts against `x`.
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

    /// `softmax(query · keyᵀ * scale + bias) · value` over the last two axes. Leading axes broadcast.
    pub fn attention(&mut self, operands: [NodeId; 3], bias: Option<NodeId>, options: Attention) -> Result<NodeId> {
        let [query, key, value] = operands.map(|id| self.shape(id).to_vec());
        let shapes = format!("{}, {} and {}", ShapeText(&query), ShapeText(&key), ShapeText(&value));
        let ([query_batch @ .., queries, depth], [key_batch @ .., keys, key_depth], [value_batch @ .., values, width]) =
            (&query[..], &key[..], &value[..])
        else {
            crate::bail!(Input, "attention needs matrices, but was given shapes {shapes}");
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

    fn along_rows(&mut self, what: &str, x: NodeId, axis: usize, op: Op) -> Result<NodeId> {
        self.check_axis(x, axis)?;
        self.in_f32(what, [x], |builder, [x]| builder.push(op, &[x], DType::F32, builder.shape(x).to_vec()))
    }
}
