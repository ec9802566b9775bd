//! The files that hold inputs and results. An input's kind is told from its content, never from its name.

mod exif;
pub mod npy;
pub mod npz;
mod picture;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use lowtide::{Array, Error, Result};
use lowtide_ir::{bail, error};
pub use picture::Picture;

pub enum Contents {
    Array(Array),
    /// Arrays by name, in the archive's order.
    Archive(Vec<(String, Array)>),
    Picture(Picture),
    /// Or a camera. It is opened once the model is loaded.
    Video,
}

pub fn read(path: &Path) -> Result<Contents> {
    read_any(path).map_err(|error| error.at(path.display()))
}

fn read_any(path: &Path) -> Result<Contents> {
    if lowtide_video::is_camera(path.as_os_str()) {
        return Ok(Contents::Video);
    }
    let (mut file, mut bytes) = (File::open(path).map_err(unreadable)?, Vec::new());
    (&file).take(8).read_to_end(&mut bytes).map_err(unreadable)?;
    let starts = |magic: &[u8]| bytes.starts_with(magic);
    let (is_picture, is_archive) = (starts(picture::JPEG) || starts(picture::PNG), starts(b"PK"));
    if !(is_picture || is_archive || starts(npy::MAGIC)) {
        if lowtide_video::is_video(path) {
            return Ok(Contents::Video);
        }
        let found = if bytes.is_empty() { "empty" } else { "not a .npy, .npz, JPEG or PNG file, nor a video" };
        bail!(Input, "it is {found}. Save an array with numpy.save, or convert a picture to PNG");
    }
    // There may be thousands of pictures, so each is read when its turn comes. A pipe cannot be opened twice.
    if is_picture && path.is_file() {
        return Ok(Contents::Picture(Picture { path: path.to_owned(), bytes: None }));
    }
    file.read_to_end(&mut bytes).map_err(unreadable)?;
    Ok(match (is_picture, is_archive) {
        (true, _) => Contents::Picture(Picture { path: path.to_owned(), bytes: Some(bytes) }),
        (_, true) => Contents::Archive(npz::read(&bytes)?),
        _ => Contents::Array(npy::read(&bytes)?),
    })
}

pub fn unreadable(cause: std::io::Error) -> Error {
    error!(Input, "it cannot be read: {cause}. Check the path")
}

fn damaged(format: &str, cause: impl std::fmt::Display) -> Error {
    error!(Input, "the {format} file is cut short or damaged ({}). Save or copy it again", cause.to_string().trim())
}
