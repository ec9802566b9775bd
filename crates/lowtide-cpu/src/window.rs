//! Index arithmetic for the sliding windows of convolution and pooling.
//!
//! A *tap* is one position within a window. Along an axis, tap `t` of window `p` reads the input at
//! `p * stride + t * dilation - padding[0]`.

use std::ops::Range;

use lowtide_ir::WindowAxis;

/// The input index of the first tap of window number `position`, which may lie in the padding.
#[inline(always)]
pub fn first_tap(axis: &WindowAxis, position: usize) -> isize {
    (position * axis.stride) as isize - axis.padding[0] as isize
}

/// Counts the multiples of `step`, starting with 0, that are less than `distance`.
#[inline(always)]
pub fn steps_within(distance: isize, step: usize) -> usize {
    let distance = distance.max(0) as usize;
    // The step is usually 1, and this test avoids a slow division.
    if step == 1 { distance } else { distance.div_ceil(step) }
}

/// The taps of window number `position` that fall inside an input of length `len`.
#[inline]
pub fn taps_inside(axis: &WindowAxis, position: usize, len: usize) -> Range<usize> {
    let first = first_tap(axis, position);
    let taps_before = |index: isize| axis.size.min(steps_within(index - first, axis.dilation));
    taps_before(0)..taps_before(len as isize)
}

/// The windows, out of the first `count`, that lie entirely inside an input of length `len`.
pub fn interior(axis: &WindowAxis, len: usize, count: usize) -> Range<usize> {
    let starts = (len + axis.padding[0] + 1).saturating_sub(axis.reach());
    axis.padding[0].div_ceil(axis.stride)..starts.div_ceil(axis.stride).min(count)
}

/// Converts the number of an output pixel, in row-major order, to its image, row and column.
pub fn position(pixel: usize, [height, width]: [usize; 2]) -> [usize; 3] {
    [pixel / width / height, pixel / width % height, pixel % width]
}

/// Moves `by` columns to the right, or to the start of the next row if that would pass the end of this one.
#[inline(always)]
pub fn advance([image, y, x]: [usize; 3], by: usize, [height, width]: [usize; 2]) -> [usize; 3] {
    match (x + by < width, y + 1 < height) {
        (true, _) => [image, y, x + by],
        (false, true) => [image, y + 1, 0],
        (false, false) => [image + 1, 0, 0],
    }
}
