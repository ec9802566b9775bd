//! Reads the fields at the start of a NAL unit.

use std::io::Cursor;

use h264_reader::rbsp::{BitRead, BitReader, BitReaderError};

use super::{Damaged, require};

/// No slice header is longer. Reading no further also bounds the lists that a damaged one can fill.
pub(super) const MAX_SLICE_HEADER_BYTES: usize = 2 << 10;

pub(super) struct Bits(pub BitReader<Cursor<Vec<u8>>>);

impl From<BitReaderError> for Damaged {
    fn from(_: BitReaderError) -> Self {
        Self
    }
}

/// Up to `most` bytes of a NAL unit's payload, without its emulation prevention bytes. h264-reader's own reader fails
/// where a camera has left one out, and decoders do not.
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
    /// Of bytes that have no escapes.
    pub fn new(bytes: Vec<u8>) -> Self {
        Self(BitReader::new(Cursor::new(bytes)))
    }

    pub fn flag(&mut self) -> Result<bool, Damaged> {
        Ok(self.0.read_bit("")?)
    }

    /// Up to 32 bits.
    pub fn take(&mut self, count: usize) -> Result<u32, Damaged> {
        if count == 0 { Ok(0) } else { Ok(self.0.read_var(count as u32, "")?) }
    }

    /// An index below `count`, in the fewest bits that hold any such index.
    pub fn index(&mut self, count: usize) -> Result<usize, Damaged> {
        let index = self.take(count.next_power_of_two().ilog2() as usize)? as usize;
        require(index < count).map(|()| index)
    }

    pub fn skip(&mut self, count: usize) -> Result<(), Damaged> {
        Ok(self.0.skip(count as u32, "")?)
    }

    /// An exponential Golomb code of at most `most`.
    pub fn number(&mut self, most: usize) -> Result<usize, Damaged> {
        let value = self.0.read_ue("")? as usize;
        require(value <= most).map(|()| value)
    }

    /// Signed or not.
    pub fn skip_numbers(&mut self, count: usize) -> Result<(), Damaged> {
        (0..count).try_for_each(|_| self.number(usize::MAX).map(drop))
    }
}
