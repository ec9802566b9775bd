//! Iterates over the samples that a track's `stbl` box lists.
//!
//! The tables are read side by side, one entry at a time, so none of them is held in memory:
//!
//! | Box | Field | Contents |
//! |---|---|---|
//! | `stsz`, `stz2` | `sizes` | The size of each sample |
//! | `stts` | `durations` | Runs of samples with the same duration |
//! | `ctts` | `delays` | Runs of samples with the same composition offset |
//! | `stss` | `keys` | The numbers of the key frames |
//! | `stco`, `co64` | `chunks` | The file offset of each chunk of consecutive samples |
//! | `stsc` | `layouts` | Runs of chunks with the same sample count and description |

use lowtide_error::Result;

use super::Sample;
use super::boxes::{Name, find, require};
use crate::file::{Reader, truncated};

#[derive(Clone)]
pub(super) struct Tables<'a> {
    sizes: Table<'a>,
    /// The size that all samples have, or 0 if the table lists each size.
    common_size: u32,
    size_bytes: usize,
    durations: Runs<'a>,
    delays: Option<Runs<'a>>,
    /// It is `None` if every sample is a key frame.
    keys: Option<Table<'a>>,
    next_key: u32,
    chunks: Table<'a>,
    offset_bytes: usize,
    layouts: Table<'a>,
    /// The first chunk that the next entry of `layouts` applies to.
    next_layout: Option<u32>,
    samples_per_chunk: u32,
    description: u32,
    chunk: u32,
    left_in_chunk: u32,
    offset: u64,
    number: u32,
    pub decode_time: i64,
}

/// The unread entries of one table.
#[derive(Clone)]
struct Table<'a> {
    entries: Reader<'a>,
    left: u32,
}

impl<'a> Table<'a> {
    /// Opens a table whose entry count comes after `skipped` bytes.
    fn new(mut entries: Reader<'a>, skipped: u64) -> Result<Self> {
        entries.skip(skipped)?;
        Ok(Self { left: entries.u32()?, entries })
    }

    /// Reads the first field of the next entry, which is `bytes` wide. The caller reads any other fields from
    /// `entries`.
    fn next(&mut self, bytes: usize) -> Result<Option<u64>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        self.entries.number(bytes).map(Some)
    }
}

/// A run-length coded table of counts and values. Past the table's end, its last value repeats.
#[derive(Clone)]
struct Runs<'a> {
    table: Table<'a>,
    left: u64,
    value: i32,
}

impl<'a> Runs<'a> {
    fn new(table: Table<'a>) -> Self {
        Self { table, left: 0, value: 0 }
    }

    fn next(&mut self) -> Result<i64> {
        while self.left == 0 {
            let Some(count) = self.table.next(4)? else { return Ok(self.value.into()) };
            (self.left, self.value) = (count, self.table.entries.u32()? as i32);
        }
        self.left -= 1;
        Ok(self.value.into())
    }
}

impl<'a> Tables<'a> {
    pub fn new(stbl: &Reader<'a>) -> Result<Self> {
        let optional = |name: &Name| find(stbl, &[name])?.map(|table| Table::new(table, 4)).transpose();
        let table = |name: &Name| optional(name)?.ok_or_else(truncated);
        let compact = find(stbl, &[b"stz2"])?;
        let mut sizes = compact.clone().map_or_else(|| require(stbl, &[b"stsz"]), Ok)?;
        sizes.skip(4)?;
        let (common_size, size_bytes) = match (sizes.u32()?, compact) {
            (0, None) => (0, 4),
            (common, None) => (common, 0),
            (bits @ (8 | 16), _) => (0, bits as usize / 8),
            _ => return Err(truncated()),
        };
        let (chunks, offset_bytes) =
            optional(b"co64")?.map_or_else(|| Ok((table(b"stco")?, 4)), |wide| Result::<_>::Ok((wide, 8)))?;
        let mut layouts = table(b"stsc")?;
        Ok(Self {
            sizes: Table::new(sizes, 0)?,
            common_size,
            size_bytes,
            durations: Runs::new(table(b"stts")?),
            delays: optional(b"ctts")?.map(Runs::new),
            keys: optional(b"stss")?,
            next_key: 0,
            chunks,
            offset_bytes,
            next_layout: layouts.next(4)?.map(|chunk| chunk as u32),
            layouts,
            samples_per_chunk: 0,
            description: 1,
            chunk: 0,
            left_in_chunk: 0,
            offset: 0,
            number: 0,
            decode_time: 0,
        })
    }

    pub fn left(&self) -> u32 {
        self.sizes.left
    }

    pub fn next(&mut self) -> Result<Option<Sample>> {
        let Some(size) = self.sizes.next(self.size_bytes)? else { return Ok(None) };
        while self.left_in_chunk == 0 {
            self.enter_chunk()?;
        }
        self.number += 1;
        while let Some(keys) = self.keys.as_mut().filter(|_| self.next_key < self.number) {
            self.next_key = keys.next(4)?.map_or(u32::MAX, |number| number as u32);
        }
        let sample = Sample {
            offset: self.offset,
            size: size as u32 + self.common_size,
            decode_time: self.decode_time,
            delay: self.delays.as_mut().map_or(Ok(0), Runs::next)?,
            is_key: self.keys.is_none() || self.next_key == self.number,
            description: self.description,
        };
        self.left_in_chunk -= 1;
        self.offset = self.offset.saturating_add(sample.size.into());
        self.decode_time = self.decode_time.saturating_add(self.durations.next()?);
        Ok(Some(sample))
    }

    fn enter_chunk(&mut self) -> Result<()> {
        self.offset = self.chunks.next(self.offset_bytes)?.ok_or_else(truncated)?;
        self.chunk += 1;
        while self.next_layout.is_some_and(|first| first <= self.chunk) {
            (self.samples_per_chunk, self.description) = (self.layouts.entries.u32()?, self.layouts.entries.u32()?);
            self.next_layout = self.layouts.next(4)?.map(|chunk| chunk as u32);
        }
        self.left_in_chunk = self.samples_per_chunk;
        Ok(())
    }
}
