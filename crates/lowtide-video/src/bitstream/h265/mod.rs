//! Parses the parameter sets of ITU-T H.265 (clause 7.3 and annex E). [`picture`] reads the slice headers.
//!
//! Fields that lowtide does not need are skipped, so read this beside the standard's syntax tables.
//!
//! No crate fits this job. scuffle-h265 reads no slices, hevc_parser stops before a slice's reference picture set,
//! rust_h265 keeps its parsers private, and cros-codecs panics on damaged parameter sets.

mod picture;
mod reference_set;

pub(crate) use self::picture::{Picture, Reference};
pub(super) use self::picture::{picture_set_of, read_picture};
use self::reference_set::ReferenceSet;
use super::bits::{Bits, unescape};
use super::geometry::{self, MAX_PICTURES};
use super::{Damaged, Role, require};
use crate::format::{Chroma, Codec, ColourTags, Format};
use crate::options::MAX_SIDE;

/// The fields of a sequence parameter set (SPS) that are needed to parse slice headers.
pub(super) struct Sequence {
    has_separate_planes: bool,
    /// The number of coding tree blocks in a picture.
    blocks: usize,
    /// The width in bits of `slice_pic_order_cnt_lsb`.
    order_bits: usize,
    reference_sets: Vec<ReferenceSet>,
    /// The candidates for long-term references: the low bits of each order count, and whether a picture may use it. It
    /// is `None` if the stream has no long-term references.
    long_term: Option<Vec<(u32, bool)>>,
}

/// Classifies a NAL unit by its two header bytes. Only the base layer is decoded, so other layers count as `Other`.
pub(super) fn role(first: u8, second: u8) -> Role {
    let is_base_layer = first & 1 == 0 && second >> 3 == 0;
    match first >> 1 & 0x3f {
        _ if !is_base_layer => Role::Other,
        0..=9 | 16..=21 => Role::Slice,
        32 => Role::VideoSet,
        33 => Role::SequenceSet,
        34 => Role::PictureSet,
        35 => Role::Delimiter,
        36 | 37 => Role::EndOfSequence,
        39 => Role::PrefixSei,
        40 => Role::SuffixSei,
        _ => Role::Other,
    }
}

/// Returns a reader of the first `most` bytes after the NAL header.
fn start_of(nal: &[u8], most: usize) -> Bits {
    Bits::new(unescape(&nal[2..], most))
}

/// Returns the id of a video parameter set.
pub(super) fn video_set(nal: &[u8]) -> Result<usize, Damaged> {
    Ok(start_of(nal, 1).take(4)? as usize)
}

/// Returns the id of a picture parameter set and that of its SPS.
pub(super) fn picture_set(nal: &[u8]) -> Result<(usize, usize), Damaged> {
    let mut bits = start_of(nal, 16);
    Ok((bits.exp_golomb(63)?, bits.exp_golomb(15)?))
}

