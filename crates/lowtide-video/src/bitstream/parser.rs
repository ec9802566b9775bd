//! Parses access units, and prepares each one for a decoder that may have only just been opened.
//!
//! The parser stores the stream's parameter sets, and sends them again with every key picture and whenever they change.
//! It also removes the NAL units that decoding does not need, since cameras often get those wrong.

use std::collections::BTreeMap;

use super::sei::{DisplayOrientation, Messages};
use super::{Damaged, Role, Slice, append_nal, find_start_code, h264, h265, nal_units, require};
use crate::format::{Codec, Format};

const MAX_SET_BYTES: usize = 4 << 10;
const FORBIDDEN_BIT: u8 = 0x80;
/// A recovery point SEI unit, which is inserted before a plain I picture. Without it, libavcodec guesses which of the
/// following pictures are intact and withholds the others.
const RECOVERY_POINT: [u8; 5] = [6, 6, 1, 0xc4, 0x80];

pub(crate) struct Parser {
    codec: Codec,
    /// The parameter sets, sorted by role and then by id. That is the order in which a decoder needs them.
    sets: BTreeMap<(Role, usize), Set>,
    has_new_sets: bool,
    /// Whether an end-of-sequence unit has arrived since the last picture.
    has_ended: bool,
    /// An orientation message that arrived without a picture, and applies to the next one. A recovery point is never
    /// carried over like this, because its own picture may have been lost.
    early_orientation: Option<DisplayOrientation>,
}

/// A stored parameter set.
struct Set {
    nal: Vec<u8>,
    /// The id of the sequence parameter set (SPS) that this set is or belongs to.
    sequence: Option<usize>,
    /// The parsed contents, if this is an SPS.
    contents: Option<Box<(Format, Sequence)>>,
}

enum Sequence {
    H264(h264::Sequence),
    H265(h265::Sequence),
}

/// A coded picture that is ready for a decoder.
pub(crate) struct Coded {
    /// The access unit, with any parameter sets that the decoder may lack and without the NAL units that it does not
    /// need.
    pub bytes: Vec<u8>,
    pub format: Format,
    /// Whether decoding can start here. In H.264, later pictures may still depend on pictures before this one.
    pub is_key: bool,
    /// Whether it follows an end of sequence or a splice, and so does not continue the pictures before it.
    pub follows_cut: bool,
    pub headers: Headers,
    pub messages: Messages,
    /// The id of its SPS.
    sequence: Option<usize>,
}

/// What the slice headers of an access unit say.
pub(crate) enum Headers {
    /// A frame, a field, or two fields.
    H264(Vec<h264::Picture>),
    H265(h265::Picture),
}

/// The result of parsing an access unit.
pub(crate) enum Unit {
    Picture(Box<Coded>),
    /// A picture whose parameter sets have not arrived.
    Orphan,
    NoPicture,
}

impl Coded {
    /// Whether it is an H.264 I picture that is neither an IDR picture nor a recovery point.
    pub fn is_plain_intra(&self) -> bool {
        self.is_key
            && self.messages.recovery.is_none()
            && matches!(&self.headers, Headers::H264(fields) if !fields[0].is_idr)
    }

    /// Whether it is a key picture that refers to earlier pictures, as the first picture of a gradual refresh does.
    pub fn starts_refresh(&self) -> bool {
        self.is_key && matches!(&self.headers, Headers::H264(fields) if !fields[0].lists.is_empty())
    }
}

impl Headers {
    /// Returns the addresses of the slices, or `None` if the picture is coded as fields.
    pub fn frame_slices(&self) -> Option<&[u32]> {
        match self {
            Self::H264(pictures) => pictures[0].field.is_none().then_some(&pictures[0].slices),
            Self::H265(picture) => Some(&picture.slices),
        }
    }
}

impl Parser {
    pub fn new(codec: Codec) -> Self {
        Self { codec, sets: BTreeMap::new(), has_new_sets: false, has_ended: false, early_orientation: None }
    }

