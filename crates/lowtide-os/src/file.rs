//! What it takes to handle files safely in a folder that other users may write to.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// The effective user id, which owns the files that this process creates.
pub fn effective_user() -> u32 {
    // SAFETY: `geteuid` takes no arguments and cannot fail.
    unsafe { libc::geteuid() }
}

/// Opens a file for reading. Unlike [`File::open`], it does not wait for a writer if the path is a named pipe.
pub fn open_nonblocking(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}
