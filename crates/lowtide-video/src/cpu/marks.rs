//! Finds the parts of an H.265 picture that were never decoded.
//!
//! A slice header does not say where the slice ends, so only decoding can show that a slice is missing, and libavcodec
//! does not check. So before decoding, a pattern of pseudo-random samples (the mark) is written into the top left
//! corner of each coding tree block. Decoding overwrites it, and a mark that remains shows a block that was left out.

use crate::format::Format;

/// The mark is 8 by 4 samples. It fits a block at the picture's edge, which has at least 8 by 8, and it lies beyond the
/// reach of the deblocking of the blocks that follow.
const MARK_WIDTH: usize = 8;
const MARK: [[u8; MARK_WIDTH]; 4] = [
    [201, 38, 150, 229, 77, 19, 183, 112],
    [56, 222, 91, 27, 169, 236, 44, 135],
    [143, 23, 210, 104, 33, 158, 217, 62],
    [30, 176, 49, 194, 231, 84, 21, 205],
];
/// A mark may change by this much, because an earlier picture's sample adaptive offsets (SAO) can still be applied to a
/// block that was not decoded.
const TOLERANCE: u8 = 8;

/// The luma plane of a picture, at its coded size.
pub(super) struct Luma<'a> {
    pub bytes: &'a mut [u8],
    pub stride: usize,
    pub format: &'a Format,
}

impl Luma<'_> {
    /// Writes the mark into every block.
    pub fn mark(&mut self) {
        let (len, shift) = (self.sample_bytes(), self.format.bit_depth - 8);
        for corner in self.corners() {
            for (at, value) in self.samples(corner) {
                self.bytes[at..][..len].copy_from_slice(&(u16::from(value) << shift).to_le_bytes()[..len]);
            }
        }
    }

    /// Whether any block still has its mark.
    pub fn has_mark(&self) -> bool {
        let sample = |at: usize| match self.sample_bytes() {
            1 => self.bytes[at],
            _ => (u16::from_le_bytes([self.bytes[at], self.bytes[at + 1]]) >> (self.format.bit_depth - 8)) as u8,
        };
        self.corners().any(|corner| self.samples(corner).all(|(at, value)| sample(at).abs_diff(value) <= TOLERANCE))
    }

    fn sample_bytes(&self) -> usize {
        usize::from(self.format.bit_depth).div_ceil(8)
    }

    /// Returns the byte offset of each block's top left sample.
    fn corners(&self) -> impl Iterator<Item = usize> + use<> {
        let (Format { coded_width, coded_height, block_side, .. }, stride) = (*self.format, self.stride);
        let len = self.sample_bytes();
        let row = move |y| (0..coded_width).step_by(block_side).map(move |x| y * stride + x * len);
        (0..coded_height).step_by(block_side).flat_map(row)
    }

    /// Returns the byte offset and the value of each sample of the mark at `corner`.
    fn samples(&self, corner: usize) -> impl Iterator<Item = (usize, u8)> + use<> {
        let (stride, len) = (self.stride, self.sample_bytes());
        let place = move |index| corner + index / MARK_WIDTH * stride + index % MARK_WIDTH * len;
        MARK.as_flattened().iter().enumerate().map(move |(index, &value)| (place(index), value))
    }
}
