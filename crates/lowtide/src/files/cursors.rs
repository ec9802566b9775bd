//! Random access to streams that can only be decoded from front to back.
//!
//! A block is decoded by a fork of the nearest decoder that stopped before it. Two small sets of those are kept, so that
//! no order in which weights are packed takes quadratic time. The latest ones serve a reader that takes turns among
//! several places, as a transposed filter's does. Marks at even distances serve one that starts again in the middle.

use std::collections::VecDeque;

use lowtide_error::Result;
use lowtide_ir::{Decoder, Storage};
use lowtide_os::interrupt;

use super::BLOCK;

/// A decoder of deflate takes 43 KiB, so with their blocks all of these take less than 3 MiB.
const LATEST: usize = 32;
const MARKS: usize = 16;

/// Bytes that a file holds in another form.
pub(super) struct Stream {
    pub input: Storage,
    /// A decoder at the start of the stream, from which others are forked.
    pub decoder: Box<dyn Decoder>,
    pub size: usize,
}

#[derive(Default)]
pub(super) struct Cursors {
    /// The most recently used cursors, oldest first, each with the block that it has just decoded.
    latest: VecDeque<(Cursor, Vec<u8>)>,
    marks: VecDeque<Cursor>,
    /// The bytes that all cursors together have decoded.
    pub decoded_bytes: usize,
}

struct Cursor {
    stream: usize,
    next_block: usize,
    /// `None` at the end of the stream.
    decoder: Option<Box<dyn Decoder>>,
}

impl Cursors {
    /// Block `index` of `stream`, which the caller always knows by the same `id`.
    pub fn block(&mut self, id: usize, stream: &Stream, index: usize) -> Result<&[u8]> {
        let held = self.latest.iter().rposition(|(cursor, _)| (cursor.stream, cursor.next_block) == (id, index + 1));
        let found = match held.and_then(|position| self.latest.remove(position)) {
            Some(found) => found,
            None => self.decode(id, stream, index)?,
        };
        if self.latest.len() == LATEST {
            self.latest.pop_front();
        }
        self.latest.push_back(found);
        Ok(&self.latest[self.latest.len() - 1].1)
    }

    fn decode(&mut self, id: usize, stream: &Stream, index: usize) -> Result<(Cursor, Vec<u8>)> {
        let cursors = self.latest.iter().map(|(cursor, _)| cursor).chain(&self.marks);
        let earlier = cursors.filter(|cursor| cursor.stream == id && cursor.next_block <= index);
        let nearest = earlier.filter_map(|cursor| Some((cursor.next_block, cursor.decoder.as_ref()?)));
        let (first, decoder) = nearest.max_by_key(|(next_block, _)| *next_block).unwrap_or((0, &stream.decoder));
        let (mut decoder, mut bytes, blocks) = (decoder.fork(), Vec::new(), stream.size.div_ceil(BLOCK));
        let spacing = blocks.div_ceil(MARKS).max(LATEST);
        for block in first..=index {
            interrupt::check()?;
            let is_marked = self.marks.iter().any(|mark| (mark.stream, mark.next_block) == (id, block));
            if block > 0 && block % spacing == 0 && !is_marked {
                if self.marks.len() == MARKS {
                    self.marks.pop_front();
                }
                self.marks.push_back(Cursor { stream: id, next_block: block, decoder: Some(decoder.fork()) });
            }
            bytes.resize(BLOCK.min(stream.size - block * BLOCK), 0);
            self.decoded_bytes += bytes.len();
            decoder.decode(&stream.input, &mut bytes)?;
        }
        Ok((Cursor { stream: id, next_block: index + 1, decoder: (index + 1 < blocks).then_some(decoder) }, bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BLOCKS: usize = 1000;

    /// Starts each block with its index.
    #[derive(Clone)]
    struct Counting(usize);

    impl Decoder for Counting {
        fn decode(&mut self, _: &Storage, output: &mut [u8]) -> Result<()> {
            output[..8].copy_from_slice(&self.0.to_le_bytes());
            self.0 += 1;
            Ok(())
        }

        fn fork(&self) -> Box<dyn Decoder> {
            Box::new(self.clone())
        }
    }

    /// How many blocks are decoded to read these.
    fn cost(order: impl Iterator<Item = usize>) -> usize {
        let stream = Stream { input: Vec::new().into(), decoder: Box::new(Counting(0)), size: BLOCKS * BLOCK };
        let mut cursors = Cursors::default();
        order.for_each(|index| assert_eq!(cursors.block(0, &stream, index).unwrap()[..8], index.to_le_bytes()));
        cursors.decoded_bytes / BLOCK
    }

    #[test]
    fn the_orders_of_packing_take_linear_time() {
        assert_eq!(cost((0..BLOCKS).flat_map(|block| [block; 3])), BLOCKS);
        let taps_in_turn = (0..40).flat_map(|block| (0..25).map(move |tap| 40 * tap + block));
        assert!(cost(taps_in_turn) <= 2 * BLOCKS);
        let each_tenth_four_times = (0..40).flat_map(|pass| pass / 4 * 100..(pass / 4 + 1) * 100);
        assert!(cost(each_tenth_four_times) <= 6 * BLOCKS);
    }
}
