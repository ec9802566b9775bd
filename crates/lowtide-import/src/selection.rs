//! Top-k and sorting, built from reductions because the IR has no sort primitive.

use lowtide_error::Result;
use lowtide_ir::BinaryOp::{Equal, Xor};
use lowtide_ir::{Builder, DType, NodeId, ReduceOp, Scalar};

/// The lowest and highest values of a type.
pub(crate) fn extremes(dtype: DType) -> [Scalar; 2] {
    let unused_bits = 64 - 8 * dtype.size();
    match dtype {
        DType::Bool => [false, true].map(Scalar::Bool),
        DType::U8 | DType::U16 | DType::U32 => [0, (u64::MAX >> unused_bits) as i64].map(Scalar::Int),
        _ if dtype.is_float() => [f64::NEG_INFINITY, f64::INFINITY].map(Scalar::Float),
        _ => [i64::MIN >> unused_bits, i64::MAX >> unused_bits].map(Scalar::Int),
    }
}

/// The first `count` elements of `x` in sorted order along `axis`, and their indices.
///
/// This is a selection sort, with a pass over `x` for each element. It is stable, and NaN counts as the largest value.
pub(crate) fn top_k(b: &mut Builder, x: NodeId, axis: usize, count: usize, descending: bool) -> Result<[NodeId; 2]> {
    let (mut shape, dtype) = (b.shape(x).to_vec(), b.dtype(x));
    let positions = b.tabulate(DType::I64, &[shape[axis]], |position| Scalar::Int(position as i64))?;
    let positions = b.along_axis(positions, x, axis)?;
    let [lowest, highest] = extremes(dtype);
    let (op, worst) = if descending { (ReduceOp::Max, lowest) } else { (ReduceOp::Min, highest) };
    let (worst, is_number) = (b.scalar(dtype, worst), b.binary(Equal, x, x)?);
    let numbers = b.select(is_number, x, worst)?;
    // Each pass ranks the elements, and picks the first of the highest rank. Elements that were already picked get the
    // lowest rank. NaN ranks above the best number when descending, and below it when ascending.
    let ranks: [i64; 3] = if descending { [0, 1, 2] } else { [0, 2, 1] };
    let [low_rank, best_rank, nan_rank] = ranks.map(|rank| b.scalar(DType::U8, rank));
    shape[axis] = 0;
    let (mut remains, mut picks) = (b.scalar(DType::Bool, true), vec![b.full(DType::I64, &shape, 0i64)?]);
    for _ in 0..count {
        let candidates = b.select(remains, numbers, worst)?;
        let best = b.reduce(op, candidates, &[axis], true)?;
        let is_best = b.binary(Equal, x, best)?;
        let rank = b.select(is_best, best_rank, low_rank)?;
        let rank = b.select(is_number, rank, nan_rank)?;
        let rank = b.select(remains, rank, low_rank)?;
        let pick = b.reduce(ReduceOp::ArgMax, rank, &[axis], true)?;
        let is_picked = b.binary(Equal, positions, pick)?;
        remains = b.binary(Xor, remains, is_picked)?;
        picks.push(pick);
    }
    let indices = b.concat(&picks, axis)?;
    Ok([b.gather_elements(x, indices, axis, false)?, indices])
}
