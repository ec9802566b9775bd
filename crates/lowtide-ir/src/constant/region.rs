//! Derives the recipe for a rectangular region of a constant, so that the region can be computed without the rest.
//!
//! This is slice pushdown. Each operator says which region of each operand it needs, and at the leaves of the recipe
//! the stored tensors become narrower views of the file.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::ops::Range;

use super::{Constant, Recipe};
use crate::array::Array;
use crate::fingerprint::fingerprint;
use crate::layout::{Layout, inverse_permutation};
use crate::op::{Op, Span};
use crate::types::TensorType;

/// A range of indices for each axis.
pub(super) type Region = Vec<Range<usize>>;

/// The limit on the regions that are derived for one request. A recipe that slices one value in several ways, level
/// after level, could need exponentially many. Past this limit, the remaining operands are computed whole and then
/// sliced.
const MAX_REGIONS: usize = 4096;

/// An operator and the regions of its operands, which together compute a region of the original result.
struct Cut {
    op: Op,
    /// The region that `op` computes. It contains the requested region, and may be larger.
    covered: Region,
    operands: Vec<(Constant, Region)>,
}

pub(super) fn whole(shape: &[usize]) -> Region {
    shape.iter().map(|&size| 0..size).collect()
}

pub(super) fn spans(region: &Region) -> impl Iterator<Item = Span> {
    region.iter().map(|range| Span::new(range.start, range.len()))
}

impl Constant {
    /// Returns the constant that holds `region` of this one. The region must not be empty.
    pub(super) fn region(&self, region: Region) -> Self {
        self.region_sharing(region, &mut HashMap::new())
    }

    fn region_sharing(&self, region: Region, made: &mut HashMap<u128, Self>) -> Self {
        let all = whole(&self.ty().shape);
        if region == all {
            return self.clone();
        }
        let id = fingerprint(&(self, &region));
        if let Some(known) = made.get(&id) {
            return known.clone();
        }
        let view = |layout: &Layout| layout.region(spans(&region));
        let result = match &self.0.recipe {
            Recipe::Literal(array, layout) => self.part(&region, Recipe::Literal(array.clone(), view(layout))),
            Recipe::Formula(element, layout) => self.part(&region, Recipe::Formula(element.clone(), view(layout))),
            Recipe::Stored(storage, dtype, layout) => {
                self.part(&region, Recipe::Stored(storage.clone(), *dtype, view(layout)))
            }
            Recipe::Computed(..) if made.len() >= MAX_REGIONS => self.clone().sliced(&all, &region),
            Recipe::Computed(Op::Reshape, operands) => self.region_of_reshape(&operands[0], &region, made),
            Recipe::Computed(op, operands) => match cut(op, operands, &self.ty().shape, &region) {
                Some(Cut { op, covered, operands }) => {
                    let operands = operands.into_iter().map(|(operand, part)| operand.region_sharing(part, made));
                    self.part(&covered, Recipe::Computed(op, operands.collect())).sliced(&covered, &region)
                }
                None => self.clone().sliced(&all, &region),
            },
        };
        made.insert(id, result.clone());
        result
    }

    /// Pushes a region through a reshape.
    ///
    /// A reshape merges and splits runs of neighbouring axes, and preserves the row-major order within each run. Both
    /// shapes are therefore viewed with one axis for each run. Along each such axis, the smallest rectangle of the
    /// source that covers the region is computed, and the region is sliced out of that.
    fn region_of_reshape(&self, source: &Self, region: &Region, made: &mut HashMap<u128, Self>) -> Self {
        let (shape, source_shape) = (&self.ty().shape, &source.ty().shape);
        let (mut needed, mut covered) = (Region::new(), Region::new());
        let (mut available_runs, mut covered_runs) = (Region::new(), Region::new());
        for (own, theirs) in runs(shape, source_shape) {
            let (cover, flat) = covering(&shape[own.clone()], &flat_range(&shape[own.clone()], &region[own]));
            let (source_cover, source_flat) = covering(&source_shape[theirs], &flat);
            covered.extend(cover);
            covered_runs.push(flat);
            needed.extend(source_cover);
            available_runs.push(source_flat);
        }
        let available = source.region_sharing(needed, made).reshaped(&available_runs);
        available.sliced(&available_runs, &covered_runs).reshaped(&covered).sliced(&covered, region)
    }

    fn reshaped(self, like: &Region) -> Self {
        let ty = TensorType { dtype: self.ty().dtype, shape: like.iter().map(Range::len).collect() };
        if ty == *self.ty() { self } else { Self::computed(Op::Reshape, vec![self], ty) }
    }

