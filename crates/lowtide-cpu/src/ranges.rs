//! Cuts a range of indices into blocks, for loop tiling and for dividing work among threads.

use std::ops::Range;

/// Cuts `0..len` into `parts` ranges whose lengths differ by at most one, and returns the one numbered `index`.
pub fn part(len: usize, parts: usize, index: usize) -> Range<usize> {
    let (least, extra) = (len / parts, len % parts);
    let start = index * least + index.min(extra);
    start..start + least + usize::from(index < extra)
}

/// Cuts `0..len` into ranges of `size` indices. The last may be shorter.
pub fn pieces(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let piece = move |start: usize| (start < len).then(|| start..len.min(start + size));
    std::iter::successors(piece(0), move |last| piece(last.end))
}

/// A block size of at most `limit` that cuts `len` into the fewest blocks, and makes them about equally long.
pub fn even_size(len: usize, limit: usize) -> usize {
    len.div_ceil(len.div_ceil(limit.max(1)))
}
