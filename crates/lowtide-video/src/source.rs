//! The interface that cameras and files have in common: a description of the video track, and a stream of events.

use lowtide_error::{Error, Result, error};

use crate::conversion::Presentation;
use crate::format::Codec;

/// The limit on an access unit. It is above what any level of either codec produces in practice.
pub(crate) const MAX_UNIT_BYTES: usize = 64 << 20;

pub(crate) trait Source {
    fn track(&self) -> Track;

    /// Returns the next event, or `None` at the end of a file.
    fn next(&mut self) -> Result<Option<Event>>;
}

/// What a container or a session description says about its video.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Track {
    pub codec: Codec,
    pub presentation: Presentation,
    pub frame_rate: Option<f64>,
}

impl Track {
    /// Returns a track of which only the codec is known.
    pub fn bare(codec: Codec) -> Self {
        Self { codec, presentation: Presentation::default(), frame_rate: None }
    }
}

/// One item from a source. All bytes are in Annex B form.
#[derive(Debug, PartialEq)]
pub(crate) enum Event {
    /// Parameter sets that came out of band, from a container's header or a session description.
    Parameters(Vec<u8>),
    /// One access unit.
    Unit {
        bytes: Vec<u8>,
        /// The presentation time, in microseconds from an arbitrary origin. A raw stream has none.
        time: Option<i64>,
        /// It is `false` if the picture is decoded only because others depend on it, as at the start of an MP4 edit.
        is_shown: bool,
    },
    /// Some of the stream is missing here.
    Damage,
    /// What follows does not continue what came before, although nothing is missing.
    Cut,
}

/// Converts `ticks`, of which a second has `rate`, to microseconds. The result is clamped so that adding or subtracting
/// two such times cannot overflow.
pub(crate) fn microseconds(ticks: i128, rate: u64) -> i64 {
    (ticks.saturating_mul(1_000_000) / i128::from(rate.max(1))).clamp(-1 << 60, 1 << 60) as i64
}

/// Returns the error for a codec that lowtide cannot decode. `name` is untrusted, so it is shortened and escaped.
pub(crate) fn unsupported_codec(name: &[u8]) -> Error {
    let name = name[..name.len().min(32)].escape_ascii();
    error!(Feed, "its video codec is {name}, and lowtide decodes H.264 and H.265. Encode it as one of those")
}
