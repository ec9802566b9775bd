//! Parses the headers of ITU-T H.264, with the help of h264-reader.
//!
//! This file turns a sequence parameter set (SPS) into a [`Format`]. [`picture`] reads the slice headers, [`lenient`]
//! tolerates cameras' faults, and [`stand_in`] writes substitute reference frames.

mod lenient;
mod picture;
mod stand_in;

use h264_reader::nal::sps::{FrameMbsFlags, PicOrderCntType, SeqParameterSet};

use self::lenient::Lenient;
pub(super) use self::picture::read_pictures;
pub(crate) use self::picture::{Change, Lists, OrderCount, Picture};
pub(super) use self::stand_in::append_stand_in;
use super::bits::{Bits, unescape};
use super::geometry::{self, MAX_PICTURES};
use super::{Damaged, Role, require};
use crate::format::{Codec, ColourTags, Format};

const MACROBLOCK_SIDE: usize = 16;
const HIGHEST_LEVEL: u8 = 62;

pub(super) type Sequence = SeqParameterSet;

/// Classifies a NAL unit by its `nal_unit_type` (table 7-1).
pub(super) fn role(header: u8) -> Role {
    match header & 0x1f {
        1 | 5 => Role::Slice,
        6 => Role::PrefixSei,
        7 => Role::SequenceSet,
        8 => Role::PictureSet,
        9 => Role::Delimiter,
        10 | 11 => Role::EndOfSequence,
        _ => Role::Other,
    }
}

/// Returns the id of the picture parameter set (PPS) that a slice uses.
pub(super) fn picture_set_of(slice: &[u8]) -> Result<usize, Damaged> {
    let mut bits = Bits::new(unescape(&slice[1..], 16));
    bits.skip_exp_golomb(2)?;
    bits.exp_golomb(255)
}

/// Returns the id of a PPS and that of its SPS. The other fields depend on the SPS, which may not have arrived yet, so
/// they are parsed when a slice uses them.
pub(super) fn picture_set(nal: &[u8]) -> Result<(usize, usize), Damaged> {
    let mut bits = Bits::new(unescape(&nal[1..], 16));
    Ok((bits.exp_golomb(255)?, bits.exp_golomb(31)?))
}

/// Parses an SPS and returns its id, format and contents. If the VUI is malformed, parsing is tried again with more and
/// more of its optional parts left out.
pub(super) fn sequence_set(nal: &[u8]) -> Result<(usize, Format, Sequence), Damaged> {
    // Cameras often state a level that is too low for their picture size, and h264-reader would refuse that.
    let mut bytes = unescape(&nal[1..], usize::MAX);
    let level = std::mem::replace(bytes.get_mut(2).ok_or(Damaged)?, HIGHEST_LEVEL);
    let optional_parts = [
        "bitstream_restriction_flag",
        "hrd_parameters_present_flag",
        "timing_info_present_flag",
        "vui_parameters_present_flag",
    ];
    let mut attempts = std::iter::once(None).chain(optional_parts.map(Some));
    let read = attempts.find_map(|last_flag| Sequence::from_bits(Lenient::new(bytes.clone(), last_flag)).ok());
    let sequence = Sequence { level_idc: level, ..read.ok_or(Damaged)? };
    Ok((sequence.id().id().into(), format(&sequence)?, sequence))
}

/// Derives the format. Where the SPS does not state its buffering, this assumes the most that its level allows.
fn format(sequence: &Sequence) -> Result<Format, Damaged> {
    const BASELINE: u8 = 66;
    let samples = &sequence.chroma_info;
    let chroma = geometry::chroma(samples.chroma_format.to_u32() as usize)?;
    let is_interlaced = sequence.frame_mbs_flags != FrameMbsFlags::Frames;
    let fields = 1 + usize::from(is_interlaced);
    let (columns, rows) = (sequence.pic_width_in_mbs() as usize, sequence.pic_height_in_map_units() as usize * fields);
    let (coded_width, coded_height) = (MACROBLOCK_SIDE * columns, MACROBLOCK_SIDE * rows);
    let crop = sequence.frame_cropping.as_ref();
    let offsets =
        crop.map_or([0; 4], |crop| [crop.left_offset, crop.right_offset, crop.top_offset, crop.bottom_offset]);
    let (across, down) = chroma.subsampling();
    let visible =
        geometry::visible((coded_width, coded_height), offsets.map(|offset| offset as usize), (across, down * fields))?;
    let reference_frames = sequence.max_num_ref_frames as usize;
    require(reference_frames <= MAX_PICTURES)?;

    let vui_parameters = sequence.vui_parameters.as_ref();
    let (reordered_frames, dpb_frames) = match vui_parameters.and_then(|vui| vui.bitstream_restrictions.as_ref()) {
        Some(stated) => (stated.max_num_reorder_frames as usize, stated.max_dec_frame_buffering as usize),
        None => {
            let by_level = sequence.level().limits().map(|limits| limits.max_dpb_mbs as usize / (columns * rows));
            let frames = by_level.unwrap_or(MAX_PICTURES).clamp(reference_frames, MAX_PICTURES);
            let is_in_order = sequence.pic_order_cnt == PicOrderCntType::TypeTwo
                || u8::from(sequence.profile_idc) == BASELINE
                || reference_frames == 0;
            (if is_in_order { 0 } else { frames }, frames)
        }
    };
    require(dpb_frames <= MAX_PICTURES)?;
    let signal = vui_parameters.and_then(|vui| vui.video_signal_type.as_ref());
    let description = signal.and_then(|signal| signal.colour_description.as_ref());
    let timing = vui_parameters.and_then(|vui| vui.timing_info.as_ref());
    Ok(Format {
        codec: Codec::H264,
        coded_width,
        coded_height,
        block_side: MACROBLOCK_SIDE,
        visible,
        chroma,
        bit_depth: 8 + samples.bit_depth_luma_minus8.max(samples.bit_depth_chroma_minus8),
        is_interlaced,
        reference_frames,
        reordered_frames,
        dpb_frames,
        colour: ColourTags {
            matrix: description.and_then(|colours| ColourTags::matrix_of(colours.matrix_coefficients.into())),
            is_full_range: signal.map(|signal| signal.video_full_range_flag),
        },
        frame_rate: timing
            .and_then(|timing| geometry::frame_rate(2.0 * f64::from(timing.num_units_in_tick), timing.time_scale)),
    })
}