    /// Returns the stream's format, if exactly one SPS is stored.
    pub fn only_format(&self) -> Option<Format> {
        let mut formats = self.sets.values().filter_map(|set| Some(set.contents.as_ref()?.0));
        formats.next().filter(|_| formats.next().is_none())
    }

    /// Parses one access unit in Annex B form, and stores the parameter sets in it.
    pub fn parse(&mut self, bytes: &[u8]) -> Result<Unit, Damaged> {
        let (codec, mut messages) =
            (self.codec, Messages { recovery: None, orientation: self.early_orientation.take() });
        let (mut unit, mut follows_cut) = (Vec::with_capacity(bytes.len()), false);
        let (mut has_slice, mut is_damaged, mut follows_bad_sei) = (false, false, false);
        for nal in nal_units(codec, bytes) {
            let (role, is_forbidden) = (codec.role(nal), nal[0] & FORBIDDEN_BIT != 0);
            // A start code inside a malformed SEI unit makes the rest of that unit look like a NAL unit of any type. So
            // an error directly after malformed SEI does not count as damage.
            let may_be_debris = std::mem::take(&mut follows_bad_sei);
            match role {
                _ if is_forbidden => is_damaged |= role == Role::Slice && !may_be_debris,
                Role::VideoSet | Role::SequenceSet | Role::PictureSet => {
                    is_damaged |= self.store_parameter_set(role, nal).is_err() && !may_be_debris;
                }
                Role::Slice if may_be_debris && self.slice(nal).is_err() => {}
                Role::Slice => {
                    follows_cut |= std::mem::take(&mut self.has_ended);
                    has_slice = true;
                    append_nal(&mut unit, nal);
                }
                Role::PrefixSei => {
                    let (had_recovery, start_code) = (messages.recovery.is_some(), find_start_code(nal));
                    follows_bad_sei = messages.read(codec, nal).is_err();
                    // H.264 decoders act on recovery points, film grain and the encoder's version, so they get the SEI.
                    // The H.265 decoder needs none of it, and runs in a strict mode in which bad SEI is an error.
                    let is_well_formed = !follows_bad_sei && start_code.is_none();
                    if codec == Codec::H264 && (is_well_formed || had_recovery != messages.recovery.is_some()) {
                        append_nal(&mut unit, &nal[..start_code.unwrap_or(nal.len())]);
                    }
                }
                Role::EndOfSequence => self.has_ended |= !may_be_debris,
                Role::Delimiter if !has_slice && !may_be_debris => messages.recovery = None,
                Role::SuffixSei | Role::Delimiter | Role::Other => {}
            }
        }
        require(!is_damaged)?;
        if !has_slice {
            self.early_orientation = messages.orientation;
            return Ok(Unit::NoPicture);
        }
        self.describe(unit, messages, follows_cut)
    }

    /// Parses the slice headers of an access unit, and prepends the parameter sets if the decoder may lack them.
    fn describe(&mut self, mut bytes: Vec<u8>, mut messages: Messages, follows_cut: bool) -> Result<Unit, Damaged> {
        let mut nals = nal_units(self.codec, &bytes).filter(|nal| self.codec.role(nal) == Role::Slice).peekable();
        let id = self.picture_set_of(nals.peek().ok_or(Damaged)?)?.and_then(|set| set.sequence);
        let Some((format, sequence)) = id.and_then(|id| self.sets.get(&(Role::SequenceSet, id))?.contents.as_deref())
        else {
            return Ok(Unit::Orphan);
        };
        let slices = nals.map(|nal| self.slice(nal));
        let (headers, is_key, is_idr) = match sequence {
            Sequence::H264(sequence) => {
                let pictures = h264::read_pictures(slices, sequence)?;
                let Some(first) = pictures.first() else { return Ok(Unit::NoPicture) };
                pictures.iter().try_for_each(|picture| check_addresses(&picture.slices))?;
                let (is_key, is_idr) = (first.lists.is_empty() || messages.recovery.is_some(), first.is_idr);
                (Headers::H264(pictures), is_key, is_idr)
            }
            Sequence::H265(sequence) => {
                let picture = h265::read_picture(slices, sequence)?;
                check_addresses(&picture.slices)?;
                let (is_key, is_idr) = (picture.is_random_access(), picture.starts_sequence());
                (Headers::H265(picture), is_key, is_idr)
            }
        };
        let format = *format;
        if std::mem::take(&mut self.has_new_sets) || is_key {
            let (needed, mut sets) = (self.sets.values().filter(|set| [None, id].contains(&set.sequence)), Vec::new());
            needed.for_each(|set| append_nal(&mut sets, &set.nal));
            if is_key && !is_idr && self.codec == Codec::H264 && messages.recovery.is_none() {
                append_nal(&mut sets, &RECOVERY_POINT);
            }
            bytes.reserve_exact(sets.len());
            bytes.splice(..0, sets);
        }
        messages.orientation = messages.orientation.or(is_idr.then_some(DisplayOrientation::CANCELLED));
        let follows_cut = is_key && (follows_cut || messages.recovery.is_some_and(|point| point.is_splice));
        Ok(Unit::Picture(Box::new(Coded { bytes, format, is_key, follows_cut, headers, messages, sequence: id })))
    }

