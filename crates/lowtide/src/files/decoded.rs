//! The weights that a file compresses or spells out, which read like those of a plain file.
//!
//! Loading decodes them one after another into a copy, whose pages go back as they are packed. What is read without
//! that copy is decoded again, a block at a time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use lowtide_error::{Result, ensure};
use lowtide_ir::{ByteSource, Decoder, Storage};
use lowtide_os::{interrupt, lock};

use super::BLOCK;
use super::copy::{self, FileCopy};
use super::cursors::{Cursors, Stream};
use super::guarded::GuardedFile;
use super::remembered::Remembered;

/// Each stream starts on a cache line of the copy, as in PyTorch's archives.
const ALIGNMENT: usize = 64;

/// What a stream takes on the heap, with a decoder that has not started.
const STREAM_BYTES: usize = 528;

/// A file chooses where parsing and tracing read, and so could have a stream decoded once for each of its numbers.
/// They may decode this much, and [`FREE_PASSES`] times all the streams.
const FREELY_DECODED_BYTES: usize = 64 << 20;
const FREE_PASSES: usize = 4;

pub(super) struct Decoded {
    file: Arc<GuardedFile>,
    remembered: Arc<Remembered>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    entries: Vec<Entry>,
    /// The entries by their input's range and their size, so that a second parse finds the streams of the first.
    ids: BTreeMap<(usize, usize, usize), usize>,
    /// Of all the streams.
    size: usize,
    copy: FileCopy,
    cursors: Cursors,
    was_loaded: bool,
}

struct Entry {
    stream: Stream,
    /// Where its input lies in the file.
    input: Range<usize>,
    /// Where it lies in the copy, if the program refers to it.
    start: Option<usize>,
    /// Alive while the program refers to the stream.
    source: Weak<Source>,
}

impl Entry {
    fn is_in_use(&self) -> bool {
        self.source.strong_count() > 0
    }
}

impl State {
    fn copy_bytes(&self) -> usize {
        let in_use = self.entries.iter().filter(|entry| entry.is_in_use());
        in_use.map(|entry| entry.stream.size.next_multiple_of(ALIGNMENT)).sum::<usize>().next_multiple_of(BLOCK)
    }

    fn in_copy(&self, id: usize, range: Range<u64>) -> Option<Range<usize>> {
        self.entries[id].start.map(|start| start + range.start as usize..start + range.end as usize)
    }
}

impl Decoded {
    pub fn new(file: Arc<GuardedFile>, remembered: Arc<Remembered>) -> Self {
        Self { file, remembered, state: Mutex::default() }
    }

    /// The `size` bytes that `decoder` makes of `range` of the file.
    pub fn add(self: &Arc<Self>, range: Range<u64>, size: usize, decoder: Box<dyn Decoder>) -> Arc<dyn ByteSource> {
        let (State { entries, ids, size: total, .. }, input) =
            (&mut *lock(&self.state), range.start as usize..range.end as usize);
        let id = *ids.entry((input.start, input.end, size)).or_insert_with(|| {
            let window = Storage::new(self.file.clone()).window(range.start, range.end - range.start);
            let stream = Stream { input: window.expect("a storage lies inside its file"), decoder, size };
            entries.push(Entry { stream, input, start: None, source: Weak::new() });
            *total = total.saturating_add(size);
            entries.len() - 1
        });
        let source =
            entries[id].source.upgrade().unwrap_or_else(|| Arc::new(Source { decoded: self.clone(), id, size }));
        entries[id].source = Arc::downgrade(&source);
        source
    }

    /// The streams that something refers to.
    pub fn in_use(&self) -> Vec<Arc<dyn ByteSource>> {
        lock(&self.state).entries.iter().filter_map(|entry| Some(entry.source.upgrade()? as _)).collect()
    }

    pub fn held_bytes(&self) -> usize {
        lock(&self.state).copy.held_bytes()
    }

    pub fn shed(&self, bytes: usize) -> usize {
        lock(&self.state).copy.shed(bytes)
    }

