//! Reads model files so that neither damage nor a later change can alter a result.
//!
//! A weight's packed form is known only once there is an input shape. So loading takes a private copy of the file, and
//! the first plan turns that copy into weights, giving its pages back as it goes. Weights that the file compresses or
//! spells out are decoded into the copy, so that they cost what plain ones do. The file's checksums are verified on the
//! way. It then stays open, which outlasts deleting and replacing it, and anything that is read from it again is
//! checked against the hash of the first read.

mod checks;
mod copy;
mod cursors;
mod decoded;
mod guarded;
mod remembered;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use lowtide_error::Result;
use lowtide_import::{DiskFiles, Files};
use lowtide_ir::{ByteSource, Checksum, Decoder, Storage, fingerprint};
use lowtide_os::{lock, page_size};

use self::decoded::Decoded;
use self::guarded::GuardedFile;
use self::remembered::Remembered;

/// The unit of hashing, of decoding on demand and of giving back.
const BLOCK: usize = 16 << 10;

/// What a path is counted as, whatever its length, so that a model's plan still holds when its files have moved.
const PATH_BYTES: usize = 160;

/// One file of a model, as it was when the model was loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelFile {
    pub path: PathBuf,
    /// A hash of the content alone. It tells one version of a model from another, but is not proof against forgery.
    pub digest: u128,
}

/// The files of one model.
#[derive(Default)]
pub(crate) struct ModelFiles {
    open: Mutex<Vec<OpenFile>>,
    positions: Mutex<HashMap<PathBuf, usize>>,
    real_paths: Mutex<HashMap<PathBuf, PathBuf>>,
    /// All that the parsed program refers to. Holding it here keeps the copy the same while the program is evicted.
    in_use: OnceLock<Vec<Arc<dyn ByteSource>>>,
    remembered: Arc<Remembered>,
    loaded: OnceLock<Arc<[ModelFile]>>,
}

struct OpenFile {
    file: Arc<GuardedFile>,
    decoded: Arc<Decoded>,
    /// Alive while the program refers to bytes as they lie in the file.
    plain: Weak<Plain>,
}

impl OpenFile {
    /// The parts of the file that its copy leaves out, in order.
    fn holes(&self) -> Vec<Range<usize>> {
        let whole = 0..self.file.len().next_multiple_of(BLOCK);
        if self.plain.strong_count() > 0 { self.decoded.inputs() } else { vec![whole] }
    }

    fn bytes(&self) -> usize {
        // The last block is mapped only as far as the file goes.
        self.file.copy_bytes(&self.holes()).min(self.file.len().next_multiple_of(page_size())) + self.decoded.bytes()
    }
}

/// A second parse gets the same answers as the first, whatever has happened on the disk since.
impl Files for ModelFiles {
    fn open(&self, path: &Path) -> Result<Storage> {
        let (mut open, mut positions) = (lock(&self.open), lock(&self.positions));
        if !positions.contains_key(path) {
            let file = Arc::new(GuardedFile::new(DiskFiles.open(path)?, path));
            let decoded = Arc::new(Decoded::new(file.clone(), self.remembered.clone()));
            positions.insert(path.to_owned(), open.len());
            open.push(OpenFile { file, decoded, plain: Weak::new() });
        }
        let OpenFile { file, decoded, plain: known } = &mut open[positions[path]];
        let plain = known.upgrade().unwrap_or_else(|| {
            Arc::new(Plain { file: file.clone(), decoded: decoded.clone(), remembered: self.remembered.clone() })
        });
        *known = Arc::downgrade(&plain);
        Ok(Storage::with_identity(plain, fingerprint(&path)))
    }

    fn real_path(&self, path: &Path) -> std::io::Result<PathBuf> {
        Ok(match lock(&self.real_paths).entry(path.to_owned()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(unknown) => unknown.insert(DiskFiles.real_path(path)?).clone(),
        })
    }
}

impl ModelFiles {
    /// Ends the first parse, whose program is still alive, and gives the path of the model's main file.
    pub fn seal(&self) -> PathBuf {
        let open = lock(&self.open);
        open.iter().for_each(|open| open.file.seal());
        let sources =
            |open: &OpenFile| open.decoded.in_use().into_iter().chain(open.plain.upgrade().map(|plain| plain as _));
        self.in_use.get_or_init(|| open.iter().flat_map(sources).collect());
        open.first().map(|open| open.file.path().to_owned()).unwrap_or_default()
    }

