//! One line of time from a feed's first frame, through cuts, repeats and reconnections. It never runs backwards.

use std::time::{Duration, Instant};

/// What FFmpeg assumes of a stream that does not say.
const DEFAULT_FRAME_RATE: f64 = 25.0;
/// A damaged time stamp must not overflow an `Instant`.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Default)]
pub(super) struct Clock {
    /// Otherwise frames are spaced by the frame rate.
    pub has_stamps: bool,
    first_frame: Option<Instant>,
    last: Option<Duration>,
    /// A stamp of this connection or pass, and its time.
    origin: Option<(i64, Duration)>,
    follows_wall: bool,
}

impl Clock {
    /// The stamps that follow have a new origin. With `follows_wall`, the time since the last frame counts.
    pub fn begin(&mut self, follows_wall: bool) {
        (self.origin, self.follows_wall) = (None, follows_wall);
    }

    pub fn time(&mut self, stamp: i64, frame_rate: Option<f64>) -> Duration {
        let interval = Duration::from_secs_f64(1.0 / frame_rate.unwrap_or(DEFAULT_FRAME_RATE).max(1e-3));
        let next = self.last.map_or(Duration::ZERO, |last| last.saturating_add(interval));
        let wall = self.first_frame.filter(|_| self.follows_wall).map_or(Duration::ZERO, |first| first.elapsed());
        self.first_frame.get_or_insert_with(Instant::now);
        let (origin, start) = *self.origin.get_or_insert((stamp, next.max(wall)));
        let stamped = start.saturating_add(Duration::from_micros(stamp.saturating_sub(origin).max(0) as u64));
        let time = if self.has_stamps { stamped } else { next };
        if self.last.is_some_and(|last| time < last) {
            // The camera has set its clock back.
            self.origin = Some((stamp, next));
            return *self.last.insert(next);
        }
        *self.last.insert(time)
    }

    /// When a camera would have sent the frame of this time.
    pub fn due(&self, time: Duration) -> Instant {
        let elapsed = self.first_frame.map_or(Duration::ZERO, |first| first.elapsed());
        Instant::now() + time.saturating_sub(elapsed).min(LONGEST_WAIT)
    }
}
