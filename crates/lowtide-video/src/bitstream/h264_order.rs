//! How an H.264 picture stands to those around it: the slice header of clause 7.3.3, and recovery points (D.1.8).

use super::bits::Bits;
use super::{Damaged, require};

const MAX_REFERENCES: usize = 32;

/// What a sequence parameter set says of slice headers.
#[derive(Clone, Copy, Default)]
pub(super) struct SequenceSyntax {
    pub frame_number_bits: usize,
    pub allows_gaps: bool,
    pub has_fields: bool,
    pub has_chroma: bool,
    pub has_separate_planes: bool,
    /// The length of the picture order count, if slices spell it out.
    pub order_bits: Option<usize>,
    pub has_order_deltas: bool,
}

/// What a picture parameter set says of them.
struct PictureSyntax {
    has_bottom_order: bool,
    references: [usize; 2],
    /// For P and for B slices.
    has_weights: [bool; 2],
    has_redundant_count: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Order {
    pub is_idr: bool,
    pub is_reference: bool,
    pub is_bidirectional: bool,
    pub frame_number: u32,
    /// Frame numbers wrap here.
    pub period: u32,
    /// If the unit holds one field alone, whether that is the bottom one.
    pub lone_field: Option<bool>,
    /// The frame number that later pictures count from. `None` if they may leave gaps, or it could not be read.
    pub counts_as: Option<u32>,
    /// If decoding starts here, pictures are right from so many frame numbers on.
    pub recovery: Option<u32>,
}

impl Order {
    pub(super) fn read(slice: &[u8], sequence: SequenceSyntax, picture_set: &[u8]) -> Result<Self, Damaged> {
        let bits = &mut Bits::after_header(slice, 1);
        bits.skip_numbers(1)?;
        let lists = [1, 2, 0, 1, 0][bits.number(9)? % 5];
        bits.skip_numbers(1)?;
        bits.skip(2 * usize::from(sequence.has_separate_planes))?;
        let frame_number = bits.take(sequence.frame_number_bits)?;
        let mut order = Self {
            is_idr: slice[0] & 0x1f == 5,
            is_reference: slice[0] & 0x60 != 0,
            is_bidirectional: lists == 2,
            frame_number,
            period: 1 << sequence.frame_number_bits,
            lone_field: if sequence.has_fields && bits.flag()? { Some(bits.flag()?) } else { None },
            counts_as: None,
            recovery: None,
        };
        if !sequence.allows_gaps {
            let restarts = order.restarts_numbers(bits, lists, sequence, picture_set);
            order.counts_as = restarts.ok().map(|restarts| if restarts { 0 } else { frame_number });
        }
        Ok(order)
    }