    /// The size of a copy of all that the program still refers to.
    pub fn bytes(&self) -> usize {
        lock(&self.open).iter().map(OpenFile::bytes).sum()
    }

    /// An upper estimate of what guarding the files keeps on the heap between calls. Taking the copy never raises it.
    /// It grows only by what traces read, which is 256 KiB at most.
    pub fn heap_bytes(&self) -> usize {
        let open = lock(&self.open);
        let files: usize = open.iter().map(|open| open.file.heap_bytes() + open.decoded.heap_bytes()).sum();
        files + lock(&self.real_paths).len() * (128 + 2 * PATH_BYTES) + self.remembered.heap_bytes()
    }

    /// Whether any weights are compressed or spelled out, and so must be decoded from their start to be read again.
    pub fn has_decoded_weights(&self) -> bool {
        lock(&self.open).iter().any(|open| open.decoded.bytes() > 0)
    }

    /// What is left of the copy.
    pub fn held_bytes(&self) -> usize {
        lock(&self.open).iter().map(|open| open.file.held_bytes() + open.decoded.held_bytes()).sum()
    }

    /// Gives back at least `bytes` of the copy, if it has that many. They are read from the files when they are needed.
    /// Decoded bytes go last, because they are the slowest to make again.
    pub fn shed(&self, bytes: usize) {
        let open = lock(&self.open);
        let left = open.iter().rev().fold(bytes, |left, open| left.saturating_sub(open.file.shed(left)));
        open.iter().rev().fold(left, |left, open| left.saturating_sub(open.decoded.shed(left)));
    }

    /// Copies the files. The first time, it verifies their checksums.
    pub fn take_copy(&self, threads: usize) -> Result<()> {
        let open = lock(&self.open);
        let taken = open.iter().try_for_each(|open| {
            // Decoding comes first, because it hashes the blocks that it reads, which then need no second read.
            open.decoded.take_copy()?;
            open.file.take_copy(&open.holes(), threads)
        });
        if taken.is_ok() {
            let identify = |OpenFile { file, .. }: &_| ModelFile { path: file.path().into(), digest: file.digest() };
            self.loaded.get_or_init(|| open.iter().map(identify).collect());
        }
        drop(open);
        self.drop_buffers();
        taken
    }

    /// Every file, in the order that the importer opened them, once a copy has been taken.
    pub fn loaded(&self) -> Arc<[ModelFile]> {
        self.loaded.get().cloned().unwrap_or_default()
    }

    /// Runs `trace`, and remembers what it reads.
    pub fn remembering<T>(&self, trace: impl FnOnce() -> T) -> T {
        let result = self.remembered.during(trace);
        self.drop_buffers();
        result
    }

    /// Gives back the copy, and the buffers of any reads that went past it.
    pub fn drop_copy(&self) {
        for open in lock(&self.open).iter() {
            open.file.drop_copy();
            open.decoded.drop_copy();
        }
        self.drop_buffers();
    }

    pub fn drop_buffers(&self) {
        for open in lock(&self.open).iter() {
            open.file.drop_buffer();
            open.decoded.drop_cursors();
        }
    }
}

/// A file as an importer sees it.
struct Plain {
    file: Arc<GuardedFile>,
    decoded: Arc<Decoded>,
    remembered: Arc<Remembered>,
}

impl ByteSource for Plain {
    fn size(&self) -> u64 {
        self.file.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.remembered.read(self, offset, buffer, |buffer| self.file.read_at(offset, buffer))
    }

    fn lend(&self, range: Range<u64>, borrower: &mut dyn FnMut(&[u8])) {
        self.file.lend(range, borrower);
    }

    fn release(&self, range: Range<u64>) {
        self.file.release(range);
    }

    fn expect(&self, range: Range<u64>, checksum: Checksum, name: String) -> Result<()> {
        self.file.expect(range, checksum, name)
    }

    fn decode_later(&self, range: Range<u64>, size: u64, decoder: &dyn Decoder) -> Option<Arc<dyn ByteSource>> {
        Some(self.decoded.add(range, size as usize, decoder.fork()))
    }
}
