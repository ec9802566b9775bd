//! Finds and decodes the boxes that an MP4 file is made of.
//!
//! A box has a 32-bit size, a four-letter name and its contents, which may be further boxes. A size of 1 means that a
//! 64-bit size follows the name, and a size of 0 means that the box runs to the end of its parent.

use lowtide_error::Result;
use mp4_atom::Atom;

use crate::file::{Reader, truncated};

/// Only this much of a box is decoded. It is enough for the longest edit list that is accepted.
const MAX_DECODED_BYTES: u64 = 32 << 10;

pub(super) type Name = [u8; 4];

/// Returns the next box's name, its contents and whether it is complete. The last box of a truncated file has only the
/// contents that exist.
pub(super) fn next_partial<'a>(parent: &mut Reader<'a>) -> Result<Option<(Name, Reader<'a>, bool)>> {
    // QuickTime may end a list with four zero bytes.
    if parent.left() < 8 {
        return Ok(None);
    }
    let (size, name) = (parent.u32()?, parent.u32()?.to_be_bytes());
    let len = match size {
        0 => Some(parent.left()),
        1 => parent.number(8)?.checked_sub(16),
        _ => u64::from(size).checked_sub(8),
    };
    let (len, left) = (len.ok_or_else(truncated)?, parent.left());
    Ok(Some((name, parent.part(len.min(left))?, len <= left)))
}

/// Advances to the next box whose name is `wanted`, and returns its contents.
pub(super) fn next_named<'a>(parent: &mut Reader<'a>, wanted: &Name) -> Result<Option<Reader<'a>>> {
    while let Some((name, contents, is_whole)) = next_partial(parent)? {
        if name == *wanted {
            return if is_whole { Ok(Some(contents)) } else { Err(truncated()) };
        }
    }
    Ok(None)
}

/// Returns the contents of the descendant that a path of names leads to.
pub(super) fn find<'a>(parent: &Reader<'a>, path: &[&Name]) -> Result<Option<Reader<'a>>> {
    path.iter().try_fold(Some(parent.clone()), |parent, name| {
        parent.map_or(Ok(None), |mut parent| next_named(&mut parent, name))
    })
}

pub(super) fn require<'a>(parent: &Reader<'a>, path: &[&Name]) -> Result<Reader<'a>> {
    find(parent, path)?.ok_or_else(truncated)
}

/// Decodes the child box of type `T` with mp4-atom. Use it only for boxes whose size does not grow with the recording.
pub(super) fn decode<T: Atom>(parent: &Reader) -> Result<Option<T>> {
    find(parent, &[&T::KIND.into()])?.map(decode_contents).transpose()
}

pub(super) fn decode_required<T: Atom>(parent: &Reader) -> Result<T> {
    decode(parent)?.ok_or_else(truncated)
}

/// Decodes a box's contents as `T`, and ignores any bytes after `T`'s fields.
pub(super) fn decode_contents<T: Atom>(mut contents: Reader) -> Result<T> {
    let bytes = contents.bytes(contents.left().min(MAX_DECODED_BYTES) as usize)?;
    T::decode_body(&mut &bytes[..]).map_err(|_| truncated())
}
