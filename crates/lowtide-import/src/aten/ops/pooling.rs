//! Lowers max, average and adaptive pooling, and the indices that max pooling can return.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{BinaryOp, Builder, DType, NodeId, PoolKind, ReduceOp, Scalar, WindowAxis};

use super::convolution::{window, with_batch};
use crate::aten::call::Call;
use crate::aten::entry::{Entry, general, out_of_place};
use crate::aten::tensors::Value;

const MAX: &str = "self kernel_size stride=[] padding=0 dilation=1 ceil_mode=False";
const AVERAGE: &str =
    "self kernel_size stride=[] padding=0 ceil_mode=False count_include_pad=True divisor_override=None";
const MEAN: PoolKind = PoolKind::Average { count_padding: false };

pub(super) const OPERATORS: &[Entry] = &[
    out_of_place("max_pool1d max_pool2d max_pool3d", MAX, |c| pool(c, PoolKind::Max)),
    general("max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices", MAX, max_pool_with_indices),
    out_of_place("avg_pool1d avg_pool2d avg_pool3d", AVERAGE, average_pool),
    out_of_place(
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d",
        "self output_size",
        |c| adaptive_pool(c, MEAN),
    ),
    general("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", "self output_size", adaptive_max_pool),
];

/// The number of spatial axes, taken from the operator's name: 2 for `max_pool2d`.
pub(super) fn spatial_rank(c: &Call) -> usize {
    c.name.chars().find_map(|letter| letter.to_digit(10)).unwrap_or(2) as usize
}

fn pool_window(c: &mut Call) -> Result<Vec<WindowAxis>> {
    let sizes = c.sizes_for("kernel_size", spatial_rank(c))?;
    window(c, &sizes)
}

fn pool(c: &mut Call, kind: PoolKind) -> Result<NodeId> {
    let (x, window, ceil) = (c.node("self")?, pool_window(c)?, c.flag("ceil_mode")?);
    with_batch(c.builder(), x, window.len() + 2, |b, x| b.pool(x, kind, &window, ceil))
}

fn average_pool(c: &mut Call) -> Result<NodeId> {
    let Some(divisor) = c.optional("divisor_override", Call::float)? else {
        let count_padding = c.flag("count_include_pad")?;
        return pool(c, PoolKind::Average { count_padding });
    };
    let mut y = pool(c, MEAN)?;
    let (x, window) = (c.node("self")?, pool_window(c)?);
    let (input, output, dtype) = (c.shape(x), c.shape(y), c.dtype(y));
    let b = c.builder();
    // The IR has no custom divisor, so each mean is multiplied by its window's size to get the sum back.
    for (axis, moves) in (input.len() - window.len()..).zip(&window) {
        let inside =
            |at: usize| (moves.source(at, moves.size).min(input[axis] as isize) - moves.source(at, 0).max(0)) as i64;
        let counts = b.tabulate(dtype, &[output[axis]], |at| inside(at).into())?;
        let counts = b.along_axis(counts, y, axis)?;
        y = b.mul(y, counts)?;
    }
    b.div(y, divisor)
}

fn adaptive_pool(c: &mut Call, kind: PoolKind) -> Result<NodeId> {
    let (x, sizes) = (c.node("self")?, c.sizes_for("output_size", spatial_rank(c))?);
    ensure!(!sizes.contains(&0), Unsupported, "the output size {sizes:?} is empty");
    with_batch(c.builder(), x, sizes.len() + 2, |b, x| b.adaptive_pool(x, kind, &sizes))
}

fn max_pool_with_indices(c: &mut Call) -> Result<Value> {
    let (x, y, window) = (c.node("self")?, pool(c, PoolKind::Max)?, pool_window(c)?);
    let taps: Vec<usize> = window.iter().map(|axis| axis.size).collect();
    let indices = indices_of_maxima(c.builder(), x, y, &taps, |axis, size, _, at, tap| {
        let (moves, last) = (window[axis], size as isize - 1);
        let (first, step) = (moves.source(at, 0), moves.dilation as isize);
        // A tap that falls in the padding is moved to the nearest tap inside, which leaves the maximum the same.
        let lowest = if first < 0 { first.rem_euclid(step) } else { first };
        moves.source(at, tap).min(last - (last - first).rem_euclid(step)).max(lowest).clamp(0, last) as usize
    })?;
    Ok(c.tuple_result(&[y, indices]))
}

fn adaptive_max_pool(c: &mut Call) -> Result<Value> {
    let (x, y) = (c.node("self")?, adaptive_pool(c, PoolKind::Max)?);
    let (input, output) = (c.shape(x), c.shape(y));
    let taps: Vec<usize> =
        (input.len() - spatial_rank(c)..input.len()).map(|i| input[i].div_ceil(output[i]) + 1).collect();
    let indices = indices_of_maxima(c.builder(), x, y, &taps, |_, size, cells, at, tap| {
        (at * size / cells + tap).min(((at + 1) * size).div_ceil(cells) - 1)
    })?;
    Ok(c.tuple_result(&[y, indices]))
}

/// The position of each maximum of `pooled` within its plane of `x`.
///
/// `source(axis, input size, output size, window, tap)` gives the coordinate that a tap reads. Few models use the
/// indices, but nodes that nothing uses are dropped, so they are always built.
fn indices_of_maxima(
    b: &mut Builder,
    x: NodeId,
    pooled: NodeId,
    taps: &[usize],
    source: impl Fn(usize, usize, usize, usize, usize) -> usize,
) -> Result<NodeId> {
    let (input, output) = (b.shape(x).to_vec(), b.shape(pooled).to_vec());
    let (count, lead) = (taps.len(), input.len() - taps.len());
    let mut positions = b.scalar(DType::I64, 0i64);
    for axis in 0..count {
        let (size, cells) = (input[lead + axis], output[lead + axis]);
        let mut shape = vec![1; 2 * count];
        (shape[axis], shape[count + axis]) = (cells, taps[axis]);
        let along = b.tabulate(DType::I64, &shape, |n| {
            Scalar::Int(source(axis, size, cells, n / taps[axis], n % taps[axis]) as i64)
        })?;
        positions = b.mul(positions, size as i64)?;
        positions = b.add(positions, along)?;
    }
    let Some(cells) = output[lead..].iter().copied().reduce(|a, b| a * b) else {
        bail!(Internal, "pooling has no axes")
    };
    let (planes, window) = (input[..lead].iter().product(), taps.iter().product());
    let positions = b.reshape(positions, &[cells, window])?;
    let flat = b.reshape(x, &[planes, input[lead..].iter().product()])?;
    let seen = b.gather(flat, positions, 1, false)?;
    // Among equal numbers PyTorch takes the first, but among several NaNs it takes the last.
    let taps = b.tabulate(DType::I64, &[window], |tap| Scalar::Int(tap as i64))?;
    let (is_number, none) = (b.binary(BinaryOp::Equal, seen, seen)?, b.scalar(DType::I64, 0i64));
    let nan_taps = b.select(is_number, none, taps)?;
    let (first, last_nan) =
        (b.reduce(ReduceOp::ArgMax, seen, &[2], false)?, b.reduce(ReduceOp::Max, nan_taps, &[2], false)?);
    let best = b.binary(BinaryOp::Max, first, last_nan)?;
    let rows = b.tabulate(DType::I64, &[cells], |cell| Scalar::Int(cell as i64))?;
    let indices = b.gather_points(positions, &[rows, best], false)?;
    b.reshape(indices, &output)
}
