//! What the `moov` box says of the video track: its codec, colours, rotation and edits.

use lowtide_ir::{Result, bail, ensure};

use super::boxes::{after_dates, find, next_named, next_partial, require, version};
use crate::bitstream::Config;
use crate::file::{Reader, cut_short, no_video, unsupported_codec};
use crate::source::Track;
use crate::{Codec, ColourTags};

const MAX_DESCRIPTIONS: usize = 64;
const MAX_EDITS: u32 = 1024;
/// The fields of a visual sample entry, before its boxes.
const VISUAL_ENTRY_BYTES: u64 = 78;

pub(super) struct Header<'a> {
    pub id: u32,
    pub track: Track,
    /// Ticks in a second.
    pub rate: u64,
    pub configs: Vec<Config>,
    /// The `stbl` box.
    pub tables: Reader<'a>,
    /// At least one.
    pub edits: Vec<Edit>,
}

/// A stretch of the track that is shown, in its ticks.
#[derive(Clone, Copy)]
pub(super) struct Edit {
    pub start: i64,
    pub end: i64,
    /// Added to a sample's time, to give the time in the movie.
    pub shift: i128,
}

impl<'a> Header<'a> {
    /// Of the first video track in a codec that lowtide has.
    pub fn read(moov: &Reader<'a>) -> Result<Self> {
        let (mut tracks, mut refusal) = (moov.clone(), None);
        while let Some(trak) = next_named(&mut tracks, b"trak")? {
            let mut handler = require(&trak, &[b"mdia", b"hdlr"])?;
            handler.skip(8)?;
            if handler.u32()?.to_be_bytes() == *b"vide" {
                match Self::of_track(moov, &trak) {
                    Ok(header) => return Ok(header),
                    Err(error) => refusal = refusal.or(Some(error)),
                }
            }
        }
        Err(refusal.unwrap_or_else(no_video))
    }

    fn of_track(moov: &Reader, trak: &Reader<'a>) -> Result<Self> {
        let tables = require(trak, &[b"mdia", b"minf", b"stbl"])?;
        let (configs, colour) = read_descriptions(require(&tables, &[b"stsd"])?)?;
        let mut tkhd = require(trak, &[b"tkhd"])?;
        let (id, width) = after_dates(&mut tkhd)?;
        tkhd.skip(width as u64 + 20)?;
        let mut track = Track::bare(configs.first().ok_or_else(cut_short)?.codec);
        ensure!(configs.iter().all(|config| config.codec == track.codec), Feed, "its video track mixes two codecs");
        (track.presentation.colour, track.presentation.quarter_turns) = (colour, read_turns(tkhd)?);
        let rate = u64::from(after_dates(&mut require(trak, &[b"mdia", b"mdhd"])?)?.0);
        let movie_rate = after_dates(&mut require(moov, &[b"mvhd"])?)?.0;
        let mut edits =
            find(trak, &[b"edts", b"elst"])?.map_or(Ok(Vec::new()), |list| read_edits(list, movie_rate, rate))?;
        match edits.last_mut() {
            None => edits.push(Edit { start: i64::MIN, end: i64::MAX, shift: 0 }),
            // It was written before the fragments, whose length it could not know.
            Some(last) if find(moov, &[b"mvex"])?.is_some() => last.end = i64::MAX,
            Some(_) => {}
        }
        Ok(Self { id, track, rate, configs, tables, edits })
    }
}

fn read_descriptions(mut stsd: Reader) -> Result<(Vec<Config>, ColourTags)> {
    let (mut configs, mut colour) = (Vec::new(), ColourTags::default());
    stsd.skip(8)?;
    while let Some((name, mut entry, _)) = next_partial(&mut stsd)? {
        let (codec, record) = match &name {
            b"avc1" | b"avc3" => (Codec::H264, b"avcC"),
            b"hvc1" | b"hev1" => (Codec::H265, b"hvcC"),
            b"encv" => bail!(Feed, "its video is encrypted"),
            _ => return Err(unsupported_codec(&name)),
        };
        ensure!(configs.len() < MAX_DESCRIPTIONS, Feed, "its video has more than {MAX_DESCRIPTIONS} descriptions");
        entry.skip(VISUAL_ENTRY_BYTES)?;
        let record = require(&entry, &[record])?.rest(Config::MAX_BYTES)?;
        configs.push(Config::parse(codec, &record).map_err(|_| cut_short())?);
        if let Some(mut colr) = find(&entry, &[b"colr"])? {
            let kind = colr.u32()?.to_be_bytes();
            if matches!(&kind, b"nclx" | b"nclc") {
                colour.matrix = ColourTags::matrix_of(colr.number(6)? & 0xffff);
                colour.is_full_range = colr.number(1).ok().map(|byte| byte & 0x80 != 0);
            }
        }
    }
    Ok((configs, colour))
}

/// Phones record sideways, and say so in the track's matrix.
fn read_turns(mut matrix: Reader) -> Result<u8> {
    let mut sign = || matrix.u32().map(|value| (value as i32).signum());
    let (a, b, _, c, d) = (sign()?, sign()?, sign()?, sign()?, sign()?);
    Ok(match [a, b, c, d] {
        [1, 0, 0, 1] | [0, 0, 0, 0] => 0,
        [0, 1, -1, 0] => 1,
        [-1, 0, 0, -1] => 2,
        [0, -1, 1, 0] => 3,
        _ => return Err(crate::file::mirrored_or_slanted()),
    })
}

fn read_edits(mut list: Reader, movie_rate: u32, rate: u64) -> Result<Vec<Edit>> {
    let ((width, _), count) = (version(&mut list)?, list.u32()?);
    ensure!(count <= MAX_EDITS, Feed, "it has more than {MAX_EDITS} edits. Encode it again: ffmpeg -i FILE video.mp4");
    let (mut edits, mut elapsed, movie_rate) = (Vec::new(), 0, i128::from(movie_rate.max(1)));
    for _ in 0..count {
        let duration = (i128::from(list.number(width)?) * i128::from(rate) + movie_rate / 2) / movie_rate;
        let start = if width == 8 { list.number(8)? as i64 } else { (list.u32()? as i32).into() };
        list.skip(4)?;
        // A negative start is a pause, and a lone edit of no length is the whole track.
        if start >= 0 && (duration > 0 || edits.is_empty() && list.left() == 0) {
            let end = i64::try_from(i128::from(start) + duration).ok().filter(|_| duration > 0);
            edits.push(Edit { start, end: end.unwrap_or(i64::MAX), shift: elapsed - i128::from(start) });
        }
        elapsed += duration;
    }
    Ok(edits)
}
