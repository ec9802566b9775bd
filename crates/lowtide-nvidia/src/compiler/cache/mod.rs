//! Compiled kernels on disk. Each has one file, named after its key, with a 16-byte checksum and then the machine code.
//!
//! The cache only saves time. A file that is missing, damaged or under the wrong name is a miss, and a failure to write
//! is ignored. Processes share the cache without a lock: a file appears by a rename and disappears by an unlink, and a
//! reader that has opened it is affected by neither.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use lowtide_os::{effective_user, open_nonblocking};

use super::fingerprint::fingerprint;

/// No more than this is read from one file. It is far above any kernel's size.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// A model adds a few MiB, so this holds the kernels of dozens.
const MAX_FOLDER_BYTES: u64 = 128 << 20;

/// Eviction takes a file's modification time for its last use. A read updates that time only if it is older than this,
/// so that most reads write nothing.
const USE_RESOLUTION: Duration = Duration::from_secs(3600);

/// The folders of the cache, for one user.
pub struct Cache {
    /// Reads try each of these in order. Writes go to the first that can be written.
    folders: Vec<Folder>,
    max_bytes: u64,
    user: u32,
}

struct Folder {
    path: PathBuf,
    /// Whether it is in the shared temporary folder, where another user may have created it first.
    is_temporary: bool,
}

impl Cache {
    pub fn from_environment() -> Self {
        Self::new(&|name| std::env::var_os(name), effective_user())
    }

    /// `variable` reads the environment, and `user` is the effective user id.
    pub fn new(variable: &dyn Fn(&str) -> Option<OsString>, user: u32) -> Self {
        let path = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let own = |root: PathBuf| Folder { path: root.join("kernels"), is_temporary: false };
        let folders = match path("LOWTIDE_CACHE_DIR") {
            Some(chosen) => vec![own(chosen)],
            // A service or a container often has no home, or one that it cannot write.
            None => {
                let home = || Some(path("HOME").filter(|home| home.is_dir())?.join(".cache"));
                let usual = path("XDG_CACHE_HOME").or_else(home).map(|shared| own(shared.join("lowtide")));
                let temporary = path("TMPDIR").unwrap_or("/tmp".into()).join(format!("lowtide-kernels-{user}"));
                usual.into_iter().chain([Folder { path: temporary, is_temporary: true }]).collect()
            }
        };
        Self { folders, max_bytes: MAX_FOLDER_BYTES, user }
    }

    /// Gives the code that is stored under `key`, if a trusted and undamaged file has it.
    pub fn read(&self, key: u128) -> Option<Vec<u8>> {
        self.folders.iter().find_map(|folder| self.read_in(folder, key))
    }

    fn read_in(&self, folder: &Folder, key: u128) -> Option<Vec<u8>> {
        // Someone may have put a named pipe in the file's place, and an ordinary open would wait on that for ever.
        let opened = open_nonblocking(&file(&folder.path, key)).ok()?;
        let about = opened.metadata().ok().filter(|about| self.trusts(folder, about))?;
        let mut contents = Vec::new();
        (&opened).take(MAX_FILE_BYTES).read_to_end(&mut contents).ok()?;
        if about.modified().ok()?.elapsed().is_ok_and(|age| age > USE_RESOLUTION) {
            opened.set_modified(SystemTime::now()).ok();
        }
        let (stored, code) = contents.split_first_chunk()?;
        (*stored == checksum(key, code)).then(|| code.to_vec())
    }

    /// Whether a file may be run on the GPU. The user's own always may. Outside the temporary folder so may root's, and
    /// anyone's if the folder is not world-writable.
    fn trusts(&self, folder: &Folder, file: &Metadata) -> bool {
        let is_guarded = || fs::metadata(&folder.path).is_ok_and(|folder| folder.mode() & 0o002 == 0);
        file.uid() == self.user || (!folder.is_temporary && (file.uid() == 0 || is_guarded()))
    }

    /// Stores `code` under `key`. It is written as a draft and then renamed, so readers see the whole file or none.
    pub fn write(&self, key: u128, code: &[u8]) {
        let contents = [&checksum(key, code), code].concat();
        self.folders.iter().any(|folder| self.write_in(folder, key, &contents).is_ok());
    }

    fn write_in(&self, folder: &Folder, key: u128, contents: &[u8]) -> io::Result<()> {
        static WRITES: AtomicU64 = AtomicU64::new(0);
        DirBuilder::new().recursive(true).mode(0o700).create(&folder.path)?;
        if !self.may_change(folder) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        // The time is part of the draft's name because containers that share a cache may have equal process ids.
        let unique = (std::process::id(), WRITES.fetch_add(1, Ordering::Relaxed), SystemTime::now());
        let draft = file(&folder.path, fingerprint(&unique)).with_extension("draft");
        let write = || {
            File::options().write(true).create_new(true).mode(0o644).open(&draft)?.write_all(contents)?;
            fs::rename(&draft, file(&folder.path, key))
        };
        write().inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    /// Whether files may be written and deleted there. A temporary folder must be private to this user, and must not be
    /// a symbolic link.
    fn may_change(&self, folder: &Folder) -> bool {
        let is_private = |about: Metadata| about.is_dir() && about.uid() == self.user && about.mode() & 0o077 == 0;
        !folder.is_temporary || fs::symlink_metadata(&folder.path).is_ok_and(is_private)
    }

    /// Deletes the least recently used files until each folder is within its limit. Drafts that a killed process left
    /// behind are deleted by the same rule.
    pub fn evict(&self) {
        for folder in self.folders.iter().filter(|folder| self.may_change(folder)) {
            let paths = fs::read_dir(&folder.path).into_iter().flatten().flatten().map(|entry| entry.path());
            let describe = |path: PathBuf| {
                let about = fs::symlink_metadata(&path).ok()?;
                Some((about.modified().ok()?, about.len().next_multiple_of(4096), path))
            };
            let mut files: Vec<_> = paths.filter(|path| is_cache_file(path)).filter_map(describe).collect();
            files.sort_unstable();
            let mut kept_bytes = 0;
            for (_, bytes, path) in files.into_iter().rev() {
                kept_bytes += bytes;
                if kept_bytes > self.max_bytes {
                    // Another process may have deleted it first.
                    fs::remove_file(path).ok();
                }
            }
        }
    }
}

fn file(folder: &Path, key: u128) -> PathBuf {
    folder.join(format!("{key:032x}.kernel"))
}

/// Whether lowtide made this file. The user may have chosen a folder that holds other things too.
fn is_cache_file(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()?.split_once('.'));
    name.is_some_and(|(key, kind)| {
        key.len() == 32 && u128::from_str_radix(key, 16).is_ok() && ["kernel", "draft"].contains(&kind)
    })
}

/// The checksum covers the key too, so that a file under the wrong name is a miss.
fn checksum(key: u128, code: &[u8]) -> [u8; 16] {
    fingerprint(&(key, code)).to_le_bytes()
}

#[cfg(test)]
mod tests;
