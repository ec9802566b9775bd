//! JPEG and PNG files, decoded to upright RGB or grey pixels. Alpha is dropped, as Pillow's `convert("RGB")` does.

use std::io::Cursor;
use std::path::PathBuf;

use lowtide::{Array, DType, Result, TensorType};
use lowtide_ir::{Layout, Span, ensure};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::{damaged, exif, unreadable};

pub const JPEG: &[u8] = b"\xff\xd8\xff";
pub const PNG: &[u8] = b"\x89PNG\r\n\x1a\n";

/// More than any camera gives. A header of a few bytes can claim far more than any machine holds.
const MAX_PIXELS: usize = 1 << 28;

pub struct Picture {
    pub path: PathBuf,
    /// The file's contents, if it cannot be read again.
    pub(super) bytes: Option<Vec<u8>>,
}

impl Picture {
    /// `[1, H, W, C]` of u8 or u16, with one or three channels.
    pub fn decode(&self) -> Result<Array> {
        let decode = |file: &[u8]| if file.starts_with(PNG) { decode_png(file) } else { decode_jpeg(file) };
        let decoded = match &self.bytes {
            Some(bytes) => decode(bytes),
            None => std::fs::read(&self.path).map_err(unreadable).and_then(|bytes| decode(&bytes)),
        };
        let (pixels, exif) = decoded.map_err(|error| error.at(self.path.display()))?;
        let (stored, colours) = (Layout::contiguous(pixels.shape()), if pixels.shape()[3] < 3 { 1 } else { 3 });
        let view = exif::upright(stored.sliced(3, Span::new(0, colours)), &exif);
        Ok(if view == stored { pixels } else { pixels.select(&view) })
    }
}

fn blank(dtype: DType, height: usize, width: usize, channels: usize) -> Result<Array> {
    ensure!(
        (1..=MAX_PIXELS).contains(&height.saturating_mul(width)),
        Input,
        "the picture has {height}x{width} pixels, and the limit is {MAX_PIXELS}. Shrink it"
    );
    Ok(Array::zeros(TensorType::new(dtype, [1, height, width, channels])?))
}

/// The pixels as they are stored, and the EXIF data.
fn decode_jpeg(file: &[u8]) -> Result<(Array, Vec<u8>)> {
    let broken = |cause| damaged("JPEG", cause);
    let largest = usize::from(u16::MAX);
    let options = DecoderOptions::default().set_max_width(largest).set_max_height(largest);
    let mut decoder =
        JpegDecoder::new_with_options(Cursor::new(file), options.jpeg_set_out_colorspace(ColorSpace::RGB));
    // Otherwise the missing part of a file that is cut short would silently be grey.
    decoder.set_incremental_mode(true);
    decoder.decode_headers().map_err(broken)?;
    let (width, height) = decoder.dimensions().unwrap_or_default();
    let mut pixels = blank(DType::U8, height, width, 3)?;
    decoder.decode_into(pixels.bytes_mut()).map_err(broken)?;
    Ok((pixels, decoder.exif().cloned().unwrap_or_default()))
}

fn decode_png(file: &[u8]) -> Result<(Array, Vec<u8>)> {
    let broken = |cause| damaged("PNG", cause);
    let mut decoder = png::Decoder::new(Cursor::new(file));
    decoder.set_transformations(png::Transformations::EXPAND);
    let mut reader = decoder.read_info().map_err(broken)?;
    let ((colour, depth), (width, height)) = (reader.output_color_type(), reader.info().size());
    let dtype = if depth == png::BitDepth::Sixteen { DType::U16 } else { DType::U8 };
    let mut pixels = blank(dtype, height as usize, width as usize, colour.samples())?;
    reader.next_frame(pixels.bytes_mut()).map_err(broken)?;
    if dtype == DType::U16 {
        pixels.as_slice_mut::<u16>().iter_mut().for_each(|sample| *sample = u16::from_be(*sample));
    }
    // EXIF data may follow the pixels. They are whole by now, so a fault after them does not matter.
    reader.finish().ok();
    Ok((pixels, reader.info().exif_metadata.as_deref().unwrap_or_default().to_vec()))
}
