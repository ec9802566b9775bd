//! Reads ZIP archives as PyTorch writes them, with all entries under one root folder.
//!
//! Small entries, such as code and pickles, are read whole. A tensor stays in the file, and the runtime verifies its
//! CRC when it copies it. PyTorch stores tensors uncompressed, but users zip archives again, so deflated tensors work
//! too.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt::Display;
use std::io;

use lowtide_error::{Error, Result, bail, ensure, error};
use lowtide_ir::{Budget, Checksum, Lease, Storage};
use rawzip::{CompressionMethod, ReaderAt, ZipArchive, ZipArchiveEntryWayfinder, ZipLocator};

use crate::inflate::{INFLATER_BYTES, Inflater};

/// The largest entry that is read whole. Those are source code, pickles and JSON.
const MAX_METADATA_BYTES: u64 = 128 << 20;
/// Guards against ZIP bombs. Weights hardly compress, so an archive may inflate to this many times its size, plus
/// [`MAX_METADATA_BYTES`].
const FREE_INFLATION: u64 = 4;
/// The memory that the runtime needs for a checksum that it has yet to verify, not counting the entry's name.
const CHECK_BYTES: usize = 160;
/// The memory of a compressed tensor's decoder. Once the file is open, the runtime accounts for it instead.
const DECODER_BYTES: usize = 528;

/// An open archive and its directory of entries.
pub(crate) struct Archive {
    zip: ZipArchive<Reader>,
    /// The entries by their paths below the root folder.
    entries: HashMap<String, Entry>,
    pub budget: Budget,
    /// Accounts for the memory of `entries`, and of their pending checksums.
    listing: RefCell<Lease>,
}

/// An entry that was read whole.
pub(crate) struct Content {
    pub bytes: Vec<u8>,
    _lease: Lease,
}

impl Content {
    pub fn text(&self) -> Result<&str> {
        str::from_utf8(&self.bytes).map_err(|_| damaged("a text in it is not UTF-8"))
    }
}

struct Entry {
    position: ZipArchiveEntryWayfinder,
    method: CompressionMethod,
    /// It is `None` where the archive has zero, which PyTorch writes when it is told to skip checksums.
    crc: Option<u32>,
    is_used: Cell<bool>,
}

struct Reader(Storage);

impl ReaderAt for Reader {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let count = self.0.size().saturating_sub(offset).min(buffer.len() as u64) as usize;
        if count > 0 {
            self.0.read_at(offset, &mut buffer[..count]).map_err(io::Error::other)?;
        }
        Ok(count)
    }
}

fn damaged(cause: impl Display) -> Error {
    error!(Model, "the ZIP archive is cut short or damaged ({cause}). Copy, download or export the file again")
}

