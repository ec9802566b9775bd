//! Kernels that work along one axis of a contiguous tensor.

use std::ops::RangeInclusive;

use lowtide_compile::{CumSum, Fault, Gather, Reduce, RowOp, Rows};
use lowtide_error::Result;

use super::{Args, Grid, Launch, Site, quads, shape, type_name, typed};
use crate::card::Card;
use crate::kernels::KERNELS;

const THREADS: usize = 256;
const WARP: usize = 32;

/// The lengths that keep a warp busy and fit in its registers, and the warps that a multiprocessor then has room for.
const SHORT_ROWS: RangeInclusive<usize> = 64..=1024;
const SHORT_ROW_WARPS: usize = 16;

/// At least the size of a `State` in `reduce.cu`.
const STATE_BYTES: usize = 16;

/// How the threads of a reduction share its work.
pub struct Teams {
    outer: usize,
    inner: usize,
    columns: usize,
    lanes: usize,
    parts: usize,
}

impl Teams {
    pub fn new(card: &Card, reduce: &Reduce) -> Self {
        let [outer, count, inner] = shape(&reduce.input);
        let mut teams = Self::unsplit(card, [outer, count, inner]);
        // A second launch pays only if each thread of the first has much to do.
        let room = 4 * card.multiprocessors / teams.grid().blocks;
        if count / teams.lanes >= 64 {
            teams.parts = room.clamp(1, count / teams.lanes / 8);
        }
        teams
    }

    fn unsplit(card: &Card, [outer, count, inner]: [usize; 3]) -> Self {
        // Narrower teams make more blocks, and eight neighbours still fill a sector of memory.
        let widest = if outer * inner < WARP * card.multiprocessors { 8 } else { WARP };
        let columns = inner.next_power_of_two().min(widest);
        Self { outer, inner, columns, lanes: count.div_ceil(4).next_power_of_two().min(THREADS / columns), parts: 1 }
    }

    pub fn scratch_bytes(&self) -> usize {
        if self.parts == 1 { 0 } else { self.outer * self.parts * self.inner * STATE_BYTES }
    }

    fn grid(&self) -> Grid {
        let threads = self.outer * self.inner.next_multiple_of(self.columns) * self.lanes;
        Grid { parts: self.parts, shared_bytes: THREADS * STATE_BYTES, ..Grid::flat(threads, THREADS) }
    }
}

pub fn reduce(site: &Site, reduce: &Reduce) -> Result<Vec<Launch>> {
    let [outer, whole_count, inner] = shape(&reduce.input);
    let launch = |teams: &Teams, count, earlier_parts, parts| {
        let source = typed("reduce.cu", &reduce.input, &reduce.output).with("OP", format!("{:?}", reduce.op));
        Args::default()
            .operand(&reduce.input)
            .operand(&reduce.output)
            .buffer(earlier_parts)
            .buffer(parts)
            .divisors([teams.columns, teams.lanes, inner.div_ceil(teams.columns)])
            .counts([outer, count, inner, whole_count])
            .indexing(teams.grid().blocks * THREADS)
            .launch(source, teams.grid())
    };
    let teams = Teams::new(site.card, reduce);
    if teams.parts == 1 {
        return Ok(vec![launch(&teams, whole_count, None, None)?]);
    }
    let last = Teams::unsplit(site.card, [outer, teams.parts, inner]);
    Ok(vec![launch(&teams, whole_count, None, site.scratch())?, launch(&last, teams.parts, site.scratch(), None)?])
}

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

pub fn rows(site: &Site, Rows { op, input, output }: &Rows) -> Result<Launch> {
    let [rows, length] = shape(input);
    let (logarithm, epsilon, centered, scale, bias) = match *op {
        RowOp::Softmax { log } => (log, 0.0, false, None, None),
        RowOp::Normalize { epsilon, centered, scale, bias } => (false, epsilon, centered, scale, bias),
    };
    let is_softmax = matches!(op, RowOp::Softmax { .. });
    let mut args = Args::default();
    args.operand(input).operand(output).buffer(scale).buffer(bias);
    if !is_softmax && SHORT_ROWS.contains(&length) && [input, output].iter().all(|it| site.has_vectors(it, 1, 4)) {
        let source = typed("short_rows.cu", input, output).with("QUADS", quads(length).div_ceil(WARP));
        let warps = rows.min(SHORT_ROW_WARPS * site.card.multiprocessors);
        args.counts([rows, length, centered.into()]).float(epsilon);
        return args.launch(source, Grid::flat(warps * WARP, 4 * WARP));
    }
    // Few rows want many threads each, to be quick; many want few, to share less.
    let quads_per_lane = if rows < 1024 { 1 } else { 4 };
    let lanes = quads(length).div_ceil(quads_per_lane).next_power_of_two().min(1024);
    let source = typed("rows.cu", input, output).with("SOFTMAX", is_softmax);
    let grid = Grid::flat(rows * lanes, if lanes > WARP { lanes } else { 4 * WARP });
    args.divisors([lanes])
        .counts([rows, length, logarithm.into(), centered.into()])
        .float(epsilon)
        .indexing(rows * lanes)
        .launch(source, Grid { shared_bytes: WARP * size_of::<f32>(), ..grid })
}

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
