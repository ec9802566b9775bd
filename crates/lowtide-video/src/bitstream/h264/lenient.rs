//! A bit reader that makes h264-reader as tolerant as decoders are.
//!
//! h264-reader holds a stream to the letter of the standard, but cameras truncate their video usability information
//! (VUI) and leave stray bytes after their parameter sets. h264-reader reads through a trait and passes the name of
//! each field. That lets this reader report all optional parts as absent, from a chosen field onwards.

use h264_reader::rbsp::{BitRead, BitReaderError, Integer, Primitive};

use crate::bitstream::bits::Bits;

type Read<T> = Result<T, BitReaderError>;

pub(super) struct Lenient {
    bits: Bits,
    /// The flag with this name, and every flag after it, reads as zero.
    last_flag: Option<&'static str>,
    has_ended: bool,
}

impl Lenient {
    pub fn new(bytes: Vec<u8>, last_flag: Option<&'static str>) -> Self {
        Self { bits: Bits::new(bytes), last_flag, has_ended: false }
    }
}

impl BitRead for Lenient {
    fn read_bit(&mut self, name: &'static str) -> Read<bool> {
        self.has_ended |= self.last_flag == Some(name);
        Ok(!self.has_ended && self.bits.0.read_bit(name)?)
    }

    /// Clamps the value, because h264-reader adds to it before checking its range, which could overflow.
    fn read_se(&mut self, name: &'static str) -> Read<i32> {
        self.bits.0.read_se(name).map(|value| value.clamp(-1 << 30, 1 << 30))
    }

    /// Reports that a picture parameter set has no extension, since lowtide does not need it, and that data follows a
    /// slice header.
    fn has_more_rbsp_data(&mut self, name: &'static str) -> Read<bool> {
        Ok(name != "transform_8x8_mode_flag")
    }

    fn finish_rbsp(self) -> Read<()> {
        Ok(())
    }

    fn finish_sei_payload(self) -> Read<()> {
        Ok(())
    }

    fn read_ue(&mut self, name: &'static str) -> Read<u32> {
        self.bits.0.read_ue(name)
    }

    fn read<const BITS: u32, I: Integer>(&mut self, name: &'static str) -> Read<I> {
        self.bits.0.read::<BITS, I>(name)
    }

    fn read_var<I: Integer>(&mut self, count: u32, name: &'static str) -> Read<I> {
        self.bits.0.read_var(count, name)
    }

    fn read_to<V: Primitive>(&mut self, name: &'static str) -> Read<V> {
        self.bits.0.read_to(name)
    }

    fn skip(&mut self, count: u32, name: &'static str) -> Read<()> {
        self.bits.0.skip(count, name)
    }

    fn byte_aligned(&self) -> bool {
        self.bits.0.byte_aligned()
    }
}
