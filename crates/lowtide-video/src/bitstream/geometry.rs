//! The limits on what a sequence parameter set of either codec may announce.

use super::{Damaged, require};
use crate::options::MAX_SIDE;
use crate::{Chroma, Region};

/// Nearly twice what the highest level allows.
const MAX_PIXELS: usize = 1 << 26;
/// The most that a decoder's picture buffer holds.
pub(super) const MAX_PICTURES: usize = 16;

pub(super) fn chroma(format_idc: usize) -> Result<Chroma, Damaged> {
    [Chroma::Gray, Chroma::Yuv420, Chroma::Yuv422, Chroma::Yuv444].get(format_idc).copied().ok_or(Damaged)
}

/// The offsets from the left, right, top and bottom count in `steps` across and down.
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

pub(super) fn frame_rate(ticks_per_frame: f64, ticks_per_second: u32) -> Option<f64> {
    Some(f64::from(ticks_per_second) / ticks_per_frame).filter(|rate| (0.01..=1000.0).contains(rate))
}
