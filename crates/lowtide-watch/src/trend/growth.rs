//! Looks for a steady rise that lasts to the end of a series.
//!
//! Every tail of the run is cut into blocks, and a line is fitted to the blocks' lowest values, and another to their
//! highest. Buffers that come and go disturb only one of the two. The longest, straightest tail gives the rate.

use super::teeth::Teeth;
use super::{after, span};
use crate::Point;

/// Tails start at multiples of this share of the run. The shortest is a fifth of it.
const TAIL_STEP: f64 = 0.05;
const TAILS: usize = 16;

/// Numbers of blocks. Fewer and longer ones see past longer teeth.
const BLOCKS: [usize; 2] = [16, 8];
const MIN_BLOCKS: usize = 6;

#[derive(Clone, Copy, Debug)]
pub struct Line {
    pub since: f64,
    pub slope: f64,
    duration: f64,
    /// The values' standard deviation about the line.
    scatter: f64,
}

#[derive(Default)]
pub struct Search {
    pub best: Option<Line>,
    /// A rise was put aside because it only makes up for an earlier fall.
    pub met_tooth: bool,
}

pub fn search(points: &[Point], teeth: &Teeth, resolution: f64) -> Search {
    let (mut search, mut best_score) = (Search::default(), 0.0);
    for tail in (1..=TAILS).map(|index| after(points, index as f64 * TAIL_STEP)) {
        for (count, is_floor) in BLOCKS.into_iter().flat_map(|count| [(count, true), (count, false)]) {
            let Some(line) = steady_rise(&extremes(tail, count, is_floor), resolution) else { continue };
            if is_part_of_a_tooth(&line, teeth) {
                search.met_tooth = true;
            } else if line.score() > best_score {
                (search.best, best_score) = (Some(line), line.score());
            }
        }
    }
    search.best = search.best.or_else(|| rising_troughs(teeth, resolution));
    search
}

impl Line {
    /// By least squares, through three or more values at different times.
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

    /// Beyond a scatter of about 1% of the rise, length counts for more than straightness.
    fn score(&self) -> f64 {
        self.duration.sqrt() * self.rise() / (self.scatter + 0.01 * self.rise())
    }
}

/// The lowest or highest value in each of `count` equal stretches of time, with its time.
fn extremes(points: &[Point], count: usize, is_floor: bool) -> Vec<(f64, f64)> {
    let block = |point: &Point| (((point.time - points[0].time) / span(points) * count as f64) as usize).min(count - 1);
    let extreme = |block: &[Point]| {
        let values = block.iter().map(|point| (point.time, if is_floor { point.low } else { point.high }));
        let order = |a: &(f64, f64), b: &(f64, f64)| a.1.total_cmp(&b.1);
        if is_floor { values.min_by(order) } else { values.max_by(order) }
    };
    points.chunk_by(|a, b| block(a) == block(b)).filter_map(extreme).collect()
}

fn steady_rise(values: &[(f64, f64)], resolution: f64) -> Option<Line> {
    let count = values.len();
    let line = (count >= MIN_BLOCKS).then(|| Line::through(values))?;
    // Noise about a flat line passes either bound less than once in ten thousand tries.
    let least_rise = line.scatter * if count >= 12 { 5.0 } else { 80.0 / count as f64 };
    // One or two steps are no trend. A gap in the samples is no step.
    let usual_gap = 2.0 * line.duration / (count - 1) as f64;
    let step = |pair: &[(f64, f64)]| pair[1].1 - pair[0].1 - line.slope * (pair[1].0 - pair[0].0 - usual_gap).max(0.0);
    let largest_step = values.windows(2).map(step).fold(0.0, f64::max);
    if line.rise() < resolution.max(least_rise) || largest_step > 0.45 * (values[count - 1].1 - values[0].1) {
        return None;
    }

    // Memory that is taken in steps pauses between them, so only a longer pause than those is an end.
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

fn is_part_of_a_tooth(line: &Line, teeth: &Teeth) -> bool {
    let mut earlier = teeth.falls.iter().filter(|fall| fall.peak.0 <= line.since + 0.15 * line.duration);
    // At this rate there was time to gather what that fall gave back, and no more than that has come again.
    let repeats = earlier.any(|fall| {
        line.rise() <= 1.5 * fall.depth() && fall.depth() / line.slope <= 1.5 * (fall.peak.0 - teeth.start)
    });
    repeats || (teeth.recur() && line.duration < 2.0 * teeth.longest_gap() && line.rise() <= 1.5 * teeth.depth())
}

/// For teeth that are too long for blocks: each trough and each peak is above the one before.
fn rising_troughs(teeth: &Teeth, resolution: f64) -> Option<Line> {
    if teeth.falls.len() < 3 || !teeth.recur() {
        return None;
    }
    let (troughs, peaks): (Vec<_>, Vec<_>) = teeth.falls.iter().map(|fall| (fall.trough, fall.peak)).unzip();
    let (floor, ceiling) = (Line::through(&troughs), Line::through(&peaks));
    let climbs = |values: &[(f64, f64)]| {
        values.windows(2).all(|pair| pair[1].1 - pair[0].1 >= 0.3 * floor.slope * (pair[1].0 - pair[0].0))
    };
    let is_clear = floor.rise() >= resolution.max(0.2 * teeth.depth()).max(6.0 * floor.scatter.max(ceiling.scatter));
    (is_clear && climbs(&troughs) && climbs(&peaks)).then_some(floor)
}
