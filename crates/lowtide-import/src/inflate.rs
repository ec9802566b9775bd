//! Decompresses a ZIP entry piece by piece, so that a compressed tensor never has to be in memory twice.
//!
//! The entry's CRC is computed along the way, and is verified when the last byte has been produced.

use std::sync::Arc;

use lowtide_error::{Error, Result, error};
use lowtide_ir::{Decoder, Storage};
use miniz_oxide::inflate::stream::{InflateState, inflate};
use miniz_oxide::{DataFormat, MZError, MZFlush};

const INPUT_BYTES: usize = 8 << 10;

/// The heap memory of an [`Inflater`] once it has started.
pub(crate) const INFLATER_BYTES: usize = size_of::<InflateState>();

/// A resumable decoder for one deflated entry.
#[derive(Clone)]
pub(crate) struct Inflater {
    /// Created at the first read, because a model keeps one unstarted decoder for each of its tensors.
    state: Option<Box<InflateState>>,
    /// How many compressed bytes have been consumed.
    offset: u64,
    /// How many decompressed bytes remain to be produced.
    left: u64,
    crc: u32,
    expected_crc: Option<u32>,
    /// What the entry holds, as an error message names it.
    name: Arc<str>,
}

impl Inflater {
    pub fn new(size: u64, expected_crc: Option<u32>, name: &str) -> Self {
        Self { state: None, offset: 0, left: size, crc: 0, expected_crc, name: name.into() }
    }

    fn damaged(&self, how: &str) -> Error {
        error!(Model, "the file is damaged: {} {how}. Copy, download or export it again", self.name)
    }
}

impl Decoder for Inflater {
    fn decode(&mut self, input: &Storage, output: &mut [u8]) -> Result<()> {
        let (mut buffer, mut filled) = ([0; INPUT_BYTES], 0);
        while filled < output.len() {
            let compressed = &mut buffer[..(input.size() - self.offset).min(INPUT_BYTES as u64) as usize];
            input.read_at(self.offset, compressed)?;
            let state = self.state.get_or_insert_with(|| InflateState::new_boxed(DataFormat::Raw));
            let step = inflate(state, compressed, &mut output[filled..], MZFlush::None);
            // `Buf` only asks for more input. That is an error only if this step made no progress at all.
            if step.status.is_err_and(|error| error != MZError::Buf) || step.bytes_consumed + step.bytes_written == 0 {
                return Err(self.damaged("does not inflate"));
            }
            self.offset += step.bytes_consumed as u64;
            filled += step.bytes_written;
        }
        let mut hasher = crc32fast::Hasher::new_with_initial(self.crc);
        hasher.update(output);
        (self.crc, self.left) = (hasher.finalize(), self.left - output.len() as u64);
        if self.left == 0 && self.expected_crc.is_some_and(|expected| expected != self.crc) {
            return Err(self.damaged("fails its checksum"));
        }
        Ok(())
    }

    fn fork(&self) -> Box<dyn Decoder> {
        Box::new(self.clone())
    }
}
