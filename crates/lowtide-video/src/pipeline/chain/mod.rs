//! Follows pictures in the order of decoding, to tell where one is missing and which ones are sound.
//!
//! Decoders make up a reference that they lack, and seldom say so. So lowtide keeps its own list of the pictures that a
//! decoder holds, from the slice headers alone. That works the same for libavcodec and NVDEC.

mod h264;
mod h264_references;
mod h265;

use crate::bitstream::{Coded, Headers};

/// A new one starts wherever the decoder does.
#[derive(Default)]
pub(super) struct Chain {
    h264: h264::Chain,
    h265: h265::Chain,
    /// The ticket from which the latest fresh start counts, whether that is complete or under way.
    refreshed_at: i64,
}

/// What is missing before a picture. The chain is of no use afterwards.
pub(super) enum Break {
    Picture,
    /// The other field of the picture before it.
    Field,
}

#[derive(Default)]
pub(super) struct Link {
    pub is_second_field: bool,
    pub soundness: Soundness,
    /// It, and what is shown after it, needs no picture before the one with this ticket.
    pub sound_since: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Soundness {
    #[default]
    Sound,
    /// It is part of a gradual refresh. It is wrong in places, but later pictures need the rest.
    Refreshing,
    /// It may use a picture that the decoder never had, so a decoder's complaint about it means nothing.
    Unsound,
    /// It is unsound, and no sound picture needs it.
    Needless,
}

impl Chain {
    /// The first picture is a key picture, and never breaks the chain.
    pub fn add(&mut self, picture: &Coded, ticket: i64) -> Result<Link, Break> {
        let link = match &picture.headers {
            Headers::H264(fields) => self.h264.add(fields, picture.messages.recovery, ticket),
            Headers::H265(picture) => self.h265.add(picture, ticket),
        }?;
        self.refreshed_at = self.h264.refreshing_since().or(link.sound_since).unwrap_or(self.refreshed_at);
        Ok(link)
    }

    /// Whether a picture that has gone to the decoder will put an end to damage in the one with this ticket.
    pub fn repairs(&self, ticket: i64) -> bool {
        self.refreshed_at > ticket
    }
}
