//! Reads the `moov` box's description of the video track: its codec, colours, aperture, orientation and edit list.

use lowtide_error::{Result, bail, ensure};
use mp4_atom::{Clap, Colr, Elst, Matrix, Mdhd, Mvhd, Tkhd};

use super::boxes::{decode, decode_contents, decode_required, find, next_named, next_partial, require};
use crate::bitstream::Config;
use crate::conversion::Presentation;
use crate::file::{Reader, TrackChoice, truncated};
use crate::format::{Codec, ColourTags};
use crate::orientation::{Orientation, slanted};
use crate::source::{Track, unsupported_codec};

const MAX_DESCRIPTIONS: usize = 64;
const MAX_EDITS: u32 = 1024;
/// The bytes of a visual sample entry before its width and height, and the bytes between those and its child boxes.
const VISUAL_ENTRY_BYTES: (u64, u64) = (24, 50);

pub(super) struct Header<'a> {
    pub id: u32,
    pub track: Track,
    /// The track's timescale, in ticks per second.
    pub rate: u64,
    /// The configuration of each sample description.
    pub configs: Vec<Config>,
    /// The `stbl` box, which has the sample tables.
    pub tables: Reader<'a>,
    /// The edit list. It is never empty: a track that has none gets one edit that covers everything.
    pub edits: Vec<Edit>,
}

/// A range of the track that is shown, in the track's ticks.
#[derive(Clone, Copy)]
pub(super) struct Edit {
    pub start: i64,
    pub end: i64,
    /// Adding this to a sample's time gives its time in the movie.
    pub shift: i128,
}

impl<'a> Header<'a> {
    /// Chooses the video track and reads its header.
    pub fn read(moov: &Reader<'a>) -> Result<Self> {
        let (mut tracks, mut choice) = (moov.clone(), TrackChoice::new());
        while let Some(trak) = next_named(&mut tracks, b"trak")? {
            // mp4-atom would refuse a handler whose name is not UTF-8, which is the case in older QuickTime files.
            let mut handler = require(&trak, &[b"mdia", b"hdlr"])?;
            handler.skip(8)?;
            if handler.u32()?.to_be_bytes() == *b"vide" {
                let tkhd: Tkhd = decode_required(&trak)?;
                if let Some(header) = choice.offer(Self::of_track(moov, &trak, &tkhd), tkhd.enabled) {
                    return Ok(header);
                }
            }
        }
        choice.fallback()
    }

    fn of_track(moov: &Reader, trak: &Reader<'a>, tkhd: &Tkhd) -> Result<Self> {
        let (id, movie) = (tkhd.track_id, decode_required::<Mvhd>(moov)?);
        let tables = require(trak, &[b"mdia", b"minf", b"stbl"])?;
        let (configs, presentation) = read_descriptions(require(&tables, &[b"stsd"])?)?;
        let mut track = Track::bare(configs.first().ok_or_else(truncated)?.codec);
        ensure!(configs.iter().all(|config| config.codec == track.codec), Feed, "its video track mixes two codecs");
        track.presentation = Presentation { orientation: orientation(&tkhd.matrix, &movie.matrix)?, ..presentation };
        let rate = u64::from(decode_required::<Mdhd>(&require(trak, &[b"mdia"])?)?.timescale);
        let mut edits =
            find(trak, &[b"edts", b"elst"])?.map_or(Ok(Vec::new()), |list| read_edits(list, movie.timescale, rate))?;
        match edits.last_mut() {
            None => edits.push(Edit { start: i64::MIN, end: i64::MAX, shift: 0 }),
            // In a fragmented file the edit list was written before the fragments, so it cannot know their length.
            Some(last) if find(moov, &[b"mvex"])?.is_some() => last.end = i64::MAX,
            Some(_) => {}
        }
        Ok(Self { id, track, rate, configs, tables, edits })
    }
}

fn read_descriptions(mut stsd: Reader) -> Result<(Vec<Config>, Presentation)> {
    let (mut configs, mut presentation) = (Vec::new(), Presentation::default());
    stsd.skip(8)?;
    while let Some((name, mut entry, _)) = next_partial(&mut stsd)? {
        let (codec, record) = match &name {
            b"avc1" | b"avc3" => (Codec::H264, b"avcC"),
            b"hvc1" | b"hev1" => (Codec::H265, b"hvcC"),
            b"encv" => bail!(Feed, "its video is encrypted"),
            _ => return Err(unsupported_codec(&name)),
        };
        ensure!(configs.len() < MAX_DESCRIPTIONS, Feed, "its video has more than {MAX_DESCRIPTIONS} descriptions");
        entry.skip(VISUAL_ENTRY_BYTES.0)?;
        let size = (entry.number(2)? as f64, entry.number(2)? as f64);
        entry.skip(VISUAL_ENTRY_BYTES.1)?;
        let record = require(&entry, &[record])?.rest(Config::MAX_BYTES)?;
        configs.push(Config::parse(codec, record).map_err(|_| truncated())?);
        // A video can play without the colour and aperture boxes, so a malformed one is ignored.
        if let Some((matrix, is_full_range)) = decode(&entry).ok().flatten().and_then(colour) {
            presentation.colour = ColourTags { matrix: ColourTags::matrix_of(matrix.into()), is_full_range };
        }
        if let Some(margins) = decode(&entry).ok().flatten().and_then(|aperture| margins(&aperture, size)) {
            presentation.margins = margins;
        }
    }
    Ok((configs, presentation))
}

