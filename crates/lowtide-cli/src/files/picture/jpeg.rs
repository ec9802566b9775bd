//! Decodes a JPEG file a row at a time.

use std::io::{BufRead, Seek};

use lowtide::{DType, Error, Result};
use lowtide_ir::Span;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;
use zune_jpeg::{JpegDecoder, ScanlineReadStatus};

use super::canvas::{Canvas, Header};
use super::{exif, jpeg_sequence, several_pictures};
use crate::files::{damaged, unreadable};

pub const SIGNATURE: &[u8] = b"\xff\xd8\xff";

pub fn header(file: impl BufRead + Seek) -> Result<Header> {
    let mut decoder = JpegDecoder::new_with_options(file, options());
    decoder.decode_headers().map_err(broken)?;
    let info = decoder.info().unwrap_or_default();
    let (size, components) = ([info.height, info.width].map(usize::from), usize::from(info.components));
    // Each scan of a progressive file refines the whole picture, so the decoder keeps a 16-bit coefficient for every
    // sample, and a bit that says whether it is zero.
    let pixels = size[0] * size[1];
    let samples = if components == 3 { pixels + 2 * pixels / info.sample_ratio.sample() } else { components * pixels };
    Ok(Header {
        size,
        orientation: exif::orientation(&info.exif_data.unwrap_or_default()),
        dtype: DType::U8,
        colours: if components == 1 { 1 } else { 3 },
        scratch_bytes: if decoder.buffers_all_coefficients() == Some(true) { samples * 17 / 8 } else { 0 },
    })
}

pub fn decode(mut file: impl BufRead + Seek, header: &Header, canvas: &mut Canvas) -> Result<()> {
    if jpeg_sequence::holds_several(&mut file) {
        return Err(several_pictures("Motion JPEG, or JPEG files joined together"));
    }
    file.rewind().map_err(unreadable)?;
    let colours = if header.colours == 1 { ColorSpace::Luma } else { ColorSpace::RGB };
    let mut decoder = JpegDecoder::new_with_options(file, options().jpeg_set_out_colorspace(colours));
    let (mut rows, [height, width]) = (decoder.scanline_output(), header.size);
    let mut pixels = vec![0; width * header.colours];
    for row in 0..height {
        match rows.read_scanlines(&mut pixels, width * header.colours).map_err(broken)? {
            ScanlineReadStatus::RowsProcessed { rows: 1 } => canvas.put(row, Span::new(0, width), &pixels),
            _ => return Err(damaged("JPEG", format_args!("it ends before row {row} of {height}"))),
        }
    }
    Ok(())
}

fn options() -> DecoderOptions {
    let largest = usize::from(u16::MAX);
    DecoderOptions::default().set_max_width(largest).set_max_height(largest)
}

fn broken(cause: DecodeErrors) -> Error {
    damaged("JPEG", cause)
}
