//! Reads Matroska files (RFC 9559) from front to back.
//!
//! A file is a tree of EBML elements, each with an id, a size and its contents. The reader steps into segments,
//! clusters and block groups without tracking where they end, so their sizes may be unknown, as in a live recording.
//! After damage it searches for the next cluster.
//!
//! matroska-demuxer is not used because it holds every cue point, so its memory grows with the recording. It also
//! cannot open a truncated file or continue after damage, and it does not read a track's projection.

use lowtide_error::{ErrorKind, Result, ensure};

use super::{Reader, TrackChoice, no_video, truncated};
use crate::bitstream::Config;
use crate::format::{Codec, ColourTags};
use crate::orientation::{Orientation, slanted};
use crate::source::{Event, Source, Track, microseconds, unsupported_codec};

pub(super) const SIGNATURE: [u8; 4] = [0x1a, 0x45, 0xdf, 0xa3];

const SEGMENT: u64 = 0x1853_8067;
const INFO: u64 = 0x1549_a966;
const TIMESTAMP_SCALE: u64 = 0x2a_d7b1;
const TRACKS: u64 = 0x1654_ae6b;
const TRACK_ENTRY: u64 = 0xae;
const TRACK_NUMBER: u64 = 0xd7;
const TRACK_TYPE: u64 = 0x83;
const FLAG_ENABLED: u64 = 0xb9;
const FLAG_DEFAULT: u64 = 0x88;
const CODEC_ID: u64 = 0x86;
const CODEC_PRIVATE: u64 = 0x63a2;
const DEFAULT_DURATION: u64 = 0x23_e383;
const CONTENT_ENCODINGS: u64 = 0x6d80;
const VIDEO: u64 = 0xe0;
/// The ids of the left, right, top and bottom crops.
const PIXEL_CROPS: [u64; 4] = [0x54cc, 0x54dd, 0x54bb, 0x54aa];
const COLOUR: u64 = 0x55b0;
const MATRIX_COEFFICIENTS: u64 = 0x55b1;
const RANGE: u64 = 0x55b9;
const PROJECTION: u64 = 0x7670;
const PROJECTION_TYPE: u64 = 0x7671;
const POSE_YAW: u64 = 0x7673;
const POSE_PITCH: u64 = 0x7674;
const POSE_ROLL: u64 = 0x7675;
const CLUSTER: u64 = 0x1f43_b675;
const TIMESTAMP: u64 = 0xe7;
const BLOCK_GROUP: u64 = 0xa0;
const BLOCK: u64 = 0xa1;
const SIMPLE_BLOCK: u64 = 0xa3;
/// The other elements that may appear in a cluster or a block group. An id that is not known there means damage.
const PASSED_OVER: [u64; 13] = [0xec, 0xbf, 0xa7, 0xab, 0x5854, 0xaf, 0x75a1, 0x9b, 0xfa, 0xfb, 0xfd, 0xa4, 0x75a2];

const VIDEO_TRACK: u64 = 1;
const NANOSECONDS: u64 = 1_000_000_000;

pub(super) struct Matroska<'a> {
    file: Reader<'a>,
    video: Video,
    /// The length of a timestamp tick, in nanoseconds.
    scale: u64,
    cluster_time: u64,
    /// Whether the segment's stated size reaches past the end of the file.
    is_truncated: bool,
    /// The track's parameter sets, until they have been returned as the first event.
    parameter_sets: Option<Vec<u8>>,
}

struct Video {
    number: u64,
    config: Config,
    track: Track,
}

/// Reads an EBML variable-length integer, whose leading zeros give its length. Returns the value with its marker bit
/// still set, as ids are written, and that marker bit.
fn variable(reader: &mut Reader) -> Result<(u64, u64)> {
    let first = reader.number(1)? as u8;
    let further = first.leading_zeros() as usize;
    if further > 7 {
        return Err(truncated());
    }
    Ok((u64::from(first) << (8 * further) | reader.number(further)?, 1 << (7 * (further + 1))))
}

/// Reads an element's id, and its size if that is known.
fn header(reader: &mut Reader) -> Result<(u64, Option<u64>)> {
    let ((id, _), (size, marker)) = (variable(reader)?, variable(reader)?);
    Ok((id, Some(size - marker).filter(|&size| size != marker - 1)))
}

