//! Reads two messages of the supplemental enhancement information (SEI, annex D of either codec): the recovery point
//! and the display orientation.
//!
//! Cameras put private data in SEI units. It is often malformed, and that must never cost a picture. h264-reader's SEI
//! reader is not used, because it cannot find the end of a unit that has unescaped start codes in it.

use super::Damaged;
use super::bits::{Bits, unescape};
use crate::format::Codec;
use crate::orientation::Orientation;

const RECOVERY_POINT: usize = 6;
const DISPLAY_ORIENTATION: usize = 47;
const TRAILING_BITS: u8 = 0x80;
/// Only this much of an SEI unit is parsed.
const MAX_BYTES: usize = 64 << 10;
/// How far [`unescaped_len`] searches. The limit keeps the cost of splitting a stream linear in its length.
pub(crate) const MAX_UNESCAPED_BYTES: usize = 8 << 10;
const MAX_UNESCAPED_MESSAGES: usize = 16;

/// The SEI messages of one access unit that lowtide acts on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Messages {
    /// The recovery point. It is read only in H.264 streams.
    pub recovery: Option<RecoveryPoint>,
    pub orientation: Option<DisplayOrientation>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RecoveryPoint {
    /// If decoding starts here, the pictures are correct once the frame number has advanced by this much.
    pub frame_numbers: u32,
    /// The `broken_link_flag`. Two streams were joined here, so the earlier pictures are not those that the encoder
    /// used.
    pub is_splice: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DisplayOrientation {
    /// It is `None` if the rotation is not a multiple of 90 degrees.
    pub orientation: Option<Orientation>,
    /// Whether it also applies to later pictures, until the next IDR picture or orientation message.
    pub persists: bool,
}

impl DisplayOrientation {
    pub const CANCELLED: Self = Self { orientation: Some(Orientation::UPRIGHT), persists: true };
}

impl Messages {
    /// Adds the messages of an SEI unit. If the unit is malformed, the messages before the fault are still added.
    pub fn read(&mut self, codec: Codec, nal: &[u8]) -> Result<(), Damaged> {
        let mut rest = &unescape(&nal[codec.header_bytes()..], MAX_BYTES)[..];
        while rest != [TRAILING_BITS] {
            let (kind, payload) = next_message(&mut rest).ok_or(Damaged)?;
            let bits = || Bits::new(payload.to_vec());
            match kind {
                RECOVERY_POINT if codec == Codec::H264 => self.recovery = Some(read_recovery(bits())?),
                DISPLAY_ORIENTATION => self.orientation = Some(read_orientation(codec, bits())?),
                _ => {}
            }
        }
        Ok(())
    }
}

/// Finds the length of an SEI unit that was written without emulation prevention bytes.
///
/// It follows the messages' sizes from the front of `bytes`, and succeeds if they lead exactly to the trailing bits.
/// Any start codes within that length are then part of the unit's data.
pub(super) fn unescaped_len(codec: Codec, bytes: &[u8]) -> Option<usize> {
    let searched = &bytes[..bytes.len().min(MAX_UNESCAPED_BYTES)];
    let mut rest = &searched[codec.header_bytes()..];
    for _ in 0..MAX_UNESCAPED_MESSAGES {
        next_message(&mut rest)?;
        let len = searched.len() - rest.len();
        if let [TRAILING_BITS] | [TRAILING_BITS, 0, 0, 0 | 1, ..] = bytes[len..] {
            return Some(len + 1);
        }
    }
    None
}

/// Splits off one message, and returns its type and payload.
fn next_message<'a>(bytes: &mut &'a [u8]) -> Option<(usize, &'a [u8])> {
    // The type and the size are each coded as a sum of bytes, of which all but the last are 255.
    let mut number = || {
        let full = bytes.iter().position(|&byte| byte != u8::MAX)?;
        Some(255 * full + usize::from(bytes.split_off(..=full)?[full]))
    };
    let (kind, len) = (number()?, number()?);
    Some((kind, bytes.split_off(..len)?))
}

fn read_recovery(mut bits: Bits) -> Result<RecoveryPoint, Damaged> {
    let frame_numbers = bits.exp_golomb(u16::MAX.into())? as u32;
    bits.skip(1)?;
    Ok(RecoveryPoint { frame_numbers, is_splice: bits.flag()? })
}

fn read_orientation(codec: Codec, mut bits: Bits) -> Result<DisplayOrientation, Damaged> {
    if bits.flag()? {
        return Ok(DisplayOrientation::CANCELLED);
    }
    let (flips, anticlockwise) = ((bits.flag()?, bits.flag()?), f64::from(bits.take(16)?) * 360.0 / 65536.0);
    let persists = if codec == Codec::H264 { bits.exp_golomb(usize::MAX)? > 0 } else { bits.flag()? };
    Ok(DisplayOrientation { orientation: Orientation::new(flips, -anticlockwise), persists })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recovery(nal: &[u8]) -> Option<u32> {
        let mut messages = Messages::default();
        messages.read(Codec::H264, nal).ok();
        messages.recovery.map(|point| point.frame_numbers)
    }

    #[test]
    fn a_recovery_point_may_stand_among_other_messages() {
        let long = [&[6, 5, 255, 1][..], &[6; 256], &[6, 1, 0b0010_0100, 0x80]].concat();
        assert_eq!(recovery(&long), Some(3));
        assert_eq!(recovery(&[6, 5, 3, 0, 0, 3, 1, 6, 1, 0b1100_0100, 0x80]), Some(0));
        assert_eq!(recovery(&[6, 6, 1, 0b1100_0100, 5, 99, 0x80]), Some(0));
        assert_eq!(recovery(&[6, 5, 2, 6, 1, 0x80]), None);
    }
}
