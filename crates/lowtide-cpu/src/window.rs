//! Where a sliding window is, and what it covers.

use std::ops::Range;

use lowtide_ir::WindowAxis;

/// The input index of the first tap of window number `position`, which may lie in the padding.
#[inline(always)]
pub fn first_tap(axis: &WindowAxis, position: usize) -> isize {
    (position * axis.stride) as isize - axis.padding[0] as isize
}

/// How many of 0, `step`, twice `step` and so on are below `distance`.
#[inline(always)]
pub fn steps_within(distance: isize, step: usize) -> usize {
    let distance = distance.max(0) as usize;
    // The usual step is spared a division.
    if step == 1 { distance } else { distance.div_ceil(step) }
}

/// The taps of window number `position` that read one of the first `len` elements.
#[inline]
pub fn taps_inside(axis: &WindowAxis, position: usize, len: usize) -> Range<usize> {
    let first = first_tap(axis, position);
    let taps_before = |index: isize| axis.size.min(steps_within(index - first, axis.dilation));
    taps_before(0)..taps_before(len as isize)
}

/// Of `count` windows, those that miss the padding on both sides of `len` elements.
pub fn interior(axis: &WindowAxis, len: usize, count: usize) -> Range<usize> {
    let starts = (len + axis.padding[0] + 1).saturating_sub(axis.reach());
    axis.padding[0].div_ceil(axis.stride)..starts.div_ceil(axis.stride).min(count)
}

/// The image, row and column of an output pixel, from its number.
pub fn position(pixel: usize, [height, width]: [usize; 2]) -> [usize; 3] {
    [pixel / width / height, pixel / width % height, pixel % width]
}

/// Moves `by` columns on, or to the start of the next row if that passes the end of this one.
#[inline(always)]
pub fn advance([image, y, x]: [usize; 3], by: usize, [height, width]: [usize; 2]) -> [usize; 3] {
    match (x + by < width, y + 1 < height) {
        (true, _) => [image, y, x + by],
        (false, true) => [image, y + 1, 0],
        (false, false) => [image + 1, 0, 0],
    }
}
