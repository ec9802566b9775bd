//! Launches the kernels that work along one axis of a contiguous tensor: reductions, cumulative sums, softmax,
//! normalisation and gathers.

use std::ops::RangeInclusive;

use lowtide_compile::{CumSum, Fault, Gather, Reduce, RowOp, Rows};
use lowtide_error::Result;

use super::{Args, Grid, Launch, Site, is_vectorizable, quads, shape, type_name, typed};
use crate::card::Card;
use crate::kernels::KERNELS;

const THREADS: usize = 256;
const WARP: usize = 32;

/// The row lengths for `short_rows.cu`: long enough to occupy a warp, and short enough to fit in its registers.
const SHORT_ROWS: RangeInclusive<usize> = 64..=1024;
/// The warps of that kernel for which a multiprocessor has registers.
const SHORT_ROW_WARPS: usize = 16;

/// At least the size of a `State` in `reduce.cu`.
const STATE_BYTES: usize = 16;

/// How the threads of `reduce.cu` share a reduction of `[outer, count, inner]` along its middle axis.
#[derive(Clone, Copy)]
pub struct ReduceTiling {
    outer: usize,
    inner: usize,
    /// The neighbouring positions along the inner axis that one team of threads takes.
    columns: usize,
    /// The threads that share each of these columns.
    lanes: usize,
    /// The blocks that share each column. With more than one, a second launch combines their results.
    pub parts: usize,
}

impl ReduceTiling {
    pub fn choose(card: &Card, reduce: &Reduce) -> Self {
        let [outer, count, inner] = shape(&reduce.input);
        let mut tiling = Self::unsplit(card, [outer, count, inner]);
        // Splitting fills an otherwise idle card, but its second launch pays off only if each thread has much to do.
        let room = 4 * card.multiprocessors / tiling.grid().blocks;
        if count / tiling.lanes >= 64 {
            tiling.parts = room.clamp(1, count / tiling.lanes / 8);
        }
        tiling
    }

    fn unsplit(card: &Card, [outer, count, inner]: [usize; 3]) -> Self {
        // Narrower teams give more blocks, and eight neighbouring f32 elements still fill a 32-byte sector of memory.
        let widest = if outer * inner < WARP * card.multiprocessors { 8 } else { WARP };
        let columns = inner.next_power_of_two().min(widest);
        Self { outer, inner, columns, lanes: count.div_ceil(4).next_power_of_two().min(THREADS / columns), parts: 1 }
    }

    /// The room for the partial results that the second launch combines.
    pub fn scratch_bytes(&self) -> usize {
        if self.parts == 1 { 0 } else { self.outer * self.parts * self.inner * STATE_BYTES }
    }

    fn grid(&self) -> Grid {
        let threads = self.outer * self.inner.next_multiple_of(self.columns) * self.lanes;
        Grid { parts: self.parts, shared_bytes: THREADS * STATE_BYTES, ..Grid::flat(threads, THREADS) }
    }
}

/// Launches `reduce.cu`, twice if the reduction is split.
pub fn reduce(site: &Site, reduce: &Reduce, tiling: &ReduceTiling) -> Result<Vec<Launch>> {
    let [outer, whole_count, inner] = shape(&reduce.input);
    let launch = |tiling: &ReduceTiling, count, earlier_parts, parts| {
        let source = typed("reduce.cu", &reduce.input, &reduce.output).with("OP", format!("{:?}", reduce.op));
        Args::default()
            .operand(&reduce.input)
            .operand(&reduce.output)
            .buffer(earlier_parts)
            .buffer(parts)
            .divisors([tiling.columns, tiling.lanes, inner.div_ceil(tiling.columns)])
            .counts([outer, count, inner, whole_count])
            .indexing(tiling.grid().blocks * THREADS)
            .launch(source, tiling.grid())
    };
    if tiling.parts == 1 {
        return Ok(vec![launch(tiling, whole_count, None, None)?]);
    }
    let last = ReduceTiling::unsplit(site.card, [outer, tiling.parts, inner]);
    Ok(vec![launch(tiling, whole_count, None, site.scratch())?, launch(&last, tiling.parts, site.scratch(), None)?])
}