/// Advances to the next child whose id is `wanted`, and returns its contents.
fn next_child<'a>(parent: &mut Reader<'a>, wanted: u64) -> Result<Option<Reader<'a>>> {
    while parent.left() > 0 {
        let (id, size) = header(parent)?;
        let child = parent.part(size.ok_or_else(truncated)?)?;
        if id == wanted {
            return Ok(Some(child));
        }
    }
    Ok(None)
}

/// Returns the contents of the descendant that a path of ids leads to.
fn find<'a>(parent: &Reader<'a>, path: &[u64]) -> Result<Option<Reader<'a>>> {
    path.iter()
        .try_fold(Some(parent.clone()), |parent, &id| parent.map_or(Ok(None), |mut parent| next_child(&mut parent, id)))
}

fn unsigned(mut element: Reader) -> Result<u64> {
    if element.left() > 8 { Err(truncated()) } else { element.number(element.left() as usize) }
}

fn find_unsigned(parent: &Reader, path: &[u64]) -> Result<Option<u64>> {
    find(parent, path)?.map(unsigned).transpose()
}

impl<'a> Matroska<'a> {
    /// Reads the headers, up to the first cluster.
    pub fn open(mut file: Reader<'a>) -> Result<Self> {
        let (mut scale, mut is_truncated, mut video) = (NANOSECONDS / 1000, false, None);
        loop {
            match header(&mut file)? {
                (SEGMENT, size) => is_truncated = size.is_some_and(|size| size > file.left()),
                (CLUSTER, _) => break,
                (id, size) => {
                    let element = file.part(size.ok_or_else(truncated)?)?;
                    match id {
                        INFO => scale = find_unsigned(&element, &[TIMESTAMP_SCALE])?.unwrap_or(scale),
                        TRACKS => video = Some(Video::choose(element)?),
                        _ => {}
                    }
                }
            }
        }
        let video = video.ok_or_else(no_video)?;
        let parameter_sets = Some(video.config.parameter_sets.clone());
        Ok(Self { file, video, scale, cluster_time: 0, is_truncated, parameter_sets })
    }

    /// Reads one element, and returns an event if it is a block of the video track.
    fn read_element(&mut self) -> Result<Option<Event>> {
        let (id, size) = header(&mut self.file)?;
        if matches!(id, SEGMENT | CLUSTER | BLOCK_GROUP) {
            return Ok(None);
        }
        let element = self.file.part(size.ok_or_else(truncated)?)?;
        match id {
            TIMESTAMP => self.cluster_time = unsigned(element)?,
            BLOCK | SIMPLE_BLOCK => return self.read_block(element),
            // Top-level elements, such as cues and tags, have four-byte ids.
            _ if id >> 28 == 1 || PASSED_OVER.contains(&id) => {}
            _ => return Err(truncated()),
        }
        Ok(None)
    }

    fn read_block(&self, mut block: Reader) -> Result<Option<Event>> {
        const LACING: u64 = 0x06;
        const INVISIBLE: u64 = 0x08;
        let (number, marker) = variable(&mut block)?;
        if number - marker != self.video.number {
            return Ok(None);
        }
        let (offset, flags) = (block.number(2)? as i16, block.number(1)?);
        let ticks = i128::from(self.cluster_time) + i128::from(offset);
        let time = Some(microseconds(ticks.saturating_mul(self.scale.into()), NANOSECONDS));
        Ok(Some(match block.sample(&self.video.config)? {
            Some(bytes) if flags & LACING == 0 => Event::Unit { bytes, time, is_shown: flags & INVISIBLE == 0 },
            _ => Event::Damage,
        }))
    }

    /// Seeks to the first cluster after the offset `damage`. If there is none, it fails as for a truncated file.
    fn find_cluster(&mut self, damage: u64) -> Result<()> {
        self.file.seek(damage + 1)?;
        let mut last_four = 0u32;
        while u64::from(last_four) != CLUSTER {
            last_four = last_four << 8 | self.file.number(1)? as u32;
        }
        self.file.seek(self.file.position() - 4)
    }
}

impl Source for Matroska<'_> {
    fn track(&self) -> Track {
        self.video.track
    }

    fn next(&mut self) -> Result<Option<Event>> {
        if let Some(bytes) = self.parameter_sets.take() {
            return Ok(Some(Event::Parameters(bytes)));
        }
        while self.file.left() > 0 {
            let start = self.file.position();
            match self.read_element() {
                Ok(None) => {}
                Ok(event) => return Ok(event),
                Err(error) if error.kind() == ErrorKind::MemoryLimit => return Err(error),
                Err(_) => return self.find_cluster(start).map(|()| Some(Event::Damage)),
            }
        }
        if self.is_truncated { Err(truncated()) } else { Ok(None) }
    }
}

