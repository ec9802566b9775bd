//! The formats of the files that hold inputs and results. An input's format is recognised from its first bytes, never
//! from its name.

pub mod npy;
pub mod npz;
mod picture;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use lowtide::{Error, Result, Tensor};
use lowtide_error::{bail, error};
pub use picture::Picture;

/// The number of leading bytes that is enough to recognise every format.
const SIGNATURE_BYTES: u64 = 12;

/// What an input file turned out to hold.
pub enum Contents {
    Array(Box<Tensor<'static>>),
    /// Arrays by name, in the archive's order.
    Archive(Vec<(String, Tensor<'static>)>),
    Picture(Picture),
    /// A video file or a camera. It is opened later, once the model has been loaded.
    Video,
}

/// Reads an array or an archive, or identifies a picture or a video. Errors name the path.
pub fn read(path: &Path) -> Result<Contents> {
    read_any(path).map_err(|error| error.at(path.display()))
}

fn read_any(path: &Path) -> Result<Contents> {
    if lowtide_video::is_camera(path.as_os_str()) {
        return Ok(Contents::Video);
    }
    let (file, mut start) = (File::open(path).map_err(unreadable)?, Vec::new());
    (&file).take(SIGNATURE_BYTES).read_to_end(&mut start).map_err(unreadable)?;
    let length = file.metadata().ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len());
    let whole = start.as_slice().chain(&file);
    if start.starts_with(npy::MAGIC) {
        npy::read(whole, length).map(Box::new).map(Contents::Array)
    } else if start.starts_with(b"PK") {
        npz::read(if length.is_some() { file } else { copy_pipe(whole)? }).map(Contents::Archive)
    } else if let Some(format) = picture::Format::of(&start) {
        let copy = length.is_none().then(|| copy_pipe(whole)).transpose()?.map(Arc::new);
        Ok(Contents::Picture(Picture { path: path.to_owned(), format, copy }))
    } else if let Some(format) = foreign_picture(&start) {
        bail!(Input, "it is {format} picture, and lowtide reads JPEG and PNG. Convert it to one of those")
    } else if lowtide_video::is_video(path) {
        Ok(Contents::Video)
    } else {
        let found = if start.is_empty() { "empty" } else { "not a .npy, .npz, JPEG or PNG file, nor a video" };
        bail!(Input, "it is {found}. Save an array with numpy.save, or convert a picture to PNG")
    }
}

/// Names a picture format that would otherwise pass for a video. AVIF and HEIC use the same boxes as MP4, and differ
/// only in their brand.
fn foreign_picture(start: &[u8]) -> Option<&'static str> {
    match start.get(4..)?.strip_prefix(b"ftyp")? {
        b"avif" | b"avis" => Some("an AVIF"),
        b"heic" | b"heix" | b"heim" | b"heis" => Some("a HEIC"),
        b"mif1" | b"mif2" => Some("a HEIF"),
        _ => None,
    }
}

/// Copies a pipe to an unnamed temporary file, because reading an archive or a picture needs to seek.
fn copy_pipe(mut pipe: impl Read) -> Result<File> {
    let copied = tempfile::tempfile().and_then(|mut copy| io::copy(&mut pipe, &mut copy).map(|_| copy));
    copied
        .map_err(|cause| error!(Input, "it cannot be copied to a temporary file: {cause}. Set TMPDIR, or give a file"))
}

pub fn unreadable(cause: io::Error) -> Error {
    error!(Input, "it cannot be read: {cause}. Check the path")
}

fn damaged(format: &str, cause: impl std::fmt::Display) -> Error {
    error!(Input, "the {format} file is cut short or damaged ({}). Save or copy it again", cause.to_string().trim())
}
