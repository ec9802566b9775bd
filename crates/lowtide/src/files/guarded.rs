//! One file of a model, guarded against changes.
//!
//! The file is read in blocks, and each block is hashed the first time that it is read. Any later read of that block
//! gives the same bytes or fails, so a file that is overwritten in place can never change a result.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use lowtide_error::{Error, Result, error};
use lowtide_ir::{ByteSource, Checksum, Storage};
use lowtide_os::{HUGE_PAGE, Thread, interrupt, lock};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::checks::{self, Checks, Part};
use super::copy::{self, FileCopy};
use super::{BLOCK, PATH_BYTES};

/// The blocks that are read at once, and hashed while they are still in the cache.
const PIECE: usize = 16;

/// The blocks that one reading thread takes at a time. They are mostly whole huge pages, so that the threads also share
/// the kernel's work of clearing those.
const SHARE: usize = 256;

/// Only the calling thread can see an interrupt, so it checks after this many shares. That is about 50 ms of reading.
const ROUND: usize = 32;

/// More threads than these would only wait for memory.
const MAX_READERS: usize = 4;

/// A tensor up to this size has its checksum verified as soon as any part of it is read. `plan` reads only such small
/// tensors, which hold shapes, so damage cannot change its answer, and it still need not read the weights.
const VERIFIED_EARLY_BYTES: usize = 4 << 20;

pub(super) struct GuardedFile {
    file: Storage,
    path: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each block's hash from when it was first read, or 0 if it has not been read yet.
    hashes: Vec<u64>,
    copy: FileCopy,
    /// The latest block that came from the file, and its index.
    latest: Option<(usize, Vec<u8>)>,
    checks: Checks,
    /// The file has been parsed once, so its checksums are all known.
    is_sealed: bool,
}

/// The part of the copy that one reading thread fills at a time.
struct Share<'a> {
    first_block: usize,
    bytes: &'a mut [u8],
    hashes: &'a mut [u64],
    parts: &'a mut [Part],
}

