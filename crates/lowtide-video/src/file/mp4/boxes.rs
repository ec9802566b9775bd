//! The boxes that an MP4 file is made of.

use lowtide_error::Result;
use mp4_atom::Atom;

use crate::file::{Reader, cut_short};

/// It has room for the longest edit list that is accepted.
const MAX_DECODED_BYTES: u64 = 32 << 10;

pub(super) type Name = [u8; 4];

/// The next box's name and contents. The last box of a file that is cut short gives what there is of it, and `false`.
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
    let (len, left) = (len.ok_or_else(cut_short)?, parent.left());
    Ok(Some((name, parent.part(len.min(left))?, len <= left)))
}

pub(super) fn next_named<'a>(parent: &mut Reader<'a>, wanted: &Name) -> Result<Option<Reader<'a>>> {
    while let Some((name, contents, is_whole)) = next_partial(parent)? {
        if name == *wanted {
            return if is_whole { Ok(Some(contents)) } else { Err(cut_short()) };
        }
    }
    Ok(None)
}

pub(super) fn find<'a>(parent: &Reader<'a>, path: &[&Name]) -> Result<Option<Reader<'a>>> {
    path.iter().try_fold(Some(parent.clone()), |parent, name| {
        parent.map_or(Ok(None), |mut parent| next_named(&mut parent, name))
    })
}

pub(super) fn require<'a>(parent: &Reader<'a>, path: &[&Name]) -> Result<Reader<'a>> {
    find(parent, path)?.ok_or_else(cut_short)
}

/// The child with `T`'s name, as mp4-atom reads it. It is for boxes whose size does not grow with the recording.
pub(super) fn decode<T: Atom>(parent: &Reader) -> Result<Option<T>> {
    find(parent, &[&T::KIND.into()])?.map(decode_contents).transpose()
}

pub(super) fn decode_required<T: Atom>(parent: &Reader) -> Result<T> {
    decode(parent)?.ok_or_else(cut_short)
}

/// What follows the fields that `T` has is ignored.
pub(super) fn decode_contents<T: Atom>(mut contents: Reader) -> Result<T> {
    let bytes = contents.bytes(contents.left().min(MAX_DECODED_BYTES) as usize)?;
    T::decode_body(&mut &bytes[..]).map_err(|_| cut_short())
}