impl Archive {
    pub fn open(file: Storage, budget: &Budget) -> Result<Self> {
        let size = file.size();
        let _buffer = budget.lease(rawzip::RECOMMENDED_BUFFER_SIZE)?;
        let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
        let zip = ZipLocator::new().locate_in_reader(Reader(file), &mut buffer, size).map_err(|(_, e)| damaged(e))?;

        let mut listed = Vec::new();
        let (mut packed, mut inflated, mut listing) = (0u64, 0u64, budget.lease(0)?);
        let mut records = zip.entries(&mut buffer);
        while let Some(record) = records.next_entry().map_err(damaged)? {
            budget.spend(64)?;
            let name = String::from_utf8_lossy(record.file_path().as_bytes()).into_owned();
            // Debug records are never read, and compress so well that they would trip the limit on inflation.
            if !record.is_dir() && !name.ends_with(".debug_pkl") && !name.starts_with("__MACOSX/") {
                listing.grow(256 + 2 * name.len())?;
                packed = packed.saturating_add(record.compressed_size_hint());
                inflated = inflated.saturating_add(record.uncompressed_size_hint());
                let (method, crc) = (record.compression_method(), Some(record.crc32()).filter(|&crc| crc != 0));
                listed.push((name, Entry { position: record.wayfinder(), method, crc, is_used: Cell::new(false) }));
            }
        }
        if packed > size {
            return Err(damaged("its entries overlap"));
        }
        let excess = inflated.saturating_sub(size.saturating_mul(FREE_INFLATION));
        ensure!(
            excess <= MAX_METADATA_BYTES,
            Model,
            "the ZIP archive of {size} bytes claims to hold {inflated}, which is past the limit. Export the model \
             again, or zip it without compression"
        );

        let root = listed.first().and_then(|(name, _)| name.split_inclusive('/').next()).unwrap_or_default();
        let shared = root.ends_with('/') && listed.iter().all(|(name, _)| name.starts_with(root));
        let skip = if shared { root.len() } else { 0 };
        let entries = listed.into_iter().map(|(name, entry)| (name[skip..].to_owned(), entry)).collect();
        Ok(Self { zip, entries, budget: budget.clone(), listing: RefCell::new(listing) })
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// The names of the entries, in no particular order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// The entry `name` as storage that stays in the file, even if it is compressed. `tensor` names it in errors.
    pub fn tensor(&self, name: &str, tensor: &str) -> Result<Storage> {
        let (entry, label) =
            (self.entry(name)?, format!("tensor `{}` ({})", tensor.escape_debug(), name.escape_debug()));
        let Some(mut inflater) = self.inflater(entry, &label)? else { return self.stored(entry, label) };
        self.budget.hold(label.len())?;
        self.listing.borrow_mut().grow(DECODER_BYTES)?;
        self.raw(entry)?.decoded(entry.position.uncompressed_size_hint(), &mut inflater)
    }

    /// Reads a small entry whole.
    pub fn read(&self, name: &str) -> Result<Content> {
        let entry = self.entry(name)?;
        let size = entry.position.uncompressed_size_hint().max(entry.position.compressed_size_hint());
        ensure!(size <= MAX_METADATA_BYTES, Model, "`{name}` has {size} bytes; the limit is {MAX_METADATA_BYTES}");
        self.budget.spend(256 + size as usize / 4)?;
        let lease = self.budget.lease(size as usize)?;
        let (raw, label) = (self.raw(entry)?, format!("`{name}`"));
        let bytes = match self.inflater(entry, &label)? {
            Some(mut inflater) => {
                let _state = self.budget.lease(INFLATER_BYTES)?;
                raw.decode_now(entry.position.uncompressed_size_hint(), &mut inflater)?
            }
            None => {
                let bytes = raw.to_vec()?;
                if entry.crc.is_some_and(|crc| crc != crc32fast::hash(&bytes)) {
                    return Err(damaged(format_args!("{label} fails its checksum")));
                }
                bytes
            }
        };
        Ok(Content { bytes, _lease: lease })
    }

    /// Registers the checksums of the unused entries too. Only uncompressed entries are registered, because the runtime
    /// can verify those for free while it copies the file.
    pub fn verify_unused_entries(&self) -> Result<()> {
        let mut rest: Vec<_> = self.entries.iter().filter(|(_, entry)| !entry.is_used.get()).collect();
        rest.retain(|(_, entry)| entry.method == CompressionMethod::STORE && entry.crc.is_some());
        rest.sort_unstable_by_key(|(name, _)| *name);
        rest.into_iter()
            .try_for_each(|(name, entry)| self.stored(entry, format!("`{}`", name.escape_debug())).map(drop))
    }

    /// Refuses archives from big-endian machines, whose tensors would be misread.
    pub fn require_little_endian(&self) -> Result<()> {
        if self.contains("byteorder") && self.read("byteorder")?.text()?.trim() != "little" {
            bail!(Unsupported, "the file was saved on a big-endian machine. Save it again on a little-endian one");
        }
        Ok(())
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        self.entries.get(name).ok_or_else(|| damaged(format_args!("`{name}` is missing")))
    }

    /// The entry's bytes as they lie in the file, compressed or not.
    fn raw(&self, entry: &Entry) -> Result<Storage> {
        // Reading the entry's local header usually costs a separate read of the file.
        self.budget.spend(512)?;
        entry.is_used.set(true);
        let (start, end) = self.zip.get_entry(entry.position).map_err(damaged)?.compressed_data_range();
        self.zip.get_ref().0.window(start, end.saturating_sub(start))
    }

    /// An uncompressed entry, with its checksum registered for the runtime to verify.
    fn stored(&self, entry: &Entry, label: String) -> Result<Storage> {
        let raw = self.raw(entry)?;
        if let Some(crc) = entry.crc {
            self.listing.borrow_mut().grow(CHECK_BYTES + label.capacity())?;
            raw.expect(Checksum::Crc32(crc), label)?;
        }
        Ok(raw)
    }

    /// The decoder for a deflated entry, or `None` for an uncompressed one.
    fn inflater(&self, entry: &Entry, label: &str) -> Result<Option<Inflater>> {
        match entry.method {
            CompressionMethod::STORE => Ok(None),
            CompressionMethod::DEFLATE => {
                Ok(Some(Inflater::new(entry.position.uncompressed_size_hint(), entry.crc, label)))
            }
            other => bail!(Unsupported, "{label} is compressed with {other}. Zip the archive again with deflate"),
        }
    }
}
