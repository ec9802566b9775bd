//! Converts video as MP4 and Matroska store it (ISO/IEC 14496-15) to the Annex B form that decoders take.
//!
//! These containers keep the parameter sets in a configuration record, apart from the samples. Within a sample each NAL
//! unit is preceded by its length, where Annex B has a start code.

use mp4_atom::{Atom, Avcc, Hvcc};

use super::{Damaged, START_CODE, append_nal};
use crate::format::Codec;

/// A track's decoder configuration record.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub codec: Codec,
    /// The record's parameter sets, in Annex B form.
    pub parameter_sets: Vec<u8>,
    /// The width of the length before each NAL unit.
    length_bytes: usize,
}

impl Config {
    pub const MAX_BYTES: usize = 64 << 10;

    /// Parses the contents of an `avcC` or `hvcC` record.
    pub fn parse(codec: Codec, mut record: Vec<u8>) -> Result<Self, Damaged> {
        let (length_bytes, sets) = if codec == Codec::H264 {
            // Muxers often truncate the record's extension or fill it in wrongly, and no decoder reads it. Padding with
            // zeros lets the parser finish whatever counts it finds there.
            record.resize(record.len() + 4 + 2 * usize::from(u8::MAX), 0);
            let record = Avcc::decode_body(&mut &record[..]).map_err(|_| Damaged)?;
            (record.length_size, [record.sequence_parameter_sets, record.picture_parameter_sets].concat())
        } else {
            let record = Hvcc::decode_body(&mut &record[..]).map_err(|_| Damaged)?;
            (record.length_size_minus_one + 1, record.arrays.into_iter().flat_map(|array| array.nalus).collect())
        };
        let mut parameter_sets = Vec::new();
        sets.iter().for_each(|nal| append_nal(&mut parameter_sets, nal));
        Ok(Self { codec, parameter_sets, length_bytes: length_bytes.into() })
    }

    /// Returns the most bytes that a sample can take in Annex B form. It grows if its lengths are shorter than start
    /// codes.
    pub fn annex_b_bytes(&self, sample_bytes: usize) -> usize {
        sample_bytes.saturating_mul(START_CODE.len() + 1) / (self.length_bytes + 1)
    }

    /// Replaces each length in a sample with a start code.
    pub fn to_annex_b(&self, mut sample: &[u8]) -> Result<Vec<u8>, Damaged> {
        let mut unit = Vec::with_capacity(sample.len());
        while !sample.is_empty() {
            let nal = prefixed(&mut sample, self.length_bytes)?;
            if !nal.is_empty() {
                append_nal(&mut unit, nal);
            }
        }
        // A sample that has only zeros is a part of the file that was never written.
        if unit.is_empty() { Err(Damaged) } else { Ok(unit) }
    }
}

/// Reads a big-endian length from the front of `bytes`, and splits off that many bytes.
pub(crate) fn prefixed<'a>(bytes: &mut &'a [u8], length_bytes: usize) -> Result<&'a [u8], Damaged> {
    let len = bytes.split_off(..length_bytes).ok_or(Damaged)?.iter().fold(0, |len, &byte| len << 8 | usize::from(byte));
    bytes.split_off(..len).ok_or(Damaged)
}
