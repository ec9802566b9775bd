//! ZIP archives as PyTorch writes them: one root folder, with tensors stored uncompressed.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;

use lowtide_ir::{Error, Result, Storage, bail, ensure, error};
use rawzip::{CompressionMethod, ReaderAt, ZipArchive, ZipArchiveEntryWayfinder, ZipLocator};

/// The most that is read whole: source code, pickles and JSON.
const MAX_METADATA_BYTES: u64 = 128 << 20;
/// Weights hardly compress, so an archive that inflates further than this is not a model.
const MAX_INFLATION: u64 = 32;
const MAX_ENTRIES: usize = 1 << 20;

pub(crate) struct Archive {
    zip: ZipArchive<Reader>,
    /// By name below the root folder.
    entries: HashMap<String, Entry>,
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
    pub fn open(file: Storage) -> Result<Self> {
        let size = file.size();
        let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
        let zip = ZipLocator::new().locate_in_reader(Reader(file), &mut buffer, size).map_err(|(_, e)| damaged(e))?;

        let mut listed = Vec::new();
        let mut inflated = 0u64;
        let mut records = zip.entries(&mut buffer);
        while let Some(record) = records.next_entry().map_err(damaged)? {
            ensure!(listed.len() < MAX_ENTRIES, Model, "the ZIP archive has more than {MAX_ENTRIES} entries");
            let name = String::from_utf8_lossy(record.file_path().as_bytes()).into_owned();
            // Source locations are never read, and compress very well.
            if !record.is_dir() && !name.ends_with(".debug_pkl") && !name.starts_with("__MACOSX/") {
                inflated = inflated.saturating_add(record.uncompressed_size_hint());
                let method = record.compression_method();
                listed.push((name, Entry { position: record.wayfinder(), method, checksum: record.crc32() }));
            }
        }
        ensure!(
            inflated <= size.saturating_mul(MAX_INFLATION).saturating_add(MAX_METADATA_BYTES),
            Model,
            "the ZIP archive of {size} bytes claims to hold {inflated}. It is damaged: copy or export it again"
        );

        let root = listed.first().and_then(|(name, _)| name.split_inclusive('/').next()).unwrap_or_default();
        let shared = root.ends_with('/') && listed.iter().all(|(name, _)| name.starts_with(root));
        let skip = if shared { root.len() } else { 0 };
        let entries = listed.into_iter().map(|(name, entry)| (name[skip..].to_owned(), entry)).collect();
        Ok(Self { zip, entries })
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
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let entry = self.entry(name)?;
        let size = entry.position.uncompressed_size_hint().max(entry.position.compressed_size_hint());
        ensure!(size <= MAX_METADATA_BYTES, Model, "`{name}` has {size} bytes; the limit is {MAX_METADATA_BYTES}");
        self.unpack(name, entry)
    }

    pub fn read_text(&self, name: &str) -> Result<String> {
        String::from_utf8(self.read(name)?).map_err(|_| damaged(format_args!("`{name}` is not UTF-8")))
    }

    /// Refuses archives from big-endian machines, whose tensors would be misread.
    pub fn require_little_endian(&self) -> Result<()> {
        if self.contains("byteorder") && self.read_text("byteorder")?.trim() != "little" {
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
