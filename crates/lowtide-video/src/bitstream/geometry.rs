//! Checks the picture size and frame rate that a sequence parameter set announces. Both codecs share these limits.

use super::{Damaged, require};
use crate::format::{Chroma, Region};
use crate::options::MAX_SIDE;

/// This is nearly twice what the highest level of either codec allows.
const MAX_PIXELS: usize = 1 << 26;
/// The most pictures that a decoded picture buffer (DPB) holds.
pub(super) const MAX_PICTURES: usize = 16;

pub(super) fn chroma(format_idc: usize) -> Result<Chroma, Damaged> {
    [Chroma::Gray, Chroma::Yuv420, Chroma::Yuv422, Chroma::Yuv444].get(format_idc).copied().ok_or(Damaged)
}

/// Checks the coded size, and returns the part that cropping leaves. The offsets are from the left, right, top and
/// bottom, in units of `steps.0` pixels across and `steps.1` pixels down.
pub(super) fn visible(
    (width, height): (usize, usize),
    offsets: [usize; 4],
    steps: (usize, usize),
) -> Result<Region, Damaged> {
    require(width.max(height) <= MAX_SIDE && width * height <= MAX_PIXELS)?;
    require(width.is_multiple_of(8) && height.is_multiple_of(8))?;
    let margins = [offsets[0] * steps.0, offsets[1] * steps.0, offsets[2] * steps.1, offsets[3] * steps.1];
    Region::within(width, height, margins).ok_or(Damaged)
}

/// Returns the frames per second, or `None` if the figure is implausible.
pub(super) fn frame_rate(ticks_per_frame: f64, ticks_per_second: u32) -> Option<f64> {
    Some(f64::from(ticks_per_second) / ticks_per_frame).filter(|rate| (0.01..=1000.0).contains(rate))
}
