//! Looks for a steady rise that lasts to the end of a series.
//!
//! Each tail of the run is cut into blocks of equal time. One line is fitted to the lowest value of each block, and
//! another to the highest, since buffers that come and go disturb only one of the two. The longest and straightest line
//! gives the rate.

use super::sawtooth::Sawtooth;
use super::{after, span};
use crate::series::Point;

/// Tails start at multiples of this fraction of the run, so the shortest is the last fifth.
const TAIL_STEP: f64 = 0.05;
const TAILS: usize = 16;

/// The numbers of blocks to try. Fewer and longer blocks can see the trend beneath a sawtooth with a longer period.
const BLOCKS: [usize; 2] = [16, 8];
const MIN_BLOCKS: usize = 6;

/// A line that was fitted to part of a series.
#[derive(Clone, Copy, Debug)]
pub struct Line {
    pub since: f64,
    pub slope: f64,
    duration: f64,
    /// The values' standard deviation about the line.
    scatter: f64,
}

/// What the search found.
#[derive(Default)]
pub struct Search {
    pub best: Option<Line>,
    /// Whether a rise was rejected because it only makes up for an earlier fall.
    pub found_cycle: bool,
}

/// Finds the line that best shows growth, if any does. A rise of less than `resolution` is noise.
pub fn search(points: &[Point], sawtooth: &Sawtooth, resolution: f64) -> Search {
    let (mut search, mut best_score) = (Search::default(), 0.0);
    for tail in (1..=TAILS).map(|index| after(points, index as f64 * TAIL_STEP)) {
        for (count, is_floor) in BLOCKS.into_iter().flat_map(|count| [(count, true), (count, false)]) {
            let Some(line) = steady_rise(&extremes(tail, count, is_floor), resolution) else { continue };
            if is_part_of_a_cycle(&line, sawtooth) {
                search.found_cycle = true;
            } else if line.score() > best_score {
                (search.best, best_score) = (Some(line), line.score());
            }
        }
    }
    search.best = search.best.or_else(|| rising_troughs(sawtooth, resolution));
    search
}

impl Line {
    /// Fits a line by least squares, through three or more values at different times.
    fn through(values: &[(f64, f64)]) -> Self {
        let sum = |term: &dyn Fn(f64, f64) -> f64| values.iter().map(|&(time, value)| term(time, value)).sum::<f64>();
        let count = values.len() as f64;
        let (middle, mean) = (sum(&|time, _| time) / count, sum(&|_, value| value) / count);
        let slope = sum(&|time, value| (time - middle) * (value - mean)) / sum(&|time, _| (time - middle).powi(2));
        let squares = sum(&|time, value| (value - mean - slope * (time - middle)).powi(2));
        let (since, until) = (values[0].0, values[values.len() - 1].0);
        Self { since, slope, duration: until - since, scatter: (squares / (count - 2.0)).sqrt() }
    }

    fn rise(&self) -> f64 {
        self.slope * self.duration
    }

    /// Ranks lines by length and straightness. Once the scatter is below about 1% of the rise, only length counts.
    fn score(&self) -> f64 {
        self.duration.sqrt() * self.rise() / (self.scatter + 0.01 * self.rise())
    }
}

/// Cuts the points into `count` blocks of equal time, and returns the time and value of each block's lowest or highest
/// sample.
fn extremes(points: &[Point], count: usize, is_floor: bool) -> Vec<(f64, f64)> {
    let block = |point: &Point| (((point.time - points[0].time) / span(points) * count as f64) as usize).min(count - 1);
    let extreme = |block: &[Point]| {
        let values = block.iter().map(|point| (point.time, if is_floor { point.low } else { point.high }));
        let order = |a: &(f64, f64), b: &(f64, f64)| a.1.total_cmp(&b.1);
        if is_floor { values.min_by(order) } else { values.max_by(order) }
    };
    points.chunk_by(|a, b| block(a) == block(b)).filter_map(extreme).collect()
}

