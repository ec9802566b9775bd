//! The state and the counters that a feed reports.

use lowtide_error::Error;

use crate::format::Codec;

/// Where a feed is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum FeedState {
    /// The feed is opening, or is waiting for a lost camera to come back.
    #[default]
    Connecting,
    /// The feed is decoding.
    Playing,
    /// The file has been decoded to its end. Its last frames may still be waiting to be read.
    Ended,
    /// An error has ended the feed. [`FeedStats::last_error`] has it.
    Failed,
    /// The feed has been closed.
    Closed,
}

impl FeedState {
    /// Returns the state's name in lower case.
    pub fn name(self) -> &'static str {
        ["connecting", "playing", "ended", "failed", "closed"][self as usize]
    }
}

/// A snapshot of a feed's state and counters.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct FeedStats {
    /// Where the feed is in its life.
    pub state: FeedState,
    /// The frames that have been given a number. Each has been delivered, has been dropped, or waits in the ring.
    pub decoded: u64,
    /// The frames that have been read.
    pub delivered: u64,
    /// The frames of a live feed that were not read in time.
    pub dropped: u64,
    /// The places in the stream where data was lost or could not be decoded.
    pub damaged: u64,
    /// The frames that were left out because they were damaged, or depended on a damaged or missing picture.
    pub skipped: u64,
    /// The number of times that a lost camera came back.
    pub reconnects: u64,
    /// The stream's codec, once it is known.
    pub codec: Option<Codec>,
    /// The height and width of the newest frames.
    pub size: Option<(usize, usize)>,
    /// The frames per second, if the stream or its container states them.
    pub frame_rate: Option<f64>,
    /// Why the feed failed, or why its camera was last lost.
    pub last_error: Option<Error>,
}