/// Launches `cumsum.cu`.
pub fn cumsum(CumSum { input, output }: &CumSum) -> Result<Launch> {
    let [outer, count, inner] = shape(input);
    let threads = outer * inner * WARP;
    Args::default()
        .operand(input)
        .operand(output)
        .divisors([inner])
        .counts([count, outer * inner])
        .indexing(threads)
        .launch(typed("cumsum.cu", input, output), Grid::flat(threads, THREADS))
}

/// The arguments that both kernels for rows begin with, and the operation's `logarithm`, `centered` and `epsilon`.
fn row_arguments(Rows { op, input, output }: &Rows) -> (Args, bool, bool, f32) {
    let (logarithm, epsilon, centered, scale, bias) = match *op {
        RowOp::Softmax { log } => (log, 0.0, false, None, None),
        RowOp::Normalize { epsilon, centered, scale, bias } => (false, epsilon, centered, scale, bias),
    };
    let mut args = Args::default();
    args.operand(input).operand(output).buffer(scale).buffer(bias);
    (args, logarithm, centered, epsilon)
}

/// Whether `short_rows.cu` can run the step, provided that its operands are not in the caller's memory.
pub fn has_short_rows(Rows { op, input, output }: &Rows) -> bool {
    matches!(op, RowOp::Normalize { .. })
        && SHORT_ROWS.contains(&input.layout.shape[1])
        && [input, output].iter().all(|operand| is_vectorizable(operand, 1, 4))
}

/// Launches `short_rows.cu`.
pub fn short_rows(site: &Site, kernel @ Rows { input, output, .. }: &Rows) -> Result<Launch> {
    let ([rows, length], (mut args, _, centered, epsilon)) = (shape(input), row_arguments(kernel));
    let source = typed("short_rows.cu", input, output).with("QUADS", quads(length).div_ceil(WARP));
    let warps = rows.min(SHORT_ROW_WARPS * site.card.multiprocessors);
    args.counts([rows, length, centered.into()]).float(epsilon).launch(source, Grid::flat(warps * WARP, 4 * WARP))
}

/// Launches `rows.cu`.
pub fn rows(kernel @ Rows { op, input, output }: &Rows) -> Result<Launch> {
    let ([rows, length], (mut args, logarithm, centered, epsilon)) = (shape(input), row_arguments(kernel));
    // With few rows, more threads on each row shorten the latency. With many, fewer threads spend less time exchanging
    // sums.
    let quads_per_lane = if rows < 1024 { 1 } else { 4 };
    let lanes = quads(length).div_ceil(quads_per_lane).next_power_of_two().min(1024);
    let source = typed("rows.cu", input, output).with("SOFTMAX", matches!(op, RowOp::Softmax { .. }));
    let grid = Grid::flat(rows * lanes, if lanes > WARP { lanes } else { 4 * WARP });
    args.divisors([lanes])
        .counts([rows, length, logarithm.into(), centered.into()])
        .float(epsilon)
        .indexing(rows * lanes)
        .launch(source, Grid { shared_bytes: WARP * size_of::<f32>(), ..grid })
}

/// Launches `gather.cu`.
pub fn gather(site: &Site, Gather { data, indices, from_end, output }: &Gather) -> Result<Launch> {
    let [outer, count, inner] = shape(output);
    let threads = outer * count * quads(inner);
    let source = KERNELS
        .source("gather.cu")
        .with("Element", format!("u{}", 8 * data.dtype.size()))
        .with("Index", type_name(indices.dtype));
    Args::default()
        .operand(data)
        .operand(indices)
        .operand(output)
        .fault(site.step, Fault::IndexOutOfRange)
        .longs([data.layout.shape[1] as isize])
        .divisors([quads(inner), count])
        .counts([inner, (*from_end).into(), threads])
        .launch(source, Grid::flat(threads, THREADS))
}
