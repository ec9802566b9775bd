//! Turns a source's timestamps into the times of a feed's frames.
//!
//! Those times count from the first frame and never run backwards, across edits, repeats and reconnections.

use std::time::{Duration, Instant};

/// FFmpeg assumes this rate for a stream that states none.
const DEFAULT_FRAME_RATE: f64 = 25.0;
/// Waits are capped, so that a damaged timestamp cannot overflow an `Instant`.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 60 * 60);
/// Some files have timestamps in decoding order, which step back by fewer frames than this. A larger step back means
/// that the source's clock was reset.
const MAX_REORDERED: u32 = 20;

#[derive(Clone, Default)]
pub(super) struct Clock {
    first_frame: Option<Instant>,
    last: Option<Duration>,
    /// A timestamp of the current connection or pass over the file, and the feed's time that it corresponds to.
    origin: Option<(i64, Duration)>,
    follows_wall: bool,
}

impl Clock {
    /// Starts a new connection or pass, whose timestamps have a new origin. With `follows_wall`, the real time that has
    /// passed since the last frame appears as a gap.
    pub fn begin(&mut self, follows_wall: bool) {
        (self.origin, self.follows_wall) = (None, follows_wall);
    }

    /// Returns the time of the next frame, given its timestamp in microseconds. Frames that have no timestamp are
    /// spaced by the frame rate.
    pub fn time(&mut self, stamp: Option<i64>, frame_rate: Option<f64>) -> Duration {
        let interval = Duration::from_secs_f64(1.0 / frame_rate.unwrap_or(DEFAULT_FRAME_RATE).max(1e-3));
        let next = self.last.map_or(Duration::ZERO, |last| last.saturating_add(interval));
        let wall = self.first_frame.filter(|_| self.follows_wall).map_or(Duration::ZERO, |first| first.elapsed());
        self.first_frame.get_or_insert_with(Instant::now);
        let Some(stamp) = stamp else { return *self.last.insert(next) };
        let (origin, start) = *self.origin.get_or_insert((stamp, next.max(wall)));
        let offset = stamp.saturating_sub(origin);
        let distance = Duration::from_micros(offset.unsigned_abs());
        let (ahead, behind) = if offset < 0 { (Duration::ZERO, distance) } else { (distance, Duration::ZERO) };
        let (time, last) = (start.saturating_add(ahead), self.last.unwrap_or_default());
        if last.saturating_sub(time).saturating_add(behind) > interval * MAX_REORDERED {
            // The camera has set its clock back.
            self.origin = Some((stamp, next));
            return *self.last.insert(next);
        }
        *self.last.insert(time.max(last))
    }

    /// Returns the moment at which a camera would have sent the frame with this time.
    pub fn due(&self, time: Duration) -> Instant {
        let elapsed = self.first_frame.map_or(Duration::ZERO, |first| first.elapsed());
        Instant::now() + time.saturating_sub(elapsed).min(LONGEST_WAIT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times<const N: usize>(frames: [i64; N]) -> [u128; N] {
        let mut clock = Clock::default();
        frames.map(|frame| clock.time(Some(frame * 40_000), None).as_millis() / 40)
    }

    #[test]
    fn stamps_in_the_order_of_decoding_do_not_stretch_time() {
        assert_eq!(times([0, 3, 2, 4, 1, 7, 6, 8, 5, 9]), [0, 3, 3, 4, 4, 7, 7, 8, 8, 9]);
    }

    #[test]
    fn a_clock_that_is_set_back_is_followed() {
        assert_eq!(times([500, 501, 100, 101, 150, 110, 112]), [0, 1, 2, 3, 52, 53, 55]);
    }
}
