//! Keeps a stream's parameter sets, and makes each access unit ready for a decoder that may have just been opened.

use std::collections::BTreeMap;

use super::h264_order::{self, Order, SequenceSyntax};
use super::{Damaged, Role, append_nal, h264, h265, nal_units, require};
use crate::{Codec, Format};

const MAX_SET_BYTES: usize = 4 << 10;

pub(crate) struct Parser {
    codec: Codec,
    /// By role and number, which is the order in which a decoder needs them.
    sets: BTreeMap<(Role, usize), Set>,
    has_new_sets: bool,
}

struct Set {
    nal: Vec<u8>,
    /// The sequence parameter set that it is or belongs to.
    sequence: Option<usize>,
    format: Option<Format>,
    syntax: Option<SequenceSyntax>,
}

/// A picture, ready for a decoder.
pub(crate) struct Coded {
    /// With the parameter sets that it needs, and nothing that decoding does not.
    pub bytes: Vec<u8>,
    pub format: Format,
    /// Decoding can start at it.
    pub is_key: bool,
    /// Only H.264 has these. They differ if the unit holds two fields.
    pub order: Option<Order>,
    pub last_order: Option<Order>,
}

pub(crate) enum Unit {
    Picture(Box<Coded>),
    /// A picture whose parameter sets have not come.
    Orphan,
    NoPicture,
}

impl Parser {
    pub fn new(codec: Codec) -> Self {
        Self { codec, sets: BTreeMap::new(), has_new_sets: false }
    }

    /// The stream's format, if there is just one to choose from.
    pub fn only_format(&self) -> Option<Format> {
        let mut formats = self.sets.values().filter_map(|set| set.format);
        formats.next().filter(|_| formats.next().is_none())
    }

    pub fn parse(&mut self, bytes: &[u8]) -> Result<Unit, Damaged> {
        let codec = self.codec;
        let (mut first_slice, mut is_intra, mut recovery) = (None, true, None);
        let (mut order, mut last_order) = (None, None);
        for nal in nal_units(bytes) {
            const FORBIDDEN_BIT: u8 = 0x80;
            require(nal[0] & FORBIDDEN_BIT == 0)?;
            match codec.role(nal) {
                role @ (Role::VideoSet | Role::SequenceSet | Role::PictureSet) => self.keep(role, nal)?,
                Role::Slice => {
                    let (picture_set, intra) = if codec == Codec::H264 { h264::slice(nal) } else { h265::slice(nal) }?;
                    let first = first_slice.get_or_insert((picture_set, codec.is_first_slice(nal), 0));
                    // A second field may depend on the first.
                    first.2 += usize::from(codec.is_first_slice(nal));
                    is_intra &= intra || first.2 > 1;
                    if order.is_none() {
                        order = self.order(nal, picture_set)?;
                        last_order = order;
                    } else if codec.is_first_slice(nal) {
                        last_order = self.order(nal, picture_set)?.map(|second| Order { lone_field: None, ..second });
                    }
                }
                Role::Supplement if codec == Codec::H264 => recovery = recovery.or_else(|| h264_order::recovery(nal)),
                _ => {}
            }
        }
        let Some((picture_set, is_whole, _)) = first_slice else { return Ok(Unit::NoPicture) };
        let sequence = self.sets.get(&(Role::PictureSet, picture_set)).and_then(|set| set.sequence);
        let Some(format) = sequence.and_then(|id| self.sets.get(&(Role::SequenceSet, id))?.format) else {
            return Ok(Unit::Orphan);
        };
        let is_key = is_whole && (is_intra || recovery.is_some());
        let mut unit = Vec::new();
        if std::mem::take(&mut self.has_new_sets) || is_key {
            let needed = self.sets.values().filter(|set| set.sequence.is_none() || set.sequence == sequence);
            needed.for_each(|set| append_nal(&mut unit, &set.nal));
        }
        unit.reserve_exact(bytes.len());
        // Cameras put private and often malformed data in H.265's supplements, which a strict decoder would refuse.
        let is_needed = |nal: &&[u8]| match codec.role(nal) {
            Role::Slice | Role::EndOfSequence => true,
            Role::Supplement => codec == Codec::H264,
            _ => false,
        };
        nal_units(bytes).filter(is_needed).for_each(|nal| append_nal(&mut unit, nal));
        let [order, last_order] = [order, last_order].map(|order| order.map(|order| Order { recovery, ..order }));
        Ok(Unit::Picture(Box::new(Coded { bytes: unit, format, is_key, order, last_order })))
    }

    fn order(&self, slice: &[u8], picture_set: usize) -> Result<Option<Order>, Damaged> {
        let Some(set) = self.sets.get(&(Role::PictureSet, picture_set)) else { return Ok(None) };
        let syntax = set.sequence.and_then(|id| self.sets.get(&(Role::SequenceSet, id))?.syntax);
        syntax.map(|syntax| Order::read(slice, syntax, &set.nal)).transpose()
    }

    fn keep(&mut self, role: Role, nal: &[u8]) -> Result<(), Damaged> {
        require(nal.len() <= MAX_SET_BYTES)?;
        let is_h264 = self.codec == Codec::H264;
        let (id, sequence, format, syntax) = match role {
            Role::SequenceSet if is_h264 => {
                let (id, format, syntax) = h264::sequence_set(nal)?;
                (id, Some(id), Some(format), Some(syntax))
            }
            Role::SequenceSet => {
                let (id, format) = h265::sequence_set(nal)?;
                (id, Some(id), Some(format), None)
            }
            Role::PictureSet => {
                let (id, sequence) = if is_h264 { h264::picture_set(nal) } else { h265::picture_set(nal) }?;
                (id, Some(sequence), None, None)
            }
            _ => (h265::video_set(nal)?, None, None, None),
        };
        let known = self.sets.get(&(role, id));
        if known.is_some_and(|set| set.nal == nal) {
            return Ok(());
        }
        if known.is_some() && role == Role::SequenceSet && !is_h264 {
            // In H.265 they lapse with the set that they were written for.
            self.sets.retain(|_, set| set.sequence != sequence);
        }
        self.sets.insert((role, id), Set { nal: nal.to_vec(), sequence, format, syntax });
        self.has_new_sets = true;
        Ok(())
    }
}
