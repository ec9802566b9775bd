//! Classifies a series as flat, levelling off, a sawtooth, surging or growing.
//!
//! Growth means a steady rise that is still going when the run ends. A start-up ramp, a single step, the last rise of a
//! sawtooth and the freeing of everything at exit must neither count as growth nor hide it. So the program's exit is
//! cut off first. Then `sawtooth` finds the falls, `growth` looks for a line, and only if there is none are the other
//! patterns tried.

mod growth;
mod sawtooth;
#[cfg(test)]
mod tests;

use self::sawtooth::Sawtooth;
use crate::measure::Measure;
use crate::series::{Point, Series};

const MIN_POINTS: usize = 8;
const MIN_SECONDS: f64 = 0.8;

/// A rise within both this many seconds and this fraction of the run is the program's start, and is not reported as a
/// warm-up.
const START: (f64, f64) = (0.5, 0.1);

/// A fall within this last fraction of the run, with no rise after it, is taken for the program's exit.
const EXIT_SHARE: f64 = 0.3;

/// A jump within this last fraction of the run is taken for part of the exit too.
const LAST_MOMENT: f64 = 0.04;

/// The final level is the median of what follows this fraction of the run.
const ENDING: f64 = 0.85;

/// The shape of a series. Times are in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pattern {
    /// There are too few samples to tell.
    TooShort,
    /// It ends at about the level at which it started.
    Flat,
    /// It changed, and has stayed at its final level since `at`.
    LevelsOff { at: f64 },
    /// It rises and falls by about `swing`, and its low points stay level. The period is `None` if it is too close to
    /// the interval between samples.
    Sawtooth { swing: f64, period: Option<f64> },
    /// It has risen steadily from `since` to the end.
    Grows { since: f64, per_second: f64 },
    /// It ends far above where it had been, too suddenly for a rate, as before a program runs out of memory.
    Surges { from: f64 },
}

impl Pattern {
    /// Returns its name in JSON.
    pub fn key(self) -> &'static str {
        match self {
            Self::TooShort => "too_short",
            Self::Flat => "flat",
            Self::LevelsOff { .. } => "levels_off",
            Self::Sawtooth { .. } => "sawtooth",
            Self::Grows { .. } => "grows",
            Self::Surges { .. } => "surges",
        }
    }

    /// Returns the growth per second, if it grows.
    pub fn growth(self) -> Option<f64> {
        if let Self::Grows { per_second, .. } = self { Some(per_second) } else { None }
    }
}

/// The pattern of a series, and where the series ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Trend {
    pub pattern: Pattern,
    /// The last time before the program began to exit.
    pub until: f64,
    /// The value at that time.
    pub level: f64,
}

impl Trend {
    /// Classifies a series. If the program `has_ended`, the samples of its exit are left out.
    pub fn of(series: &Series, measure: Measure, has_ended: bool) -> Self {
        let all = series.points();
        let resolution = measure.resolution(median(all.iter().map(|point| point.mean)));
        let points = if has_ended { without_exit(without_last_jump(all, resolution), resolution) } else { all };
        let ending_at = |pattern, last: Option<&Point>| {
            let (until, level) = last.map_or((0.0, 0.0), |last| (last.time, last.mean));
            Self { pattern, until, level }
        };
        if points.len() < MIN_POINTS || span(points) < MIN_SECONDS {
            return ending_at(Pattern::TooShort, points.last());
        }
        let level = median(after(points, ENDING).iter().map(|point| point.mean));
        let pattern = pattern(points, level, resolution);
        let top = if has_ended { without_exit(all, resolution) } else { all }.last();
        let is_surge = top.is_some_and(|top| top.mean - level > (0.25 * level).max(32.0 * resolution));
        match pattern {
            Pattern::Flat | Pattern::LevelsOff { .. } if is_surge => ending_at(Pattern::Surges { from: level }, top),
            _ => ending_at(pattern, points.last()),
        }
    }
}

