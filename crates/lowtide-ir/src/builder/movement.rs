//! Views, and operators that move elements without doing arithmetic on them.
//!
//! A view (reshape, broadcast, permute or slice) only changes how elements are indexed, and normally costs nothing at
//! run time. Repetition and the padding modes that copy from the input are expressed as broadcasts and gathers.

use lowtide_error::{Result, ensure};

use super::Builder;
use crate::graph::NodeId;
use crate::layout::Layout;
use crate::op::{BinaryOp, Op, Span};
use crate::reference::resolve_index;
use crate::types::{DType, Scalar, ShapeText, TensorType, broadcast_shapes};

/// The values that [`Builder::pad`] adds around a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PadMode {
    /// Fills with one value.
    Constant(Scalar),
    /// Mirrors about the edge element: `c b | a b c | b a`.
    Reflect,
    /// Mirrors about the edge itself: `b a | a b c | c b`.
    Symmetric,
    /// Repeats the edge element: `a a | a b c | c c`.
    Edge,
    /// Continues from the opposite edge: `b c | a b c | a b`.
    Wrap,
}

impl Builder {
    /// Gives `x` another shape with the same elements in row-major order. Consecutive reshapes are merged.
    pub fn reshape(&mut self, mut x: NodeId, shape: &[usize]) -> Result<NodeId> {
        self.budget().spend(8)?;
        let ty = TensorType::new(self.dtype(x), shape)?;
        ensure!(
            ty.elements() == self.ty(x).elements(),
            Input,
            "a tensor of shape {} cannot be reshaped to {}",
            ShapeText(self.shape(x)),
            ShapeText(shape)
        );
        if self.node(x).op == Op::Reshape {
            x = self.node(x).operands[0];
        }
        if self.shape(x) == shape { Ok(x) } else { self.push(Op::Reshape, &[x], ty.dtype, ty.shape) }
    }

    /// Like [`Builder::reshape`], but one size may be -1, and is then inferred from the number of elements.
    pub fn reshape_inferring(&mut self, x: NodeId, sizes: &[i64]) -> Result<NodeId> {
        let known = sizes.iter().filter(|&&size| size != -1);
        let known = known.clone().try_fold(1usize, |product, &size| product.checked_mul(usize::try_from(size).ok()?));
        let rest = known.and_then(|known| self.ty(x).elements().checked_div(known));
        let free = sizes.iter().filter(|&&size| size == -1).count();
        ensure!(
            known.is_some() && (free == 0 || (free == 1 && rest.is_some())),
            Input,
            "a tensor of shape {} cannot be reshaped to {sizes:?}",
            ShapeText(self.shape(x))
        );
        let shape: Vec<usize> = sizes.iter().map(|&size| usize::try_from(size).ok().or(rest).unwrap_or(0)).collect();
        self.reshape(x, &shape)
    }

    /// Inserts an axis of size 1 at `axis`.
    pub fn unsqueeze(&mut self, x: NodeId, axis: usize) -> Result<NodeId> {
        let mut shape = self.shape(x).to_vec();
        ensure!(axis <= shape.len(), Input, "axis {axis} cannot be inserted in a tensor of type {}", self.ty(x));
        shape.insert(axis, 1);
        self.reshape(x, &shape)
    }

    /// Removes `axes`, each of which must have size 1.
    pub fn squeeze(&mut self, x: NodeId, axes: &[usize]) -> Result<NodeId> {
        for &axis in axes {
            ensure!(self.check_axis(x, axis)? == 1, Input, "axis {axis} of {} does not have size 1", self.ty(x));
        }
        let kept = self.shape(x).iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
        self.reshape(x, &kept.map(|(_, &size)| size).collect::<Vec<_>>())
    }

    /// Broadcasts `x` to `shape` by NumPy's rule.
    pub fn broadcast(&mut self, x: NodeId, shape: &[usize]) -> Result<NodeId> {
        ensure!(
            broadcast_shapes(self.shape(x), shape)? == shape,
            Input,
            "shape {} does not broadcast to {}",
            ShapeText(self.shape(x)),
            ShapeText(shape)
        );
        if TensorType::new(self.dtype(x), shape)?.elements() == self.ty(x).elements() {
            return self.reshape(x, shape);
        }
        self.push(Op::Broadcast, &[x], self.dtype(x), shape.to_vec())
    }

