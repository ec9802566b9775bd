//! Detects a sawtooth: the repeated falls of a program that gathers memory and then frees it in bursts.
//!
//! One pass alternates between tracking a peak and tracking a trough. It switches whenever the series has moved back by
//! more than a threshold.

use super::{after, median};
use crate::series::Point;

/// A fall from a peak to a trough, each as a time and a value.
#[derive(Clone, Copy, Debug)]
pub struct Fall {
    pub peak: (f64, f64),
    pub trough: (f64, f64),
}

impl Fall {
    pub fn depth(&self) -> f64 {
        self.peak.1 - self.trough.1
    }
}

/// The significant falls of a series, in order of time.
pub struct Sawtooth {
    pub falls: Vec<Fall>,
    /// The times at which the series starts and ends.
    pub start: f64,
    end: f64,
}

impl Sawtooth {
    /// Finds the falls. It ignores those that are small beside the deepest, so that noise does not split one cycle into
    /// many.
    pub fn find(points: &[Point], resolution: f64) -> Self {
        let deepest = falls(after(points, 0.25), resolution).iter().map(Fall::depth).fold(0.0, f64::max);
        let (start, end) = (points[0].time, points[points.len() - 1].time);
        Self { falls: falls(points, resolution.max(0.3 * deepest)), start, end }
    }

    /// Returns the median depth of a fall.
    pub fn depth(&self) -> f64 {
        median(self.falls.iter().map(Fall::depth))
    }

    fn gaps(&self) -> impl Iterator<Item = f64> {
        self.falls.windows(2).map(|pair| pair[1].peak.0 - pair[0].peak.0)
    }

    /// Returns the median time from one peak to the next.
    pub fn period(&self) -> Option<f64> {
        (self.falls.len() > 1).then(|| median(self.gaps()))
    }

    pub fn longest_gap(&self) -> f64 {
        self.gaps().fold(0.0, f64::max)
    }

    /// Tells whether there are several falls, and they were still coming when the series ended.
    pub fn repeats(&self) -> bool {
        let [.., _, last] = self.falls[..] else { return false };
        self.end - last.trough.0 <= (2.0 * self.longest_gap()).max(0.1 * (self.end - self.start))
    }
}

/// Finds every fall that is at least `least` deep.
fn falls(points: &[Point], least: f64) -> Vec<Fall> {
    let (mut falls, mut peak, mut is_falling) = (Vec::<Fall>::new(), (points[0].time, points[0].high), false);
    for point in points.iter().skip(1) {
        let (low, high) = ((point.time, point.low), (point.time, point.high));
        match falls.last_mut().filter(|_| is_falling) {
            Some(fall) => {
                fall.trough = if low.1 < fall.trough.1 { low } else { fall.trough };
                (is_falling, peak) = (high.1 < fall.trough.1 + least, high);
            }
            None if low.1 <= peak.1 - least => {
                falls.push(Fall { peak, trough: low });
                is_falling = true;
            }
            None if high.1 >= peak.1 => peak = high,
            None => {}
        }
    }
    falls
}
