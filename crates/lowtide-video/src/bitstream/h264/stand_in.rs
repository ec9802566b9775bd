//! Encodes grey H.264 frames, which stand in for the missing references when decoding starts at a gradual refresh.
//!
//! Such a refresh starts with a P picture. NVDEC decodes nothing until it has seen an intra picture. libavcodec
//! silently leaves a P picture undecoded if it has no reference at all, which spoils the whole refresh. The content of
//! the references does not matter, because the refresh replaces all of it.

use std::io;

use h264_reader::nal::sps::{FrameMbsFlags, PicOrderCntType};
use h264_reader::rbsp::{BitWrite, BitWriter, ByteWriter};

use super::{OrderCount, Picture, Sequence};
use crate::bitstream::START_CODE;

/// The NAL header bytes of a picture parameter set, and of a non-IDR slice that is used for reference.
const PICTURE_SET: u8 = 0x68;
const REFERENCE_SLICE: u8 = 0x21;

type Writer<'a> = BitWriter<ByteWriter<&'a mut Vec<u8>>>;

/// Appends a picture parameter set, and the reference frame that comes `distance` frames before `next`. The stream's own
/// parameter sets must be sent again afterwards.
pub(in crate::bitstream) fn append_stand_in(
    unit: &mut Vec<u8>,
    sequence: &Sequence,
    next: &Picture,
    distance: u32,
) -> io::Result<()> {
    write_picture_set(start_nal(unit, PICTURE_SET), sequence)?;
    let bits = &mut start_nal(unit, REFERENCE_SLICE);
    write_slice_header(bits, sequence, next, distance)?;
    write_macroblocks(bits, sequence)?;
    bits.write_rbsp_trailing_bits()
}

fn start_nal(unit: &mut Vec<u8>, header: u8) -> Writer<'_> {
    unit.extend(START_CODE.into_iter().chain([header]));
    BitWriter::new(ByteWriter::new(unit))
}

fn write_numbers(bits: &mut Writer, numbers: &[u32]) -> io::Result<()> {
    numbers.iter().try_for_each(|&number| bits.write_ue(number))
}

/// Writes picture parameter set 0, which selects CAVLC and has zero in every other field (clause 7.3.2.2).
fn write_picture_set(mut bits: Writer, sequence: &Sequence) -> io::Result<()> {
    write_numbers(&mut bits, &[0, sequence.id().id().into()])?;
    for flags_before_numbers in [2, 3] {
        bits.write_var(flags_before_numbers, 0u8)?;
        write_numbers(&mut bits, &[0; 3])?;
    }
    bits.write_var(3, 0u8)?;
    bits.write_rbsp_trailing_bits()
}

/// Writes the header of an I slice that covers a whole frame (clause 7.3.3).
fn write_slice_header(bits: &mut Writer, sequence: &Sequence, next: &Picture, distance: u32) -> io::Result<()> {
    const ONLY_I_SLICES: u32 = 7;
    write_numbers(bits, &[0, ONLY_I_SLICES, 0])?;
    bits.write_var(next.period.ilog2(), next.frame_number.wrapping_sub(distance) % next.period)?;
    if sequence.frame_mbs_flags != FrameMbsFlags::Frames {
        bits.write_bit(false)?;
    }
    if let OrderCount::Stated { low_bits, period } = next.order_count {
        bits.write_var(period.ilog2(), low_bits.wrapping_sub(2 * distance) % period)?;
    } else if let PicOrderCntType::TypeOne { delta_pic_order_always_zero_flag: false, .. } = sequence.pic_order_cnt {
        bits.write_se(0)?;
    }
    // References are marked by the sliding window, and the quantiser is left unchanged.
    bits.write_bit(false)?;
    bits.write_se(0)
}

/// Writes macroblocks that use DC prediction and have no residual (clause 7.3.5). DC prediction takes the mean of the
/// neighbours, and gives grey where there are none.
fn write_macroblocks(bits: &mut Writer, sequence: &Sequence) -> io::Result<()> {
    const INTRA_16X16_MEAN: u32 = 3;
    let (fields, has_pairs) = match sequence.frame_mbs_flags {
        FrameMbsFlags::Frames => (1, false),
        FrameMbsFlags::Fields { mb_adaptive_frame_field_flag } => (2, mb_adaptive_frame_field_flag),
    };
    // Each remaining field is a single set bit. One leaves the quantiser unchanged, one selects DC prediction for
    // subsampled chroma, and one for each plane that is coded like luma says that it has no coefficients.
    let set_bits = [2, 3, 3, 4][usize::from(sequence.chroma_info.chroma_array_type())];
    for index in 0..fields * sequence.pic_size_in_map_units() {
        if has_pairs && index % 2 == 0 {
            bits.write_bit(false)?;
        }
        bits.write_ue(INTRA_16X16_MEAN)?;
        bits.write_var(set_bits, (1u8 << set_bits) - 1)?;
    }
    Ok(())
}
