//! Reads H.265 slice segment headers (clause 7.3.6), to learn how a picture relates to those around it.

use super::reference_set::ReferenceSet;
use super::{Sequence, start_of};
use crate::bitstream::bits::{Bits, MAX_SLICE_HEADER_BYTES};
use crate::bitstream::{Damaged, Slice, require};

const MAX_LONG_TERM: usize = 32;

/// What the slice segment headers say about one picture.
pub(crate) struct Picture {
    /// The `nal_unit_type` of its slices (table 7-1).
    kind: u8,
    /// Whether it belongs to the lowest temporal sub-layer.
    is_base_rate: bool,
    /// The low bits of its picture order count, which wrap at `period`.
    pub low_bits: i64,
    pub period: i64,
    /// Its reference picture set: every picture that the decoder must keep, and whether this picture may use it.
    pub references: Vec<(Reference, bool)>,
    /// The address of each slice segment's first coding tree block.
    pub slices: Vec<u32>,
}

/// How a slice header identifies a reference picture.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reference {
    /// By the difference between its order count and that of the current picture.
    Distance(i64),
    /// By the low bits of its order count. Only long-term references are named in this way.
    LowBits(i64),
}

impl Picture {
    /// Whether it is an intra random access point (IRAP), at which decoding can start.
    pub fn is_random_access(&self) -> bool {
        self.kind >= 16
    }

    pub fn is_idr(&self) -> bool {
        matches!(self.kind, 19 | 20)
    }

    /// Whether it is an IDR or BLA picture, either of which always starts a coded video sequence.
    pub fn starts_sequence(&self) -> bool {
        matches!(self.kind, 16..=20)
    }

    /// Whether it is a leading picture, which is decoded after a random access point but displayed before it.
    pub fn is_leading(&self) -> bool {
        matches!(self.kind, 6..=9)
    }

    /// Whether it is a RASL picture, a leading picture that may use pictures from before its random access point.
    pub fn may_look_back(&self) -> bool {
        matches!(self.kind, 8 | 9)
    }

    /// Whether later order counts are derived from this picture's (`prevTid0Pic` in clause 8.3.1).
    pub fn anchors_order(&self) -> bool {
        self.is_base_rate && !self.is_leading() && (self.is_random_access() || self.kind % 2 == 1)
    }
}

fn kind(nal: &[u8]) -> u8 {
    nal[0] >> 1 & 0x3f
}

/// Reads whether the segment is its picture's first, and the number of its picture parameter set.
fn read_start(nal: &[u8], bits: &mut Bits) -> Result<(bool, usize), Damaged> {
    let is_first = bits.flag()?;
    bits.skip((kind(nal) >= 16).into())?;
    Ok((is_first, bits.exp_golomb(63)?))
}

pub(in crate::bitstream) fn picture_set_of(slice: &[u8]) -> Result<usize, Damaged> {
    Ok(read_start(slice, &mut start_of(slice, 16))?.1)
}

/// Parses the slice segments of an access unit, and checks that they all belong to one picture.
pub(in crate::bitstream) fn read_picture<'a>(
    slices: impl Iterator<Item = Result<Slice<'a>, Damaged>>,
    sequence: &Sequence,
) -> Result<Picture, Damaged> {
    let mut picture: Option<Picture> = None;
    for slice in slices {
        let (address, header) = read_segment(slice?, sequence)?;
        if let (Some(picture), Some(header)) = (&picture, &header) {
            require((picture.kind, picture.low_bits) == (header.kind, header.low_bits))?;
        }
        picture = picture.or(header);
        let slices = &mut picture.as_mut().ok_or(Damaged)?.slices;
        require(slices.len() < sequence.blocks)?;
        slices.push(address);
    }
    picture.ok_or(Damaged)
}

/// Returns a segment's address and its description of the picture. A dependent segment has no description of its own.
fn read_segment(Slice { nal, picture_set }: Slice, sequence: &Sequence) -> Result<(u32, Option<Picture>), Damaged> {
    let set = &mut start_of(picture_set, 16);
    set.skip_exp_golomb(2)?;
    let (may_depend, has_output_flag, extra_bits) = (set.flag()?, set.flag()?, set.take(3)? as usize);

    let bits = &mut start_of(nal, MAX_SLICE_HEADER_BYTES);
    let (is_first, _) = read_start(nal, bits)?;
    let is_dependent = !is_first && may_depend && bits.flag()?;
    let address = if is_first { 0 } else { bits.index(sequence.blocks)? as u32 };
    if is_dependent {
        return Ok((address, None));
    }
    bits.skip(extra_bits)?;
    bits.exp_golomb(2)?;
    bits.skip(usize::from(has_output_flag) + 2 * usize::from(sequence.has_separate_planes))?;
    let mut picture = Picture {
        kind: kind(nal),
        is_base_rate: nal[1] & 7 <= 1,
        low_bits: 0,
        period: 1 << sequence.order_bits,
        references: Vec::new(),
        slices: Vec::new(),
    };
    if !picture.is_idr() {
        picture.low_bits = bits.take(sequence.order_bits)?.into();
        let sets = &sequence.reference_sets;
        let set =
            if bits.flag()? { sets[bits.index(sets.len())?].clone() } else { ReferenceSet::read(bits, sets, true)? };
        picture.references.extend(set.0.iter().map(|&(distance, is_used)| (Reference::Distance(distance), is_used)));
        if let Some(candidates) = &sequence.long_term {
            read_long_term(bits, candidates, sequence.order_bits, &mut picture)?;
        }
    }
    Ok((address, Some(picture)))
}

/// Adds the long-term references of a slice header to `picture`. Each is either an index into the SPS's `candidates` or
/// is written out in full.
fn read_long_term(
    bits: &mut Bits,
    candidates: &[(u32, bool)],
    order_bits: usize,
    picture: &mut Picture,
) -> Result<(), Damaged> {
    let chosen = if candidates.is_empty() { 0 } else { bits.exp_golomb(candidates.len())? };
    let (spelled_out, mut wraps) = (bits.exp_golomb(MAX_LONG_TERM)?, 0);
    for index in 0..chosen + spelled_out {
        let (low_bits, is_used) = if index < chosen {
            candidates[bits.index(candidates.len())?]
        } else {
            (bits.take(order_bits)?, bits.flag()?)
        };
        if index == chosen {
            wraps = 0;
        }
        let reference = if bits.flag()? {
            wraps += bits.exp_golomb(usize::MAX)? as i64;
            Reference::Distance(i64::from(low_bits) - picture.low_bits - wraps * picture.period)
        } else {
            Reference::LowBits(low_bits.into())
        };
        picture.references.push((reference, is_used));
    }
    Ok(())
}
