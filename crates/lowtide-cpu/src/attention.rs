//! Scaled dot-product attention with an online softmax, as in FlashAttention (Dao and others, 2022), so the whole
//! matrix of scores is never stored.
//!
//! Queries are `[B, H, Q, D]`, keys `[B, H, K, D]`, values `[B, H, K, E]` and the output `[B, H, Q, E]`, all with
//! contiguous rows. Each query keeps its largest score and its sum of weights so far. The output accumulates the
//! weighted sum of the values, and is rescaled whenever the largest score grows.
//!
//! ```text
//! for each head and block of queries:                      (one unit)
//!     for each block of keys:
//!         pack the transposed keys and the values into panels
//!         for each group of 24 queries:
//!             scores = queries x keys
//!             turn the scores into weights, and rescale the output so far
//!             output += weights x values
//!             after the last block of keys, divide by the sum of weights
//! ```

use std::ops::Range;

use lowtide_compile::AttentionKernel;
use lowtide_ir::Attention;

use crate::buffers::View;
use crate::context::{Context, Outcome, Task};
use crate::copy::copy;
use crate::job::Job;
use crate::machine::{Machine, Split};
use crate::matmul::pack_panel;
use crate::matrix::Matrix;
use crate::ranges::{even_size, part, pieces};
use crate::simd::four::{self, Four};
use crate::simd::loops::map;
use crate::simd::{Arithmetic, Simd, Vector, dispatch, math, unroll};
use crate::tile::{Prefetch, TILE_ROWS, multiply_panel, padded};

/// The most keys in a block.
const MAX_KEYS: usize = 256;
/// The number of queries in a group. Their scores against one block of keys fit in the first-level cache.
const QUERIES_AT_ONCE: usize = 4 * TILE_ROWS;
/// The most queries in a unit. It is enough to amortise the packing of the keys and values.
const MAX_QUERIES: usize = 256;
/// The exponential of anything less is nearly subnormal, and would be flushed to zero in the product anyway.
const NEGLIGIBLE: f32 = -87.3;

pub struct AttentionJob {
    simd: Simd,
    query: View<4>,
    key: View<4>,
    value: View<4>,
    bias: Option<View<4>>,
    output: View<4>,
    options: Attention,
    /// The number of blocks of queries in a head. A unit is one such block.
    blocks: usize,
    keys_at_once: usize,
    /// The sizes of the packed keys, the packed values, the scores and one row of the bias. The queries' [`Totals`]
    /// follow them in the scratch.
    scratch_floats: [usize; 4],
    split: Split,
}

/// The running state of one query's softmax.
#[derive(Clone, Copy)]
struct Totals {
    largest: f32,
    /// The sum of `exp(score - largest)` over the keys so far.
    weight: f32,
}

impl AttentionJob {
    pub fn new(kernel: &AttentionKernel, machine: Machine) -> Self {
        let [query, key, value, output] =
            [&kernel.query, &kernel.key, &kernel.value, &kernel.output].map(View::<4>::new);
        let ([batch, heads, queries, depth], [_, _, keys, width], simd) = (query.shape, value.shape, machine.simd);
        let blocks =
            queries.div_ceil(MAX_QUERIES).max(machine.threads.div_ceil(batch * heads).min(queries.div_ceil(24)));
        let (keys_at_once, block_queries) = (padded(even_size(keys, MAX_KEYS)), queries.div_ceil(blocks));
        let scratch_floats = [depth, padded(width), QUERIES_AT_ONCE.min(queries), 1].map(|rows| rows * keys_at_once);
        let cycles = (block_queries + 8) * keys * (depth + width + 32) / simd.lanes() / 2;
        let bytes = scratch_floats.iter().sum::<usize>() * size_of::<f32>() + block_queries * size_of::<Totals>();
        let split = machine.split(batch * heads * blocks, cycles).with_scratch(bytes);
        let (bias, options) = (kernel.bias.as_ref().map(View::new), kernel.options);
        Self { simd, query, key, value, bias, output, options, blocks, keys_at_once, scratch_floats, split }
    }

