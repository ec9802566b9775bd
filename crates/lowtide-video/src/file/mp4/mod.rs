//! MP4 and QuickTime files (ISO/IEC 14496-12), whole or fragmented, played as their edit lists say.
//!
//! mp4-atom reads the boxes of a fixed size. The walk over the file and the sample tables are lowtide's own, because
//! mp4-atom and re_mp4 both load those tables whole, so that their memory grows with the recording.

mod boxes;
mod fragments;
mod header;
mod tables;

use lowtide_error::{Error, Result, error};
use mp4_atom::Ftyp;

use self::fragments::Fragments;
use self::header::{Edit, Header};
use self::tables::Tables;
use super::{Reader, cut_short};
use crate::source::{Event, Source, Track, microseconds};

/// No decoder holds back more pictures, so after so many that are past an edit's end, none belongs to it.
const MAX_REORDERED: usize = 32;

pub(super) struct Mp4<'a> {
    file: Reader<'a>,
    header: Header<'a>,
    from_start: Samples<'a>,
    edits_begun: usize,
    stretch: Option<Stretch<'a>>,
    /// The one whose parameter sets were given last.
    description: Option<u32>,
    /// It waits while they are given.
    pending: Option<Event>,
}

#[derive(Clone, Copy)]
struct Sample {
    offset: u64,
    size: u32,
    decode_time: i64,
    /// From decoding to showing.
    delay: i64,
    is_key: bool,
    /// Counted from 1.
    description: u32,
}

impl Sample {
    fn time(&self) -> i64 {
        self.decode_time.saturating_add(self.delay)
    }
}

/// A place among the track's samples, in the order of decoding.
#[derive(Clone)]
struct Samples<'a> {
    tables: Tables<'a>,
    fragments: Option<Fragments<'a>>,
    /// A few bytes can list billions of samples, but a file has no more than it has bytes.
    allowance: u64,
}

impl Samples<'_> {
    fn next(&mut self) -> Result<Option<Sample>> {
        if self.tables.left() == 0 {
            return self.fragments.as_mut().map_or(Ok(None), |fragments| fragments.next(&mut self.allowance));
        }
        self.allowance = self.allowance.checked_sub(1).ok_or_else(cut_short)?;
        let sample = self.tables.next()?;
        if let Some(fragments) = &mut self.fragments {
            fragments.decode_time = self.tables.decode_time;
        }
        Ok(sample)
    }

    /// Goes on to the last key frame that is shown no later than `time`.
    fn seek(&mut self, time: i64) {
        let (mut scout, mut passed, mut key) = (self.clone(), 0u64, 0);
        // Damage is reported when playing reaches it.
        while let Ok(Some(sample)) = scout.next() {
            if sample.is_key && sample.time() <= time {
                key = passed;
            } else if sample.decode_time.min(sample.time()) > time {
                break;
            }
            passed += 1;
        }
        (0..key).for_each(|_| drop(self.next()));
    }

    /// Frames a second, over the first few.
    fn frame_rate(&self, rate: u64) -> Option<f64> {
        let mut scout = self.clone();
        let times: Vec<i64> = std::iter::from_fn(|| Some(scout.next().ok()??.decode_time)).take(61).collect();
        let span = times.last()?.checked_sub(times[0]).filter(|&span| span > 0 && rate > 0)?;
        Some((times.len() - 1) as f64 * rate as f64 / span as f64)
    }
}

struct Stretch<'a> {
    edit: Edit,
    samples: Samples<'a>,
    past_the_end: usize,
}

impl<'a> Mp4<'a> {
    pub fn open(file: Reader<'a>) -> Result<Self> {
        let moov = boxes::find(&file, &[b"moov"])?.ok_or_else(|| no_movie(&file))?;
        let mut header = Header::read(&moov)?;
        let fragments = boxes::find(&moov, &[b"mvex"])?.map(|mvex| Fragments::new(file.clone(), mvex, header.id));
        let from_start = Samples { tables: Tables::new(&header.tables)?, fragments, allowance: file.left() };
        header.track.frame_rate = from_start.frame_rate(header.rate);
        Ok(Self { file, header, from_start, edits_begun: 0, stretch: None, description: None, pending: None })
    }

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

/// Still pictures in HEIF, of which AVIF is a kind, are made of the same boxes as a video, but have no `moov`.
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
        while let Some(stretch) = self.stretch.as_mut().filter(|stretch| stretch.past_the_end < MAX_REORDERED) {
            let (Some(sample), edit) = (stretch.samples.next()?, stretch.edit) else { break };
            stretch.past_the_end = if sample.time() >= edit.end { stretch.past_the_end + 1 } else { 0 };
            if sample.size > 0 {
                return self.read(sample, edit).map(Some);
            }
        }
        let Some(&edit) = self.header.edits.get(self.edits_begun) else { return Ok(None) };
        let mut samples = self.from_start.clone();
        samples.seek(edit.start);
        (self.stretch, self.edits_begun) = (Some(Stretch { edit, samples, past_the_end: 0 }), self.edits_begun + 1);
        Ok(Some(Event::Cut))
    }
}
