//! A position in a range of a file. Many read one file at once, each through a small window of its own.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use lowtide_ir::{Result, error};

use super::cut_short;
use crate::stop::Stop;

const WINDOW_BYTES: usize = 512;

pub(crate) trait Storage {
    fn read(&self, bytes: &mut [u8], at: u64) -> Result<()>;
}

impl Storage for File {
    fn read(&self, bytes: &mut [u8], at: u64) -> Result<()> {
        self.read_exact_at(bytes, at).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => cut_short(),
            _ => error!(Feed, "it cannot be read: {cause}"),
        })
    }
}

/// A long search through a file ends when its feed is closed.
impl Storage for (File, &Stop) {
    fn read(&self, bytes: &mut [u8], at: u64) -> Result<()> {
        self.1.check().and_then(|()| self.0.read(bytes, at))
    }
}

#[derive(Clone)]
pub(crate) struct Reader<'a> {
    storage: &'a dyn Storage,
    at: u64,
    end: u64,
    window: Vec<u8>,
    window_at: u64,
}

impl<'a> Reader<'a> {
    pub fn new(storage: &'a dyn Storage, len: u64) -> Self {
        Self { storage, at: 0, end: len, window: Vec::new(), window_at: 0 }
    }

    pub fn position(&self) -> u64 {
        self.at
    }

    pub fn left(&self) -> u64 {
        self.end - self.at
    }

    pub fn seek(&mut self, at: u64) -> Result<()> {
        if at > self.end {
            return Err(cut_short());
        }
        self.at = at;
        Ok(())
    }

    pub fn skip(&mut self, len: u64) -> Result<()> {
        self.seek(self.at.saturating_add(len))
    }

    /// Passes over `len` bytes, and gives a reader of them.
    pub fn part(&mut self, len: u64) -> Result<Self> {
        let at = self.at;
        self.skip(len)?;
        Ok(Self { at, ..Self::new(self.storage, self.at) })
    }

    /// The caller has put a limit on `len`.
    pub fn bytes(&mut self, len: usize) -> Result<Vec<u8>> {
        let at = self.at;
        self.skip(len as u64)?;
        let mut bytes = vec![0; len];
        self.storage.read(&mut bytes, at).map(|()| bytes)
    }

    /// All that is left, which is damage if it is more than `most`.
    pub fn rest(&mut self, most: usize) -> Result<Vec<u8>> {
        if self.left() > most as u64 { Err(cut_short()) } else { self.bytes(self.left() as usize) }
    }

    /// Big-endian, of up to 8 bytes.
    pub fn number(&mut self, len: usize) -> Result<u64> {
        let at = self.at;
        self.skip(len as u64)?;
        if at < self.window_at || self.at > self.window_at + self.window.len() as u64 {
            let mut window = std::mem::take(&mut self.window);
            window.resize((self.end - at).min(WINDOW_BYTES as u64) as usize, 0);
            self.storage.read(&mut window, at)?;
            (self.window, self.window_at) = (window, at);
        }
        let bytes = &self.window[(at - self.window_at) as usize..][..len];
        Ok(bytes.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.number(4).map(|value| value as u32)
    }
}
