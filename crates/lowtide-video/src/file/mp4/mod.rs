//! Reads MP4 and QuickTime files (ISO/IEC 14496-12), whether whole or fragmented.
//!
//! The edits of the edit list are played one after another. For each, the reader seeks to the key frame before its
//! start and returns the samples in decoding order. Samples outside the edit are marked as not shown.
//!
//! mp4-atom decodes the boxes that have a fixed size. lowtide walks the file and the sample tables itself, because
//! mp4-atom and re_mp4 both load those tables whole, so their memory grows with the recording.

mod boxes;
mod fragments;
mod header;
mod tables;

use lowtide_error::{Error, Result, error};
use mp4_atom::Ftyp;

use self::fragments::Fragments;
use self::header::{Edit, Header};
use self::tables::Tables;
use super::{Reader, truncated};
use crate::source::{Event, Source, Track, microseconds};

/// No decoder reorders more pictures than this. After this many samples in a row lie past an edit's end, no later
/// sample can belong to the edit.
const MAX_REORDERED: usize = 32;

pub(super) struct Mp4<'a> {
    file: Reader<'a>,
    header: Header<'a>,
    /// A cursor at the first sample, which is cloned to start each edit.
    from_start: Samples<'a>,
    edits_begun: usize,
    active_edit: Option<ActiveEdit<'a>>,
    /// The sample description whose parameter sets were returned last.
    description: Option<u32>,
    /// An access unit that has been read, and is returned after its parameter sets.
    pending: Option<Event>,
}

/// The position and timing of one access unit in the file.
#[derive(Clone, Copy)]
struct Sample {
    offset: u64,
    size: u32,
    decode_time: i64,
    /// The composition offset, which is the time from decoding to display.
    delay: i64,
    is_key: bool,
    /// The index of its sample description, counted from 1.
    description: u32,
}

impl Sample {
    fn time(&self) -> i64 {
        self.decode_time.saturating_add(self.delay)
    }
}

/// A cursor over the track's samples in decoding order: first those of the tables, and then those of any fragments.
#[derive(Clone)]
struct Samples<'a> {
    tables: Tables<'a>,
    fragments: Option<Fragments<'a>>,
    /// How many more samples may be visited. A few bytes can list billions of samples, but a real file has no more
    /// samples than bytes, so this bounds the work.
    allowance: u64,
}

impl Samples<'_> {
    fn next(&mut self) -> Result<Option<Sample>> {
        if self.tables.left() == 0 {
            return self.fragments.as_mut().map_or(Ok(None), |fragments| fragments.next(&mut self.allowance));
        }
        self.allowance = self.allowance.checked_sub(1).ok_or_else(truncated)?;
        let sample = self.tables.next()?;
        if let Some(fragments) = &mut self.fragments {
            fragments.decode_time = self.tables.decode_time;
        }
        Ok(sample)
    }

    /// Advances to the last key frame that is displayed no later than `time`.
    fn seek(&mut self, time: i64) {
        let (mut lookahead, mut passed, mut key) = (self.clone(), 0u64, 0);
        // An error only ends the search here. It is reported when playback reaches that sample.
        while let Ok(Some(sample)) = lookahead.next() {
            if sample.is_key && sample.time() <= time {
                key = passed;
            } else if sample.decode_time.min(sample.time()) > time {
                break;
            }
            passed += 1;
        }
        (0..key).for_each(|_| drop(self.next()));
    }

    /// Estimates the frames per second from the first samples.
    fn frame_rate(&self, rate: u64) -> Option<f64> {
        let mut lookahead = self.clone();
        let times: Vec<i64> = std::iter::from_fn(|| Some(lookahead.next().ok()??.decode_time)).take(61).collect();
        let span = times.last()?.checked_sub(times[0]).filter(|&span| span > 0 && rate > 0)?;
        Some((times.len() - 1) as f64 * rate as f64 / span as f64)
    }
}

