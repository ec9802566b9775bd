//! The path that `-o` names. A file that is there already is left alone until there is a valid one to replace it.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// The most symbolic links that are followed, which is Linux's own limit.
const MAX_LINKS: usize = 40;

/// Even at four bytes for each character, this leaves room for a suffix in a name of 255 bytes.
const MAX_NAME_CHARACTERS: usize = 48;

pub struct Destination {
    /// The path of the file itself, with symbolic links resolved, if the file can be replaced.
    path: PathBuf,
    existing: Option<Metadata>,
    /// Whether another file can be renamed over it. A pipe, a device or a bind-mounted file must be written into
    /// instead.
    pub is_replaceable: bool,
}

impl Destination {
    /// Fails now if writing would fail later, as far as that can be known. It changes nothing on disk.
    pub fn check(given: &Path) -> io::Result<Self> {
        let existing = match fs::metadata(given) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
            found => Some(found?),
        };
        // A pipe is not tried, because opening it would wait for its reader.
        if existing.as_ref().is_some_and(|existing| existing.is_file() || existing.is_dir()) {
            File::options().write(true).open(given)?;
        }
        let links = std::iter::successors(Some(given.to_owned()), |link| {
            fs::read_link(link).ok().map(|target| folder_of(link).join(target))
        });
        let target = links.take(MAX_LINKS + 1).last().unwrap_or_default();
        let is_replaceable = match &existing {
            Some(file) => file.is_file() && fs::metadata(folder_of(&target))?.dev() == file.dev(),
            None => true,
        };
        let destination =
            Self { path: if is_replaceable { target } else { given.to_owned() }, existing, is_replaceable };
        destination.new_folder().map(|_| destination)
    }

    /// Tells whether `path` leads to the same file, by whatever name or link.
    pub fn is_same_file(&self, path: &Path) -> bool {
        let identity = |file: &Metadata| (file.dev(), file.ino());
        self.existing
            .as_ref()
            .zip(fs::metadata(path).ok())
            .is_some_and(|(own, other)| identity(own) == identity(&other))
    }

    /// Makes a temporary folder beside the destination and named after it, which is removed when it is dropped.
    pub fn new_folder(&self) -> io::Result<TempDir> {
        let name = short_name(&self.path.file_name().unwrap_or_default().to_string_lossy());
        let folder = folder_of(&self.path);
        // Check the parent first. The error from `tempdir_in` would name the temporary folder, which means nothing to
        // the user.
        fs::metadata(folder)?;
        tempfile::Builder::new().prefix(&format!("{name}.parts-")).tempdir_in(folder)
    }

    /// Moves a valid file from [`Destination::new_folder`] to the destination.
    pub fn receive(&self, file: &Path) -> io::Result<()> {
        if !self.is_replaceable {
            return io::copy(&mut File::open(file)?, &mut File::create(&self.path)?).map(drop);
        }
        if let Some(existing) = &self.existing {
            // Ignore a failure, since some file systems have no permissions to set.
            fs::set_permissions(file, existing.permissions()).ok();
        }
        fs::rename(file, &self.path)
    }
}

/// Turns text, which may come from a model, into part of a file name that any file system accepts.
pub fn short_name(text: &str) -> String {
    let plain = |character: char| if character.is_alphanumeric() || character == '.' { character } else { '_' };
    text.chars().take(MAX_NAME_CHARACTERS).map(plain).collect()
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
