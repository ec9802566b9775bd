//! What has become of a feed and its frames.

use lowtide_error::Error;

use crate::Codec;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum FeedState {
    /// Opening, or waiting for a lost camera.
    #[default]
    Connecting,
    Playing,
    /// The file has been decoded to its end. Its last frames may still be waiting.
    Ended,
    Failed,
    Closed,
}

impl FeedState {
    pub fn name(self) -> &'static str {
        ["connecting", "playing", "ended", "failed", "closed"][self as usize]
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct FeedStats {
    pub state: FeedState,
    /// Frames that have been given a number. Each is delivered, is dropped, or waits in the ring.
    pub decoded: u64,
    pub delivered: u64,
    /// Frames of a live feed that were not read in time.
    pub dropped: u64,
    /// Places where packets were lost or could not be decoded.
    pub damaged: u64,
    /// Frames that were left out because they were damaged, or depended on a damaged or missing one.
    pub skipped: u64,
    /// Times that a lost camera came back.
    pub reconnects: u64,
    pub codec: Option<Codec>,
    /// The height and width of the newest frames.
    pub size: Option<(usize, usize)>,
    /// Frames a second, if the stream or its container says.
    pub frame_rate: Option<f64>,
    /// Why the feed failed, or why its camera was last lost.
    pub last_error: Option<Error>,
}