    /// Wraps `recipe`, which computes `region` of this constant, as a constant of its own.
    fn part(&self, region: &Region, recipe: Recipe) -> Self {
        let ty = TensorType { dtype: self.ty().dtype, shape: region.iter().map(Range::len).collect() };
        // A region that covers the whole constant reuses its fingerprint. With two fingerprints, the value would be
        // computed twice.
        let id = if ty == *self.ty() { self.fingerprint() } else { fingerprint(&(self, region)) };
        Self::new(ty, id, self.depth(), recipe)
    }

    /// Slices `wanted` out of this constant, which holds the region `available` of a larger one.
    fn sliced(self, available: &Region, wanted: &Region) -> Self {
        (0..available.len()).filter(|&axis| available[axis] != wanted[axis]).fold(self, |source, axis| {
            let span = Span::new(wanted[axis].start - available[axis].start, wanted[axis].len());
            let mut ty = source.ty().clone();
            ty.shape[axis] = span.len;
            Self::computed(Op::Slice { axis, span }, vec![source], ty)
        })
    }
}

/// Returns whether a region of this operator's result can be computed for less than the whole result.
pub(super) fn can_cut(op: &Op, operands: &[Constant], shape: &[usize]) -> bool {
    *op == Op::Reshape || cut(op, operands, shape, &whole(shape)).is_some()
}

/// Works out what `op` needs of its operands to compute `region`. It returns `None` for an operator that can only be
/// computed whole.
fn cut(op: &Op, operands: &[Constant], shape: &[usize], region: &Region) -> Option<Cut> {
    let shape_of = |index: usize| &operands[index].ty().shape[..];
    let with = |axis: usize, range: Range<usize>| replaced(region.clone(), axis, range);
    let (op, covered, parts) = match op {
        _ if op.is_elementwise() || *op == Op::Broadcast => {
            (op.clone(), region.clone(), (0..operands.len()).map(|index| aligned(region, shape_of(index))).collect())
        }
        Op::Permute(axes) => {
            let source = inverse_permutation(axes).into_iter().map(|axis| region[axis].clone()).collect();
            (op.clone(), region.clone(), vec![source])
        }
        &Op::Slice { axis, span } => {
            let [first, last] = [region[axis].start, region[axis].end - 1]
                .map(|index| span.start.wrapping_add_signed(index as isize * span.step));
            let span = Span { start: first - first.min(last), len: region[axis].len(), step: span.step };
            (Op::Slice { axis, span }, region.clone(), vec![with(axis, first.min(last)..first.max(last) + 1)])
        }
        &Op::Concat { axis } => {
            let mut end = 0;
            let overlapping = operands.iter().filter_map(|operand| {
                let start = end;
                end += operand.ty().shape[axis];
                let range = region[axis].start.max(start) - start..region[axis].end.min(end).saturating_sub(start);
                (!range.is_empty()).then(|| (operand.clone(), with(axis, range)))
            });
            return Some(Cut { op: op.clone(), covered: region.clone(), operands: overlapping.collect() });
        }
        Op::Pad { amounts, value } => {
            let placed = amounts.iter().zip(shape_of(0)).map(|([before, _], &size)| Span::new(*before, size));
            let Some((part, places)) = overlap(placed, region) else {
                let filler = Constant::literal(Array::scalar(operands[0].ty().dtype, *value));
                return Some(Cut {
                    op: Op::Broadcast,
                    covered: region.clone(),
                    operands: vec![(filler, Region::new())],
                });
            };
            let around = |(place, range): (&Span, &Range<usize>)| [place.start, range.len() - place.start - place.len];
            let amounts = places.iter().zip(region).map(around).collect();
            (Op::Pad { amounts, value: *value }, region.clone(), vec![part])
        }
        Op::Update { spans } if spans.iter().all(|span| span.step > 0) => {
            match overlap(spans.iter().copied(), region) {
                Some((part, spans)) => (Op::Update { spans }, region.clone(), vec![region.clone(), part]),
                // The patch lies outside the region, so the result is the base. A broadcast to the same shape serves as
                // the identity.
                None => (Op::Broadcast, region.clone(), vec![region.clone()]),
            }
        }
        &Op::Gather { axis, .. } => {
            let indexed = axis..axis + shape_of(1).len();
            let table = [&region[..axis], &whole(&shape_of(0)[axis..=axis]), &region[indexed.end..]].concat();
            (op.clone(), region.clone(), vec![table, region[indexed].to_vec()])
        }
        Op::Reduce { axes, .. } => {
            let source = axes.iter().fold(region.clone(), |source, &axis| replaced(source, axis, 0..shape_of(0)[axis]));
            (op.clone(), region.clone(), vec![source])
        }
        &(Op::CumSum { axis } | Op::Softmax { axis, .. } | Op::Normalize { axis, .. }) => {
            (op.clone(), with(axis, 0..shape[axis]), vec![with(axis, 0..shape[axis])])
        }
        Op::MatMul(_) => {
            let depth = 0..shape_of(0)[shape_of(0).len() - 1];
            let side = |index: usize, from_end: usize| {
                replaced(aligned(region, shape_of(index)), shape_of(index).len() - from_end, depth.clone())
            };
            (op.clone(), region.clone(), vec![side(0, 1), side(1, 2)])
        }
        _ => return None,
    };
    Some(Cut { op, covered, operands: operands.iter().cloned().zip(parts).collect() })
}

