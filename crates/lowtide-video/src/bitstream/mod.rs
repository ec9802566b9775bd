//! As much of H.264 and H.265 as it takes to know a decoder's memory before opening it, and where decoding can start.

mod bits;
mod config;
mod h264;
mod h264_order;
mod h265;
mod parser;
mod usability;

pub(crate) use config::{Config, prefixed};
pub(crate) use h264_order::Order;
pub(crate) use parser::{Coded, Parser, Unit};

use crate::Codec;

pub(crate) const START_CODE: [u8; 4] = [0, 0, 0, 1];

/// It breaks its syntax or a limit. Damage is counted, so nobody needs the reason.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Damaged;

fn require(holds: bool) -> Result<(), Damaged> {
    if holds { Ok(()) } else { Err(Damaged) }
}

/// What a NAL unit is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    VideoSet,
    SequenceSet,
    PictureSet,
    Slice,
    /// Supplemental information that comes before its picture.
    Supplement,
    Delimiter,
    EndOfSequence,
    Other,
}

impl Codec {
    pub(crate) fn header_bytes(self) -> usize {
        if self == Self::H264 { 1 } else { 2 }
    }

    pub(crate) fn role(self, nal: &[u8]) -> Role {
        match (self, nal) {
            (Self::H264, [header, ..]) => h264::role(*header),
            (Self::H265, [first, second, ..]) => h265::role(*first, *second),
            _ => Role::Other,
        }
    }

    /// In both codecs, the first bit of a slice says so.
    pub(crate) fn is_first_slice(self, nal: &[u8]) -> bool {
        self.role(nal) == Role::Slice && nal.get(self.header_bytes()).is_some_and(|byte| byte & 0x80 != 0)
    }
}

/// The position of the first `00 00 01`.
pub(crate) fn find_start_code(bytes: &[u8]) -> Option<usize> {
    let mut at = 2;
    while let Some(&byte) = bytes.get(at) {
        if byte == 1 && bytes[at - 2..at] == [0, 0] {
            return Some(at - 2);
        }
        at += if byte == 0 { 1 } else { 3 };
    }
    None
}

/// The NAL units of Annex B bytes, without start codes and padding.
pub(crate) fn nal_units(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = find_start_code(bytes).map(|at| &bytes[at + 3..]);
    let units = std::iter::from_fn(move || {
        let bytes = rest?;
        let end = find_start_code(bytes);
        rest = end.map(|at| &bytes[at + 3..]);
        let nal = &bytes[..end.unwrap_or(bytes.len())];
        Some(&nal[..nal.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)])
    });
    units.filter(|nal| !nal.is_empty())
}

pub(crate) fn append_nal(unit: &mut Vec<u8>, nal: &[u8]) {
    unit.extend_from_slice(&START_CODE);
    unit.extend_from_slice(nal);
}
