//! Tells a single photo from a sequence of JPEG pictures, such as Motion JPEG.
//!
//! Both may have further JPEG pictures after the first one's end marker. In a photo they are attachments: previews,
//! gain maps and depth maps. So the file is a sequence only if it has a further picture that is not declared in the
//! first one's metadata, is not much smaller, and is not in a phone's own trailer. A thumbnail lies inside a segment,
//! and is never seen here.

use std::io::BufRead;

use super::exif;

const START: u8 = 0xd8;
const END: u8 = 0xd9;
const APP1: u8 = 0xe1;
const APP2: u8 = 0xe2;

/// No camera adds more pictures than this to a photo without declaring them.
const MAX_UNDECLARED: usize = 4;

/// What the segments of one picture say.
#[derive(Default)]
struct Outline {
    /// The number of pixels. It is 0 if there is no valid frame header, in which case this is no picture.
    pixels: usize,
    has_exif: bool,
    /// The number of attachments that its Multi-Picture index lists.
    indexed: usize,
    /// The number of attachments that its XMP metadata lists.
    described: usize,
    /// Whether the next picture's start marker came in place of this one's end marker.
    runs_into_next: bool,
}

/// Tells whether the file, read from its start, is a sequence. A read error ends the search, and is left for the
/// decoder to report.
pub fn holds_several(file: &mut impl BufRead) -> bool {
    next_marker(file);
    let first = outline(file);
    // Phones keep a portrait's unedited picture in a trailer of their own format. In a sequence, only padding or a
    // multipart boundary comes between the pictures.
    let has_own_trailer = first.has_exif && !first.runs_into_next && !matches!(after_padding(file), Some(START | b'-'));
    let mut is_at_start = first.runs_into_next;
    let followers = std::iter::from_fn(|| {
        while !is_at_start {
            is_at_start = next_marker(file)? == START;
        }
        let follower = outline(file);
        is_at_start = follower.runs_into_next;
        Some(follower.pixels)
    });
    let mut undeclared = followers.filter(|&pixels| pixels > 0).skip(first.indexed.max(first.described)).enumerate();
    undeclared.any(|(index, pixels)| {
        let is_preview = 4 * pixels <= first.pixels;
        index >= MAX_UNDECLARED || !(is_preview || has_own_trailer)
    })
}

/// Reads one picture's segments, from just after its start marker to just after its end marker.
fn outline(file: &mut impl BufRead) -> Outline {
    let (mut outline, mut segment) = (Outline::default(), Vec::new());
    while let Some(marker) = next_marker(file).filter(|&marker| marker != END) {
        outline.runs_into_next = marker == START;
        if outline.runs_into_next || read_segment(file, &mut segment).is_none() {
            break;
        }
        match (marker, &segment[..]) {
            (APP1, [b'E', b'x', b'i', b'f', ..]) => outline.has_exif = true,
            (APP1, xmp) => {
                // Google's container directory gives the type of the photo itself, and of each attachment.
                let listed = String::from_utf8_lossy(xmp).matches("Mime=\"image/jpeg\"").count();
                outline.described = outline.described.max(listed.saturating_sub(1));
            }
            (APP2, [b'M', b'P', b'F', 0, index @ ..]) => outline.indexed = exif::attachments(index).unwrap_or(0),
            (0xc0..=0xc3 | 0xc9..=0xcb, &[8 | 12, h0, h1, w0, w1, count @ 1..=4, ref components @ ..])
                if components.len() == 3 * usize::from(count) =>
            {
                outline.pixels = usize::from(u16::from_be_bytes([h0, h1])) * usize::from(u16::from_be_bytes([w0, w1]));
            }
            _ => {}
        }
    }
    outline
}

fn read_segment(file: &mut impl BufRead, segment: &mut Vec<u8>) -> Option<()> {
    let mut length = [0; 2];
    file.read_exact(&mut length).ok()?;
    segment.resize(usize::from(u16::from_be_bytes(length)).saturating_sub(length.len()), 0);
    file.read_exact(segment).ok()
}

/// Returns the next marker. It skips entropy-coded data, in which 0xff is followed by a zero or by a restart marker.
fn next_marker(file: &mut impl BufRead) -> Option<u8> {
    loop {
        file.skip_until(0xff).ok()?;
        let byte = *file.fill_buf().ok()?.first()?;
        if matches!(byte, 0xc0..=0xcf | START..=0xfe) {
            file.consume(1);
            return Some(byte);
        }
    }
}

/// Skips zeros, line ends and fill bytes, and gives the next byte. A start marker is left for [`next_marker`].
fn after_padding(file: &mut impl BufRead) -> Option<u8> {
    loop {
        match *file.fill_buf().ok()? {
            [0xff, START, ..] | [0xff] => return Some(START),
            [0 | b'\r' | b'\n' | 0xff, ..] => file.consume(1),
            ref rest => return rest.first().copied(),
        }
    }
}