    /// Computes the output for one block of queries.
    ///
    /// # Safety
    /// `task` must be [valid](crate::job) for this job, and `unit` must be one of its units.
    unsafe fn run_unit(&self, task: &Task, unit: usize) {
        let ([_, heads, query_count, depth], [_, _, key_count, width]) = (self.query.shape, self.value.shape);
        let (simd, head) = (self.simd, [unit / self.blocks / heads, unit / self.blocks % heads]);
        let queries = part(query_count, self.blocks, unit % self.blocks);
        let [query, key, value, output] =
            [&self.query, &self.key, &self.value, &self.output].map(|view| view.matrix(task.buffers, head));
        let bias = self.bias.map(|bias| bias.matrix(task.buffers, head));
        let mut scratch = task.scratch;
        let [packed_keys, packed_values, scores, bias_row] = self.scratch_floats.map(|len| scratch.take::<f32>(len));
        let totals = scratch.take::<Totals>(queries.len());
        let scores = Matrix::row_major(scores, self.keys_at_once);
        let key_panel = |first: usize| {
            Matrix::row_major(packed_keys.wrapping_add(first * depth), simd.panel().min(self.keys_at_once - first))
        };
        let value_panel = |first: usize| {
            let start = packed_values.wrapping_add(first * self.keys_at_once);
            Matrix::row_major(start, simd.panel().min(padded(width) - first))
        };
        let visible = |queries_end: usize| if self.options.causal { key_count.min(queries_end) } else { key_count };
        // SAFETY: `queries`, `keys` and `columns` are within the checked operands, and these output rows belong to this
        // task alone. The panels, the scores and the totals were taken from private scratch, sized in `new` for
        // `keys_at_once` keys. The first block of keys writes each total before a later one reads it.
        unsafe {
            for keys in pieces(visible(queries.end), self.keys_at_once) {
                for columns in pieces(keys.len(), simd.panel()) {
                    let source = key.from(keys.start + columns.start, 0).transposed();
                    pack_panel(simd, source, key_panel(columns.start), [depth, columns.len()]);
                }
                for columns in pieces(width, simd.panel()) {
                    let source = value.from(keys.start, columns.start);
                    pack_panel(simd, source, value_panel(columns.start), [keys.len(), columns.len()]);
                }
                for rows in pieces(queries.len(), QUERIES_AT_ONCE) {
                    let totals = totals.add(rows.start);
                    let rows = queries.start + rows.start..queries.start + rows.end;
                    let keys = keys.start..keys.end.min(visible(rows.end));
                    if keys.is_empty() {
                        continue;
                    }
                    for columns in pieces(keys.len(), simd.panel()) {
                        let matrices =
                            [query.from(rows.start, 0), key_panel(columns.start), scores.from(0, columns.start)];
                        multiply_panel(simd, matrices, [rows.len(), depth, columns.len()], false, Prefetch::NONE);
                    }
                    let tile = Scores { job: self, rows: rows.clone(), keys: keys.clone(), scores, bias, bias_row };
                    dispatch!(simd, scores_to_weights(&tile, totals, output));
                    for columns in pieces(width, simd.panel()) {
                        let matrices = [scores, value_panel(columns.start), output.from(rows.start, columns.start)];
                        multiply_panel(
                            simd,
                            matrices,
                            [rows.len(), keys.len(), columns.len()],
                            keys.start > 0,
                            Prefetch::NONE,
                        );
                    }
                    if keys.end == visible(rows.end) {
                        dispatch!(simd, divide_by_total(self, rows, totals, output));
                    }
                }
            }
        }
    }
}

impl Job for AttentionJob {
    fn name(&self) -> &'static str {
        "online softmax"
    }

    fn split(&self) -> Split {
        self.split
    }

    unsafe fn run(&self, context: &mut Context) -> Outcome {
        // SAFETY: `Context::run` made the task from this job's split, and `unit` is one of its units.
        context
            .run_products(self.split, &|task| task.units.clone().for_each(|unit| unsafe { self.run_unit(&task, unit) }))
    }
}

/// The scores of a group of queries (`rows`) against a block of keys.
///
/// `run_unit` builds it so that `scores` has a row of scratch for each query, padded to whole vectors, and `bias_row`
/// has one more. `bias` is the checked operand for the whole head.
struct Scores<'a> {
    job: &'a AttentionJob,
    rows: Range<usize>,
    keys: Range<usize>,
    scores: Matrix<f32>,
    bias: Option<Matrix<f32>>,
    bias_row: *mut f32,
}

