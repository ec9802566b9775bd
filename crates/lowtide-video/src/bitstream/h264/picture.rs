//! Reads H.264 slice headers (clause 7.3.3), to learn how a picture relates to those around it.

use h264_reader::Context;
use h264_reader::nal::pps::PicParameterSet;
use h264_reader::nal::slice::{
    DecRefPicMarking, Field, FieldPic, ModificationOfPicNums, NumRefIdxActive, PicOrderCountLsb,
    RefPicListModifications, SliceFamily, SliceHeader,
};
use h264_reader::nal::sps::PicOrderCntType;
use h264_reader::nal::{NalHeader, UnitType};

use super::Sequence;
use super::lenient::Lenient;
use crate::bitstream::bits::{MAX_SLICE_HEADER_BYTES, unescape};
use crate::bitstream::{Damaged, Slice, require};

const MAX_LIST_ENTRIES: usize = 32;
/// The most different reference lists that one picture may have. Most encoders give every slice the same lists.
const MAX_LISTS: usize = 256;

/// What the slice headers say about one frame or one field.
pub(crate) struct Picture {
    pub is_idr: bool,
    pub frame_number: u32,
    /// `MaxFrameNum`, the modulus at which frame numbers wrap.
    pub period: u32,
    /// Whether the SPS permits gaps in the frame numbers.
    pub allows_gaps: bool,
    pub max_references: usize,
    /// `None` for a frame. For a field, it tells whether this is the bottom field.
    pub field: Option<bool>,
    pub order_count: OrderCount,
    /// How the picture changes the set of reference frames. It is `None` if the picture is not itself a reference.
    pub marking: Option<DecRefPicMarking>,
    /// The distinct reference lists of its P and B slices. An intra picture has none.
    pub lists: Vec<Lists>,
    /// The address of each slice's first macroblock.
    pub slices: Vec<u32>,
}

/// The picture order count (POC), which gives a picture's position in display order.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OrderCount {
    /// The header has the low bits of the count, which wrap at `period` (POC type 0).
    Stated { low_bits: u32, period: u32 },
    /// The count is derived from the frame number (POC types 1 and 2).
    Implied,
}

/// A slice's reference picture lists: one for a P slice, and two for a B slice.
#[derive(PartialEq)]
pub(crate) struct Lists {
    pub lengths: [usize; 2],
    /// The modifications of each list. They name the entries that are moved to its front.
    pub changes: [Vec<Change>; 2],
}

/// One modification of a reference list.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Change {
    /// A short-term reference, given as the difference from the picture number that the previous modification named.
    ShortTerm(i64),
    /// A long-term reference, given by its number.
    LongTerm(u32),
}

impl Picture {
    pub fn is_bidirectional(&self) -> bool {
        self.lists.iter().any(|lists| lists.lengths[1] > 0)
    }

    /// Whether `second` is the other field of the same frame.
    fn is_completed_by(&self, second: &Self) -> bool {
        self.field.zip(second.field).is_some_and(|(first, second)| first != second) && !second.is_idr
    }

    /// Returns the header fields that all slices of one picture have in common.
    fn identity(&self) -> (bool, u32, Option<bool>, OrderCount, bool) {
        (self.is_idr, self.frame_number, self.field, self.order_count, self.marking.is_some())
    }
}

/// Groups the slices of an access unit into one frame, or into one or two fields. The result is empty if every slice is
/// redundant.
pub(in crate::bitstream) fn read_pictures<'a>(
    slices: impl Iterator<Item = Result<Slice<'a>, Damaged>>,
    sequence: &Sequence,
) -> Result<Vec<Picture>, Damaged> {
    let (mut context, mut pictures, mut parsed_set) = (Context::new(), Vec::<Picture>::new(), None);
    context.put_seq_param_set(sequence.clone());
    for slice in slices {
        let Slice { nal, picture_set } = slice?;
        if parsed_set.replace(picture_set) != Some(picture_set) {
            let bits = Lenient::new(unescape(&picture_set[1..], usize::MAX), None);
            let set = PicParameterSet::from_bits(&context, bits).map_err(|_| Damaged)?;
            // Neither libavcodec nor NVDEC supports slice groups.
            require(set.slice_groups.is_none())?;
            context.put_pic_param_set(set);
        }
        let Some(slice) = read_slice(nal, &context)? else { continue };
        match pictures.last_mut() {
            Some(picture) if picture.identity() == slice.identity() => {
                picture.slices.extend(slice.slices);
                let new_lists = slice.lists.into_iter().find(|lists| !picture.lists.contains(lists));
                picture.lists.extend(new_lists);
                require(picture.lists.len() <= MAX_LISTS)?;
                require(picture.slices.len() <= 2 * sequence.pic_size_in_map_units() as usize)?;
            }
            Some(first) => {
                require(first.is_completed_by(&slice) && pictures.len() == 1)?;
                pictures.push(slice);
            }
            None => pictures.push(slice),
        }
    }
    Ok(pictures)
}

