//! The one EXIF tag that changes a picture: which way up it is.

use lowtide_ir::{Layout, Span};

const ORIENTATION_TAG: u32 = 0x0112;

/// The view of `[N, H, W, C]` pixels that shows them upright. `exif` starts at its TIFF header.
pub fn upright(stored: Layout, exif: &[u8]) -> Layout {
    let (transposed, reversed_axes): (bool, &[usize]) = match orientation(exif) {
        Some(2) => (false, &[2]),
        Some(3) => (false, &[1, 2]),
        Some(4) => (false, &[1]),
        Some(5) => (true, &[]),
        Some(6) => (true, &[2]),
        Some(7) => (true, &[1, 2]),
        Some(8) => (true, &[1]),
        _ => (false, &[]),
    };
    let turned = if transposed { stored.permuted(&[0, 2, 1, 3]) } else { stored };
    reversed_axes.iter().fold(turned, |view, &axis| {
        view.sliced(axis, Span { start: view.shape[axis].saturating_sub(1), len: view.shape[axis], step: -1 })
    })
}

fn orientation(exif: &[u8]) -> Option<u32> {
    let exif = exif.strip_prefix(b"Exif\0\0").unwrap_or(exif);
    let number = |at: usize, len: usize| {
        let (bytes, append) = (exif.get(at..at + len)?.iter(), |number: u32, &byte: &u8| number << 8 | u32::from(byte));
        Some(if exif.starts_with(b"MM") { bytes.fold(0, append) } else { bytes.rfold(0, append) })
    };
    // The first directory is a count, and then entries of 12 bytes: a tag, a type, a count and a value.
    let directory = number(4, 4)? as usize;
    let mut entries = (0..number(directory, 2)? as usize).map(|index| directory + 2 + 12 * index);
    number(entries.find(|&entry| number(entry, 2) == Some(ORIENTATION_TAG))? + 8, 2)
}