/// Replaces the scores with softmax weights, and rescales the queries' totals and outputs to the new maximum.
///
/// # Safety
/// `tile` must be as [`Scores`] describes. `totals` must have an entry for each of its queries, initialised unless this
/// is the first block of keys. `output` must be the head's, and no other thread may use those rows of it.
#[inline(always)]
unsafe fn scores_to_weights<V: Vector>(tile: &Scores, totals: *mut Totals, output: Matrix<f32>) {
    let Scores { job, rows, keys, .. } = tile;
    let (whole, width) = (keys.len().next_multiple_of(V::LANES), job.output.shape[3]);
    let mut maxima = [0.0; QUERIES_AT_ONCE];
    // SAFETY: every index is below `rows.len()`, for which the caller guarantees the scores, totals and output rows.
    // The scores are padded to `whole`, and a total is read only after the first block of keys.
    unsafe {
        for (index, maximum) in maxima[..rows.len()].iter_mut().enumerate() {
            // Starting from a finite value avoids `-inf - -inf`, which is NaN, while all of a row's keys are masked.
            let before = if keys.start == 0 { f32::MIN } else { (*totals.add(index)).largest };
            *maximum = scale_and_mask::<V>(tile, index).max(before);
        }
        for first in (0..rows.len()).step_by(4) {
            // Where fewer than four rows remain, the last one is repeated.
            let indices = four::each!(i => (first + i).min(rows.len() - 1));
            let (starts, shift) = (indices.map(|index| tile.scores.at(index, 0)), four::each!(i => maxima[indices[i]]));
            let mut sums = Four::<V>::zero();
            for at in (0..whole).step_by(V::LANES) {
                let scores = Four(four::each!(i => V::load(starts[i].add(at)) - V::splat(shift[i])));
                let weights = math::exp_nonpositive(scores, NEGLIGIBLE);
                unroll!(i < 4 => { weights.0[i].store(starts[i].add(at)) });
                sums = sums + weights;
            }
            for (index, sum) in (first..rows.len()).zip(sums.0) {
                let (largest, mut weight, row) = (maxima[index], sum.fold(V::add), output.at(rows.start + index, 0));
                if keys.start > 0 {
                    let before = *totals.add(index);
                    let decay = (before.largest - largest).exp();
                    weight += before.weight * decay;
                    map!(V, [sum] = [row], row, width => sum * V::splat(decay));
                }
                *totals.add(index) = Totals { largest, weight };
            }
        }
    }
}

/// Applies the scale, the bias and the causal mask to one row of scores, and masks its padding. Returns the largest
/// score, which may ignore a NaN.
///
/// # Safety
/// `tile` must be as [`Scores`] describes, and `index` must be less than its number of queries.
#[inline(always)]
unsafe fn scale_and_mask<V: Vector>(tile: &Scores, index: usize) -> f32 {
    let Scores { job, rows, keys, .. } = tile;
    let (row, query, len) = (tile.scores.at(index, 0), rows.start + index, keys.len());
    let (scale, hidden) = (V::splat(job.options.scale.0), V::splat(f32::NEG_INFINITY));
    let seen = if job.options.causal { len.min((query + 1).saturating_sub(keys.start)) } else { len };
    // SAFETY: the row of scores and `bias_row` are padded to whole vectors, as `Scores` describes. The bias is read
    // only at this query and these keys.
    unsafe {
        let bias = tile.bias.map(|bias| bias.from(query, keys.start)).map(|bias| match bias.column_stride {
            1 => bias.start,
            _ => {
                copy(job.simd, bias, Matrix::row_major(tile.bias_row, 0), [1, len]);
                tile.bias_row
            }
        });
        let mut largest = hidden;
        for at in (0..len).step_by(V::LANES) {
            let mut score = match bias {
                None => V::load(row.add(at)) * scale,
                Some(bias) => V::load(row.add(at)).mul_add(scale, V::load_some(bias.add(at), len - at)),
            };
            if at + V::LANES > seen {
                score = score.keep_first(seen.saturating_sub(at), hidden);
            }
            score.store(row.add(at));
            largest = score.max(largest);
        }
        largest.fold(V::max)
    }
}

/// Finishes some rows of the output by dividing each by its sum of weights.
///
/// # Safety
/// `totals` must have an initialised entry for each of `rows`. Those must be rows of `output` that no other thread
/// uses.
#[inline(always)]
unsafe fn divide_by_total<V: Vector>(
    job: &AttentionJob,
    rows: Range<usize>,
    totals: *const Totals,
    output: Matrix<f32>,
) {
    for (index, query) in rows.enumerate() {
        let (row, width) = (output.at(query, 0), job.output.shape[3]);
        // SAFETY: `query` is one of `rows`, for which the caller guarantees a total and an output row of `width`
        // floats.
        unsafe {
            let weight = (*totals.add(index)).weight;
            if weight == 0.0 && job.options.zero_masked_rows {
                row.write_bytes(0, width);
            } else {
                let factor = V::splat(1.0 / weight);
                map!(V, [sum] = [row], row, width => sum * factor);
            }
        }
    }
}
