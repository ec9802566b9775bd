//! JPEG and PNG files, decoded to upright RGB or grey pixels. Alpha is dropped, as Pillow's `convert("RGB")` does.

mod canvas;
mod exif;
mod jpeg;
mod jpeg_sequence;
mod png;

use std::fs::File;
use std::io::{BufReader, Seek};
use std::path::PathBuf;
use std::sync::Arc;

use lowtide::{DType, Error, Result, Tensor, TensorType};
use lowtide_error::{ensure, error};

use self::canvas::{Canvas, Header};
use super::unreadable;
use crate::host_memory;

/// The largest picture. It is more than any camera gives, while a header of a few bytes can claim more than any machine
/// holds.
const MAX_PIXELS: usize = 1 << 28;

#[derive(Clone, Copy)]
pub enum Format {
    Jpeg,
    Png,
}

impl Format {
    pub fn of(start: &[u8]) -> Option<Self> {
        let signatures = [(jpeg::SIGNATURE, Self::Jpeg), (png::SIGNATURE, Self::Png)];
        signatures.into_iter().find_map(|(signature, format)| start.starts_with(signature).then_some(format))
    }
}

/// A picture's file. There may be thousands, so each is opened only when its turn comes.
#[derive(Clone)]
pub struct Picture {
    pub path: PathBuf,
    pub(super) format: Format,
    /// A temporary copy, if the path is a pipe and cannot be read again.
    pub(super) copy: Option<Arc<File>>,
}

/// The memory that decoding a picture takes.
pub struct Needs {
    /// The type of the pixels: `[1, H, W, C]` of u8 or u16, with one or three channels.
    pub pixels: TensorType,
    /// The decoder's own memory, which is freed when it is done.
    pub scratch_bytes: usize,
}

impl Picture {
    /// Works out the memory from the header alone. A grey picture has one channel if `keeps_grey`, and otherwise three.
    pub fn needs(&self, keeps_grey: bool) -> Result<Needs> {
        self.header(keeps_grey).map(|(_, needs)| needs).map_err(|error| error.at(self.path.display()))
    }

    /// Decodes the picture into a tensor of the type that [`Picture::needs`] gives.
    pub fn decode(&self, keeps_grey: bool) -> Result<Tensor<'static>> {
        self.read(keeps_grey).map_err(|error| error.at(self.path.display()))
    }

    fn read(&self, keeps_grey: bool) -> Result<Tensor<'static>> {
        let (header, Needs { pixels: ty, scratch_bytes }) = self.header(keeps_grey)?;
        host_memory::check(ty.bytes() + scratch_bytes, format_args!("a picture of {ty}"))?;
        let mut pixels = Tensor::zeros(ty.dtype, &ty.shape)?;
        let mut canvas = Canvas::new(&header, ty.shape[3], pixels.as_bytes_mut()?);
        match self.format {
            Format::Jpeg => jpeg::decode(self.open()?, &header, &mut canvas),
            Format::Png => png::decode(self.open()?, &header, &mut canvas),
        }?;
        if ty.dtype == DType::U16 {
            pixels.as_slice_mut::<u16>()?.iter_mut().for_each(|sample| *sample = u16::from_be(*sample));
        }
        Ok(pixels)
    }

    fn header(&self, keeps_grey: bool) -> Result<(Header, Needs)> {
        let header = match self.format {
            Format::Jpeg => jpeg::header(self.open()?),
            Format::Png => png::header(self.open()?),
        }?;
        let [height, width] = header.size;
        ensure!(
            (1..=MAX_PIXELS).contains(&height.saturating_mul(width)),
            Input,
            "the picture has {height}x{width} pixels, and the limit is {MAX_PIXELS}. Shrink it"
        );
        let pixels = header.upright_type(if keeps_grey { header.colours } else { 3 })?;
        let needs = Needs { pixels, scratch_bytes: header.scratch_bytes };
        Ok((header, needs))
    }

    fn open(&self) -> Result<BufReader<File>> {
        let file = self.copy.as_deref().map_or_else(|| File::open(&self.path), File::try_clone);
        file.and_then(|mut file| file.rewind().map(|()| BufReader::new(file))).map_err(unreadable)
    }
}

/// The error for a file with several pictures. Running only the first would look like a result for the whole file.
fn several_pictures(kind: &str) -> Error {
    error!(
        Input,
        "it holds several pictures ({kind}), and lowtide reads one from each file. \
         Split it with ffmpeg -i FILE frame%05d.png, or make it a video with ffmpeg -i FILE video.mp4"
    )
}
