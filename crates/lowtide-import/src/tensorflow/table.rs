//! Reads the LevelDB table that indexes a checkpoint.
//!
//! A footer points to an index block, whose values point to the data blocks. A block may be compressed with Snappy.
//! Each of its entries stores only the part of its key that differs from the previous key.

use lowtide_error::{Error, Result, ensure, error};
use lowtide_ir::{Budget, Storage};

const FOOTER_BYTES: u64 = 48;
const MAGIC: [u8; 8] = 0xdb47_7524_8b80_fb57_u64.to_le_bytes();
/// Each block is followed by a compression byte and a checksum.
const TRAILER_BYTES: u64 = 5;
/// Limits the total size of all blocks and keys after decompression. A model with 100,000 variables needs a fifth of
/// it.
const MAX_EXPANDED_BYTES: u64 = 128 << 20;

/// Calls `visit` with every key and value.
pub(super) fn for_each_entry(
    file: &Storage,
    budget: &Budget,
    mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>,
) -> Result<()> {
    let start = file.size().checked_sub(FOOTER_BYTES).ok_or_else(|| damaged("it is too short"))?;
    let footer = file.window(start, FOOTER_BYTES)?.to_vec()?;
    let mut handles = footer.strip_suffix(&MAGIC).ok_or_else(|| damaged("it does not end as an index does"))?;
    let (_meta_index, index) = (read_handle(&mut handles)?, read_handle(&mut handles)?);
    let mut table = Table { file, budget, expanded: 0 };
    let mut blocks = Vec::new();
    table.read_block(index, &mut |_, mut handle| read_handle(&mut handle).map(|block| blocks.push(block)))?;
    blocks.into_iter().try_for_each(|block| table.read_block(block, &mut visit))
}

struct Table<'a> {
    file: &'a Storage,
    budget: &'a Budget,
    expanded: u64,
}

impl Table<'_> {
    fn read_block(&mut self, handle: (u64, u64), visit: &mut impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        let block = self.block_bytes(handle)?;
        let _lease = self.budget.lease(2 * block.len())?;
        let (rest, restarts) = block.split_last_chunk().ok_or_else(|| damaged("a block is too short"))?;
        let end = rest.len().checked_sub(4 * u32::from_le_bytes(*restarts) as usize);
        let mut entries = &rest[..end.ok_or_else(|| damaged("a block is too short"))?];
        let mut key = Vec::new();
        while !entries.is_empty() {
            let (shared, added, value) = (varint(&mut entries)?, varint(&mut entries)?, varint(&mut entries)?);
            if shared > key.len() as u64 {
                return Err(damaged("a key continues one that is too short"));
            }
            key.truncate(shared as usize);
            key.extend(take(&mut entries, added)?);
            self.spend(key.len() as u64 + 64)?;
            visit(&key, take(&mut entries, value)?)?;
        }
        Ok(())
    }

    fn block_bytes(&mut self, (offset, size): (u64, u64)) -> Result<Vec<u8>> {
        let window = self.file.window(offset, size.saturating_add(TRAILER_BYTES))?;
        self.spend(size)?;
        let _lease = self.budget.lease(size as usize)?;
        let mut bytes = window.to_vec()?;
        let stored = bytes.split_off(size as usize + 1);
        if stored.first_chunk().map(|stored| unmasked(u32::from_le_bytes(*stored))) != Some(crc32c::crc32c(&bytes)) {
            return Err(damaged("a checksum does not match"));
        }
        match bytes.pop() {
            Some(0) => Ok(bytes),
            Some(1) => {
                let unreadable = |_| damaged("a block cannot be decompressed");
                let expanded = snap::raw::decompress_len(&bytes).map_err(unreadable)?;
                self.spend(expanded as u64)?;
                let _lease = self.budget.lease(expanded)?;
                snap::raw::Decoder::new().decompress_vec(&bytes).map_err(unreadable)
            }
            _ => Err(damaged("a block has an unknown compression")),
        }
    }

    fn spend(&mut self, bytes: u64) -> Result<()> {
        self.expanded = self.expanded.saturating_add(bytes);
        ensure!(self.expanded <= MAX_EXPANDED_BYTES, Unsupported, "the index is over the limit of 128 MiB");
        self.budget.spend(bytes as usize / 4)
    }
}

/// Recovers a CRC from its stored form. LevelDB rotates and offsets its CRCs, and TensorFlow does the same for tensors.
pub(super) fn unmasked(stored: u32) -> u32 {
    stored.wrapping_sub(0xa282_ead8).rotate_left(15)
}

/// The offset and size of a block.
fn read_handle(bytes: &mut &[u8]) -> Result<(u64, u64)> {
    Ok((varint(bytes)?, varint(bytes)?))
}

fn varint(bytes: &mut &[u8]) -> Result<u64> {
    let last = bytes.iter().take(10).position(|&byte| byte < 0x80).ok_or_else(|| damaged("a number does not end"))?;
    Ok(take(bytes, last as u64 + 1)?.iter().rev().fold(0, |value, &byte| value << 7 | u64::from(byte & 0x7f)))
}

fn take<'a>(bytes: &mut &'a [u8], len: u64) -> Result<&'a [u8]> {
    bytes.split_off(..len as usize).ok_or_else(|| damaged("an entry reaches outside its block"))
}

fn damaged(what: &str) -> Error {
    error!(Model, "the index is damaged or cut short: {what}. Copy or export the model again")
}
