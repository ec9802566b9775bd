//! The headers of ITU-T H.264, clause 7.3 and annex E.

use super::bits::Bits;
use super::h264_order::SequenceSyntax;
use super::{Damaged, Role, usability};
use crate::options::MAX_SIDE;
use crate::{Chroma, Codec, ColourTags, Format};

const MAX_PICTURES: usize = 16;

pub(super) fn role(header: u8) -> Role {
    match header & 0x9f {
        1 | 5 => Role::Slice,
        6 => Role::Supplement,
        7 => Role::SequenceSet,
        8 => Role::PictureSet,
        9 => Role::Delimiter,
        10 | 11 => Role::EndOfSequence,
        _ => Role::Other,
    }
}

/// The slice's picture parameter set, and whether it depends on no other picture.
pub(super) fn slice(nal: &[u8]) -> Result<(usize, bool), Damaged> {
    let mut bits = Bits::after_header(nal, 1);
    bits.skip_numbers(1)?;
    let is_intra = matches!(bits.number(9)? % 5, 2 | 4);
    Ok((bits.number(255)?, is_intra))
}

/// Its own number and its sequence parameter set's.
pub(super) fn picture_set(nal: &[u8]) -> Result<(usize, usize), Damaged> {
    let mut bits = Bits::after_header(nal, 1);
    Ok((bits.number(255)?, bits.number(31)?))
}

pub(super) fn sequence_set(nal: &[u8]) -> Result<(usize, Format, SequenceSyntax), Damaged> {
    let bits = &mut Bits::after_header(nal, 1);
    let (profile, _constraints, level) = (bits.take(8)?, bits.take(8)?, bits.take(8)?);
    let id = bits.number(31)?;
    let (mut chroma, mut bit_depth, mut syntax) = (Chroma::Yuv420, 8, SequenceSyntax::default());
    if matches!(profile, 44 | 83 | 86 | 100 | 110 | 118 | 122 | 128 | 134 | 135 | 138 | 139 | 244) {
        (chroma, syntax.has_separate_planes) = usability::chroma(bits)?;
        bit_depth = 8 + bits.number(6)?.max(bits.number(6)?) as u8;
        bits.skip(1)?;
        if bits.flag()? {
            skip_scaling_lists(bits, if chroma == Chroma::Yuv444 { 12 } else { 8 })?;
        }
    }
    syntax.has_chroma = chroma != Chroma::Gray && !syntax.has_separate_planes;
    syntax.frame_number_bits = bits.number(12)? + 4;
    let order_type = bits.number(2)?;
    if order_type == 0 {
        syntax.order_bits = Some(bits.number(12)? + 4);
    } else if order_type == 1 {
        syntax.has_order_deltas = !bits.flag()?;
        bits.skip_numbers(2)?;
        let cycle = bits.number(255)?;
        bits.skip_numbers(cycle)?;
    }
    let reference_frames = bits.number(MAX_PICTURES)?;
    syntax.allows_gaps = bits.flag()?;
    let (columns, rows) = (bits.number(MAX_SIDE)? + 1, bits.number(MAX_SIDE)? + 1);
    let is_interlaced = !bits.flag()?;
    syntax.has_fields = is_interlaced;
    let fields = 1 + usize::from(is_interlaced);
    bits.skip(fields)?;
    let (coded_width, coded_height) = (16 * columns, 16 * rows * fields);
    let (across, down) = chroma.subsampling();
    let visible = usability::visible(bits, (coded_width, coded_height), (across, down * fields))?;
    const BASELINE: u32 = 66;
    let is_in_order = order_type == 2 || profile == BASELINE || reference_frames == 0;
    let dpb_frames = (buffer_blocks(level) / (columns * rows * fields)).clamp(reference_frames, MAX_PICTURES);
    let mut format = Format {
        codec: Codec::H264,
        coded_width,
        coded_height,
        visible,
        chroma,
        bit_depth,
        is_interlaced,
        reference_frames,
        reordered_frames: if is_in_order { 0 } else { dpb_frames },
        dpb_frames,
        colour: ColourTags::default(),
        frame_rate: None,
    };
    // Cameras cut this part short, and decoders put up with it.
    read_usability(bits, &mut format).ok();
    Ok((id, format, syntax))
}

fn skip_scaling_lists(bits: &mut Bits, count: usize) -> Result<(), Damaged> {
    for list in 0..count {
        if !bits.flag()? {
            continue;
        }
        let mut scale = 8u8;
        for _ in 0..if list < 6 { 16 } else { 64 } {
            let code = bits.number(256)?;
            let step = code.div_ceil(2) as u8;
            scale = if code % 2 == 1 { scale.wrapping_add(step) } else { scale.wrapping_sub(step) };
            if scale == 0 {
                break;
            }
        }
    }
    Ok(())
}

fn read_usability(bits: &mut Bits, format: &mut Format) -> Result<(), Damaged> {
    if !bits.flag()? {
        return Ok(());
    }
    format.colour = usability::colour(bits)?;
    if bits.flag()? {
        format.frame_rate = usability::frame_rate(bits, 2.0)?;
        bits.skip(1)?;
    }
    let has_reference_decoder = skip_reference_decoder(bits)? | skip_reference_decoder(bits)?;
    bits.skip(1 + usize::from(has_reference_decoder))?;
    if bits.flag()? {
        bits.skip(1)?;
        bits.skip_numbers(4)?;
        let (reordered, buffered) = (bits.number(MAX_PICTURES)?, bits.number(MAX_PICTURES)?);
        (format.reordered_frames, format.dpb_frames) =
            (reordered, buffered.max(reordered).max(format.reference_frames));
    }
    Ok(())
}

fn skip_reference_decoder(bits: &mut Bits) -> Result<bool, Damaged> {
    if !bits.flag()? {
        return Ok(false);
    }
    let buffers = bits.number(31)? + 1;
    bits.skip(8)?;
    (0..buffers).try_for_each(|_| bits.skip_numbers(2).and_then(|()| bits.skip(1)))?;
    bits.skip(20).map(|()| true)
}

/// The macroblocks in a level's picture buffer (table A-1).
fn buffer_blocks(level: u32) -> usize {
    match level {
        9 | 10 => 396,
        11 => 900,
        12..=20 => 2376,
        21 => 4752,
        22..=30 => 8100,
        31 => 18000,
        32 => 20480,
        40 | 41 => 32768,
        42 => 34816,
        50 => 110_400,
        51 | 52 => 184_320,
        _ => 696_320,
    }
}
