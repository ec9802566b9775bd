//! Iterates over the samples of a fragmented MP4 file.
//!
//! Each `moof` box describes the samples that follow it. It has a `traf` box for each track, and that has `trun` boxes,
//! each of which lists a run of consecutive samples. A field that a run omits comes from the `traf`'s header, or else
//! from the track's defaults in `mvex`.

use lowtide_error::Result;
use mp4_atom::{Tfdt, Tfhd, Trex};

use super::Sample;
use super::boxes::{decode, decode_contents, decode_required, next_named, next_partial};
use crate::file::{Reader, truncated};

#[derive(Clone)]
pub(super) struct Fragments<'a> {
    file: Reader<'a>,
    /// The `mvex` box, which has each track's defaults.
    extends: Reader<'a>,
    track: u32,
    /// The unread part of the current `moof` box, and that box's offset in the file.
    moof: Option<(Reader<'a>, u64)>,
    traf: Option<Traf<'a>>,
    run: Option<Run<'a>>,
    /// The end of the last sample of any track. The next sample starts there unless its run states an offset.
    offset: u64,
    pub decode_time: i64,
}

/// The track fragment that is being read.
#[derive(Clone)]
struct Traf<'a> {
    rest: Reader<'a>,
    /// Whether it belongs to the video track. Other tracks are walked only to keep `offset` right.
    is_ours: bool,
    base: u64,
    /// The default sample description index, duration, size and flags.
    defaults: [u32; 4],
}

/// The track run that is being read.
#[derive(Clone)]
struct Run<'a> {
    entries: Reader<'a>,
    /// The box's flags, which say what fields each entry has.
    fields: u32,
    left: u32,
    first_flags: Option<u32>,
}

/// Reads an optional field, which is present only if `bit` is set in `fields`.
fn field(reader: &mut Reader, fields: u32, bit: u32) -> Result<Option<u32>> {
    (fields & bit != 0).then(|| reader.u32()).transpose()
}

impl<'a> Fragments<'a> {
    pub fn new(file: Reader<'a>, extends: Reader<'a>, track: u32) -> Self {
        Self { file, extends, track, moof: None, traf: None, run: None, offset: 0, decode_time: 0 }
    }

    /// Returns the video track's next sample. Every sample that is passed, of any track, is deducted from `allowance`.
    pub fn next(&mut self, allowance: &mut u64) -> Result<Option<Sample>> {
        const NOT_A_KEY: u32 = 0x1_0000;
        loop {
            let (Some(run @ Run { left: 1.., .. }), Some(traf)) = (&mut self.run, &self.traf) else {
                if self.advance()? {
                    continue;
                }
                return Ok(None);
            };
            *allowance = allowance.checked_sub(1).ok_or_else(truncated)?;
            run.left -= 1;
            let [description, duration, size, flags] = traf.defaults;
            let duration = field(&mut run.entries, run.fields, 0x100)?.unwrap_or(duration);
            let size = field(&mut run.entries, run.fields, 0x200)?.unwrap_or(size);
            let flags = field(&mut run.entries, run.fields, 0x400)?.or(run.first_flags.take()).unwrap_or(flags);
            let delay = (field(&mut run.entries, run.fields, 0x800)?.unwrap_or(0) as i32).into();
            let (offset, decode_time) = (self.offset, self.decode_time);
            self.offset = offset.saturating_add(size.into());
            if traf.is_ours {
                self.decode_time = decode_time.saturating_add(duration.into());
                return Ok(Some(Sample {
                    offset,
                    size,
                    decode_time,
                    delay,
                    is_key: flags & NOT_A_KEY == 0,
                    description,
                }));
            }
        }
    }

    /// Enters or leaves one box on the way to the next run. Returns `false` at the end of the file.
    fn advance(&mut self) -> Result<bool> {
        self.run = None;
        if let Some(traf) = &mut self.traf {
            let Some(mut entries) = next_named(&mut traf.rest, b"trun")? else {
                self.traf = None;
                return Ok(true);
            };
            let (fields, left) = (entries.u32()?, entries.u32()?);
            if let Some(offset) = field(&mut entries, fields, 0x1)? {
                self.offset = traf.base.saturating_add_signed((offset as i32).into());
            }
            self.run = Some(Run { first_flags: field(&mut entries, fields, 0x4)?, entries, fields, left });
        } else if let Some((moof, start)) = &mut self.moof {
            match (next_named(moof, b"traf")?, *start) {
                (Some(traf), start) => self.enter_traf(traf, start)?,
                (None, _) => self.moof = None,
            }
        } else {
            let start = self.file.position();
            match next_partial(&mut self.file)? {
                Some((name, moof, true)) if name == *b"moof" => (self.moof, self.offset) = (Some((moof, start)), start),
                Some((_, _, true)) => {}
                None if self.file.left() == 0 => return Ok(false),
                _ => return Err(truncated()),
            }
        }
        Ok(true)
    }

    fn enter_traf(&mut self, traf: Reader<'a>, moof_start: u64) -> Result<()> {
        let header: Tfhd = decode_required(&traf)?;
        let implied_base = if header.default_base_is_moof { moof_start } else { self.offset };
        self.offset = header.base_data_offset.unwrap_or(implied_base);
        let track = self.defaults_of(header.track_id)?;
        let defaults = [
            header.sample_description_index.unwrap_or(track.default_sample_description_index),
            header.default_sample_duration.unwrap_or(track.default_sample_duration),
            header.default_sample_size.unwrap_or(track.default_sample_size),
            header.default_sample_flags.unwrap_or(track.default_sample_flags),
        ];
        let is_ours = header.track_id == self.track;
        if is_ours && let Some(Tfdt { base_media_decode_time }) = decode(&traf)? {
            self.decode_time = base_media_decode_time as i64;
        }
        self.traf = Some(Traf { rest: traf, is_ours, base: self.offset, defaults });
        Ok(())
    }

    fn defaults_of(&self, track: u32) -> Result<Trex> {
        let mut extends = self.extends.clone();
        while let Some(contents) = next_named(&mut extends, b"trex")? {
            let defaults: Trex = decode_contents(contents)?;
            if defaults.track_id == track {
                return Ok(defaults);
            }
        }
        Ok(Trex { default_sample_description_index: 1, ..Trex::default() })
    }
}
