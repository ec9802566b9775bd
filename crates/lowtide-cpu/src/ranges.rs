//! x

use std::ops::Range;

/// Part `index` of `0..len` cut into `parts` that differ by one at most.
pub fn part(len: usize, parts: usize, index: usize) -> Range<usize> {
    let (least, extra) = (len / parts, len % parts);
    let start = index * least + index.min(extra);
    start..start + least + usize::from(index < extra)
}

/// `0..len` in pieces of `size`, the last of which may be shorter.
pub fn pieces(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let piece = move |start: usize| (start < len).then(|| start..len.min(start + size));
    std::iter::successors(piece(0), move |last| piece(last.end))
}

/// The largest size, up to `limit`, that cuts `len` into pieces that are all about as long.
pub fn even_size(len: usize, limit: usize) -> usize {
    len.div_ceil(len.div_ceil(limit.max(1)))
}
