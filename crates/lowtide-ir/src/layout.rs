//! Strided layouts, which say where the elements of a tensor lie in a buffer.
//!
//! Reshaping, permuting, slicing and broadcasting only compute a new layout, and move no data.

use std::ops::Range;

use crate::op::{Op, Span};

/// A strided view of a buffer. The element at `index` lies at position `offset + Σ index[axis] * strides[axis]`.
/// Strides and positions are counted in elements, and a stride may be zero or negative.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
    pub offset: isize,
}

impl Layout {
    /// Returns the row-major layout with no gaps.
    pub fn contiguous(shape: &[usize]) -> Self {
        Self::ordered(shape, &(0..shape.len()).collect::<Vec<_>>())
    }

    /// Returns a layout with no gaps, whose axes are stored from outermost to innermost as `order` lists them.
    pub fn ordered(shape: &[usize], order: &[usize]) -> Self {
        let mut strides = vec![0; shape.len()];
        let mut stride = 1;
        for &axis in order.iter().rev() {
            strides[axis] = stride;
            stride *= shape[axis].max(1) as isize;
        }
        Self { shape: shape.to_vec(), strides, offset: 0 }
    }

    /// Returns the number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// Returns the number of elements in the view.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Returns whether the layout is row-major with no gaps. The offset, and the strides of axes of size 1, do not
    /// matter.
    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        self.shape.iter().zip(&self.strides).rev().all(|(&size, &stride)| {
            let fits = size == 1 || stride == expected;
            expected *= size as isize;
            fits
        })
    }

    /// Returns the range from the lowest position that the view touches to one past the highest. It is empty if there
    /// are no elements.
    pub fn extent(&self) -> Range<isize> {
        if self.elements() == 0 {
            return self.offset..self.offset;
        }
        let reaches = self.shape.iter().zip(&self.strides).map(|(&size, &stride)| (size as isize - 1) * stride);
        reaches.fold(self.offset..self.offset + 1, |range, reach| range.start + reach.min(0)..range.end + reach.max(0))
    }

    /// Returns the axes sorted from the longest stride to the shortest. Axes of size 1 or stride 0 stay in their
    /// places.
    pub fn order(&self) -> Vec<usize> {
        let moves = |axis: &usize| self.shape[*axis] > 1 && self.strides[*axis] != 0;
        let mut moving: Vec<usize> = (0..self.rank()).filter(moves).collect();
        moving.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis].unsigned_abs()));
        let mut moving = moving.into_iter();
        (0..self.rank()).map(|axis| if moves(&axis) { moving.next().unwrap_or(axis) } else { axis }).collect()
    }

    /// Reorders the axes, so that axis `i` of the result is axis `axes[i]` of this layout.
    pub fn permuted(&self, axes: &[usize]) -> Self {
        Self {
            shape: axes.iter().map(|&axis| self.shape[axis]).collect(),
            strides: axes.iter().map(|&axis| self.strides[axis]).collect(),
            offset: self.offset,
        }
    }

    /// Selects the indices of `span` along `axis`.
    pub fn sliced(&self, axis: usize, span: Span) -> Self {
        let mut layout = self.clone();
        if span.len > 0 {
            layout.offset += span.start as isize * self.strides[axis];
        }
        if span.len > 1 {
            layout.strides[axis] *= span.step;
        }
        layout.shape[axis] = span.len;
        layout
    }

    /// Slices every axis, with one span for each.
    pub fn region(&self, spans: impl IntoIterator<Item = Span>) -> Self {
        spans.into_iter().enumerate().fold(self.clone(), |layout, (axis, span)| layout.sliced(axis, span))
    }

    /// Broadcasts to `shape`, by giving a stride of zero to new leading axes and to axes of size 1. The shapes must be
    /// compatible.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let mut strides = vec![0; shape.len() - self.rank()];
        strides.extend(self.shape.iter().zip(&self.strides).map(|(&size, &stride)| if size == 1 { 0 } else { stride }));
        Self { shape: shape.to_vec(), strides, offset: self.offset }
    }

    /// Returns a view of the same elements in the same row-major order with another shape, or `None` if strides cannot
    /// express it.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut result = Self { offset: self.offset, ..Self::contiguous(shape) };
        if self.is_contiguous() || self.elements() == 0 {
            return Some(result);
        }
        let mut runs = self.clone();
        coalesce(&mut [&mut runs]);
        let mut runs = runs.shape.into_iter().zip(runs.strides).rev();
        let (mut left, mut stride) = (1, 1);
        for axis in (0..shape.len()).rev() {
            if left == 1 && shape[axis] > 1 {
                (left, stride) = runs.next()?;
            }
            if !left.is_multiple_of(shape[axis]) {
                return None;
            }
            result.strides[axis] = stride;
            left /= shape[axis];
            stride *= shape[axis] as isize;
        }
        Some(result)
    }

    /// Returns the layout of `op`'s result, or `None` if `op` is not a view or this layout cannot express it.
    pub fn view(&self, op: &Op, result_shape: &[usize]) -> Option<Self> {
        match op {
            Op::Reshape => self.reshaped(result_shape),
            Op::Broadcast => Some(self.broadcast(result_shape)),
            Op::Permute(axes) => Some(self.permuted(axes)),
            Op::Slice { axis, span } => Some(self.sliced(*axis, *span)),
            _ => None,
        }
    }

    /// Iterates over the position of every element, in row-major order.
    pub fn positions(&self) -> impl Iterator<Item = usize> + use<> {
        let Self { shape, strides, offset } = self.clone();
        let mut index = vec![0; shape.len()];
        let mut next = offset;
        (0..self.elements()).map(move |_| {
            let position = next;
            for axis in (0..shape.len()).rev() {
                index[axis] += 1;
                next += strides[axis];
                if index[axis] < shape[axis] {
                    break;
                }
                index[axis] = 0;
                next -= strides[axis] * shape[axis] as isize;
            }
            position as usize
        })
    }
}

/// Simplifies layouts that share a shape, so that a loop over them needs fewer levels. It drops axes of size 1, and
/// merges neighbouring axes wherever every layout allows it. At least one axis remains.
pub fn coalesce(layouts: &mut [&mut Layout]) {
    let shape = layouts[0].shape.clone();
    let mut kept: Vec<(usize, usize)> = Vec::new();
    for (axis, &size) in shape.iter().enumerate().filter(|(_, size)| **size != 1) {
        match kept.last_mut() {
            Some((outer, merged))
                if layouts.iter().all(|layout| layout.strides[*outer] == layout.strides[axis] * size as isize) =>
            {
                (*outer, *merged) = (axis, *merged * size);
            }
            _ => kept.push((axis, size)),
        }
    }
    for layout in layouts {
        (layout.shape, layout.strides) = if kept.is_empty() {
            (vec![1], vec![1])
        } else {
            kept.iter().map(|&(axis, size)| (size, layout.strides[axis])).unzip()
        };
    }
}

/// Returns the permutation that undoes `axes`.
pub fn inverse_permutation(axes: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; axes.len()];
    for (position, &axis) in axes.iter().enumerate() {
        inverse[axis] = position;
    }
    inverse
}