    /// Reorders the axes, so that axis `i` of the result is axis `axes[i]` of `x`. Consecutive permutes are merged.
    pub fn permute(&mut self, mut x: NodeId, axes: &[usize]) -> Result<NodeId> {
        ensure!(
            axes.len() == self.rank(x) && (0..axes.len()).all(|axis| axes.contains(&axis)),
            Input,
            "{axes:?} is not an order of the axes of a tensor of shape {}",
            ShapeText(self.shape(x))
        );
        let mut axes = axes.to_vec();
        if let Op::Permute(first) = &self.node(x).op {
            axes.iter_mut().for_each(|axis| *axis = first[*axis]);
            x = self.node(x).operands[0];
        }
        if axes.is_sorted() {
            return Ok(x);
        }
        let shape = axes.iter().map(|&axis| self.shape(x)[axis]).collect();
        self.push(Op::Permute(axes), &[x], self.dtype(x), shape)
    }

    /// Swaps two axes.
    pub fn transpose(&mut self, x: NodeId, first: usize, second: usize) -> Result<NodeId> {
        self.check_axis(x, first.max(second))?;
        let mut axes: Vec<usize> = (0..self.rank(x)).collect();
        axes.swap(first, second);
        self.permute(x, &axes)
    }

    /// Selects the indices of `span` along `axis`.
    pub fn slice(&mut self, x: NodeId, axis: usize, span: Span) -> Result<NodeId> {
        let size = self.check_axis(x, axis)?;
        ensure!(span.fits(size), Input, "{span:?} reaches outside axis {axis} of {}", self.ty(x));
        if span == Span::new(0, size) {
            return Ok(x);
        }
        let mut shape = self.shape(x).to_vec();
        shape[axis] = span.len;
        self.push(Op::Slice { axis, span }, &[x], self.dtype(x), shape)
    }

    /// Reverses one axis.
    pub fn flip(&mut self, x: NodeId, axis: usize) -> Result<NodeId> {
        let span = Span::python(self.check_axis(x, axis)?, None, None, -1)?;
        self.slice(x, axis, span)
    }

    /// Repeats the whole tensor `repeats[axis]` times along each axis.
    pub fn tile(&mut self, mut x: NodeId, repeats: &[usize]) -> Result<NodeId> {
        ensure!(repeats.len() == self.rank(x), Input, "{repeats:?} is not a count for each axis of {}", self.ty(x));
        for (axis, &count) in repeats.iter().enumerate().filter(|(_, count)| **count != 1) {
            x = self.repeat_along(x, axis, axis, count)?;
        }
        Ok(x)
    }

    /// Repeats each element `count` times consecutively along `axis`.
    pub fn repeat_elements(&mut self, x: NodeId, axis: usize, count: usize) -> Result<NodeId> {
        self.check_axis(x, axis)?;
        self.repeat_along(x, axis, axis + 1, count)
    }

    fn repeat_along(&mut self, x: NodeId, axis: usize, new_axis: usize, count: usize) -> Result<NodeId> {
        let (mut spread, mut merged) = (self.shape(x).to_vec(), self.shape(x).to_vec());
        spread.insert(new_axis, count);
        let x = self.unsqueeze(x, new_axis)?;
        let x = self.broadcast(x, &spread)?;
        merged[axis] *= count;
        self.reshape(x, &merged)
    }

    /// Joins tensors along an existing axis.
    pub fn concat(&mut self, parts: &[NodeId], axis: usize) -> Result<NodeId> {
        ensure!(!parts.is_empty(), Input, "Concat needs at least one tensor");
        self.budget().spend(4 * parts.len())?;
        let dtype = self.common_dtype("Concat", parts)?;
        let mut shape = self.shape(parts[0]).to_vec();
        let mut total = 0usize;
        for &part in parts {
            let (size, other) = (self.check_axis(part, axis)?, self.shape(part));
            ensure!(
                other.len() == shape.len() && (0..shape.len()).all(|i| i == axis || other[i] == shape[i]),
                Input,
                "shapes {} and {} cannot be joined along axis {axis}",
                ShapeText(&shape),
                ShapeText(other)
            );
            total = total.saturating_add(size);
        }
        shape[axis] = total;
        match parts.iter().copied().filter(|&part| self.shape(part)[axis] > 0).collect::<Vec<_>>()[..] {
            [only] => Ok(only),
            ref parts => self.push(Op::Concat { axis }, parts, dtype, shape),
        }
    }

