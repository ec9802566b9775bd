//! Lowers the operators that read elements by index, including NumPy-style advanced indexing.
//!
//! All become the IR's gathers. A boolean mask works only if it is constant, because its values decide the result's
//! shape.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{BinaryOp, Builder, DType, Layout, NodeId, Scalar, ShapeText};

use crate::aten::call::{Call, to_size, wrap_axis};
use crate::aten::entry::{Entry, contiguous, general, out_of_place};
use crate::aten::tensors::Value;

pub(super) const OPERATORS: &[Entry] = &[
    contiguous("embedding", "weight indices padding_idx=-1 scale_grad_by_freq=False sparse=False", |c| {
        let (table, indices) = (c.node("weight")?, c.node("indices")?);
        let dtype = c.dtype(indices);
        ensure!(dtype.is_integer(), Input, "the embedding expects integer indices such as i64, but was given {dtype}");
        c.builder().gather(table, indices, 0, false)
    }),
    out_of_place("index_select", "self dim index", |c| {
        let (x, indices) = (c.node("self")?, c.node("index")?);
        let axis = c.axis("dim", c.rank(x))?;
        let b = c.builder();
        let indices = b.reshape(indices, &[b.ty(indices).elements()])?;
        b.gather(x, indices, axis, false)
    }),
    contiguous("gather", "self dim index sparse_grad=False", |c| {
        let (x, indices) = (c.node("self")?, c.node("index")?);
        let axis = wrap_axis(c.int("dim")?, c.rank(x))?;
        c.builder().gather_elements(x, indices, axis, false)
    }),
    contiguous("take_along_dim", "self indices dim:i", |c| {
        let (x, indices) = (c.node("self")?, c.node("indices")?);
        let (axis, mut shape, mut picked) = (c.axis("dim", c.rank(x))?, c.shape(x), c.shape(indices));
        ensure!(shape.len() == picked.len(), Input, "the indices do not have as many axes as the tensor");
        for other in (0..shape.len()).filter(|&other| other != axis) {
            shape[other] = if shape[other] == 1 { picked[other] } else { shape[other] };
            picked[other] = shape[other];
        }
        let b = c.builder();
        let (x, indices) = (b.broadcast(x, &shape)?, b.broadcast(indices, &picked)?);
        b.gather_elements(x, indices, axis, true)
    }),
    contiguous("take", "self index", |c| {
        let (x, indices) = (c.node("self")?, c.node("index")?);
        let flat = c.builder().reshape_inferring(x, &[-1])?;
        c.builder().gather(flat, indices, 0, true)
    }),
    general("index _unsafe_index", "self indices:L", |c| {
        let x = c.node("self")?;
        let indices = advanced_indices(c, x)?;
        let y = index(c.builder(), x, &indices)?;
        Ok(c.opaque_result(y))
    }),
    contiguous("masked_select", "self mask", |c| {
        let (x, mask) = (c.node("self")?, c.node("mask")?);
        let shape = lowtide_ir::broadcast_shapes(&c.shape(x), &c.shape(mask))?;
        let (x, mask) = (c.builder().broadcast(x, &shape)?, c.builder().broadcast(mask, &shape)?);
        let coordinates = nonzero(c, mask)?;
        c.builder().gather_points(x, &coordinates, false)
    }),
    contiguous("nonzero argwhere", "self", |c| {
        let coordinates = c.node("self").and_then(|x| nonzero(c, x))?;
        c.builder().stack(&coordinates, 1)
    }),
    general("where nonzero_numpy", "self", |c| {
        let coordinates = c.node("self").and_then(|x| nonzero(c, x))?;
        Ok(Value::List(coordinates.into_iter().map(|along| c.opaque_result(along)).collect()))
    }),
    contiguous("one_hot", "self num_classes=-1", |c| {
        let x = c.node("self")?;
        let classes = match c.int("num_classes")? {
            -1 => c.known(x, "the number of classes")?.iter().map(Scalar::to_i64).max().unwrap_or(0).saturating_add(1),
            classes => classes,
        };
        let b = c.builder();
        let x = b.unsqueeze(x, b.rank(x))?;
        let hits = matches_position(b, x, to_size("num_classes", classes)?, b.rank(x) - 1)?;
        b.cast(hits, DType::I64)
    }),
];

