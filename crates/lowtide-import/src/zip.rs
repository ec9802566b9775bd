//! ZIP archives as PyTorch writes them: one root folder, with tensors stored uncompressed.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;

use lowtide_ir::{Budget, Error, Lease, Result, Storage, bail, ensure, error};
use rawzip::{CompressionMethod, ReaderAt, ZipArchive, ZipArchiveEntryWayfinder, ZipLocator};

/// The most that is read whole: source code, pickles and JSON.
const MAX_METADATA_BYTES: u64 = 128 << 20;
/// Weights hardly compress. What an archive inflates to beyond this many times its size comes out of the budget.
const FREE_INFLATION: u64 = 4;

pub(crate) struct Archive {
    zip: ZipArchive<Reader>,
    /// By name below the root folder.
    entries: HashMap<String, Entry>,
    pub budget: Budget,
    _listing: Lease,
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
    checksum: u32,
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
        let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
        let zip = ZipLocator::new().locate_in_reader(Reader(file), &mut buffer, size).map_err(|(_, e)| damaged(e))?;

        let mut listed = Vec::new();
        let (mut packed, mut inflated, mut listing) = (0u64, 0u64, budget.lease(0)?);
        let mut records = zip.entries(&mut buffer);
        while let Some(record) = records.next_entry().map_err(damaged)? {
            budget.spend(64)?;
            let name = String::from_utf8_lossy(record.file_path().as_bytes()).into_owned();
            // Source locations are never read, and compress very well.
            if !record.is_dir() && !name.ends_with(".debug_pkl") && !name.starts_with("__MACOSX/") {
                listing.grow(256 + 2 * name.len())?;
                packed = packed.saturating_add(record.compressed_size_hint());
                inflated = inflated.saturating_add(record.uncompressed_size_hint());
                let method = record.compression_method();
                listed.push((name, Entry { position: record.wayfinder(), method, checksum: record.crc32() }));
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
        budget.hold(excess as usize)?;

        let root = listed.first().and_then(|(name, _)| name.split_inclusive('/').next()).unwrap_or_default();
        let shared = root.ends_with('/') && listed.iter().all(|(name, _)| name.starts_with(root));
        let skip = if shared { root.len() } else { 0 };
        let entries = listed.into_iter().map(|(name, entry)| (name[skip..].to_owned(), entry)).collect();
        Ok(Self { zip, entries, budget: budget.clone(), _listing: listing })
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// In no particular order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// An entry's bytes. A stored entry stays in the file; a deflated one is inflated into memory.
    pub fn storage(&self, name: &str) -> Result<Storage> {
        let entry = self.entry(name)?;
        if entry.method == CompressionMethod::STORE { self.raw(entry) } else { Ok(self.unpack(name, entry)?.into()) }
    }

    /// Reads a small entry whole.
    pub fn read(&self, name: &str) -> Result<Content> {
        let entry = self.entry(name)?;
        let size = entry.position.uncompressed_size_hint().max(entry.position.compressed_size_hint());
        ensure!(size <= MAX_METADATA_BYTES, Model, "`{name}` has {size} bytes; the limit is {MAX_METADATA_BYTES}");
        self.budget.spend(256 + size as usize / 4)?;
        let lease = self.budget.lease(size as usize)?;
        Ok(Content { bytes: self.unpack(name, entry)?, _lease: lease })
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

    fn raw(&self, entry: &Entry) -> Result<Storage> {
        let (start, end) = self.zip.get_entry(entry.position).map_err(damaged)?.compressed_data_range();
        self.zip.get_ref().0.window(start, end.saturating_sub(start))
    }

    fn unpack(&self, name: &str, entry: &Entry) -> Result<Vec<u8>> {
        let raw = self.raw(entry)?.to_vec()?;
        let bytes = match entry.method {
            CompressionMethod::STORE => raw,
            CompressionMethod::DEFLATE => {
                let size = entry.position.uncompressed_size_hint() as usize;
                let inflated = miniz_oxide::inflate::decompress_to_vec_with_limit(&raw, size);
                inflated.map_err(|_| damaged(format_args!("`{name}` does not inflate")))?
            }
            other => bail!(Unsupported, "`{name}` is compressed with {other}. Zip the archive again with deflate"),
        };
        // PyTorch can be told to write zero in place of checksums.
        if entry.checksum != 0 && rawzip::crc32(&bytes) != entry.checksum {
            return Err(damaged(format_args!("`{name}` fails its checksum")));
        }
        Ok(bytes)
    }
}
