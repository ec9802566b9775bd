//! Builds the C programs of `tests/programs`.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::Outcomes;

pub struct Built {
    pub folder: TempDir,
    pub path: PathBuf,
}

/// A name with `.so` in it makes a library.
pub fn build(source: &str, name: &str) -> Built {
    let folder = tempfile::tempdir().unwrap();
    let (source, path) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs").join(source), folder.path().join(name));
    let kind: &[&str] = if name.contains(".so") { &["-shared", "-fPIC"] } else { &["-pthread"] };
    // Optimised, the compiler would remove allocations that nothing reads.
    Command::new("cc").args(["-O0", "-fno-builtin"]).args(kind).arg(source).arg("-o").arg(&path).text();
    Built { folder, path }
}
