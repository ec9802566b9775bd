//! Reads model files so that changing them later cannot change a result.
//!
//! A weight's packed form is known only once there is an input shape. So loading takes a private copy of the file, and
//! the first plan turns that copy into weights, giving its pages back as it goes. The file stays open, which outlasts
//! deleting and replacing it. Anything that is read from it again is checked against the hash of the first read.

mod copy;

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use lowtide_import::{DiskFiles, Files};
use lowtide_ir::{ByteSource, Error, Result, Storage, error};
use lowtide_memory::{Bytes, Mapping, Thread};
use xxhash_rust::xxh3::xxh3_64;

use self::copy::FileCopy;
use crate::lock;

/// The unit of hashing and of giving back.
const BLOCK: usize = 16 << 10;

/// The blocks that are read at once, and hashed while they are still in the cache.
const PIECE: usize = 16;

/// The blocks that a thread takes at a time: whole huge pages, mostly, which it has the kernel clear.
const SHARE: usize = 256;

/// More threads than these would only wait for memory.
const MAX_READERS: usize = 4;

/// Tracing reads shapes and factors, which every new plan needs again. So many bytes of them are remembered.
const REMEMBERED_BYTES: usize = 256 << 10;

/// The files of one model.
#[derive(Default)]
pub(crate) struct ModelFiles(Mutex<Vec<Arc<GuardedFile>>>);

impl Files for ModelFiles {
    fn open(&self, path: &Path) -> Result<Storage> {
        let file = DiskFiles.open(path)?;
        let (size, path) = (file.size() as usize, path.to_owned());
        let guarded = Arc::new(GuardedFile { file, path, size, state: Mutex::default() });
        lock(&self.0).push(guarded.clone());
        Ok(Storage::new(guarded))
    }
}

impl ModelFiles {
    fn in_use(&self) -> Vec<Arc<GuardedFile>> {
        let mut files = lock(&self.0);
        files.retain(|file| Arc::strong_count(file) > 1);
        files.clone()
    }

    /// The size of a copy of all the files that the program still refers to.
    pub fn bytes(&self) -> usize {
        self.in_use().iter().map(|file| file.size.next_multiple_of(BLOCK)).sum()
    }

    pub fn take_copy(&self, threads: usize) -> Result<()> {
        self.in_use().iter().try_for_each(|file| file.take_copy(threads))
    }

    /// Runs `trace`, and remembers what it reads.
    pub fn remembering<T>(&self, trace: impl FnOnce() -> T) -> T {
        let set = |remembering| self.in_use().iter().for_each(|file| lock(&file.state).remembering = remembering);
        set(true);
        let result = trace();
        set(false);
        result
    }

    pub fn drop_copy(&self) {
        self.in_use().iter().for_each(|file| lock(&file.state).copy = FileCopy::default());
    }
}

struct GuardedFile {
    file: Storage,
    path: PathBuf,
    size: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// For each block, its hash at the first read, or 0 before that.
    hashes: Vec<u64>,
    copy: FileCopy,
    /// The latest block that came from the file, and its index.
    latest: Option<(usize, Vec<u8>)>,
    remembering: bool,
    /// By offset and length.
    remembered: HashMap<(usize, usize), Box<[u8]>>,
    remembered_bytes: usize,
}

impl GuardedFile {
    fn take_copy(&self, threads: usize) -> Result<()> {
        let mut copy = Mapping::with_huge_pages(self.size).map_err(|cause| {
            error!(MemoryLimit, "cannot map {} to load {}: {cause}", Bytes(self.size), self.path.display())
        })?;
        let (mut state, blocks) = (lock(&self.state), self.size.div_ceil(BLOCK));
        state.hashes.resize(blocks, 0);
        let shares = Mutex::new(copy.chunks_mut(SHARE * BLOCK).zip(state.hashes.chunks_mut(SHARE)).enumerate());
        let (next, outcome) = (|| lock(&shares).next(), Mutex::new(Ok(())));
        let read = || {
            while let Some((share, (bytes, hashes))) = next() {
                let mut pieces = bytes.chunks_mut(PIECE * BLOCK).zip(hashes.chunks_mut(PIECE)).enumerate();
                let read = pieces.try_for_each(|(piece, (bytes, hashes))| {
                    self.read_blocks(share * SHARE + piece * PIECE, bytes, hashes)
                });
                if read.is_err() {
                    *lock(&outcome) = read;
                    return;
                }
            }
        };
        match threads.min(MAX_READERS).min(blocks / SHARE / 2) {
            0 | 1 => read(),
            readers => Thread::run_on(readers, c"lowtide-read", &read),
        }
        lock(&outcome).clone()?;
        state.copy = FileCopy::new(copy);
        Ok(())
    }

    /// Fills `bytes`, which are whole blocks or end with the file, and have these `hashes`.
    fn read_blocks(&self, first: usize, bytes: &mut [u8], hashes: &mut [u64]) -> Result<()> {
        let was_read = hashes[0] != 0;
        self.file
            .read_at((first * BLOCK) as u64, bytes)
            .map_err(|error| if was_read { self.changed() } else { error })?;
        for (known, block) in hashes.iter_mut().zip(bytes.chunks(BLOCK)) {
            let hash = xxh3_64(block) | 1;
            if *known != 0 && *known != hash {
                return Err(self.changed());
            }
            *known = hash;
        }
        Ok(())
    }

    fn changed(&self) -> Error {
        let path = self.path.display();
        error!(Model, "{path} was overwritten after it was loaded, and this call needs more of it. Load it again")
    }

    fn fill(&self, buffer: &mut [u8], offset: usize, state: &mut State) -> Result<()> {
        let mut filled = 0;
        while filled < buffer.len() {
            let at = offset + filled;
            let source = &self.block(at / BLOCK, state)?[at % BLOCK..];
            let len = source.len().min(buffer.len() - filled);
            buffer[filled..][..len].copy_from_slice(&source[..len]);
            filled += len;
        }
        Ok(())
    }

    fn block<'s>(&self, index: usize, state: &'s mut State) -> Result<&'s [u8]> {
        if let Some(block) = state.copy.block(index) {
            return Ok(block);
        }
        let (held, mut bytes) = state.latest.take().unwrap_or((usize::MAX, Vec::new()));
        if held != index {
            bytes.resize(BLOCK.min(self.size - index * BLOCK), 0);
            state.hashes.resize(state.hashes.len().max(index + 1), 0);
            self.read_blocks(index, &mut bytes, &mut state.hashes[index..])?;
        }
        Ok(&state.latest.insert((index, bytes)).1)
    }
}

impl ByteSource for GuardedFile {
    fn size(&self) -> u64 {
        self.size as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let (mut state, key) = (lock(&self.state), (offset as usize, buffer.len()));
        if let Some(bytes) = state.remembering.then(|| state.remembered.get(&key)).flatten() {
            buffer.copy_from_slice(bytes);
            return Ok(());
        }
        self.fill(buffer, key.0, &mut state)?;
        // An entry costs about this much beside its bytes.
        let total = state.remembered_bytes + buffer.len() + 64;
        if state.remembering && total <= REMEMBERED_BYTES {
            state.remembered.insert(key, (*buffer).into());
            state.remembered_bytes = total;
        }
        Ok(())
    }

    fn lend(&self, range: Range<u64>, borrower: &mut dyn FnMut(&[u8])) {
        lock(&self.state).copy.span(range.start as usize..range.end as usize).map(borrower);
    }

    fn release(&self, range: Range<u64>) {
        lock(&self.state).copy.release(range.start as usize..range.end as usize);
    }
}