    /// Joins tensors of one shape along a new axis.
    pub fn stack(&mut self, parts: &[NodeId], axis: usize) -> Result<NodeId> {
        let parts = parts.iter().map(|&part| self.unsqueeze(part, axis)).collect::<Result<Vec<_>>>()?;
        self.concat(&parts, axis)
    }

    /// Pads each axis by `[before, after]` elements. A negative amount crops instead, and is applied after the padding.
    pub fn pad(&mut self, x: NodeId, amounts: &[[i64; 2]], mode: PadMode) -> Result<NodeId> {
        ensure!(amounts.len() == self.rank(x), Input, "{amounts:?} is not a padding for each axis of {}", self.ty(x));
        let added: Vec<[usize; 2]> = amounts.iter().map(|sides| sides.map(|side| side.max(0) as usize)).collect();
        let sizes = self.shape(x).iter().zip(&added);
        let shape: Vec<usize> = sizes.map(|(size, [before, after])| size.saturating_add(before + after)).collect();
        let dtype = TensorType::new(self.dtype(x), shape.clone())?.dtype;
        let mut padded = match mode {
            _ if shape == self.shape(x) => x,
            PadMode::Constant(value) if self.ty(x).elements() == 0 => self.full(dtype, &shape, value)?,
            PadMode::Constant(value) => {
                self.push(Op::Pad { amounts: added, value: value.cast(dtype) }, &[x], dtype, shape.clone())?
            }
            _ => (0..shape.len()).try_fold(x, |x, axis| self.pad_from_self(x, axis, added[axis], mode))?,
        };
        for (axis, sides) in amounts.iter().enumerate() {
            let [before, after] = sides.map(|side| side.min(0).unsigned_abs() as usize);
            let removed = before.saturating_add(after);
            ensure!(removed <= shape[axis], Input, "padding {sides:?} removes more than axis {axis} of {}", self.ty(x));
            padded = self.slice(padded, axis, Span::new(before, shape[axis] - removed))?;
        }
        Ok(padded)
    }

    fn pad_from_self(&mut self, x: NodeId, axis: usize, [before, after]: [usize; 2], mode: PadMode) -> Result<NodeId> {
        if before + after == 0 {
            return Ok(x);
        }
        let size = self.shape(x)[axis] as i64;
        ensure!(size > 0, Input, "axis {axis} of {} is empty, so it cannot pad itself", self.ty(x));
        let indices = self.tabulate(DType::I32, &[before + size as usize + after], |position| {
            let index = position as i64 - before as i64;
            let mirrored = |period: i64, turn: i64| index.rem_euclid(period).min(turn - index.rem_euclid(period));
            Scalar::Int(match mode {
                PadMode::Reflect if size > 1 => mirrored(2 * size - 2, 2 * size - 2),
                PadMode::Symmetric => mirrored(2 * size, 2 * size - 1),
                PadMode::Wrap => index.rem_euclid(size),
                _ => index.clamp(0, size - 1),
            })
        })?;
        self.gather(x, indices, axis, false)
    }

    /// Returns `base` with the region that `spans` select, one span for each axis, replaced by `patch`. The patch
    /// broadcasts to that region.
    pub fn update(&mut self, base: NodeId, spans: &[Span], patch: NodeId) -> Result<NodeId> {
        let (dtype, shape) = (self.common_dtype("Update", &[base, patch])?, self.shape(base).to_vec());
        ensure!(
            spans.len() == shape.len() && spans.iter().zip(&shape).all(|(span, &size)| span.fits(size)),
            Input,
            "{spans:?} reaches outside {}",
            self.ty(base)
        );
        let patch = self.broadcast(patch, &spans.iter().map(|span| span.len).collect::<Vec<_>>())?;
        if self.ty(patch).elements() == 0 {
            return Ok(base);
        }
        if spans.iter().zip(&shape).all(|(&span, &size)| span == Span::new(0, size)) {
            return Ok(patch);
        }
        self.push(Op::Update { spans: spans.to_vec() }, &[base, patch], dtype, shape)
    }

