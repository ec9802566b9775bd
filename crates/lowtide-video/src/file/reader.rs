//! A cursor over a range of a file, which the demuxers read through.
//!
//! Reads are positional, so many cursors can share one file, as MP4's sample tables do. Each cursor has a small buffer
//! of its own, the window. A read past the end of the range gives the error for a truncated file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use lowtide_error::{Result, error};

use super::truncated;
use crate::bitstream::Config;
use crate::source::MAX_UNIT_BYTES;
use crate::stop::StopSignal;
use crate::thread_memory::ThreadMemory;

const WINDOW_BYTES: usize = 512;

/// The bytes behind a [`Reader`]: a file, or a slice in tests.
pub(crate) trait Storage {
    /// Fills `bytes` from the offset `at`.
    fn read(&self, bytes: &mut [u8], at: u64) -> Result<()>;

    /// Charges the memory for an access unit of this size. Storage that belongs to no feed charges nothing.
    fn charge_unit(&self, _unit_bytes: usize) -> Result<()> {
        Ok(())
    }
}

impl Storage for File {
    fn read(&self, bytes: &mut [u8], at: u64) -> Result<()> {
        self.read_exact_at(bytes, at).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => truncated(),
            _ => error!(Feed, "it cannot be read: {cause}"),
        })
    }
}

/// The file of a running feed. Reading it honours the feed's stop signal and memory limit.
pub(super) struct FeedFile<'a> {
    pub file: File,
    pub stop: &'a StopSignal,
    pub thread_memory: &'a ThreadMemory<'a>,
}

impl Storage for FeedFile<'_> {
    /// Checks the stop signal first, so that closing the feed interrupts a long search through the file.
    fn read(&self, bytes: &mut [u8], at: u64) -> Result<()> {
        self.stop.check().and_then(|()| self.file.read(bytes, at))
    }

    fn charge_unit(&self, unit_bytes: usize) -> Result<()> {
        self.thread_memory.charge_unit(unit_bytes)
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
            return Err(truncated());
        }
        self.at = at;
        Ok(())
    }

    pub fn skip(&mut self, len: u64) -> Result<()> {
        self.seek(self.at.saturating_add(len))
    }

    /// Splits off the next `len` bytes as a reader of their own.
    pub fn part(&mut self, len: u64) -> Result<Self> {
        let at = self.at;
        self.skip(len)?;
        Ok(Self { at, ..Self::new(self.storage, self.at) })
    }

    /// Reads `len` bytes into a new vector. The caller must have bounded `len`.
    pub fn bytes(&mut self, len: usize) -> Result<Vec<u8>> {
        let at = self.at;
        self.skip(len as u64)?;
        let mut bytes = vec![0; len];
        self.storage.read(&mut bytes, at).map(|()| bytes)
    }

    /// Reads all the remaining bytes. More than `most` of them count as damage.
    pub fn rest(&mut self, most: usize) -> Result<Vec<u8>> {
        if self.left() > most as u64 { Err(truncated()) } else { self.bytes(self.left() as usize) }
    }

    pub fn charge_unit(&self, unit_bytes: usize) -> Result<()> {
        self.storage.charge_unit(unit_bytes)
    }

    /// Reads the remaining bytes as one sample, and converts it to Annex B form. Returns `None` if it is damaged.
    pub fn sample(&mut self, config: &Config) -> Result<Option<Vec<u8>>> {
        if self.left() > MAX_UNIT_BYTES as u64 {
            return Ok(None);
        }
        let len = self.left() as usize;
        self.charge_unit(config.annex_b_bytes(len))?;
        Ok(config.to_annex_b(&self.bytes(len)?).ok())
    }

    /// Reads a big-endian integer of `len` bytes, which may be up to 8.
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
