//! The parts of a sequence parameter set that the two codecs share.

use super::bits::Bits;
use super::{Damaged, require};
use crate::options::MAX_SIDE;
use crate::{Chroma, ColourTags, Region};

/// Nearly twice what the highest level allows.
const MAX_PIXELS: usize = 1 << 26;

/// With whether its three planes are coded apart.
pub(super) fn chroma(bits: &mut Bits) -> Result<(Chroma, bool), Damaged> {
    let chroma = [Chroma::Gray, Chroma::Yuv420, Chroma::Yuv422, Chroma::Yuv444][bits.number(3)?];
    Ok((chroma, chroma == Chroma::Yuv444 && bits.flag()?))
}

/// Reads the cropping flag and offsets, which count in `steps` across and down.
pub(super) fn visible(
    bits: &mut Bits,
    (width, height): (usize, usize),
    steps: (usize, usize),
) -> Result<Region, Damaged> {
    let mut offsets = [0; 4];
    if bits.flag()? {
        offsets.iter_mut().try_for_each(|offset| bits.number(MAX_SIDE).map(|read| *offset = read))?;
    }
    let [left, right, top, bottom] =
        [offsets[0] * steps.0, offsets[1] * steps.0, offsets[2] * steps.1, offsets[3] * steps.1];
    require(left + right < width && top + bottom < height)?;
    require(width.max(height) <= MAX_SIDE && width * height <= MAX_PIXELS)?;
    require(width.is_multiple_of(8) && height.is_multiple_of(8))?;
    Ok(Region { left, top, width: width - left - right, height: height - top - bottom })
}

/// Reads the usability information up to the position of chroma samples.
pub(super) fn colour(bits: &mut Bits) -> Result<ColourTags, Damaged> {
    const EXPLICIT_ASPECT_RATIO: u32 = 255;
    if bits.flag()? && bits.take(8)? == EXPLICIT_ASPECT_RATIO {
        bits.skip(32)?;
    }
    if bits.flag()? {
        bits.skip(1)?;
    }
    let mut tags = ColourTags::default();
    if bits.flag()? {
        bits.skip(3)?;
        tags.is_full_range = Some(bits.flag()?);
        if bits.flag()? {
            bits.skip(16)?;
            tags.matrix = ColourTags::matrix_of(bits.take(8)?.into());
        }
    }
    if bits.flag()? {
        bits.skip_numbers(2)?;
    }
    Ok(tags)
}

/// Reads the length of a tick and the time scale.
pub(super) fn frame_rate(bits: &mut Bits, ticks_per_frame: f64) -> Result<Option<f64>, Damaged> {
    let (tick, scale) = (bits.take(32)?, bits.take(32)?);
    Ok(Some(f64::from(scale) / f64::from(tick) / ticks_per_frame).filter(|rate| (0.01..=1000.0).contains(rate)))
}
