//! The headers of ITU-T H.265, clause 7.3 and annex E.

use super::bits::Bits;
use super::{Damaged, Role, require, usability};
use crate::options::MAX_SIDE;
use crate::{Codec, ColourTags, Format};

const MAX_PICTURES: usize = 16;

/// Only the base layer is decoded.
pub(super) fn role(first: u8, second: u8) -> Role {
    let is_base_layer = first & 1 == 0 && second >> 3 == 0;
    match first >> 1 {
        _ if !is_base_layer => Role::Other,
        0..=9 | 16..=21 => Role::Slice,
        32 => Role::VideoSet,
        33 => Role::SequenceSet,
        34 => Role::PictureSet,
        35 => Role::Delimiter,
        36 | 37 => Role::EndOfSequence,
        39 => Role::Supplement,
        _ => Role::Other,
    }
}

/// The slice's picture parameter set, and whether decoding can start at it.
pub(super) fn slice(nal: &[u8]) -> Result<(usize, bool), Damaged> {
    let (mut bits, is_random_access) = (Bits::after_header(nal, 2), nal[0] >> 1 >= 16);
    bits.skip(1 + usize::from(is_random_access))?;
    Ok((bits.number(63)?, is_random_access))
}

pub(super) fn video_set(nal: &[u8]) -> Result<usize, Damaged> {
    Ok(Bits::after_header(nal, 2).take(4)? as usize)
}

/// Its own number and its sequence parameter set's.
pub(super) fn picture_set(nal: &[u8]) -> Result<(usize, usize), Damaged> {
    let mut bits = Bits::after_header(nal, 2);
    Ok((bits.number(63)?, bits.number(15)?))
}

pub(super) fn sequence_set(nal: &[u8]) -> Result<(usize, Format), Damaged> {
    let bits = &mut Bits::after_header(nal, 2);
    bits.skip(4)?;
    let further_layers = bits.take(3)? as usize;
    bits.skip(1)?;
    skip_profiles(bits, further_layers)?;
    let (id, chroma) = (bits.number(15)?, usability::chroma(bits)?.0);
    let (coded_width, coded_height) = (bits.number(MAX_SIDE)?, bits.number(MAX_SIDE)?);
    let visible = usability::visible(bits, (coded_width, coded_height), chroma.subsampling())?;
    let bit_depth = 8 + bits.number(8)?.max(bits.number(8)?) as u8;
    let order_bits = bits.number(12)? + 4;
    let lower_layers = if bits.flag()? { further_layers } else { 0 };
    bits.skip_numbers(3 * lower_layers)?;
    let (reference_frames, reordered_frames) = (bits.number(MAX_PICTURES)?, bits.number(MAX_PICTURES)?);
    let mut format = Format {
        codec: Codec::H265,
        coded_width,
        coded_height,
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
    skip_coding_tools(bits, order_bits)?;
    // Cameras cut this part short, and decoders put up with it.
    read_usability(bits, &mut format).ok();
    Ok((id, format))
}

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

fn skip_coding_tools(bits: &mut Bits, order_bits: usize) -> Result<(), Damaged> {
    bits.skip_numbers(7)?;
    let has_scaling_lists = bits.flag()?;
    if has_scaling_lists && bits.flag()? {
        for (lists, numbers) in [(6, 16), (6, 64), (6, 65), (2, 65)] {
            for _ in 0..lists {
                let is_spelled_out = bits.flag()?;
                bits.skip_numbers(if is_spelled_out { numbers } else { 1 })?;
            }
        }
    }
    bits.skip(2)?;
    if bits.flag()? {
        bits.skip(8)?;
        bits.skip_numbers(2)?;
        bits.skip(1)?;
    }
    skip_reference_sets(bits)?;
    if bits.flag()? {
        let long_term = bits.number(32)?;
        bits.skip(long_term * (order_bits + 1))?;
    }
    bits.skip(2)
}

fn skip_reference_sets(bits: &mut Bits) -> Result<(), Damaged> {
    let mut pictures = 0;
    for set in 0..bits.number(64)? {
        if set > 0 && bits.flag()? {
            bits.skip(1)?;
            bits.skip_numbers(1)?;
            let mut kept = 0;
            for _ in 0..=pictures {
                let is_used = bits.flag()?;
                kept += usize::from(is_used || bits.flag()?);
            }
            pictures = kept;
        } else {
            pictures = bits.number(MAX_PICTURES)? + bits.number(MAX_PICTURES)?;
            (0..pictures).try_for_each(|_| bits.skip_numbers(1).and_then(|()| bits.skip(1)))?;
        }
        require(pictures <= 2 * MAX_PICTURES)?;
    }
    Ok(())
}

fn read_usability(bits: &mut Bits, format: &mut Format) -> Result<(), Damaged> {
    if !bits.flag()? {
        return Ok(());
    }
    format.colour = usability::colour(bits)?;
    bits.skip(3)?;
    if bits.flag()? {
        bits.skip_numbers(4)?;
    }
    if bits.flag()? {
        format.frame_rate = usability::frame_rate(bits, 1.0)?;
    }
    Ok(())
}