/// Intersects `region` with a tensor whose elements are placed at ascending `spans`. It returns the part of the tensor
/// that falls inside, and that part's position within the region, or `None` if they do not meet.
fn overlap(spans: impl Iterator<Item = Span>, region: &Region) -> Option<(Region, Vec<Span>)> {
    let along_axis = |(span, range): (Span, &Range<usize>)| {
        let step = span.step as usize;
        let [first, end] =
            [range.start, range.end].map(|at| at.saturating_sub(span.start).div_ceil(step).min(span.len));
        (first < end)
            .then(|| (first..end, Span { start: span.start + first * step - range.start, len: end - first, ..span }))
    };
    spans.zip(region).map(along_axis).collect()
}

pub(super) fn replaced(mut region: Region, axis: usize, range: Range<usize>) -> Region {
    region[axis] = range;
    region
}

/// Returns the region of an operand of `shape` that broadcasts to `region`.
fn aligned(region: &Region, shape: &[usize]) -> Region {
    let ranges = region[region.len() - shape.len()..].iter().zip(shape);
    ranges.map(|(range, &size)| if size == 1 { 0..1 } else { range.clone() }).collect()
}

/// Splits two shapes into pairs of runs of axes, each as short as possible, that have the same number of elements.
fn runs(left: &[usize], right: &[usize]) -> Vec<(Range<usize>, Range<usize>)> {
    let (mut runs, mut start) = (Vec::new(), (0, 0));
    while start.0 < left.len() || start.1 < right.len() {
        let mut end = (left.len().min(start.0 + 1), right.len().min(start.1 + 1));
        loop {
            match left[start.0..end.0].iter().product::<usize>().cmp(&right[start.1..end.1].iter().product()) {
                Ordering::Less => end.0 += 1,
                Ordering::Greater => end.1 += 1,
                Ordering::Equal => break,
            }
        }
        runs.push((start.0..end.0, start.1..end.1));
        start = end;
    }
    runs
}

/// Returns the row-major positions from the first element of `region` to its last.
fn flat_range(shape: &[usize], region: &[Range<usize>]) -> Range<usize> {
    let axes = || shape.iter().zip(region);
    let first = axes().fold(0, |position, (size, range)| position * size + range.start);
    first..axes().fold(0, |position, (size, range)| position * size + range.end - 1) + 1
}

/// Returns the smallest region that is contiguous in row-major order and contains the positions `flat`, together with
/// the positions that it covers.
fn covering(shape: &[usize], flat: &Range<usize>) -> (Region, Range<usize>) {
    let (mut region, mut stride) = (whole(shape), shape.iter().product::<usize>());
    for (range, &size) in region.iter_mut().zip(shape) {
        stride /= size;
        *range = flat.start / stride % size..(flat.end - 1) / stride % size + 1;
        if range.len() > 1 {
            break;
        }
    }
    let positions = flat_range(shape, &region);
    (region, positions)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::op::UnaryOp;
    use crate::types::{DType, Scalar};

    /// Multiplies the factors into the sizes of axes, starting a new axis after each factor that is marked.
    fn grouped(factors: &[(usize, bool)]) -> Vec<usize> {
        factors.split_inclusive(|(_, ends)| *ends).map(|axis| axis.iter().map(|(size, _)| size).product()).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_region_of_any_reshape_has_the_right_elements(
            (before, after) in prop::collection::vec((1..5usize, any::<bool>()), 1..6)
                .prop_flat_map(|factors| (Just(factors.clone()), Just(factors).prop_shuffle())),
            ends in any::<[[usize; 2]; 6]>(),
        ) {
            let [before, after] = [before, after].map(|factors| TensorType::new(DType::I32, grouped(&factors)).unwrap());
            let counting = Constant::literal(Array::from_fn(before.clone(), |at| Scalar::Int(at as i64)));
            let negated = Constant::computed(Op::Unary(UnaryOp::Neg), vec![counting], before);
            let reshaped = Constant::computed(Op::Reshape, vec![negated], after.clone());
            let range = |(size, [a, b]): (&usize, [usize; 2])| (a % size).min(b % size)..(a % size).max(b % size) + 1;
            let region: Region = after.shape.iter().zip(ends).map(range).collect();
            let expected = reshaped.read().unwrap().select(&Layout::contiguous(&after.shape).region(spans(&region)));
            prop_assert_eq!(reshaped.region(region).read().unwrap(), expected);
        }
    }
}