    /// Builds the access unit of a grey frame, which replaces the missing reference `distance` frames before `newest`.
    pub fn stand_in(&self, newest: &Coded, distance: u32) -> Option<Vec<u8>> {
        let set = self.sets.get(&(Role::SequenceSet, newest.sequence?))?;
        let ((_, Sequence::H264(sequence)), Headers::H264(fields)) = (set.contents.as_deref()?, &newest.headers) else {
            return None;
        };
        let mut unit = Vec::new();
        append_nal(&mut unit, &set.nal);
        h264::append_stand_in(&mut unit, sequence, &fields[0], distance).ok().map(|()| unit)
    }

    fn picture_set_of(&self, slice: &[u8]) -> Result<Option<&Set>, Damaged> {
        let id = if self.codec == Codec::H264 { h264::picture_set_of(slice) } else { h265::picture_set_of(slice) }?;
        Ok(self.sets.get(&(Role::PictureSet, id)))
    }

    fn slice<'a>(&'a self, nal: &'a [u8]) -> Result<Slice<'a>, Damaged> {
        Ok(Slice { nal, picture_set: &self.picture_set_of(nal)?.ok_or(Damaged)?.nal })
    }

    /// Parses a parameter set and stores it, in place of any earlier set with the same id.
    fn store_parameter_set(&mut self, role: Role, nal: &[u8]) -> Result<(), Damaged> {
        require(nal.len() <= MAX_SET_BYTES)?;
        let is_h264 = self.codec == Codec::H264;
        let (id, sequence, contents) = match role {
            Role::SequenceSet if is_h264 => {
                let (id, format, sequence) = h264::sequence_set(nal)?;
                (id, Some(id), Some((format, Sequence::H264(sequence))))
            }
            Role::SequenceSet => {
                let (id, format, sequence) = h265::sequence_set(nal)?;
                (id, Some(id), Some((format, Sequence::H265(sequence))))
            }
            Role::PictureSet => {
                let (id, sequence) = if is_h264 { h264::picture_set(nal) } else { h265::picture_set(nal) }?;
                (id, Some(sequence), None)
            }
            _ => (h265::video_set(nal)?, None, None),
        };
        let known = self.sets.get(&(role, id));
        if known.is_some_and(|set| set.nal == nal) {
            return Ok(());
        }
        if known.is_some() && role == Role::SequenceSet && !is_h264 {
            // In H.265, replacing an SPS invalidates the picture parameter sets that refer to it.
            self.sets.retain(|_, set| set.sequence != sequence);
        }
        self.sets.insert((role, id), Set { nal: nal.to_vec(), sequence, contents: contents.map(Box::new) });
        self.has_new_sets = true;
        Ok(())
    }
}

/// Checks that one slice starts at the picture's first block, and that no two slices have the same address.
fn check_addresses(slices: &[u32]) -> Result<(), Damaged> {
    let mut sorted = slices.to_vec();
    sorted.sort_unstable();
    require(sorted.first() == Some(&0) && sorted.is_sorted_by(|earlier, later| earlier < later))
}
