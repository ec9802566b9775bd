//! Reads the two tags that lowtide needs from the TIFF structure, which both EXIF and the Multi-Picture Format (CIPA
//! DC-007) use.

const ORIENTATION_TAG: u32 = 0x0112;
const PICTURE_LIST_TAG: u32 = 0xb002;

/// How to make stored pixels upright: first swap the axes if `is_transposed`, and then reverse those that are listed.
#[derive(Clone, Copy)]
pub struct Orientation {
    pub is_transposed: bool,
    /// Axis 0 is the upright picture's height, and axis 1 is its width.
    pub reversed_axes: &'static [usize],
}

/// Reads the orientation tag. Missing or damaged data means that the picture is upright.
pub fn orientation(exif: &[u8]) -> Orientation {
    let tiff = Tiff(exif.strip_prefix(b"Exif\0\0").unwrap_or(exif));
    let tag = tiff.entry(ORIENTATION_TAG).and_then(|entry| tiff.number(entry + 8, 2));
    let (is_transposed, reversed_axes): (bool, &[usize]) = match tag {
        Some(2) => (false, &[1]),
        Some(3) => (false, &[0, 1]),
        Some(4) => (false, &[0]),
        Some(5) => (true, &[]),
        Some(6) => (true, &[1]),
        Some(7) => (true, &[0, 1]),
        Some(8) => (true, &[0]),
        _ => (false, &[]),
    };
    Orientation { is_transposed, reversed_axes }
}

/// Counts the pictures in a Multi-Picture index that are attachments of the first, such as previews and gain maps. The
/// further views of a stereo pair or a panorama are not attachments.
pub fn attachments(index: &[u8]) -> Option<usize> {
    const ENTRY_BYTES: usize = 16;
    const FURTHER_VIEW: u32 = 2;
    let tiff = Tiff(index);
    let list = tiff.entry(PICTURE_LIST_TAG)?;
    let (count, start) = (tiff.number(list + 4, 4)? as usize / ENTRY_BYTES, tiff.number(list + 8, 4)? as usize);
    let attributes = (1..count).map_while(|picture| tiff.number(start + picture * ENTRY_BYTES, 4));
    Some(attributes.filter(|attributes| attributes >> 16 & 0xff != FURTHER_VIEW).count())
}

/// The bytes of a TIFF structure, starting at the header that gives their byte order.
struct Tiff<'a>(&'a [u8]);

impl Tiff<'_> {
    fn number(&self, at: usize, len: usize) -> Option<u32> {
        let (bytes, append) = (self.0.get(at..at + len)?.iter(), |number: u32, &byte| number << 8 | u32::from(byte));
        Some(if self.0.starts_with(b"MM") { bytes.fold(0, append) } else { bytes.rfold(0, append) })
    }

    /// Finds a tag's entry in the first directory. A directory is a count followed by entries of 12 bytes, each with a
    /// tag, a type, a count and a value.
    fn entry(&self, tag: u32) -> Option<usize> {
        let directory = self.number(4, 4)? as usize;
        let mut entries = (0..self.number(directory, 2)? as usize).map(|index| directory + 2 + 12 * index);
        entries.find(|&entry| self.number(entry, 2) == Some(tag))
    }
}