/// Parses one slice header into a picture that has only this slice. Returns `None` for a redundant slice.
fn read_slice(nal: &[u8], context: &Context) -> Result<Option<Picture>, Damaged> {
    let kind = NalHeader::new(nal[0]).map_err(|_| Damaged)?;
    let mut bits = Lenient::new(unescape(&nal[1..], MAX_SLICE_HEADER_BYTES), None);
    let (header, sequence, set) = SliceHeader::from_bits(context, &mut bits, kind, None).map_err(|_| Damaged)?;
    if header.redundant_pic_cnt > Some(0) {
        return Ok(None);
    }
    let field = match &header.field_pic {
        FieldPic::Frame => None,
        FieldPic::Field(field) => Some(*field == Field::Bottom),
    };
    let order_count = match (&header.pic_order_cnt_lsb, &sequence.pic_order_cnt) {
        (
            Some(
                PicOrderCountLsb::Frame(low_bits)
                | PicOrderCountLsb::FieldsAbsolute { pic_order_cnt_lsb: low_bits, .. },
            ),
            PicOrderCntType::TypeZero { log2_max_pic_order_cnt_lsb_minus4: bits },
        ) => OrderCount::Stated { low_bits: *low_bits, period: 16 << bits },
        _ => OrderCount::Implied,
    };
    Ok(Some(Picture {
        is_idr: kind.nal_unit_type() == UnitType::SliceLayerWithoutPartitioningIdr,
        frame_number: header.frame_num.into(),
        period: 1 << sequence.log2_max_frame_num(),
        allows_gaps: sequence.gaps_in_frame_num_value_allowed_flag,
        max_references: sequence.max_num_ref_frames as usize,
        field,
        order_count,
        lists: read_lists(&header, set)?.into_iter().collect(),
        slices: vec![header.first_mb_in_slice],
        marking: header.dec_ref_pic_marking,
    }))
}

fn read_lists(header: &SliceHeader, set: &PicParameterSet) -> Result<Option<Lists>, Damaged> {
    let [first, second] = match header.num_ref_idx_active {
        None => [set.num_ref_idx_l0_default_active_minus1, set.num_ref_idx_l1_default_active_minus1],
        Some(NumRefIdxActive::P { num_ref_idx_l0_active_minus1: first }) => [first, 0],
        Some(NumRefIdxActive::B { num_ref_idx_l0_active_minus1: first, num_ref_idx_l1_active_minus1: second }) => {
            [first, second]
        }
    };
    let changes = match &header.ref_pic_list_modification {
        Some(RefPicListModifications::P { ref_pic_list_modification_l0: first }) => [read_changes(first)?, Vec::new()],
        Some(RefPicListModifications::B {
            ref_pic_list_modification_l0: first,
            ref_pic_list_modification_l1: second,
        }) => [read_changes(first)?, read_changes(second)?],
        Some(RefPicListModifications::I) | None => return Ok(None),
    };
    let second = if header.slice_type.family == SliceFamily::B { second + 1 } else { 0 };
    Ok(Some(Lists { lengths: [first as usize + 1, second as usize], changes }))
}

fn read_changes(changes: &[ModificationOfPicNums]) -> Result<Vec<Change>, Damaged> {
    require(changes.len() <= MAX_LIST_ENTRIES)?;
    let read = |change: &ModificationOfPicNums| match *change {
        ModificationOfPicNums::Subtract(less_one) => Ok(Change::ShortTerm(-1 - i64::from(less_one))),
        ModificationOfPicNums::Add(less_one) => Ok(Change::ShortTerm(1 + i64::from(less_one))),
        ModificationOfPicNums::LongTermRef(number) => Ok(Change::LongTerm(number)),
        _ => Err(Damaged),
    };
    changes.iter().map(read).collect()
}