fn pattern(points: &[Point], level: f64, resolution: f64) -> Pattern {
    let sawtooth = Sawtooth::find(points, resolution);
    let search = growth::search(points, &sawtooth, resolution);
    let behind_step = || {
        let points = without_largest_step(points, resolution)?;
        growth::search(&points, &Sawtooth::find(&points, resolution), resolution).best
    };
    if let Some(line) = search.best.or_else(|| behind_step().filter(|_| !sawtooth.repeats() && !search.found_cycle)) {
        return Pattern::Grows { since: line.since, per_second: line.slope };
    }
    let spacing = span(points) / points.len() as f64;
    let period = sawtooth.period().filter(|&period| period >= 5.0 * spacing);
    // Quick, shallow changes are noise.
    let least_swing = (4.0 * resolution).max(level * if period.is_some() { 0.01 } else { 0.1 });
    if (sawtooth.repeats() || search.found_cycle) && sawtooth.depth() >= least_swing {
        return Pattern::Sawtooth { swing: sawtooth.depth(), period };
    }

    let noise = if sawtooth.repeats() { sawtooth.depth() } else { 0.0 };
    let band = (2.0 * resolution).max(0.02 * level).max(noise);
    let started = points[0].time + START.0.min(START.1 * span(points));
    let start = points.partition_point(|point| point.time <= started).clamp(2, points.len()) - 1;
    let change = (level - points[start].mean).abs();
    if change <= band {
        return Pattern::Flat;
    }
    let near = (0.03 * change).max(band / 2.0).max(noise);
    let arrival = points[start..].iter().find(|point| (point.mean - level).abs() <= near);
    Pattern::LevelsOff { at: arrival.unwrap_or(&after(points, ENDING)[0]).time }
}

/// Removes the largest step from the series. A late step lies in every tail that is long enough for a fit, and so would
/// hide growth.
fn without_largest_step(points: &[Point], resolution: f64) -> Option<Vec<Point>> {
    // Measure across two intervals, since the point in between may have samples from both sides of the step.
    let step = |at: usize| points[at + 1].mean - points[at - 1].mean;
    let inner = 1..points.len() - 1;
    let at = inner.clone().max_by(|&a, &b| step(a).total_cmp(&step(b)))?;
    let lowered = points[at + 1..].iter().map(|point| point.lowered(step(at)));
    let is_step = step(at) > resolution.max(10.0 * median(inner.map(|at| step(at).abs())));
    is_step.then(|| points[..at].iter().copied().chain(lowered).collect())
}

/// Cuts off a jump in the last moment. A program's destructors often page in code that nothing else has run.
fn without_last_jump(points: &[Point], resolution: f64) -> &[Point] {
    if points.len() <= MIN_POINTS {
        return points;
    }
    let step = |at: usize| points[at].high - points[at - 1].high;
    let least = resolution.max(5.0 * median((1..points.len()).map(|at| step(at).abs())));
    let ending = after(points, 1.0 - LAST_MOMENT);
    let jump = ((points.len() - ending.len()).max(1)..points.len()).find(|&at| step(at) > least);
    &points[..jump.unwrap_or(points.len())]
}

/// Cuts off the final fall, in which the program frees its memory.
fn without_exit(points: &[Point], resolution: f64) -> &[Point] {
    if points.len() < 2 {
        return points;
    }
    let earliest = (points.len() - after(points, 1.0 - EXIT_SHARE).len()).min(points.len() - 2);
    let last_rise = (earliest + 1..points.len()).rfind(|&at| points[at].mean > points[at - 1].mean + resolution);
    let falling = last_rise.unwrap_or(earliest);
    let top = points[falling..].iter().map(|point| point.mean).fold(0.0, f64::max);
    &points[..=(falling..points.len()).rfind(|&at| points[at].mean >= top - resolution).unwrap_or(falling)]
}

fn span(points: &[Point]) -> f64 {
    points.last().map_or(0.0, |last| last.time - points[0].time)
}

/// Returns the points that follow this fraction of the time. The last point is always among them.
fn after(points: &[Point], share: f64) -> &[Point] {
    let time = points[0].time + share * span(points);
    &points[points.partition_point(|point| point.time < time).min(points.len() - 1)..]
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}
