//! A time series that takes bounded memory, however long the run is.
//!
//! Time is cut into buckets of equal width, and each bucket keeps the lowest, mean and highest of its samples. When
//! time runs past the last bucket, the width doubles and neighbours are merged.

/// The first width of a bucket, in seconds.
const FIRST_WIDTH: f64 = 0.004;
const POINTS: usize = 512;

/// The samples of one bucket, with their mean time in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub time: f64,
    pub low: f64,
    pub mean: f64,
    pub high: f64,
    samples: f64,
}

impl Point {
    pub(crate) fn lowered(self, by: f64) -> Self {
        Self { low: self.low - by, mean: self.mean - by, high: self.high - by, ..self }
    }
}

/// One figure over time.
///
/// Merging keeps the extremes, so a peak is never lost. Series that are sampled at the same times have the same
/// buckets.
#[derive(Clone, Debug)]
pub struct Series {
    points: Vec<Point>,
    capacity: usize,
    /// The time of the first sample.
    origin: f64,
    width: f64,
    last: f64,
}

impl Default for Series {
    fn default() -> Self {
        Self::new(POINTS)
    }
}

impl Series {
    /// Makes an empty series that never has more than `capacity` points.
    pub fn new(capacity: usize) -> Self {
        Self { points: Vec::new(), capacity, origin: 0.0, width: FIRST_WIDTH, last: 0.0 }
    }

    /// Adds a sample. Its time must not be earlier than that of the one before.
    pub fn push(&mut self, time: f64, value: f64) {
        if self.points.is_empty() {
            self.origin = time;
        }
        while time - self.origin >= self.width * self.capacity as f64 {
            self.width *= 2.0;
            std::mem::take(&mut self.points).into_iter().for_each(|point| self.join(point));
        }
        self.join(Point { time, low: value, mean: value, high: value, samples: 1.0 });
        self.last = value;
    }

    fn join(&mut self, point: Point) {
        let stretch = |time: f64| ((time - self.origin) / self.width) as usize;
        match self.points.last_mut().filter(|last| stretch(last.time) == stretch(point.time)) {
            Some(last) => {
                last.samples += point.samples;
                last.time += (point.time - last.time) * point.samples / last.samples;
                last.mean += (point.mean - last.mean) * point.samples / last.samples;
                (last.low, last.high) = (last.low.min(point.low), last.high.max(point.high));
            }
            None => self.points.push(point),
        }
    }

    /// Returns the points in order of time.
    pub fn points(&self) -> &[Point] {
        &self.points
    }

    /// Returns the latest sample.
    pub fn last(&self) -> f64 {
        self.last
    }

    /// Returns the highest sample.
    pub fn peak(&self) -> f64 {
        self.points.iter().map(|point| point.high).fold(0.0, f64::max)
    }

    /// Returns the mean of the latest point at or before `time`, or 0 if there is none.
    pub fn at(&self, time: f64) -> f64 {
        self.points[..self.points.partition_point(|point| point.time <= time)].last().map_or(0.0, |point| point.mean)
    }

    /// Works like [`Series::at`], but extends the first point backwards. It suits a figure whose first readings may
    /// have failed.
    pub fn nearest(&self, time: f64) -> f64 {
        self.at(self.points.first().map_or(time, |first| time.max(first.time)))
    }

    /// Returns the change per second between the lowest value in the first third of a time span and that in the last
    /// third.
    pub fn floor_rate(&self, since: f64, until: f64) -> f64 {
        let third = (until - since) / 3.0;
        let floor = |start: f64| {
            let inside = self.points.iter().filter(|point| (start..=start + third).contains(&point.time));
            inside.map(|point| point.low).reduce(f64::min).unwrap_or_else(|| self.at(start))
        };
        if third > 0.0 { (floor(until - third) - floor(since)) / (2.0 * third) } else { 0.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_of_samples_takes_no_more_room_and_keeps_its_extremes() {
        let (mut series, seconds) = (Series::default(), 30 * 24 * 3600);
        for second in 0..seconds {
            series.push(second as f64, if second == 1_000_001 { 1e9 } else { second as f64 });
            assert!(series.points.capacity() <= POINTS);
        }
        assert!(series.points().len() >= POINTS / 2);
        assert_eq!((series.points()[0].low, series.peak(), series.last()), (0.0, 1e9, seconds as f64 - 1.0));
        assert!((series.floor_rate(0.0, seconds as f64) - 1.0).abs() < 0.01);
    }
}
