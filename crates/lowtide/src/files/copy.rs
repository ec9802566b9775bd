//! A file's copy in memory, whose blocks go back to the system one by one as their weights are packed.

use std::ops::Range;
use std::path::Path;

use lowtide_error::{Result, error};
use lowtide_memory::Bytes;
use lowtide_os::{HUGE_PAGE, Mapping};

use super::BLOCK;

/// A huge page is broken up into small ones once no more than this much of it is still needed.
const REMNANT_BYTES: usize = HUGE_PAGE / 4;

/// Maps memory for a copy of the file at `path`. Huge pages are faster to fill, but cost no more than small ones only
/// if the copy `is_dense`, with no large holes.
pub(super) fn map(len: usize, is_dense: bool, path: &Path) -> Result<Mapping> {
    let mapping =
        if is_dense { Mapping::with_huge_pages(len) } else { Mapping::new(len).inspect(Mapping::forbid_huge_pages) };
    mapping.map_err(|cause| error!(MemoryLimit, "cannot map {} to load {}: {cause}", Bytes(len), path.display()))
}

#[derive(Default)]
pub(super) struct FileCopy {
    bytes: Mapping,
    /// For each block, whether it is still here.
    held: Vec<bool>,
    held_count: usize,
    /// For each huge page that the mapping touches, whether it has been given up.
    is_broken_up: Vec<bool>,
}

impl FileCopy {
    pub fn new(bytes: Mapping) -> Self {
        bytes.forbid_huge_pages();
        let (blocks, pages) = (bytes.len().div_ceil(BLOCK), bytes.len() / HUGE_PAGE + 2);
        Self { bytes, held: vec![true; blocks], held_count: blocks, is_broken_up: vec![false; pages] }
    }

    pub fn block(&self, index: usize) -> Option<&[u8]> {
        self.held.get(index)?.then(|| &self.bytes[index * BLOCK..self.bytes.len().min((index + 1) * BLOCK)])
    }

    pub fn span(&self, range: Range<usize>) -> Option<&[u8]> {
        let blocks = self.held.get(range.start / BLOCK..range.end.div_ceil(BLOCK))?;
        blocks.iter().all(|&is_held| is_held).then(|| &self.bytes[range])
    }

    pub fn held_bytes(&self) -> usize {
        self.held_count * BLOCK
    }

    /// Gives back its last blocks, until `bytes` or all have gone, and tells how many bytes did.
    pub fn shed(&mut self, bytes: usize) -> usize {
        let (before, mut end) = (self.held_count, self.held.len());
        let goal = before.saturating_sub(bytes.div_ceil(BLOCK));
        while self.held_count > goal {
            end = self.held[..end].iter().rposition(|&is_held| is_held).map_or(0, |last| last + 1);
            self.release(end.saturating_sub(self.held_count - goal) * BLOCK..end * BLOCK);
        }
        (before - self.held_count) * BLOCK
    }

    /// Gives back the blocks that lie wholly in `range`.
    pub fn release(&mut self, range: Range<usize>) {
        let blocks = range.start.div_ceil(BLOCK)..(range.end / BLOCK).min(self.held.len());
        // A weight that is streamed releases a growing range, of which only the end is new.
        let Some(first) = blocks.clone().rev().take_while(|&block| self.held[block]).last() else { return };
        self.held[first..blocks.end].fill(false);
        self.held_count -= blocks.end - first;
        self.bytes.discard(first * BLOCK..blocks.end * BLOCK);
        let skew = self.bytes.as_ptr().addr() % HUGE_PAGE;
        for page in (first * BLOCK + skew) / HUGE_PAGE..(blocks.end * BLOCK + skew).div_ceil(HUGE_PAGE) {
            let [start, end] = [page, page + 1].map(|page| (page * HUGE_PAGE).saturating_sub(skew));
            if !self.is_broken_up[page] {
                self.is_broken_up[page] = self.break_up(start..end.min(self.bytes.len()));
            }
        }
    }

    /// The kernel keeps all of a huge page while any of it is mapped, though it counts only that part as resident. So
    /// the last few blocks move to small pages, and the weights can have the huge one.
    fn break_up(&mut self, page: Range<usize>) -> bool {
        let blocks = (page.start / BLOCK..page.end.div_ceil(BLOCK)).filter(|&block| self.held[block]);
        if blocks.clone().count() * BLOCK > REMNANT_BYTES {
            return false;
        }
        let parts = blocks.map(|block| page.start.max(block * BLOCK)..page.end.min((block + 1) * BLOCK));
        let remnants: Vec<_> = parts.map(|part| (self.bytes[part.clone()].to_vec(), part)).collect();
        self.bytes.discard(page);
        remnants.into_iter().for_each(|(bytes, part)| self.bytes[part].copy_from_slice(&bytes));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_held_survives_the_release_of_the_rest() {
        let mut bytes = Mapping::with_huge_pages(5 * HUGE_PAGE + 5000).unwrap();
        let value = |block: usize| (block % 250 + 1) as u8;
        bytes.chunks_mut(BLOCK).enumerate().for_each(|(index, block)| block.fill(value(index)));
        let (blocks, mut copy) = (bytes.len().div_ceil(BLOCK), FileCopy::new(bytes));
        (0..blocks - 1).step_by(10).for_each(|block| copy.release(block * BLOCK + 1..(block + 10) * BLOCK));
        assert!(copy.is_broken_up.iter().filter(|&&is| is).count() >= 4);
        for index in 0..blocks {
            let is_right = copy.block(index).map(|block| block.iter().all(|&byte| byte == value(index)));
            assert_eq!(is_right, (index % 10 == 0).then_some(true), "block {index}");
        }
    }
}
