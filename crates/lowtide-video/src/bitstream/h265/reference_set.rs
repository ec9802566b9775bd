//! Parses H.265's short-term reference picture sets (clauses 7.3.7 and 7.4.8), which list the pictures that a decoder
//! must keep.

use crate::bitstream::bits::Bits;
use crate::bitstream::geometry::MAX_PICTURES;
use crate::bitstream::{Damaged, require};

const MAX_STEP: usize = 1 << 15;

/// Each entry has a picture's distance in order counts from the current picture, and whether the current picture may
/// use it. Earlier pictures come before later ones, and each half is sorted with the nearest first.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ReferenceSet(pub Vec<(i64, bool)>);

impl ReferenceSet {
    /// Reads a set, which is either written out or predicted from one of the `earlier` sets. A set in the SPS can only
    /// be predicted from the last of them, and a set in a slice header from any.
    pub fn read(bits: &mut Bits, earlier: &[Self], is_in_slice: bool) -> Result<Self, Damaged> {
        let mut entries = Vec::new();
        if !earlier.is_empty() && bits.flag()? {
            let last = earlier.len() - 1;
            let model = &earlier[last - if is_in_slice { bits.exp_golomb(last)? } else { 0 }];
            let shift = if bits.flag()? { -1 } else { 1 } * (bits.exp_golomb(MAX_STEP)? as i64 + 1);
            // The candidates are the entries of the model set, and the picture that the model set belonged to.
            for distance in model.0.iter().map(|(distance, _)| distance + shift).chain([shift]) {
                let is_used = bits.flag()?;
                if (is_used || bits.flag()?) && distance != 0 {
                    entries.push((distance, is_used));
                }
            }
            entries.sort_by_key(|&(distance, _)| (distance > 0, distance.abs()));
        } else {
            for (count, direction) in [(bits.exp_golomb(MAX_PICTURES)?, -1), (bits.exp_golomb(MAX_PICTURES)?, 1)] {
                let mut distance = 0;
                for _ in 0..count {
                    distance += direction * (bits.exp_golomb(MAX_STEP)? as i64 + 1);
                    entries.push((distance, bits.flag()?));
                }
            }
        }
        require(entries.len() <= 2 * MAX_PICTURES).map(|()| Self(entries))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bits(text: &str) -> Bits {
        let text = format!("{:1<32}", text.replace(' ', ""));
        Bits::new(u32::from_str_radix(&text, 2).unwrap().to_be_bytes().to_vec())
    }

    #[test]
    fn a_set_is_spelled_out_or_predicted() {
        let first = ReferenceSet::read(&mut bits("011 010 1 1 010 0 010 1"), &[], false).unwrap();
        assert_eq!(first.0, [(-1, true), (-3, false), (2, true)]);
        // Every distance moves back by one. The second entry is dropped, and the third is kept but not used.
        let second = ReferenceSet::read(&mut bits("1 1 1 1 00 01 1"), std::slice::from_ref(&first), false).unwrap();
        assert_eq!(second.0, [(-1, true), (-2, true), (1, false)]);
        assert_eq!(ReferenceSet::read(&mut bits("1 010 1 1 1 00 01 1"), &[first, second.clone()], true), Ok(second));
    }
}
