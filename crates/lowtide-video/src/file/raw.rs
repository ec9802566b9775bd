//! Reads a raw H.264 or H.265 stream in Annex B form, and splits it into access units.
//!
//! The file is read in chunks into a buffer, which is scanned for the NAL unit that starts the next picture.

use lowtide_error::{Result, bail, ensure};

use super::Reader;
use crate::bitstream::{MAX_UNESCAPED_BYTES, Parser, Role, START_CODE, Unit, find_start_code, first_nal};
use crate::format::Codec;
use crate::source::{Event, MAX_UNIT_BYTES, Source, Track};

const CHUNK_BYTES: u64 = 64 << 10;
/// How far to search for the first picture. A recording that starts between key frames has its first parameter sets
/// some way into the file.
const SEARCHED_BYTES: u64 = 32 << 20;
/// The bytes that must be buffered after a start code. They are enough to tell whether the NAL unit starts a picture,
/// and to find the end of an SEI unit that has unescaped start codes in it.
const LOOK_AHEAD: usize = MAX_UNESCAPED_BYTES + 2 * START_CODE.len();

pub(super) struct Raw<'a> {
    codec: Codec,
    file: Reader<'a>,
    buffer: Vec<u8>,
    /// The position in the buffer at which the next access unit starts.
    start: usize,
}

impl<'a> Raw<'a> {
    /// Detects the codec by parsing the file as both, side by side. The first to yield a valid picture is chosen.
    pub fn open(file: Reader<'a>) -> Result<Self> {
        let start = |codec| Self { codec, file: file.clone(), buffer: Vec::new(), start: 0 };
        let mut trials = [Codec::H265, Codec::H264].map(|codec| (start(codec), Parser::new(codec)));
        loop {
            trials.sort_by_key(|(trial, _)| trial.position());
            let (trial, parser) = &mut trials[0];
            let event = if trial.position() < SEARCHED_BYTES { trial.next()? } else { None };
            let Some(Event::Unit { bytes, .. }) = event else {
                bail!(Feed, "it holds no H.264 or H.265 picture. It is cut short, or in another codec")
            };
            if let Ok(Unit::Picture(_)) = parser.parse(&bytes) {
                return Ok(start(trial.codec));
            }
        }
    }

    fn position(&self) -> u64 {
        self.file.position() - (self.buffer.len() - self.start) as u64
    }

    /// Reads on until the next access unit is wholly in the buffer, and returns its length.
    fn find_end(&mut self) -> Result<usize> {
        let (mut scanned, mut has_slice) = (0, false);
        loop {
            let unit = &self.buffer[self.start..];
            match find_start_code(&unit[scanned..]).map(|at| scanned + at) {
                Some(at) if at + LOOK_AHEAD <= unit.len() || self.file.left() == 0 => {
                    let (nal, role) = (&unit[at + 3..], self.codec.role(&unit[at + 3..]));
                    // A long run of NAL units with no slice is returned by itself. Otherwise a stream that is being
                    // tried as the wrong codec would accumulate in the buffer.
                    if (has_slice && self.codec.starts_unit(nal)) || (!has_slice && at as u64 > CHUNK_BYTES) {
                        return Ok(at);
                    }
                    let is_sei = matches!(role, Role::PrefixSei | Role::SuffixSei);
                    let passed = if is_sei { first_nal(self.codec, nal).len() } else { 0 };
                    (scanned, has_slice) = (at + 3 + passed, has_slice || role == Role::Slice);
                    continue;
                }
                Some(at) => scanned = at,
                None if self.file.left() == 0 => return Ok(unit.len()),
                None => scanned = scanned.max(unit.len().saturating_sub(2)),
            }
            ensure!(unit.len() <= MAX_UNIT_BYTES, Feed, "the file is damaged: a picture in it never ends");
            self.file.charge_unit(unit.len())?;
            self.buffer.drain(..std::mem::take(&mut self.start));
            self.buffer.extend(self.file.bytes(self.file.left().min(CHUNK_BYTES) as usize)?);
            // A recorder may leave any amount of zero padding. Only the last three zeros can be part of a start code.
            let zeros = self.buffer.iter().rev().take_while(|&&byte| byte == 0).count();
            self.buffer.truncate(self.buffer.len() - zeros.saturating_sub(START_CODE.len() - 1));
        }
    }
}

impl Source for Raw<'_> {
    fn track(&self) -> Track {
        Track::bare(self.codec)
    }

    fn next(&mut self) -> Result<Option<Event>> {
        let len = self.find_end()?;
        let bytes = self.buffer[self.start..][..len].to_vec();
        self.start += len;
        if len as u64 > CHUNK_BYTES {
            // Shrink the buffer, so that it does not remain as an extra copy of a large access unit.
            self.buffer = self.buffer[std::mem::take(&mut self.start)..].to_vec();
        }
        Ok((len > 0).then_some(Event::Unit { bytes, time: None, is_shown: true }))
    }
}
