//! Parses the headers of H.264 and H.265 streams. The picture data itself is left to the decoder.
//!
//! The headers tell how much memory a decoder will need, where decoding can start, and which pictures each picture
//! depends on. A stream is a sequence of NAL units, such as parameter sets, slices and supplemental enhancement
//! information (SEI). The NAL units of one picture form an access unit, which this crate often calls just a unit. In
//! Annex B form, each NAL unit follows the start code `00 00 01`.
//!
//! This file splits and classifies NAL units. [`Parser`] is the entry point for whole access units.

mod bits;
mod config;
mod geometry;
pub(crate) mod h264;
pub(crate) mod h265;
mod parser;
mod sei;

pub(crate) use config::{Config, prefixed};
pub(crate) use parser::{Coded, Headers, Parser, Unit};
pub(crate) use sei::{DisplayOrientation, MAX_UNESCAPED_BYTES, RecoveryPoint};

use crate::format::Codec;

pub(crate) const START_CODE: [u8; 4] = [0, 0, 0, 1];

/// The data breaks the syntax or exceeds a limit. It carries no reason, because damage is only counted.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Damaged;

fn require(holds: bool) -> Result<(), Damaged> {
    if holds { Ok(()) } else { Err(Damaged) }
}

/// The purpose of a NAL unit, in terms that both codecs share. The parameter sets are in the order that decoders need.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    VideoSet,
    SequenceSet,
    PictureSet,
    Slice,
    /// SEI that comes before the slices of its picture.
    PrefixSei,
    /// SEI that comes after the slices of its picture.
    SuffixSei,
    Delimiter,
    EndOfSequence,
    Other,
}

/// A slice's NAL unit, together with the picture parameter set that it uses.
struct Slice<'a> {
    nal: &'a [u8],
    picture_set: &'a [u8],
}

impl Codec {
    /// Returns the length of a NAL unit's header.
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

    /// Whether `nal` starts a new access unit when it follows a slice (H.264 clause 7.4.1.2.3, H.265 clause 7.4.2.4.4).
    pub(crate) fn starts_unit(self, nal: &[u8]) -> bool {
        match self.role(nal) {
            // In both codecs, the first bit of a slice says whether it is its picture's first.
            Role::Slice => nal.get(self.header_bytes()).is_some_and(|byte| byte & 0x80 != 0),
            Role::SuffixSei | Role::EndOfSequence | Role::Other => false,
            _ => true,
        }
    }

    /// Whether `nal` is a slice of an IDR picture, or of any random access point in H.265.
    pub(crate) fn is_key_slice(self, nal: &[u8]) -> bool {
        self.role(nal) == Role::Slice && if self == Self::H264 { nal[0] & 0x1f == 5 } else { nal[0] >> 1 >= 16 }
    }
}

/// Returns the position of the first `00 00 01`. After a byte that is not zero, the search can advance by three.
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

/// Returns the NAL unit at the front of `bytes`, up to the next start code and without its trailing zeros.
pub(crate) fn first_nal(codec: Codec, bytes: &[u8]) -> &[u8] {
    let padded = &bytes[..find_start_code(bytes).unwrap_or(bytes.len())];
    let nal = &padded[..padded.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
    // Some cameras do not escape their private SEI data, so what looks like a start code may be part of it.
    if matches!(codec.role(nal), Role::PrefixSei | Role::SuffixSei)
        && sei::Messages::default().read(codec, nal).is_err()
    {
        return &bytes[..sei::unescaped_len(codec, bytes).unwrap_or(0).max(nal.len())];
    }
    nal
}

/// Splits bytes in Annex B form into NAL units, without their start codes.
pub(crate) fn nal_units(codec: Codec, mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    let units = std::iter::from_fn(move || {
        let bytes = &rest[find_start_code(rest)? + 3..];
        let nal = first_nal(codec, bytes);
        rest = &bytes[nal.len()..];
        Some(nal)
    });
    units.filter(|nal| !nal.is_empty())
}

/// Returns the picture order count that has these low bits and is nearest to `previous`.
pub(crate) fn unwrap_order(previous: i64, low_bits: i64, period: i64) -> i64 {
    let ahead = (low_bits - previous).rem_euclid(period);
    previous + if ahead > period / 2 { ahead - period } else { ahead }
}

pub(crate) fn append_nal(unit: &mut Vec<u8>, nal: &[u8]) {
    unit.extend_from_slice(&START_CODE);
    unit.extend_from_slice(nal);
}
