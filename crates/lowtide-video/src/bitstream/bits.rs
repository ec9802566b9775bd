//! Reads the fields of a NAL unit, passing over the bytes that keep start codes out of it.

use super::{Damaged, require};

pub(super) struct Bits<'a> {
    rest: &'a [u8],
    byte: u8,
    left: u32,
    zeros: usize,
}

impl<'a> Bits<'a> {
    pub fn after_header(nal: &'a [u8], header_bytes: usize) -> Self {
        Self { rest: nal.get(header_bytes..).unwrap_or_default(), byte: 0, left: 0, zeros: 0 }
    }

    pub fn flag(&mut self) -> Result<bool, Damaged> {
        while self.left == 0 {
            self.byte = *self.rest.split_off_first().ok_or(Damaged)?;
            self.left = if self.zeros >= 2 && self.byte == 3 { 0 } else { 8 };
            self.zeros = if self.byte == 0 { self.zeros + 1 } else { 0 };
        }
        self.left -= 1;
        Ok(self.byte >> self.left & 1 == 1)
    }

    /// Up to 32 bits.
    pub fn take(&mut self, count: usize) -> Result<u32, Damaged> {
        (0..count).try_fold(0, |value, _| Ok(value << 1 | u32::from(self.flag()?)))
    }

    pub fn skip(&mut self, count: usize) -> Result<(), Damaged> {
        (0..count).try_for_each(|_| self.flag().map(drop))
    }

    /// An exponential Golomb code of at most `most`.
    pub fn number(&mut self, most: usize) -> Result<usize, Damaged> {
        let mut zeros = 0;
        while !self.flag()? {
            zeros += 1;
            require(zeros < 32)?;
        }
        let value = (1 << zeros) - 1 + self.take(zeros)? as usize;
        require(value <= most).map(|()| value)
    }

    /// Signed or not.
    pub fn skip_numbers(&mut self, count: usize) -> Result<(), Damaged> {
        (0..count).try_for_each(|_| self.number(usize::MAX).map(drop))
    }
}