impl Video {
    fn choose(mut tracks: Reader) -> Result<Self> {
        let mut choice = TrackChoice::new();
        while let Some(entry) = next_child(&mut tracks, TRACK_ENTRY)? {
            if find_unsigned(&entry, &[TRACK_TYPE])? != Some(VIDEO_TRACK) {
                continue;
            }
            let name = find(&entry, &[CODEC_ID])?.ok_or_else(truncated)?.rest(256)?;
            let video = match name.split(|&byte| byte == 0).next().unwrap_or_default() {
                b"V_MPEG4/ISO/AVC" => Self::read(&entry, Codec::H264),
                b"V_MPEGH/ISO/HEVC" => Self::read(&entry, Codec::H265),
                name => Err(unsupported_codec(name)),
            };
            // Both flags default to true when the track does not have them.
            let is_set = |flag| find_unsigned(&entry, &[flag]).map(|value| value != Some(0));
            if let Some(video) = choice.offer(video, is_set(FLAG_ENABLED)? && is_set(FLAG_DEFAULT)?) {
                return Ok(video);
            }
        }
        choice.fallback()
    }

    fn read(entry: &Reader, codec: Codec) -> Result<Self> {
        ensure!(
            find(entry, &[CONTENT_ENCODINGS])?.is_none(),
            Feed,
            "its video track is encrypted or has its headers stripped. Repack it: ffmpeg -i FILE -c copy video.mp4"
        );
        let record = find(entry, &[CODEC_PRIVATE])?.ok_or_else(truncated)?.rest(Config::MAX_BYTES)?;
        let config = Config::parse(codec, record).map_err(|_| truncated())?;
        let mut track = Track::bare(codec);
        let duration = find_unsigned(entry, &[DEFAULT_DURATION])?.filter(|&duration| duration > 0);
        track.frame_rate = duration.map(|duration| NANOSECONDS as f64 / duration as f64);
        let range = find_unsigned(entry, &[VIDEO, COLOUR, RANGE])?;
        track.presentation.colour = ColourTags {
            matrix: find_unsigned(entry, &[VIDEO, COLOUR, MATRIX_COEFFICIENTS])?.and_then(ColourTags::matrix_of),
            is_full_range: range.filter(|range| (1..=2).contains(range)).map(|range| range == 2),
        };
        if let Some(projection) = find(entry, &[VIDEO, PROJECTION])? {
            track.presentation.orientation = read_pose(&projection)?;
        }
        for (margin, id) in track.presentation.margins.iter_mut().zip(PIXEL_CROPS) {
            *margin = find_unsigned(entry, &[VIDEO, id])?.unwrap_or(0) as usize;
        }
        Ok(Self { number: find_unsigned(entry, &[TRACK_NUMBER])?.ok_or_else(truncated)?, config, track })
    }
}

/// Reads the orientation from the yaw, pitch and roll of a track's projection.
fn read_pose(projection: &Reader) -> Result<Orientation> {
    const FLAT: u64 = 0;
    // The pose of a panorama only gives the initial viewing direction, and does not transform the pictures.
    if find_unsigned(projection, &[PROJECTION_TYPE])?.unwrap_or(FLAT) != FLAT {
        return Ok(Orientation::UPRIGHT);
    }
    let degrees = |id| -> Result<f64> {
        let Some(angle) = find(projection, &[id])? else { return Ok(0.0) };
        let (is_double, bits) = (angle.left() == 8, unsigned(angle)?);
        Ok(if is_double { f64::from_bits(bits) } else { f32::from_bits(bits as u32).into() })
    };
    // A rotation of 180 degrees about the screen's vertical or horizontal axis flips the picture.
    let flip = |id| {
        degrees(id)
            .and_then(|angle| if [0.0, 180.0].contains(&angle.abs()) { Ok(angle != 0.0) } else { Err(slanted()) })
    };
    Orientation::new((flip(POSE_YAW)?, flip(POSE_PITCH)?), -degrees(POSE_ROLL)?).ok_or_else(slanted)
}
