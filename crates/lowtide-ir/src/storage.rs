//! Bytes that stay in a model file until they are needed.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use lowtide_error::{Result, ensure};

use crate::fingerprint;

/// Random access to bytes that never change: a read gives what the first read gave, or fails.
pub trait ByteSource: Send + Sync {
    fn size(&self) -> u64;

    /// Fills `buffer` from `offset`. [`Storage`] has checked that the range lies inside the source.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;

    /// Calls `borrower` with `range`, if all of it is in memory. It must not use this source meanwhile.
    fn lend(&self, _range: Range<u64>, _borrower: &mut dyn FnMut(&[u8])) {}

    /// A hint that `range` now lives elsewhere, so a copy in memory may go. It stays readable.
    fn release(&self, _range: Range<u64>) {}

    /// Says that `range`, which the user knows as `name`, should have this checksum. The runtime's files verify it.
    fn expect(&self, _range: Range<u64>, _checksum: Checksum, _name: String) -> Result<()> {
        Ok(())
    }

    /// The `size` bytes that `decoder` makes of `range`, if this source can put off decoding them until they are read.
    fn decode_later(&self, _range: Range<u64>, _size: u64, _decoder: &dyn Decoder) -> Option<Arc<dyn ByteSource>> {
        None
    }
}

/// What a file says that some of its bytes add up to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    /// As in ZIP archives.
    Crc32(u32),
    /// Castagnoli's, as in TensorFlow's checkpoints.
    Crc32c(u32),
    Sha1([u8; 20]),
}

/// Makes a tensor's little-endian bytes, from the first to the last, of what a file holds in another form.
pub trait Decoder: Send + Sync {
    /// Fills `output` with the next bytes, which are whole elements. `input` is the same in every call.
    fn decode(&mut self, input: &Storage, output: &mut [u8]) -> Result<()>;

    /// A decoder that goes on from the same place.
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
/// Weights are shared between plans by the identity of their storage, which is the same each time that a runtime parses
/// a model's files.
#[derive(Clone)]
pub struct Storage {
    source: Arc<dyn ByteSource>,
    source_id: u128,
    start: u64,
    size: u64,
}

impl Storage {
    pub fn new(source: Arc<dyn ByteSource>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self::with_identity(source, NEXT_ID.fetch_add(1, Ordering::Relaxed).into())
    }

    /// Within one model, sources that are given the same `identity` hold the same bytes.
    pub fn with_identity(source: Arc<dyn ByteSource>, identity: u128) -> Self {
        Self { size: source.size(), source, source_id: identity, start: 0 }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The `size` bytes from `offset`.
    pub fn window(&self, offset: u64, size: u64) -> Result<Self> {
        self.check(offset, size)?;
        Ok(Self { start: self.start + offset, size, ..self.clone() })
    }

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

    /// Reads the whole window. The caller bounds its size.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.size as usize];
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Has the window verified against `checksum` before a model runs. `name` is what the user knows it as.
    pub fn expect(&self, checksum: Checksum, name: String) -> Result<()> {
        self.source.expect(self.start..self.start + self.size, checksum, name)
    }

    /// The `size` bytes that `decoder` makes of the window. The runtime's files decode them only when they are read.
    pub fn decoded(&self, size: u64, decoder: &mut dyn Decoder) -> Result<Self> {
        match self.source.decode_later(self.start..self.start + self.size, size, decoder) {
            Some(source) => Ok(Self::with_identity(source, fingerprint(&(self.identity(), self.size, size)))),
            None => self.decode_now(size, decoder).map(Self::from),
        }
    }

    /// The same bytes, in memory. The caller bounds `size`.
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