impl GuardedFile {
    pub fn new(file: Storage, path: &Path) -> Self {
        Self { file, path: path.to_owned(), state: Mutex::default() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `error`, with this file's path in it.
    pub fn named_in(&self, error: Error) -> Error {
        let path = self.path.display().to_string();
        if error.message().contains(&path) { error } else { error.at(path) }
    }

    pub fn len(&self) -> usize {
        self.file.size() as usize
    }

    /// An upper estimate of its heap: its structures, four copies of its path, and a hash and a flag for each block.
    pub fn heap_bytes(&self) -> usize {
        896 + 4 * PATH_BYTES + 9 * self.len().div_ceil(BLOCK)
    }

    /// The size of a copy without these `holes`.
    pub fn copy_bytes(&self, holes: &[Range<usize>]) -> usize {
        (self.len().div_ceil(BLOCK) - holes.iter().map(|hole| blocks_inside(hole).len()).sum::<usize>()) * BLOCK
    }

    /// A hash of the whole file, once a copy has been taken.
    pub fn digest(&self) -> u128 {
        let mut hasher = Xxh3Default::new();
        lock(&self.state).hashes.iter().for_each(|hash| hasher.update(&hash.to_le_bytes()));
        hasher.digest128()
    }

    /// Hashes the whole file, verifies its checksums and copies it into memory. The copy leaves out `holes`, which are
    /// in ascending order.
    pub fn take_copy(&self, holes: &[Range<usize>], threads: usize) -> Result<()> {
        // A huge page is resident as a whole, with any hole in it.
        let is_dense = self.len().saturating_sub(self.copy_bytes(holes)) <= HUGE_PAGE;
        let mut bytes = copy::map(self.len(), is_dense, &self.path)?;
        let (state, blocks) = (&mut *lock(&self.state), self.len().div_ceil(BLOCK));
        state.hashes.resize(blocks, 0);
        state.hashes.shrink_to_fit();
        let mut parts = state.checks.parts(SHARE * BLOCK);
        let mut later_parts = &mut parts[..];
        let shares = bytes.chunks_mut(SHARE * BLOCK).zip(state.hashes.chunks_mut(SHARE)).enumerate();
        let mut shares = shares.map(|(index, (bytes, hashes))| {
            let count = later_parts.partition_point(|part| part.range.start / (SHARE * BLOCK) == index);
            let parts = later_parts.split_off_mut(..count).unwrap_or_default();
            Share { first_block: index * SHARE, bytes, hashes, parts }
        });
        while shares.len() > 0 {
            interrupt::check()?;
            self.read_shares(shares.by_ref().take(ROUND), holes, threads)?;
        }
        state.checks.settle(&parts, &self.path)?;
        state.copy = FileCopy::new(bytes);
        holes.iter().for_each(|hole| state.copy.release(hole.clone()));
        // The CRCs were verified during the copy. This verifies the checksums that must be computed in one pass.
        self.verify(0..self.len(), usize::MAX, state)?;
        state.checks = Checks::default();
        Ok(())
    }

    pub fn seal(&self) {
        lock(&self.state).is_sealed = true;
    }

    pub fn held_bytes(&self) -> usize {
        lock(&self.state).copy.held_bytes()
    }

    pub fn shed(&self, bytes: usize) -> usize {
        lock(&self.state).copy.shed(bytes)
    }

    pub fn drop_copy(&self) {
        lock(&self.state).copy = FileCopy::default();
    }

    pub fn drop_buffer(&self) {
        lock(&self.state).latest = None;
    }

    /// Reads and hashes one share. It must not allocate, since a thread that did would leave a malloc arena behind.
    fn read_shares<'a>(
        &self,
        shares: impl ExactSizeIterator<Item = Share<'a>> + Send,
        holes: &[Range<usize>],
        threads: usize,
    ) -> Result<()> {
        let readers = threads.min(MAX_READERS).min(shares.len() / 2);
        let (shares, outcome) = (Mutex::new(shares), Mutex::new(Ok(())));
        let read = || {
            let mut mine = std::iter::from_fn(|| lock(&shares).next());
            if let Err(error) = mine.try_for_each(|share| self.read_share(share, holes)) {
                *lock(&outcome) = Err(error);
            }
        };
        if readers > 1 {
            Thread::run_on(readers, c"lowtide-read", &read)
        } else {
            read()
        }
        lock(&outcome).clone()
    }

    /// It allocates nothing, since a thread that did would leave a malloc arena behind.
    fn read_share(&self, Share { first_block, bytes, hashes, parts }: Share, holes: &[Range<usize>]) -> Result<()> {
        let is_left_out = |block: usize| {
            let hole = holes.get(holes.partition_point(|hole| hole.end / BLOCK <= block));
            hole.is_some_and(|hole| blocks_inside(hole).contains(&block))
        };
        let (mut passing, mut done) = ([0; BLOCK], 0);
        while done < hashes.len() {
            let block = first_block + done;
            let kept = (block..first_block + hashes.len()).take(PIECE).take_while(|&block| !is_left_out(block)).count();
            let (first, end) = (done, done + kept.max(1));
            let span = first * BLOCK..bytes.len().min(end * BLOCK);
            done = end;
            if kept == 0 && hashes[first] != 0 && parts.is_empty() {
                continue;
            }
            let piece = if kept == 0 { &mut passing[..span.len()] } else { &mut bytes[span] };
            self.read_blocks(block, piece, &mut hashes[first..end])?;
            checks::sum(parts, block * BLOCK, piece);
        }
        Ok(())
    }

    /// Reads whole blocks into `bytes`, from block `first` on, and records or compares their `hashes`.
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

    /// Verifies the checksums that cover any of `range`, unless they cover more than `max_bytes`. A check that fails
    /// stays on the list, so it fails the next read too.
    fn verify(&self, range: Range<usize>, max_bytes: usize, state: &mut State) -> Result<()> {
        let due = state.checks.overlapping(range).filter(|check| check.range.len() <= max_bytes);
        for start in due.map(|check| check.range.start).collect::<Vec<_>>() {
            let Some(check) = state.checks.take(start) else { continue };
            let verified = check.verify(&self.path, |sum| self.for_each_block(check.range.clone(), state, sum));
            verified.inspect_err(|_| state.checks.put_back(check))?;
        }
        Ok(())
    }

    /// Calls `visit` with each block's part of `range`, in order.
    fn for_each_block(&self, mut range: Range<usize>, state: &mut State, mut visit: impl FnMut(&[u8])) -> Result<()> {
        while !range.is_empty() {
            if range.len() > BLOCK {
                interrupt::check()?;
            }
            let bytes = &self.block(range.start / BLOCK, state)?[range.start % BLOCK..];
            let bytes = &bytes[..bytes.len().min(range.len())];
            visit(bytes);
            range.start += bytes.len();
        }
        Ok(())
    }

    fn block<'s>(&self, index: usize, state: &'s mut State) -> Result<&'s [u8]> {
        if let Some(block) = state.copy.block(index) {
            return Ok(block);
        }
        let (held, mut bytes) = state.latest.take().unwrap_or((usize::MAX, Vec::new()));
        if held != index {
            bytes.resize(BLOCK.min(self.len() - index * BLOCK), 0);
            state.hashes.resize(state.hashes.len().max(index + 1), 0);
            self.read_blocks(index, &mut bytes, &mut state.hashes[index..])?;
        }
        Ok(&state.latest.insert((index, bytes)).1)
    }
}

fn blocks_inside(range: &Range<usize>) -> Range<usize> {
    range.start.div_ceil(BLOCK)..range.end / BLOCK
}

impl ByteSource for GuardedFile {
    fn size(&self) -> u64 {
        self.file.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let (state, range) = (&mut *lock(&self.state), offset as usize..offset as usize + buffer.len());
        self.verify(range.clone(), VERIFIED_EARLY_BYTES, state)?;
        let mut filled = 0;
        self.for_each_block(range, state, |bytes| {
            buffer[filled..][..bytes.len()].copy_from_slice(bytes);
            filled += bytes.len();
        })
    }

    fn lend(&self, range: Range<u64>, borrower: &mut dyn FnMut(&[u8])) {
        lock(&self.state).copy.span(range.start as usize..range.end as usize).map(borrower);
    }

    fn release(&self, range: Range<u64>) {
        lock(&self.state).copy.release(range.start as usize..range.end as usize);
    }

    fn expect(&self, range: Range<u64>, checksum: Checksum, name: String) -> Result<()> {
        let mut state = lock(&self.state);
        if state.is_sealed {
            return Ok(());
        }
        state.checks.add(range.start as usize..range.end as usize, checksum, name, &self.path)
    }
}
