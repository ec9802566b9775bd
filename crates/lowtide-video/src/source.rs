//! What cameras and files have in common.

use lowtide_error::Result;

use crate::Codec;
use crate::format::Presentation;

/// Above the largest access unit that any level of either codec allows in practice.
pub(crate) const MAX_UNIT_BYTES: usize = 64 << 20;

pub(crate) trait Source {
    fn track(&self) -> Track;

    /// `None` at the end of a file.
    fn next(&mut self) -> Result<Option<Event>>;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Track {
    pub codec: Codec,
    pub presentation: Presentation,
    pub frame_rate: Option<f64>,
}

impl Track {
    pub fn bare(codec: Codec) -> Self {
        Self { codec, presentation: Presentation::default(), frame_rate: None }
    }
}

/// Its bytes are in Annex B form.
#[derive(Debug, PartialEq)]
pub(crate) enum Event {
    /// Parameter sets that came beside the stream.
    Parameters(Vec<u8>),
    Unit {
        bytes: Vec<u8>,
        /// When it is shown, in microseconds from any origin. A raw stream has no times.
        time: Option<i64>,
        /// An edit list may want it only for the frames that depend on it.
        is_shown: bool,
    },
    /// Some of the stream is missing here.
    Damage,
    /// What follows does not continue what came before.
    Cut,
}

/// `ticks` of which a second has `rate`, far enough from the ends of the range to add and subtract freely.
pub(crate) fn microseconds(ticks: i128, rate: u64) -> i64 {
    (ticks.saturating_mul(1_000_000) / i128::from(rate.max(1))).clamp(-1 << 60, 1 << 60) as i64
}