    /// Looks up `indices` along `axis` of `data`. In the result, the shape of `indices` takes the place of that axis.
    /// Negative indices count from the end with `from_end`, and otherwise fail the call.
    pub fn gather(&mut self, data: NodeId, indices: NodeId, axis: usize, from_end: bool) -> Result<NodeId> {
        let size = self.check_axis(data, axis)?;
        ensure!(self.dtype(indices).is_integer(), Input, "indices must be integers, not {}", self.dtype(indices));
        let shape = [&self.shape(data)[..axis], self.shape(indices), &self.shape(data)[axis + 1..]].concat();
        ensure!(size > 0 || self.ty(indices).elements() == 0, Input, "axis {axis} of {} is empty", self.ty(data));
        let single = self.node(indices).constant.as_ref().filter(|constant| constant.ty().elements() == 1);
        if let Some(index) = single.and_then(|constant| constant.splat()) {
            let index = resolve_index(index.to_i64(), size, from_end)?;
            let row = self.slice(data, axis, Span::new(index, 1))?;
            return self.reshape(row, &shape);
        }
        let indices = if self.dtype(indices) == DType::I32 { indices } else { self.cast(indices, DType::I64)? };
        self.push(Op::Gather { axis, from_end }, &[data, indices], self.dtype(data), shape)
    }

    /// Indexes the leading axes of `data` together, like NumPy's `data[i, j]`, with one tensor of `indices` for each
    /// axis. The indices broadcast against each other, and their shape takes the place of those axes.
    pub fn gather_points(&mut self, data: NodeId, indices: &[NodeId], from_end: bool) -> Result<NodeId> {
        if let [only] = indices {
            return self.gather(data, *only, 0, from_end);
        }
        ensure!(
            indices.len() <= self.rank(data),
            Input,
            "{} indices are too many for {}",
            indices.len(),
            self.ty(data)
        );
        let (leading, rest) = self.shape(data).split_at(indices.len());
        let (leading, rest) = (Layout::contiguous(leading), rest.to_vec());
        let (mut flat, out_of_range) = (self.scalar(DType::I64, 0i64), self.scalar(DType::I64, -1i64));
        let mut valid = self.scalar(DType::Bool, true);
        for (axis, &index) in indices.iter().enumerate() {
            ensure!(self.dtype(index).is_integer(), Input, "indices must be integers, not {}", self.dtype(index));
            let (mut index, size) = (self.cast(index, DType::I64)?, leading.shape[axis] as i64);
            if from_end {
                let (negative, wrapped) = (self.binary(BinaryOp::Less, index, 0i64)?, self.add(index, size)?);
                index = self.select(negative, wrapped, index)?;
            }
            // Each index is checked against its own axis. After flattening, an index that is out of range could
            // otherwise select a valid element of a neighbouring row.
            let nearest = self.clamp(index, 0i64, size - 1)?;
            let inside = self.binary(BinaryOp::Equal, nearest, index)?;
            valid = self.binary(BinaryOp::And, inside, valid)?;
            let step = self.mul(nearest, leading.strides[axis] as i64)?;
            flat = self.add(step, flat)?;
        }
        let flat = self.select(valid, flat, out_of_range)?;
        let rows = self.reshape(data, &[&[leading.elements()], &rest[..]].concat())?;
        self.gather(rows, flat, 0, false)
    }

    /// Adds ONNX's `GatherElements`: `result[i, j] = data[indices[i, j], j]` for `axis` 0, and likewise for other axes.
    pub fn gather_elements(&mut self, data: NodeId, indices: NodeId, axis: usize, from_end: bool) -> Result<NodeId> {
        self.check_axis(data, axis)?;
        let shape = self.shape(indices).to_vec();
        ensure!(
            shape.len() == self.rank(data) && (0..shape.len()).all(|i| i == axis || shape[i] <= self.shape(data)[i]),
            Input,
            "indices of shape {} do not fit data of shape {}",
            ShapeText(&shape),
            ShapeText(self.shape(data))
        );
        let coordinates = (0..shape.len()).map(|i| {
            let along: Vec<usize> = (0..shape.len()).map(|j| if i == j { shape[i] } else { 1 }).collect();
            if i == axis { Ok(indices) } else { self.tabulate(DType::I64, &along, |n| Scalar::Int(n as i64)) }
        });
        let coordinates = coordinates.collect::<Result<Vec<_>>>()?;
        self.gather_points(data, &coordinates, from_end)
    }
}
