//! The places where a series gives memory back.

use super::{after, median};
use crate::Point;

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

pub struct Teeth {
    pub falls: Vec<Fall>,
    /// When the series starts and ends.
    pub start: f64,
    end: f64,
}

impl Teeth {
    /// Leaves out falls that are small beside the deepest, so that noise does not break one tooth into many.
    pub fn find(points: &[Point], resolution: f64) -> Self {
        let deepest = falls(after(points, 0.25), resolution).iter().map(Fall::depth).fold(0.0, f64::max);
        let (start, end) = (points[0].time, points[points.len() - 1].time);
        Self { falls: falls(points, resolution.max(0.3 * deepest)), start, end }
    }

    pub fn depth(&self) -> f64 {
        median(self.falls.iter().map(Fall::depth))
    }

    fn gaps(&self) -> impl Iterator<Item = f64> {
        self.falls.windows(2).map(|pair| pair[1].peak.0 - pair[0].peak.0)
    }

    pub fn period(&self) -> Option<f64> {
        (self.falls.len() > 1).then(|| median(self.gaps()))
    }

    pub fn longest_gap(&self) -> f64 {
        self.gaps().fold(0.0, f64::max)
    }

    /// There are several, and they have not stopped coming.
    pub fn recur(&self) -> bool {
        let [.., _, last] = self.falls[..] else { return false };
        self.end - last.trough.0 <= (2.0 * self.longest_gap()).max(0.1 * (self.end - self.start))
    }
}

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