/// Returns the code of the colour matrix, and whether the range is full.
fn colour(colr: Colr) -> Option<(u16, Option<bool>)> {
    match colr {
        Colr::Nclx { matrix_coefficients, full_range_flag, .. } => Some((matrix_coefficients, Some(full_range_flag))),
        Colr::Nclc { matrix_coefficients, .. } => Some((matrix_coefficients, None)),
        _ => None,
    }
}

/// Converts a clean aperture to left, right, top and bottom margins, or `None` if it reaches outside the picture.
///
/// The aperture is a size and an offset from the picture's centre, all given as fractions. Its edges are rounded down,
/// as in FFmpeg.
fn margins(aperture: &Clap, (width, height): (f64, f64)) -> Option<[usize; 4]> {
    let along = |side: f64, size: (u32, u32), offset: (i32, u32)| {
        let size = f64::from(size.0) / f64::from(size.1);
        let offset = if offset.0 == 0 { 0.0 } else { f64::from(offset.0) / f64::from(offset.1) };
        let start = (side - size) / 2.0 + offset;
        let (before, after) = (start.trunc(), side - (start + size).trunc());
        (size >= 1.0 && before >= 0.0 && after >= 0.0).then_some((before as usize, after as usize))
    };
    let Clap { horiz_off_n, horiz_off_d, vert_off_n, vert_off_d, .. } = *aperture;
    let across = (aperture.clean_aperture_width_n, aperture.clean_aperture_width_d);
    let down = (aperture.clean_aperture_height_n, aperture.clean_aperture_height_d);
    let (left, right) = along(width, across, (horiz_off_n, horiz_off_d))?;
    let (top, bottom) = along(height, down, (vert_off_n, vert_off_d))?;
    Some([left, right, top, bottom])
}

/// Combines the track's matrix with the movie's, which applies after it. Phones use these to say that they recorded
/// sideways.
fn orientation(track: &Matrix, movie: &Matrix) -> Result<Orientation> {
    let read = |&Matrix { a, b, c, d, .. }: &Matrix| match [a, b, c, d] {
        // Some recorders leave the matrix all zero, which is taken as the identity.
        [0, 0, 0, 0] => [1, 0, 0, 1],
        entries => entries.map(i128::from),
    };
    let ([a, b, c, d], [e, f, g, h]) = (read(track), read(movie));
    let (is_mirrored, quarter_turns) =
        match [a * e + b * g, a * f + b * h, c * e + d * g, c * f + d * h].map(i128::signum) {
            [across @ (-1 | 1), 0, 0, down @ (-1 | 1)] => (across != down, if down > 0 { 0 } else { 2 }),
            [0, across @ (-1 | 1), down @ (-1 | 1), 0] => (across == down, if down < 0 { 1 } else { 3 }),
            _ => return Err(slanted()),
        };
    Ok(Orientation { is_mirrored, quarter_turns })
}

/// Reads the edit list. Its durations are in the movie's timescale, and are converted to the track's.
fn read_edits(list: Reader, movie_rate: u32, rate: u64) -> Result<Vec<Edit>> {
    let count = list.clone().number(8)? as u32;
    ensure!(count <= MAX_EDITS, Feed, "it has more than {MAX_EDITS} edits. Encode it again: ffmpeg -i FILE video.mp4");
    let Elst { entries } = decode_contents(list)?;
    let (mut edits, mut elapsed, movie_rate) = (Vec::new(), 0, i128::from(movie_rate.max(1)));
    for (index, entry) in entries.iter().enumerate() {
        let duration = (i128::from(entry.segment_duration) * i128::from(rate) + movie_rate / 2) / movie_rate;
        // An edit with no media time is a pause. A single edit with no duration stands for the whole track.
        let is_alone = edits.is_empty() && index + 1 == entries.len();
        if let Some(start) = entry.media_time.filter(|_| duration > 0 || is_alone) {
            let end = i64::try_from(i128::from(start) + duration).ok().filter(|_| duration > 0);
            edits.push(Edit { start: start as i64, end: end.unwrap_or(i64::MAX), shift: elapsed - i128::from(start) });
        }
        elapsed += duration;
    }
    Ok(edits)
}
