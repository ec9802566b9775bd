//! Compiled kernels on disk, one file each: a checksum, then the code.
//!
//! The cache only saves time. A file that is missing, damaged or under the wrong name is a miss, and a failure to write
//! is ignored.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use lowtide_ir::fingerprint;

/// Far above any kernel's size.
const MAX_FILE_BYTES: u64 = 16 << 20;

pub struct Cache {
    folder: Option<PathBuf>,
}

impl Cache {
    pub fn from_environment() -> Self {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let shared = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
        let root = variable("LOWTIDE_CACHE_DIR").or_else(|| Some(shared()?.join("lowtide")));
        Self { folder: root.map(|root| root.join("kernels")) }
    }

    pub fn read(&self, key: u128) -> Option<Vec<u8>> {
        let mut contents = Vec::new();
        File::open(file(self.folder.as_ref()?, key)).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut contents).ok()?;
        let (stored, code) = contents.split_first_chunk()?;
        (*stored == checksum(key, code)).then(|| code.to_vec())
    }

    /// Readers, in any process, see the whole file or none of it.
    pub fn write(&self, key: u128, code: &[u8]) {
        static WRITES: AtomicU64 = AtomicU64::new(0);
        let Some(folder) = &self.folder else { return };
        // Containers that share a cache may also share process ids.
        let unique = (std::process::id(), WRITES.fetch_add(1, Ordering::Relaxed), std::time::SystemTime::now());
        let draft = file(folder, fingerprint(&unique)).with_extension("draft");
        let write = || -> io::Result<()> {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            File::create_new(&draft)?.write_all(&[&checksum(key, code), code].concat())?;
            fs::rename(&draft, file(folder, key))
        };
        if write().is_err() {
            let _ = fs::remove_file(&draft);
        }
    }
}

fn file(folder: &Path, key: u128) -> PathBuf {
    folder.join(format!("{key:032x}.kernel"))
}

fn checksum(key: u128, code: &[u8]) -> [u8; 16] {
    fingerprint(&(key, code)).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache() -> (tempfile::TempDir, Cache) {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache { folder: Some(root.path().join("new/kernels")) };
        (root, cache)
    }

    #[test]
    fn damaged_and_misplaced_files_are_misses_and_are_replaced() {
        let (_root, cache) = cache();
        assert_eq!(cache.read(1), None);
        cache.write(1, b"some code");
        cache.write(2, b"other code");
        let [path, other] = [1, 2].map(|key| file(cache.folder.as_ref().unwrap(), key));
        let whole = fs::read(&path).unwrap();
        let mut flipped = whole.clone();
        flipped[20] ^= 1;
        for damaged in [Vec::new(), whole[..whole.len() - 1].to_vec(), flipped, fs::read(other).unwrap()] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(cache.read(1), None);
            cache.write(1, b"some code");
            assert_eq!(cache.read(1).as_deref(), Some(&b"some code"[..]));
        }
    }

    #[test]
    fn a_cache_that_cannot_be_written_stays_empty() {
        let (root, cache) = cache();
        // Permissions would not stop root, but a file in the folder's place does.
        fs::write(root.path().join("new"), "").unwrap();
        cache.write(1, b"code");
        assert_eq!(cache.read(1), None);

        fs::remove_file(root.path().join("new")).unwrap();
        let folder = cache.folder.as_ref().unwrap();
        fs::create_dir_all(file(folder, 1)).unwrap();
        cache.write(1, b"code");
        assert_eq!(cache.read(1), None);
        assert_eq!(fs::read_dir(folder).unwrap().count(), 1, "a draft was left behind");
    }

    #[test]
    fn readers_see_whole_files_while_others_write() {
        let (_root, cache) = cache();
        std::thread::scope(|scope| {
            for writer in 0..4u8 {
                let cache = &cache;
                scope.spawn(move || {
                    for _ in 0..50 {
                        cache.write(1, &[writer; 50_000]);
                        assert_eq!(cache.read(1).map(|code| code.len()), Some(50_000));
                    }
                });
            }
        });
    }
}
