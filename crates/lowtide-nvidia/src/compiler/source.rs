//! The text of kernels: the files that a crate embeds, and the variants that macros make of them.

use std::fmt::{self, Debug, Display, Write};
use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

use super::fingerprint::fingerprint;

/// A crate's `.cu` files and the headers that they include. Keep it in a `static`.
pub struct SourceFiles {
    /// The name and the text of each file.
    pub texts: &'static [(&'static str, &'static str)],
    /// Sources are hashed and compared for every launch, so the texts are hashed only once.
    fingerprint: OnceLock<u128>,
}

impl SourceFiles {
    /// Takes the name and the text of each file.
    pub const fn new(texts: &'static [(&'static str, &'static str)]) -> Self {
        Self { texts, fingerprint: OnceLock::new() }
    }

    /// The kernel in `file`, with no macros defined yet.
    pub fn source(&self, file: &'static str) -> Source {
        let fingerprint = *self.fingerprint.get_or_init(|| fingerprint(&self.texts));
        Source { files: Fingerprinted { texts: self.texts, fingerprint }, file, definitions: String::new() }
    }
}

/// The files' texts, which are compared and hashed by their fingerprint alone.
#[derive(Clone, Copy)]
pub(super) struct Fingerprinted {
    pub texts: &'static [(&'static str, &'static str)],
    fingerprint: u128,
}

impl PartialEq for Fingerprinted {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }
}

impl Eq for Fingerprinted {}

impl Hash for Fingerprinted {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.fingerprint.hash(state);
    }
}

/// One variant of a kernel: a file, and the macros that specialise it. The file defines one kernel, named `run`.
///
/// Macros are pasted into code that runs on the GPU, so their values must never be text from a user's file.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Source {
    pub(super) files: Fingerprinted,
    /// The name of the `.cu` file.
    pub file: &'static str,
    definitions: String,
}

impl Source {
    /// Defines a macro.
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        let _ = writeln!(self.definitions, "#define {name} {value}");
        self
    }

    /// One `#define` line for each macro.
    pub fn definitions(&self) -> &str {
        &self.definitions
    }

    /// The translation unit that NVRTC is given.
    pub(super) fn text(&self) -> String {
        format!("{}#include \"{}\"\n", self.definitions, self.file)
    }
}

impl Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text())
    }
}
