//! The boxes that an MP4 file is made of.

use lowtide_ir::Result;

use crate::file::{Reader, cut_short};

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

/// Reads a box's version and flags, and gives the width of its times in bytes, and the flags.
pub(super) fn version(contents: &mut Reader) -> Result<(usize, u32)> {
    let word = contents.u32()?;
    Ok((if word >> 24 == 1 { 8 } else { 4 }, word & 0xff_ffff))
}

/// The field that follows the two dates of a movie, track or media header, and the width of the header's times.
pub(super) fn after_dates(header: &mut Reader) -> Result<(u32, usize)> {
    let (width, _) = version(header)?;
    header.skip(2 * width as u64)?;
    Ok((header.u32()?, width))
}