/// Parses an SPS (clause 7.3.2.2), and returns its id, its format and what slice headers need from it.
pub(super) fn sequence_set(nal: &[u8]) -> Result<(usize, Format, Sequence), Damaged> {
    let bits = &mut start_of(nal, usize::MAX);
    bits.skip(4)?;
    let further_layers = bits.take(3)? as usize;
    bits.skip(1)?;
    skip_profiles(bits, further_layers)?;
    let (id, chroma) = (bits.exp_golomb(15)?, geometry::chroma(bits.exp_golomb(3)?)?);
    let has_separate_planes = chroma == Chroma::Yuv444 && bits.flag()?;
    let (coded_width, coded_height, mut offsets) = (bits.exp_golomb(MAX_SIDE)?, bits.exp_golomb(MAX_SIDE)?, [0; 4]);
    if bits.flag()? {
        offsets.iter_mut().try_for_each(|offset| bits.exp_golomb(MAX_SIDE).map(|read| *offset = read))?;
    }
    let visible = geometry::visible((coded_width, coded_height), offsets, chroma.subsampling())?;
    let bit_depth = 8 + bits.exp_golomb(8)?.max(bits.exp_golomb(8)?) as u8;
    let order_bits = bits.exp_golomb(12)? + 4;
    let lower_layers = if bits.flag()? { further_layers } else { 0 };
    bits.skip_exp_golomb(3 * lower_layers)?;
    let (reference_frames, reordered_frames) = (bits.exp_golomb(MAX_PICTURES)?, bits.exp_golomb(MAX_PICTURES)?);
    bits.skip_exp_golomb(1)?;
    let block_side = 8 << (bits.exp_golomb(3)? + bits.exp_golomb(3)?);
    require((16..=64).contains(&block_side))?;
    skip_coding_tools(bits)?;
    let mut reference_sets = Vec::new();
    for _ in 0..bits.exp_golomb(64)? {
        reference_sets.push(ReferenceSet::read(bits, &reference_sets, false)?);
    }
    let long_term = bits.flag()?.then(|| read_long_term(bits, order_bits)).transpose()?;
    bits.skip(2)?;
    let mut format = Format {
        codec: Codec::H265,
        coded_width,
        coded_height,
        block_side,
        visible,
        chroma,
        bit_depth,
        is_interlaced: false,
        reference_frames,
        reordered_frames,
        dpb_frames: reference_frames + 1,
        colour: ColourTags::default(),
        frame_rate: None,
    };
    // Cameras truncate the video usability information (VUI), and decoders accept that, so an error is ignored.
    read_vui(bits, &mut format).ok();
    let blocks = coded_width.div_ceil(block_side) * coded_height.div_ceil(block_side);
    Ok((id, format, Sequence { has_separate_planes, blocks, order_bits, reference_sets, long_term }))
}

/// Skips `profile_tier_level` (clause 7.3.3).
fn skip_profiles(bits: &mut Bits, further_layers: usize) -> Result<(), Damaged> {
    const PROFILE_BITS: usize = 88;
    bits.skip(PROFILE_BITS + 8)?;
    let mut following = 0;
    for _ in 0..further_layers {
        following += PROFILE_BITS * usize::from(bits.flag()?) + 8 * usize::from(bits.flag()?);
    }
    let padding = if further_layers > 0 { 2 * (8 - further_layers) } else { 0 };
    bits.skip(padding + following)
}

/// Skips the transform sizes, the scaling lists and the PCM parameters.
fn skip_coding_tools(bits: &mut Bits) -> Result<(), Damaged> {
    bits.skip_exp_golomb(4)?;
    let has_scaling_lists = bits.flag()?;
    if has_scaling_lists && bits.flag()? {
        for (lists, numbers) in [(6, 16), (6, 64), (6, 65), (2, 65)] {
            for _ in 0..lists {
                let is_spelled_out = bits.flag()?;
                bits.skip_exp_golomb(if is_spelled_out { numbers } else { 1 })?;
            }
        }
    }
    bits.skip(2)?;
    if bits.flag()? {
        bits.skip(8)?;
        bits.skip_exp_golomb(2)?;
        bits.skip(1)?;
    }
    Ok(())
}

fn read_long_term(bits: &mut Bits, order_bits: usize) -> Result<Vec<(u32, bool)>, Damaged> {
    (0..bits.exp_golomb(32)?).map(|_| Ok((bits.take(order_bits)?, bits.flag()?))).collect()
}

/// Reads the colour tags and the frame rate from the VUI (clause E.2.1).
fn read_vui(bits: &mut Bits, format: &mut Format) -> Result<(), Damaged> {
    const EXPLICIT_ASPECT_RATIO: u32 = 255;
    if !bits.flag()? {
        return Ok(());
    }
    if bits.flag()? && bits.take(8)? == EXPLICIT_ASPECT_RATIO {
        bits.skip(32)?;
    }
    if bits.flag()? {
        bits.skip(1)?;
    }
    if bits.flag()? {
        bits.skip(3)?;
        format.colour.is_full_range = Some(bits.flag()?);
        if bits.flag()? {
            bits.skip(16)?;
            format.colour.matrix = ColourTags::matrix_of(bits.take(8)?.into());
        }
    }
    if bits.flag()? {
        bits.skip_exp_golomb(2)?;
    }
    bits.skip(3)?;
    if bits.flag()? {
        bits.skip_exp_golomb(4)?;
    }
    if bits.flag()? {
        format.frame_rate = geometry::frame_rate(bits.take(32)?.into(), bits.take(32)?);
    }
    Ok(())
}
