//! Reads the bit fields of a NAL unit: flags, fixed-width integers and Exp-Golomb codes.
//!
//! A read past the end, or a value above the caller's limit, gives [`Damaged`].

use std::io::Cursor;

use h264_reader::rbsp::{BitRead, BitReader, BitReaderError};

use super::{Damaged, require};

/// Only this much of a slice is parsed. No valid header is longer, and the limit also bounds the lists that a damaged
/// header can fill.
pub(super) const MAX_SLICE_HEADER_BYTES: usize = 2 << 10;

pub(super) struct Bits(pub BitReader<Cursor<Vec<u8>>>);

impl From<BitReaderError> for Damaged {
    fn from(_: BitReaderError) -> Self {
        Self
    }
}

/// Removes the emulation prevention bytes (the `03` of `00 00 03`) from the first `most` bytes of a NAL unit's payload.
/// h264-reader's own function fails where a camera has omitted such a byte, although decoders accept that.
pub(super) fn unescape(payload: &[u8], most: usize) -> Vec<u8> {
    let (mut bytes, mut zeros) = (Vec::with_capacity(payload.len().min(most)), 0);
    for &byte in payload.iter().take(most) {
        if zeros < 2 || byte != 3 {
            bytes.push(byte);
        }
        zeros = if byte == 0 { zeros + 1 } else { 0 };
    }
    bytes
}

impl Bits {
    /// Reads from bytes that have already been through [`unescape`].
    pub fn new(bytes: Vec<u8>) -> Self {
        Self(BitReader::new(Cursor::new(bytes)))
    }

    pub fn flag(&mut self) -> Result<bool, Damaged> {
        Ok(self.0.read_bit("")?)
    }

    /// Reads an unsigned integer of `count` bits, which may be up to 32.
    pub fn take(&mut self, count: usize) -> Result<u32, Damaged> {
        if count == 0 { Ok(0) } else { Ok(self.0.read_var(count as u32, "")?) }
    }

    /// Reads an index below `count`, which is coded in the fewest bits that can hold any such index.
    pub fn index(&mut self, count: usize) -> Result<usize, Damaged> {
        let index = self.take(count.next_power_of_two().ilog2() as usize)? as usize;
        require(index < count).map(|()| index)
    }

    pub fn skip(&mut self, count: usize) -> Result<(), Damaged> {
        Ok(self.0.skip(count as u32, "")?)
    }

    /// Reads an unsigned Exp-Golomb code, the standards' `ue(v)`, and checks that it is at most `most`.
    pub fn exp_golomb(&mut self, most: usize) -> Result<usize, Damaged> {
        let value = self.0.read_ue("")? as usize;
        require(value <= most).map(|()| value)
    }

    /// Skips `count` Exp-Golomb codes. Signed and unsigned codes have the same lengths, so it serves for both.
    pub fn skip_exp_golomb(&mut self, count: usize) -> Result<(), Damaged> {
        (0..count).try_for_each(|_| self.exp_golomb(usize::MAX).map(drop))
    }
}
