//! Lowers the ONNX operators that write elements by index.
//!
//! The IR has no scatter primitive, so the direction is reversed: each element of the result finds the updates that are
//! aimed at it.

use lowtide_error::{Result, ensure};
use lowtide_ir::BinaryOp::{self, Equal};
use lowtide_ir::{Builder, DType, NodeId, ReduceOp, Scalar};

use super::common::{iota, keep_where};
use super::index::gather_nd;
use super::reduce::identity;
use crate::onnx::call::{Call, known};
use crate::onnx::operator::{Operator, one};

/// Indices that are not constant are compared with every position. This limits the number of comparisons.
const MAX_COMPARISONS: usize = 1 << 26;

pub const OPERATORS: &[Operator] = &[
    one("Scatter", scatter_elements).attributes("axis"),
    one("ScatterElements", scatter_elements).attributes("axis reduction"),
    one("ScatterND", scatter_nd).attributes("reduction"),
];

type Reduction = Option<(ReduceOp, BinaryOp)>;

fn reduction(c: &Call) -> Result<Reduction> {
    let options = [
        ("none", None),
        ("add", Some((ReduceOp::Sum, BinaryOp::Add))),
        ("mul", Some((ReduceOp::Product, BinaryOp::Mul))),
        ("max", Some((ReduceOp::Max, BinaryOp::Max))),
        ("min", Some((ReduceOp::Min, BinaryOp::Min))),
    ];
    c.choice("reduction", &options)
}

/// The row-major position of each element. Gathering from it resolves indices, and fails on those out of range.
pub fn positions(b: &mut Builder, shape: &[usize]) -> Result<NodeId> {
    b.tabulate(DType::I32, shape, |position| Scalar::Int(position as i64))
}

fn scatter_elements(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let [data, indices, updates] = c.first()?;
    let shape = b.shape(data).to_vec();
    let all = positions(b, &shape)?;
    let targets = b.gather_elements(all, indices, c.axis(0, shape.len())?, true)?;
    scatter(b, data, shape.len(), targets, updates, reduction(c)?)
}

fn scatter_nd(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let [data, indices, updates] = c.first()?;
    let axes = b.shape(indices).last().map_or(usize::MAX, |&axes| axes);
    ensure!(axes <= b.rank(data), Input, "indices of type {} do not fit data of type {}", b.ty(indices), b.ty(data));
    let rows = b.shape(data)[..axes].to_vec();
    let all = positions(b, &rows)?;
    let targets = gather_nd(b, all, indices, 0)?;
    scatter(b, data, axes, targets, updates, reduction(c)?)
}

/// Scatters `updates` into `data`, whose first `axes` axes are flattened into rows. `targets` gives the destination of
/// each row of `updates`. Without a reduction, the last update to a row wins.
pub fn scatter(
    b: &mut Builder,
    data: NodeId,
    axes: usize,
    targets: NodeId,
    updates: NodeId,
    reduction: Reduction,
) -> Result<NodeId> {
    let shape = b.shape(data).to_vec();
    let (rows, width) = (shape[..axes].iter().product::<usize>(), shape[axes..].iter().product::<usize>());
    let count = b.ty(targets).elements();
    if count == 0 {
        return Ok(data);
    }
    let (data, updates) = (b.reshape(data, &[rows, width])?, b.reshape(updates, &[count, width])?);
    let result = if let Some((reduce, combine)) = reduction {
        let hits = hits(b, rows, targets, width)?;
        let hits = b.unsqueeze(hits, 2)?;
        let terms = keep_where(b, hits, updates, identity(reduce, b.dtype(data)))?;
        let total = b.reduce(reduce, terms, &[1], false)?;
        b.binary(combine, data, total)?
    } else {
        let (sources, both) = (sources(b, rows, targets)?, b.concat(&[data, updates], 0)?);
        b.gather(both, sources, 0, false)?
    };
    b.reshape(result, &shape)
}

/// For each row of the result, its index in the concatenation of the original rows and the updates.
fn sources(b: &mut Builder, rows: usize, targets: NodeId) -> Result<NodeId> {
    if let Some(targets) = known(b, targets)? {
        let mut sources: Vec<usize> = (0..rows).collect();
        targets.iter().enumerate().for_each(|(update, target)| sources[target.to_i64() as usize] = rows + update);
        return b.tabulate(DType::I32, &[rows], |row| Scalar::Int(sources[row] as i64));
    }
    let (hits, count) = (hits(b, rows, targets, 1)?, b.ty(targets).elements());
    let updates = b.tabulate(DType::I32, &[count], |update| Scalar::Int((rows + update) as i64))?;
    let own = positions(b, &[rows, 1])?;
    let candidates = b.select(hits, updates, own)?;
    b.reduce(ReduceOp::Max, candidates, &[1], false)
}

/// A mask of shape `[rows, updates]` that is true where the update is aimed at the row.
fn hits(b: &mut Builder, rows: usize, targets: NodeId, width: usize) -> Result<NodeId> {
    let count = b.ty(targets).elements();
    ensure!(
        rows.saturating_mul(count).saturating_mul(width) <= MAX_COMPARISONS,
        Unsupported,
        "lowtide lacks a scatter of {count} updates into {rows} places, unless it replaces at constant indices"
    );
    let (targets, rows) = (b.reshape(targets, &[count])?, iota(b, rows, 1)?);
    let rows = b.cast(rows, b.dtype(targets))?;
    b.binary(Equal, rows, targets)
}
