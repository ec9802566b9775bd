//! Detects a missing slice from the headers, for a decoder that cannot detect it.
//!
//! A slice header says where the slice starts but not where it ends, so one picture's headers cannot show that a slice
//! is missing. Most encoders, however, divide every picture at the same places. Once a stream has done so twice in a
//! row, a picture that lacks one of those slices is taken to be damaged.

use crate::bitstream::Coded;
use crate::format::Format;

#[derive(Default)]
pub(super) struct SliceLayout {
    /// The format that the other fields were learnt for. They are reset when it changes.
    format: Option<Format>,
    /// The slice addresses of the previous picture. `last_key` has those of the previous key picture.
    last: Vec<u32>,
    last_key: Vec<u32>,
    /// Whether the last two pictures were divided in the same regular way.
    is_settled: bool,
    /// Whether the stream has ever moved its slice boundaries, as encoders do that limit a slice's size in bytes.
    is_variable: bool,
}

impl SliceLayout {
    pub fn lacks_slice(&mut self, picture: &Coded) -> bool {
        if self.format != Some(picture.format) {
            *self = Self { format: Some(picture.format), ..Self::default() };
        }
        let columns = picture.format.coded_width.div_ceil(picture.format.block_side) as u32;
        picture.headers.frame_slices().is_some_and(|slices| self.add(slices, picture.is_key, columns))
    }

    /// Records a picture's slice addresses, and returns whether a slice is missing. A row has `columns` blocks.
    fn add(&mut self, slices: &[u32], is_key: bool, columns: u32) -> bool {
        let is_part = |part: &[u32], whole: &[u32]| {
            let mut rest = whole.iter();
            part.len() < whole.len() && part.iter().all(|address| rest.any(|other| other == address))
        };
        let last = std::mem::replace(&mut self.last, slices.to_vec());
        let is_lacking = self.is_settled && !self.is_variable && is_part(slices, &last)
            // An encoder may divide its key pictures differently from the others.
            && (!is_key || is_part(slices, &self.last_key));
        let is_regular = slices.iter().all(|address| address.is_multiple_of(columns))
            || (slices.len() > 2
                && slices.iter().zip(0..).all(|(&address, index)| address == slices[1].wrapping_mul(index)));
        self.is_variable |= slices != last && !is_part(slices, &last) && !is_part(&last, slices);
        self.is_settled = slices == last && is_regular;
        if is_key {
            self.last_key = slices.to_vec();
        }
        is_lacking
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the pictures that are reported to lack a slice. A row has ten blocks, and every fifth picture is a key.
    fn lacking(pictures: &[&[u32]]) -> Vec<usize> {
        let mut layout = SliceLayout::default();
        (0..pictures.len()).filter(|&index| layout.add(pictures[index], index % 5 == 0, 10)).collect()
    }

    #[test]
    fn a_settled_layout_shows_a_missing_slice() {
        let whole = &[0, 30, 50][..];
        assert_eq!(lacking(&[whole, whole, &[0, 30], whole, whole, &[0, 50], whole, whole, &[0]]), [2, 5, 8]);
        assert_eq!(lacking(&[&[0, 7, 14], &[0, 7, 14], &[0, 14]]), [2]);
    }

    #[test]
    fn other_layouts_are_not_reported() {
        let (one, two) = (&[0][..], &[0, 40][..]);
        assert_eq!(lacking(&[two, one, one, one, one, two, one]), []);
        assert_eq!(lacking(&[one, two, two, two, two, one, two]), []);
        assert_eq!(lacking(&[&[0, 13, 41], &[0, 27], two, two, one]), []);
        assert_eq!(lacking(&[&[0, 27], &[0, 27], one]), []);
    }
}