/// Fits a line, and returns it only if the values rise clearly, in more than a few steps, and without stopping or
/// slowing.
fn steady_rise(values: &[(f64, f64)], resolution: f64) -> Option<Line> {
    let count = values.len();
    let line = (count >= MIN_BLOCKS).then(|| Line::through(values))?;
    // Noise about a flat line passes either bound less than once in ten thousand tries.
    let least_rise = line.scatter * if count >= 12 { 5.0 } else { 80.0 / count as f64 };
    // One or two large steps are not a trend. The rise that is expected across a gap in the samples does not count as a
    // step.
    let usual_gap = 2.0 * line.duration / (count - 1) as f64;
    let step = |pair: &[(f64, f64)]| pair[1].1 - pair[0].1 - line.slope * (pair[1].0 - pair[0].0 - usual_gap).max(0.0);
    let largest_step = values.windows(2).map(step).fold(0.0, f64::max);
    if line.rise() < resolution.max(least_rise) || largest_step > 0.45 * (values[count - 1].1 - values[0].1) {
        return None;
    }

    // Memory that grows in steps pauses between them. So growth has ended only if the last pause is longer than all the
    // earlier ones.
    let (mut mark, mut pause, mut longest_pause) = (values[0].1, 0, None);
    for &(_, value) in &values[1..] {
        if value >= mark + 0.5 * line.rise() / count as f64 {
            (mark, longest_pause, pause) =
                (value, Some(longest_pause.map_or(0, |longest: usize| longest.max(pause))), 0);
        } else {
            pause += 1;
        }
    }
    let longest_pause = longest_pause?;
    let has_ended = pause > longest_pause + count / 16;
    // A cache that is filling up never quite stops, but it keeps slowing down.
    let (early, late) = (Line::through(&values[..=count / 2]), Line::through(&values[count / 2 - 1..]));
    let is_slowing = late.slope < early.slope * if longest_pause <= count / 8 { 0.72 } else { 0.3 };
    (!has_ended && !is_slowing).then_some(line)
}

/// Tells whether a rise is only the upward half of one cycle of a sawtooth.
fn is_part_of_a_cycle(line: &Line, sawtooth: &Sawtooth) -> bool {
    let mut earlier = sawtooth.falls.iter().filter(|fall| fall.peak.0 <= line.since + 0.15 * line.duration);
    // It is if memory rising at this rate had time to gather what an earlier fall freed, and about that much has come
    // back.
    let repeats = earlier.any(|fall| {
        line.rise() <= 1.5 * fall.depth() && fall.depth() / line.slope <= 1.5 * (fall.peak.0 - sawtooth.start)
    });
    repeats
        || (sawtooth.repeats() && line.duration < 2.0 * sawtooth.longest_gap() && line.rise() <= 1.5 * sawtooth.depth())
}

/// Finds growth beneath a sawtooth whose period is too long for blocks. Each trough and each peak must be above the one
/// before.
fn rising_troughs(sawtooth: &Sawtooth, resolution: f64) -> Option<Line> {
    if sawtooth.falls.len() < 3 || !sawtooth.repeats() {
        return None;
    }
    let (troughs, peaks): (Vec<_>, Vec<_>) = sawtooth.falls.iter().map(|fall| (fall.trough, fall.peak)).unzip();
    let (floor, ceiling) = (Line::through(&troughs), Line::through(&peaks));
    let climbs = |values: &[(f64, f64)]| {
        values.windows(2).all(|pair| pair[1].1 - pair[0].1 >= 0.3 * floor.slope * (pair[1].0 - pair[0].0))
    };
    let is_clear = floor.rise() >= resolution.max(0.2 * sawtooth.depth()).max(6.0 * floor.scatter.max(ceiling.scatter));
    (is_clear && climbs(&troughs) && climbs(&peaks)).then_some(floor)
}
