//! Decodes a PNG file a row at a time.

use std::io::{self, BufRead, Read, Seek, SeekFrom};

use lowtide::{DType, Error, Result};
use lowtide_ir::Span;
use png::{BitDepth, Decoder, DecodingError, Reader, Transformations};

use super::canvas::{Canvas, Header};
use super::{exif, several_pictures};
use crate::files::damaged;

pub const SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";

/// The first row, first column, row step and column step of each pass of an interlaced picture.
const ADAM7: &[[usize; 4]] =
    &[[0, 0, 8, 8], [0, 4, 8, 8], [4, 0, 8, 4], [0, 2, 4, 4], [2, 0, 4, 2], [0, 1, 2, 2], [1, 0, 2, 1]];

/// The most EXIF data that is read, which is as much as a JPEG file can hold.
const MAX_EXIF_BYTES: u64 = 1 << 16;

pub fn header(mut file: impl BufRead + Seek) -> Result<Header> {
    let reader = open(&mut file)?;
    let (info, (colour, depth)) = (reader.info(), reader.output_color_type());
    // If no frame control precedes it, the default image is one more picture beside the animation's frames.
    if info.animation_control.is_some_and(|animation| animation.num_frames > 1 || info.frame_control.is_none()) {
        return Err(several_pictures("an animated PNG"));
    }
    let (size, mut exif) = ([info.height as usize, info.width as usize], Vec::new());
    // Ignore an error here. The decoder reports damage among the pixels, and damage after them does not matter.
    if read_chunks(&mut file, &mut exif).is_ok_and(|after_end| after_end == SIGNATURE) {
        return Err(several_pictures("PNG files joined together"));
    }
    Ok(Header {
        size,
        orientation: exif::orientation(&exif),
        dtype: if depth == BitDepth::Sixteen { DType::U16 } else { DType::U8 },
        colours: if colour.samples() < 3 { 1 } else { 3 },
        scratch_bytes: 0,
    })
}

/// Decodes the pixels onto the canvas. 16-bit samples stay big-endian.
pub fn decode(file: impl BufRead + Seek, header: &Header, canvas: &mut Canvas) -> Result<()> {
    let (mut reader, [height, width]) = (open(file)?, header.size);
    let passes = if reader.info().interlaced { ADAM7 } else { &[[0, 0, 1, 1]] };
    for &[top, left, row_step, step] in passes.iter().filter(|&&[_, left, ..]| left < width) {
        let columns = Span { start: left, len: (width - left).div_ceil(step), step: step as isize };
        for row in (top..height).step_by(row_step) {
            let pixels = reader.next_row().map_err(broken)?.ok_or_else(|| damaged("PNG", "rows are missing"))?;
            canvas.put(row, columns, pixels.data());
        }
    }
    // Asking for a row past the last verifies the last chunk's checksum.
    reader.next_row().map(drop).map_err(broken)
}

fn open<R: BufRead + Seek>(file: R) -> Result<Reader<R>> {
    let mut decoder = Decoder::new(file);
    decoder.set_transformations(Transformations::EXPAND);
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    decoder.read_info().map_err(broken)
}

/// Walks all the chunks to find the EXIF data, which is needed before the pixels but may be stored after them. Returns
/// the eight bytes that follow the last chunk.
fn read_chunks(file: &mut (impl Read + Seek), exif: &mut Vec<u8>) -> io::Result<[u8; 8]> {
    const CHECKSUM_BYTES: i64 = 4;
    file.seek(SeekFrom::Start(SIGNATURE.len() as u64))?;
    let (mut bytes, mut has_ended) = ([0; 8], false);
    loop {
        file.read_exact(&mut bytes)?;
        if has_ended {
            return Ok(bytes);
        }
        let [a, b, c, d, name @ ..] = bytes;
        let mut left = u64::from(u32::from_be_bytes([a, b, c, d]));
        if &name == b"eXIf" && exif.is_empty() {
            left -= file.take(left.min(MAX_EXIF_BYTES)).read_to_end(exif)? as u64;
        }
        file.seek_relative(left as i64 + CHECKSUM_BYTES)?;
        has_ended = &name == b"IEND";
    }
}

fn broken(cause: DecodingError) -> Error {
    damaged("PNG", cause)
}