/// The edit that is being played.
struct ActiveEdit<'a> {
    edit: Edit,
    samples: Samples<'a>,
    /// How many samples in a row have been past the edit's end.
    past_the_end: usize,
}

impl<'a> Mp4<'a> {
    pub fn open(file: Reader<'a>) -> Result<Self> {
        let moov = boxes::find(&file, &[b"moov"])?.ok_or_else(|| no_movie(&file))?;
        let mut header = Header::read(&moov)?;
        let fragments = boxes::find(&moov, &[b"mvex"])?.map(|mvex| Fragments::new(file.clone(), mvex, header.id));
        let from_start = Samples { tables: Tables::new(&header.tables)?, fragments, allowance: file.left() };
        header.track.frame_rate = from_start.frame_rate(header.rate);
        Ok(Self { file, header, from_start, edits_begun: 0, active_edit: None, description: None, pending: None })
    }

    /// Reads a sample's data. If its description differs from the last, the parameter sets are returned first.
    fn read(&mut self, sample: Sample, edit: Edit) -> Result<Event> {
        let config = (sample.description as usize).checked_sub(1).and_then(|index| self.header.configs.get(index));
        self.file.seek(sample.offset)?;
        let mut stored = self.file.part(sample.size.into())?;
        let Some(config) = config else { return Ok(Event::Damage) };
        let Some(bytes) = stored.sample(config)? else { return Ok(Event::Damage) };
        let time = Some(microseconds(i128::from(sample.time()) + edit.shift, self.header.rate));
        let unit = Event::Unit { bytes, time, is_shown: (edit.start..edit.end).contains(&sample.time()) };
        if self.description.replace(sample.description) == Some(sample.description) {
            return Ok(unit);
        }
        self.pending = Some(unit);
        Ok(Event::Parameters(config.parameter_sets.clone()))
    }
}

/// Explains why a file has no `moov` box. HEIF still pictures, including AVIF, use the same boxes as a video but never
/// have that one.
fn no_movie(file: &Reader) -> Error {
    let stated = boxes::decode::<Ftyp>(file).ok().flatten();
    let brands = stated.iter().flat_map(|stated| stated.compatible_brands.iter().chain([&stated.major_brand]));
    let brands: Vec<boxes::Name> = brands.map(|&brand| brand.into()).collect();
    let kinds =
        [(b"avif", "an AVIF"), (b"heic", "a HEIC"), (b"heix", "a HEIC"), (b"mif1", "a HEIF"), (b"mif2", "a HEIF")];
    match kinds.iter().find(|(brand, _)| brands.contains(brand)) {
        Some((_, kind)) => {
            error!(Feed, "it is {kind} still picture, which lowtide does not read. Convert it to PNG or JPEG")
        }
        None => error!(Feed, "the file is cut short, or its recording never finished: it has no index (the moov box)"),
    }
}

impl Source for Mp4<'_> {
    fn track(&self) -> Track {
        self.header.track
    }

    fn next(&mut self) -> Result<Option<Event>> {
        if let Some(unit) = self.pending.take() {
            return Ok(Some(unit));
        }
        while let Some(active_edit) =
            self.active_edit.as_mut().filter(|active_edit| active_edit.past_the_end < MAX_REORDERED)
        {
            let (Some(sample), edit) = (active_edit.samples.next()?, active_edit.edit) else { break };
            active_edit.past_the_end = if sample.time() >= edit.end { active_edit.past_the_end + 1 } else { 0 };
            if sample.size > 0 {
                return self.read(sample, edit).map(Some);
            }
        }
        let Some(&edit) = self.header.edits.get(self.edits_begun) else { return Ok(None) };
        let mut samples = self.from_start.clone();
        samples.seek(edit.start);
        (self.active_edit, self.edits_begun) =
            (Some(ActiveEdit { edit, samples, past_the_end: 0 }), self.edits_begun + 1);
        Ok(Some(Event::Cut))
    }
}