    /// The size of the copy.
    pub fn bytes(&self) -> usize {
        lock(&self.state).copy_bytes()
    }

    pub fn heap_bytes(&self) -> usize {
        let state = lock(&self.state);
        state.entries.len() * STREAM_BYTES + state.copy_bytes() / BLOCK
    }

    /// The parts of the file that hold streams, in order and apart from each other.
    pub fn inputs(&self) -> Vec<Range<usize>> {
        let mut inputs: Vec<_> = lock(&self.state).entries.iter().map(|entry| entry.input.clone()).collect();
        inputs.sort_unstable_by_key(|input| input.start);
        inputs.dedup_by(|later, earlier| later.start < earlier.end);
        inputs
    }

    pub fn take_copy(&self) -> Result<()> {
        let state = &mut *lock(&self.state);
        let (mut bytes, mut end) = (copy::map(state.copy_bytes(), true, self.file.path())?, 0);
        for entry in state.entries.iter_mut().filter(|entry| entry.is_in_use()) {
            let (Stream { input, decoder, size }, start) = (&entry.stream, end);
            let mut decoder = decoder.fork();
            // In pieces that stay in the cache, for a decoder that goes on to sum them.
            for piece in bytes[start..][..*size].chunks_mut(16 * BLOCK) {
                interrupt::check()?;
                decoder.decode(input, piece).map_err(|error| self.file.named_in(error))?;
            }
            (entry.start, end) = (Some(start), start + size.next_multiple_of(ALIGNMENT));
        }
        state.entries.shrink_to_fit();
        (state.copy, state.was_loaded) = (FileCopy::new(bytes), true);
        Ok(())
    }

    pub fn drop_copy(&self) {
        lock(&self.state).copy = FileCopy::default();
    }

    pub fn drop_cursors(&self) {
        lock(&self.state).cursors = Cursors::default();
    }

    fn read(&self, id: usize, mut offset: usize, mut buffer: &mut [u8]) -> Result<()> {
        let State { entries, size, copy, cursors, was_loaded, .. } = &mut *lock(&self.state);
        let Entry { stream, start, .. } = &entries[id];
        let is_packing = *was_loaded && !self.remembered.is_tracing();
        while !buffer.is_empty() {
            let len = buffer.len().min(BLOCK - offset % BLOCK);
            let bytes = match start.and_then(|start| copy.span(start + offset..start + offset + len)) {
                Some(bytes) => bytes,
                None => {
                    ensure!(
                        is_packing || cursors.decoded_bytes.saturating_sub(FREELY_DECODED_BYTES) / FREE_PASSES <= *size,
                        Unsupported,
                        "the model reads its compressed or listed weights back and forth, past the limit on decoding. \
                         Save it without compression, in a binary format"
                    );
                    let block = cursors.block(id, stream, offset / BLOCK).map_err(|error| self.file.named_in(error))?;
                    &block[offset % BLOCK..][..len]
                }
            };
            buffer[..len].copy_from_slice(bytes);
            (buffer, offset) = (&mut buffer[len..], offset + len);
        }
        Ok(())
    }
}

/// A stream as an importer sees it.
struct Source {
    decoded: Arc<Decoded>,
    id: usize,
    size: usize,
}

impl ByteSource for Source {
    fn size(&self) -> u64 {
        self.size as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let Self { decoded, id, .. } = self;
        decoded.remembered.read(self, offset, buffer, |buffer| decoded.read(*id, offset as usize, buffer))
    }

    fn lend(&self, range: Range<u64>, borrower: &mut dyn FnMut(&[u8])) {
        let state = lock(&self.decoded.state);
        state.in_copy(self.id, range).and_then(|range| state.copy.span(range)).map(borrower);
    }

    fn release(&self, range: Range<u64>) {
        let mut state = lock(&self.decoded.state);
        if let Some(range) = state.in_copy(self.id, range) {
            state.copy.release(range);
        }
    }
}
