//! Follows the chain of references between pictures, to detect losses and to tell which pictures are intact.
//!
//! A decoder invents any reference that it lacks, and seldom reports that. So lowtide keeps its own list of the
//! pictures that the decoder holds, using only the slice headers. This works in the same way for libavcodec and NVDEC.

mod h264;
mod h264_lists;
mod h265;

use crate::bitstream::{Coded, Headers};

/// At most this many pictures can be decoded before a picture and displayed after it.
const MAX_REORDERED: usize = 16;

/// The reference state of a stream. It is reset whenever the decoder restarts.
#[derive(Default)]
pub(super) struct Tracker {
    h264: h264::Tracker,
    h265: h265::Tracker,
    /// The ticket at which the latest clean start or gradual refresh began, whether or not it is complete.
    refreshed_at: i64,
}

/// What was lost before a picture. The tracker must be reset after it has reported a loss.
pub(super) enum Loss {
    /// One or more whole pictures are missing.
    Picture,
    /// The second field of the previous picture is missing.
    Field,
}

/// What the tracker concludes about one access unit.
#[derive(Default)]
pub(super) struct Assessment {
    pub is_second_field: bool,
    pub integrity: Integrity,
    /// This picture, and all that are displayed after it, need no picture from before this ticket.
    pub intact_since: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Integrity {
    /// Every picture that it may refer to is intact.
    #[default]
    Intact,
    /// It is part of a gradual refresh. Some of its area is wrong, but later pictures need the rest.
    Refreshing,
    /// It may refer to a picture that the decoder never had, so an error that the decoder reports for it is expected.
    Broken,
    /// It is broken, and no intact picture needs it, so it is not decoded at all.
    Unused,
}

impl Tracker {
    /// Adds the next picture in decoding order. The first one must be a key picture, and never gives a loss.
    pub fn add(&mut self, picture: &Coded, ticket: i64) -> Result<Assessment, Loss> {
        let assessment = match &picture.headers {
            Headers::H264(fields) => self.h264.add(fields, picture.messages.recovery, ticket),
            Headers::H265(picture) => self.h265.add(picture, ticket),
        }?;
        self.refreshed_at = self.h264.refreshing_since().or(assessment.intact_since).unwrap_or(self.refreshed_at);
        Ok(assessment)
    }

    /// Whether a picture that has already gone to the decoder will end the effects of damage in the picture with this
    /// ticket.
    pub fn repairs(&self, ticket: i64) -> bool {
        self.refreshed_at > ticket
    }
}
