//! The simplest implementation of [`Files`], which reads model files straight from disk.
//!
//! Tests and tools use it. The runtime has its own, which also notices a file that changes while it is in use.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lowtide_error::{Result, ensure, error};
use lowtide_ir::{ByteSource, Storage};

use crate::program::Files;

/// The error number `EMFILE`, for which the standard library has no `ErrorKind`.
const TOO_MANY_OPEN_FILES: i32 = 24;

/// Reads files with `pread`. It assumes that nobody rewrites a file while it is open.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiskFiles;

impl Files for DiskFiles {
    fn open(&self, path: &Path) -> Result<Storage> {
        let cannot_open = |cause| error!(Model, "cannot open {}: {cause}", path.display());
        // The file's type is checked before it is opened, because opening a pipe would block.
        let metadata = path.metadata().map_err(cannot_open)?;
        ensure!(metadata.is_file(), Model, "{} is not a regular file", path.display());
        let file = File::open(path).map_err(|cause| match cause.raw_os_error() {
            Some(TOO_MANY_OPEN_FILES) => {
                cannot_open(cause).with_remedy("Raise `ulimit -n`, or save the weights in one file")
            }
            _ => cannot_open(cause),
        })?;
        Ok(Storage::new(Arc::new(DiskFile { file, size: metadata.len(), path: path.to_owned() })))
    }
}

struct DiskFile {
    file: File,
    size: u64,
    path: PathBuf,
}

impl ByteSource for DiskFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let read = self.file.read_exact_at(buffer, offset);
        read.map_err(|cause| error!(Model, "cannot read {}: {cause}", self.path.display()))
    }
}
