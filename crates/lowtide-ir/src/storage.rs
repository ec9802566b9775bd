//! Lazy access to the bytes of a model file.
//!
//! Importers describe where each tensor lies, and nothing is read until a weight is needed. The runtime implements
//! [`ByteSource`] for its files, and importers pass around [`Storage`] windows on them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use lowtide_error::{Result, ensure};

use crate::fingerprint::fingerprint;

/// Random access to bytes that never change. Reading a range again returns the same bytes as before, or fails.
pub trait ByteSource: Send + Sync {
    /// Returns the number of bytes.
    fn size(&self) -> u64;

    /// Fills `buffer` with the bytes from `offset`. [`Storage`] has already checked that the range lies inside the
    /// source.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;

    /// Calls `borrower` with the bytes of `range` if all of them are in memory, and otherwise does nothing. The
    /// borrower must not use this source during the call.
    fn lend(&self, _range: Range<u64>, _borrower: &mut dyn FnMut(&[u8])) {}

    /// Hints that `range` has been copied elsewhere, so the source may free its own copy. The range must remain
    /// readable.
    fn release(&self, _range: Range<u64>) {}

    /// Records that `range` should have this checksum, so that the source can verify it. `name` identifies the range in
    /// an error.
    fn expect(&self, _range: Range<u64>, _checksum: Checksum, _name: String) -> Result<()> {
        Ok(())
    }

    /// Returns a source of the `size` bytes that `decoder` produces from `range`, if this source can defer decoding
    /// until they are read.
    fn decode_later(&self, _range: Range<u64>, _size: u64, _decoder: &dyn Decoder) -> Option<Arc<dyn ByteSource>> {
        None
    }
}

/// A checksum that a model file states for some of its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    /// The CRC-32 of ZIP archives.
    Crc32(u32),
    /// The Castagnoli CRC of TensorFlow's checkpoints.
    Crc32c(u32),
    Sha1([u8; 20]),
}

/// Converts a tensor that a file holds in some other encoding to little-endian elements, sequentially from first to
/// last.
pub trait Decoder: Send + Sync {
    /// Fills `output`, which holds a whole number of elements, with the next bytes. `input` is the same in every call.
    fn decode(&mut self, input: &Storage, output: &mut [u8]) -> Result<()>;

    /// Returns an independent decoder that continues from the same position.
    fn fork(&self) -> Box<dyn Decoder>;
}

impl ByteSource for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.copy_from_slice(&self[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn lend(&self, range: Range<u64>, borrower: &mut dyn FnMut(&[u8])) {
        borrower(&self[range.start as usize..range.end as usize]);
    }
}

/// A bounds-checked window on a [`ByteSource`]. Cloning is cheap.
///
/// A storage has an identity, which is part of the fingerprint by which plans share weights. It stays the same each
/// time that a runtime parses the same model's files.
#[derive(Clone)]
pub struct Storage {
    source: Arc<dyn ByteSource>,
    source_id: u128,
    start: u64,
    size: u64,
}

impl Storage {
    /// Covers the whole of `source`, with a new identity.
    pub fn new(source: Arc<dyn ByteSource>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self::with_identity(source, NEXT_ID.fetch_add(1, Ordering::Relaxed).into())
    }

    /// Covers the whole of `source`, with a given identity. Within one model, sources with the same identity must hold
    /// the same bytes.
    pub fn with_identity(source: Arc<dyn ByteSource>, identity: u128) -> Self {
        Self { size: source.size(), source, source_id: identity, start: 0 }
    }

    /// Returns the number of bytes in the window.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Returns the window of `size` bytes from `offset`, or an error if it reaches outside this one.
    pub fn window(&self, offset: u64, size: u64) -> Result<Self> {
        self.check(offset, size)?;
        Ok(Self { start: self.start + offset, size, ..self.clone() })
    }

    /// Fills `buffer` with the bytes from `offset`, or fails if they reach outside the window.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.check(offset, buffer.len() as u64)?;
        self.source.read_at(self.start + offset, buffer)
    }

    pub(crate) fn lend<R>(&self, range: Range<u64>, borrower: impl FnOnce(&[u8]) -> R) -> Option<R> {
        self.check(range.start, range.end - range.start).ok()?;
        let (mut borrower, mut result) = (Some(borrower), None);
        let range = self.start + range.start..self.start + range.end;
        self.source.lend(range, &mut |bytes| result = borrower.take().map(|borrower| borrower(bytes)));
        result
    }

    /// Reads the whole window into memory. The caller must have limited its size.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.size as usize];
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Asks for the window to be verified against `checksum` before the model runs. `name` identifies it in an error.
    pub fn expect(&self, checksum: Checksum, name: String) -> Result<()> {
        self.source.expect(self.start..self.start + self.size, checksum, name)
    }

    /// Returns the `size` bytes that `decoder` produces from the window. The runtime's files defer the decoding until
    /// the bytes are read.
    pub fn decoded(&self, size: u64, decoder: &mut dyn Decoder) -> Result<Self> {
        match self.source.decode_later(self.start..self.start + self.size, size, decoder) {
            Some(source) => Ok(Self::with_identity(source, fingerprint(&(self.identity(), self.size, size)))),
            None => self.decode_now(size, decoder).map(Self::from),
        }
    }

    /// Decodes the window into memory immediately. The caller must have limited `size`.
    pub fn decode_now(&self, size: u64, decoder: &mut dyn Decoder) -> Result<Vec<u8>> {
        const PIECE_BYTES: usize = 256 << 10;
        let mut bytes = vec![0; size as usize];
        bytes.chunks_mut(PIECE_BYTES).try_for_each(|piece| decoder.decode(self, piece))?;
        Ok(bytes)
    }

    pub(crate) fn release(&self, range: Range<u64>) {
        self.source.release(self.start + range.start..self.start + range.end);
    }

    pub(crate) fn identity(&self) -> (u128, u64) {
        (self.source_id, self.start)
    }

    fn check(&self, offset: u64, size: u64) -> Result<()> {
        ensure!(
            offset.checked_add(size).is_some_and(|end| end <= self.size),
            Model,
            "the file refers to {size} bytes at offset {offset}, but only {} are there. It is damaged or cut short: \
             copy or export it again",
            self.size
        );
        Ok(())
    }
}

impl From<Vec<u8>> for Storage {
    fn from(bytes: Vec<u8>) -> Self {
        let identity = fingerprint(&bytes);
        Self::with_identity(Arc::new(bytes), identity)
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Storage({} bytes at {})", self.size, self.start)
    }
}
