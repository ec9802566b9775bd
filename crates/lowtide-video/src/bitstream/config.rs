//! How MP4 and Matroska store the two codecs (ISO/IEC 14496-15): parameter sets apart, and lengths for start codes.

use super::{Damaged, START_CODE, append_nal};
use crate::Codec;

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub codec: Codec,
    /// In Annex B form.
    pub parameter_sets: Vec<u8>,
    length_bytes: usize,
}

impl Config {
    pub const MAX_BYTES: usize = 64 << 10;

    /// From an `avcC` or `hvcC` record.
    pub fn parse(codec: Codec, mut record: &[u8]) -> Result<Self, Damaged> {
        let (record, mut parameter_sets) = (&mut record, Vec::new());
        let mut read_sets = |record: &mut &[u8], count: usize| {
            (0..count).try_for_each(|_| prefixed(record, 2).map(|nal| append_nal(&mut parameter_sets, nal)))
        };
        record.split_off(..if codec == Codec::H264 { 4 } else { 21 }).ok_or(Damaged)?;
        let length_bytes = (number(record, 1)? & 3) + 1;
        if codec == Codec::H264 {
            for mask in [0x1f, 0xff] {
                let count = number(record, 1)? & mask;
                read_sets(record, count)?;
            }
        } else {
            for _ in 0..number(record, 1)? {
                let count = number(record, 3)? & 0xffff;
                read_sets(record, count)?;
            }
        }
        Ok(Self { codec, parameter_sets, length_bytes })
    }

    /// The most that a sample grows to, which it does if start codes are longer than its lengths.
    pub fn annex_b_bytes(&self, sample_bytes: usize) -> usize {
        sample_bytes.saturating_mul(START_CODE.len() + 1) / (self.length_bytes + 1)
    }

    pub fn to_annex_b(&self, mut sample: &[u8]) -> Result<Vec<u8>, Damaged> {
        let mut unit = Vec::with_capacity(sample.len());
        while !sample.is_empty() {
            let nal = prefixed(&mut sample, self.length_bytes)?;
            if !nal.is_empty() {
                append_nal(&mut unit, nal);
            }
        }
        // A sample of zeros is a hole in the file.
        if unit.is_empty() { Err(Damaged) } else { Ok(unit) }
    }
}

fn number(bytes: &mut &[u8], len: usize) -> Result<usize, Damaged> {
    Ok(bytes.split_off(..len).ok_or(Damaged)?.iter().fold(0, |value, &byte| value << 8 | usize::from(byte)))
}

/// The bytes that follow a length.
pub(crate) fn prefixed<'a>(bytes: &mut &'a [u8], length_bytes: usize) -> Result<&'a [u8], Damaged> {
    let len = number(bytes, length_bytes)?;
    bytes.split_off(..len).ok_or(Damaged)
}