/// A one-hot mask of `indices` along `axis`, where they have size 1 and the mask has `size`. An index that is out of
/// range fails the call.
pub(super) fn matches_position(b: &mut Builder, indices: NodeId, size: usize, axis: usize) -> Result<NodeId> {
    let positions = b.tabulate(DType::I64, &[size], |n| Scalar::Int(n as i64))?;
    let checked = b.gather(positions, indices, 0, false)?;
    let along: Vec<usize> = (0..b.rank(indices)).map(|i| if i == axis { size } else { 1 }).collect();
    let positions = b.reshape(positions, &along)?;
    b.binary(BinaryOp::Equal, checked, positions)
}

/// The coordinates of the true elements of a constant, one vector for each axis.
fn nonzero(c: &mut Call, mask: NodeId) -> Result<Vec<NodeId>> {
    let values = c.known(mask, "the number of selected elements")?;
    let hits: Vec<usize> = values.iter().enumerate().filter(|(_, value)| value.to_bool()).map(|(n, _)| n).collect();
    let Layout { shape, strides, .. } = Layout::contiguous(values.shape());
    let along = |(size, stride): (usize, isize)| {
        c.builder().tabulate(DType::I64, &[hits.len()], |n| Scalar::Int((hits[n] / stride as usize % size) as i64))
    };
    shape.into_iter().zip(strides).map(along).collect()
}

/// Reads the `indices` argument as pairs of an axis of `x` and an integer tensor. A boolean mask becomes one pair for
/// each of its axes.
pub(super) fn advanced_indices(c: &mut Call, x: NodeId) -> Result<Vec<(usize, NodeId)>> {
    let (shape, mut axis, mut pairs) = (c.shape(x), 0, Vec::new());
    for item in c.items("indices") {
        let Value::Tensor(tensor) = item else {
            axis += 1;
            continue;
        };
        let index = c.tensors.read(tensor)?;
        let mut coordinates = vec![index];
        if matches!(c.dtype(index), DType::Bool | DType::U8) {
            let mask = c.shape(index);
            let fits = !mask.is_empty() && shape.get(axis..).is_some_and(|rest| rest.starts_with(&mask));
            ensure!(fits, Input, "a mask of shape {} does not suit shape {}", ShapeText(&mask), ShapeText(&shape));
            coordinates = nonzero(c, index)?;
        }
        for along in coordinates {
            ensure!(axis < shape.len(), Input, "there are too many indices for shape {}", ShapeText(&shape));
            pairs.push((axis, along));
            axis += 1;
        }
    }
    Ok(pairs)
}

/// Computes `x[indices]` by NumPy's rule. If the indexed axes are adjacent, the indices' shape takes their place.
/// Otherwise it comes first in the result.
pub(super) fn index(b: &mut Builder, x: NodeId, indices: &[(usize, NodeId)]) -> Result<NodeId> {
    let (axes, nodes): (Vec<usize>, Vec<NodeId>) = indices.iter().copied().unzip();
    let first = match *indices {
        [] => bail!(Unsupported, "there is no index"),
        [(axis, only)] => return b.gather(x, only, axis, true),
        [(first, _), ..] => first,
    };
    let is_adjacent = axes[axes.len() - 1] - first + 1 == axes.len();
    if is_adjacent && let Some(result) = index_separably(b, x, indices)? {
        return Ok(result);
    }
    let order: Vec<usize> = axes.iter().copied().chain((0..b.rank(x)).filter(|axis| !axes.contains(axis))).collect();
    let front = b.permute(x, &order)?;
    let picked = b.gather_points(front, &nodes, true)?;
    if !is_adjacent {
        return Ok(picked);
    }
    let (rank, new) = (b.rank(picked), b.rank(picked) + axes.len() - b.rank(x));
    b.permute(picked, &(new..new + first).chain(0..new).chain(new + first..rank).collect::<Vec<_>>())
}

/// Lowers `x[.., rows[:, None], columns]` as one small gather for each axis, or returns `None` if the indices are not
/// of that form. Decomposed resizing and padding index in this way.
fn index_separably(b: &mut Builder, mut x: NodeId, indices: &[(usize, NodeId)]) -> Result<Option<NodeId>> {
    let count = indices.len();
    let varies_alone = |(n, &(_, index)): (usize, &(usize, NodeId))| {
        let own = b.rank(index).checked_sub(count - n).map_or(1, |axis| b.shape(index)[axis]);
        b.rank(index) <= count && own == b.ty(index).elements()
    };
    if !indices.iter().enumerate().all(varies_alone) || indices.iter().all(|&(_, index)| b.rank(index) < count) {
        return Ok(None);
    }
    for &(axis, index) in indices {
        let line = b.reshape(index, &[b.ty(index).elements()])?;
        x = b.gather(x, line, axis, true)?;
    }
    Ok(Some(x))
}