    /// Reads the rest of the header, for the command that forgets every reference.
    fn restarts_numbers(
        &self,
        bits: &mut Bits,
        lists: usize,
        sequence: SequenceSyntax,
        picture_set: &[u8],
    ) -> Result<bool, Damaged> {
        if self.is_idr || !self.is_reference {
            return Ok(false);
        }
        let picture = PictureSyntax::read(picture_set)?;
        let bottom_order = usize::from(picture.has_bottom_order && self.lone_field.is_none());
        if let Some(order_bits) = sequence.order_bits {
            bits.skip(order_bits)?;
            bits.skip_numbers(bottom_order)?;
        } else if sequence.has_order_deltas {
            bits.skip_numbers(1 + bottom_order)?;
        }
        bits.skip_numbers(picture.has_redundant_count.into())?;
        bits.skip(self.is_bidirectional.into())?;
        let mut references = picture.references;
        if lists > 0 && bits.flag()? {
            for count in &mut references[..lists] {
                *count = bits.number(MAX_REFERENCES - 1)? + 1;
            }
        }
        (0..lists).try_for_each(|_| skip_list_changes(bits))?;
        if lists > 0 && picture.has_weights[lists - 1] {
            skip_weights(bits, references[..lists].iter().sum(), sequence.has_chroma)?;
        }
        if !bits.flag()? {
            return Ok(false);
        }
        loop {
            match bits.number(6)? {
                0 => return Ok(false),
                5 => return Ok(true),
                command => bits.skip_numbers(if command == 3 { 2 } else { 1 })?,
            }
        }
    }
}

impl PictureSyntax {
    fn read(nal: &[u8]) -> Result<Self, Damaged> {
        let bits = &mut Bits::after_header(nal, 1);
        bits.skip_numbers(2)?;
        bits.skip(1)?;
        let has_bottom_order = bits.flag()?;
        // Neither decoder has slice groups.
        require(bits.number(7)? == 0)?;
        let references = [bits.number(MAX_REFERENCES - 1)? + 1, bits.number(MAX_REFERENCES - 1)? + 1];
        let has_weights = [bits.flag()?, bits.take(2)? == 1];
        bits.skip_numbers(3)?;
        bits.skip(2)?;
        Ok(Self { has_bottom_order, references, has_weights, has_redundant_count: bits.flag()? })
    }
}

fn skip_list_changes(bits: &mut Bits) -> Result<(), Damaged> {
    const END: usize = 3;
    if bits.flag()? {
        while bits.number(END)? != END {
            bits.skip_numbers(1)?;
        }
    }
    Ok(())
}

fn skip_weights(bits: &mut Bits, references: usize, has_chroma: bool) -> Result<(), Damaged> {
    bits.skip_numbers(1 + usize::from(has_chroma))?;
    for _ in 0..references {
        if bits.flag()? {
            bits.skip_numbers(2)?;
        }
        if has_chroma && bits.flag()? {
            bits.skip_numbers(4)?;
        }
    }
    Ok(())
}

/// Where a camera that refreshes its picture bit by bit says that decoding can start, the frames that it takes.
pub(super) fn recovery(supplement: &[u8]) -> Option<u32> {
    const RECOVERY_POINT: usize = 6;
    let bits = &mut Bits::after_header(supplement, 1);
    loop {
        let (kind, bytes) = (long_byte(bits).ok()?, long_byte(bits).ok()?);
        if kind == RECOVERY_POINT {
            return bits.number(u16::MAX.into()).ok().map(|frames| frames as u32);
        }
        bits.skip(8 * bytes).ok()?;
    }
}

/// A sum of bytes, of which all but the last are 255.
fn long_byte(bits: &mut Bits) -> Result<usize, Damaged> {
    let mut sum = 0;
    loop {
        let byte = bits.take(8)? as usize;
        sum += byte;
        if byte < 255 {
            return Ok(sum);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nal(header: u8, bits: &str) -> Vec<u8> {
        let bits = format!("{:1<64}", bits.replace(' ', ""));
        let bytes = (0..8).map(|at| u8::from_str_radix(&bits[8 * at..][..8], 2).unwrap());
        std::iter::once(header).chain(bytes).collect()
    }

    #[test]
    fn forgetting_every_reference_restarts_the_numbers() {
        let sequence = SequenceSyntax { frame_number_bits: 4, has_chroma: true, ..SequenceSyntax::default() };
        let weighted = nal(0x68, "1 1 0 0 1 1 1 1 00 1 1 1 0 0 0");
        // A P slice of frame 9, with a change to its list and weights for its one reference.
        let start = "1 1 1 1001 0 1 1 010 00100 1 1 1 010 011 0";
        for (commands, counts_as) in [("0", 9), ("1 010 00110 1", 9), ("1 010 1 00110 1", 0)] {
            let order = Order::read(&nal(0x41, &format!("{start} {commands}")), sequence, &weighted).unwrap();
            assert_eq!((order.frame_number, order.counts_as), (9, Some(counts_as)), "{commands}");
        }
    }

    #[test]
    fn a_recovery_point_may_follow_other_messages() {
        let long = [&[6, 5, 255, 1][..], &[6; 256], &[6, 1, 0b0010_0100, 0x80]].concat();
        assert_eq!(recovery(&long), Some(3));
        assert_eq!(recovery(&[6, 5, 3, 0, 0, 3, 1, 6, 1, 0b1100_0100, 0x80]), Some(0));
        assert_eq!(recovery(&[6, 5, 2, 6, 1, 0x80]), None);
    }
}
