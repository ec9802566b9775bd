//! Opens video files, and chooses a demuxer by their first bytes.
//!
//! No demuxer holds a whole file or even its whole index, so memory does not depend on a recording's length. All of
//! them read through a [`Reader`].

mod matroska;
mod mp4;
mod raw;
mod reader;

use std::fs::File;
use std::path::Path;

use lowtide_error::{Error, Result, bail, ensure, error};
use lowtide_os::open_nonblocking;

use self::reader::FeedFile;
pub(crate) use self::reader::{Reader, Storage};
use crate::source::Source;
use crate::stop::StopSignal;
use crate::thread_memory::ThreadMemory;

/// This many bytes are enough to recognise every kind of file.
const SIGNATURE_BYTES: usize = 192;

#[derive(Clone, Copy)]
enum Kind {
    Mp4,
    Matroska,
    Raw,
    /// A container that is recognised only so that the refusal can name it.
    Foreign(&'static str),
}

fn kind(start: &[u8]) -> Option<Kind> {
    let zeros = start.iter().take_while(|&&byte| byte == 0).count();
    let has = |at: usize, signature: &[u8]| start.get(at..).is_some_and(|rest| rest.starts_with(signature));
    Some(match () {
        () if [b"ftyp", b"styp", b"moov", b"mdat", b"free", b"skip", b"wide"].iter().any(|name| has(4, *name)) => {
            Kind::Mp4
        }
        () if has(0, &matroska::SIGNATURE) => Kind::Matroska,
        () if has(0, &[0, 0, 1, 0xba]) || has(0, &[0, 0, 1, 0xb3]) => Kind::Foreign("an MPEG program stream"),
        () if zeros >= 2 && has(zeros, &[1]) => Kind::Raw,
        () if has(0, b"RIFF") && has(8, b"AVI ") => Kind::Foreign("an AVI file"),
        () if has(0, b"FLV\x01") => Kind::Foreign("an FLV file"),
        () if has(0, b"G") && has(188, b"G") => Kind::Foreign("an MPEG transport stream"),
        () => return None,
    })
}

/// Whether a file looks like a video, including the kinds that lowtide recognises but cannot play.
pub fn is_video(path: &Path) -> bool {
    let signature = |(file, len)| Reader::new(&file, len).bytes(SIGNATURE_BYTES.min(len as usize));
    path.is_file() && open_file(path).and_then(signature).is_ok_and(|start| kind(&start).is_some())
}

fn open_file(path: &Path) -> Result<(File, u64)> {
    let unreadable = |cause| error!(Feed, "it cannot be read: {cause}. Give a video's path or an rtsp:// address");
    // An ordinary open would block on a named pipe until it has a writer.
    let file = open_nonblocking(path).map_err(unreadable)?;
    let metadata = file.metadata().map_err(unreadable)?;
    ensure!(metadata.is_file(), Feed, "it is a folder, pipe or device. Give a video's path or an rtsp:// address");
    Ok((file, metadata.len()))
}

/// Opens a feed's file, and calls `play` with its video track.
pub(crate) fn play(
    path: &Path,
    stop: &StopSignal,
    thread_memory: &ThreadMemory,
    play: impl FnOnce(&mut dyn Source) -> Result<()>,
) -> Result<()> {
    let (file, len) = open_file(path)?;
    let storage = FeedFile { file, stop, thread_memory };
    play(&mut *open(Reader::new(&storage, len))?)
}

/// Creates the demuxer that suits the file's content.
pub(crate) fn open<'a>(file: Reader<'a>) -> Result<Box<dyn Source + 'a>> {
    ensure!(file.left() > 0, Feed, "the file is empty");
    Ok(match kind(&file.clone().bytes(SIGNATURE_BYTES.min(file.left() as usize))?) {
        Some(Kind::Mp4) => Box::new(mp4::Mp4::open(file)?),
        Some(Kind::Matroska) => Box::new(matroska::Matroska::open(file)?),
        Some(Kind::Raw) => Box::new(raw::Raw::open(file)?),
        Some(Kind::Foreign(what)) => {
            bail!(Feed, "it is {what}, which lowtide does not read. Repack it: ffmpeg -i FILE -c copy video.mp4")
        }
        None => bail!(Feed, "it is not an MP4, Matroska, H.264 or H.265 file"),
    })
}

/// Picks the first video track that can be played and is marked as a default, or else the first that can be played.
struct TrackChoice<T> {
    playable: Option<T>,
    refusal: Option<Error>,
}

impl<T> TrackChoice<T> {
    fn new() -> Self {
        Self { playable: None, refusal: None }
    }

    /// Considers the next track, and returns it if no later track can be preferred to it.
    fn offer(&mut self, track: Result<T>, is_default: bool) -> Option<T> {
        match track {
            Ok(track) if is_default => return Some(track),
            Ok(track) => _ = self.playable.get_or_insert(track),
            Err(error) => _ = self.refusal.get_or_insert(error),
        }
        None
    }

    /// Returns the first playable track, or else the reason why the first track was refused.
    fn fallback(self) -> Result<T> {
        self.playable.ok_or_else(|| self.refusal.unwrap_or_else(no_video))
    }
}

fn truncated() -> Error {
    error!(Feed, "the file is cut short or damaged. Record or copy it again")
}

fn no_video() -> Error {
    error!(Feed, "the file has no video track")
}
