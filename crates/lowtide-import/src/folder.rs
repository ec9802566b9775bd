//! Opens the files that a model refers to: ONNX's external data, and a SavedModel's variables.
//!
//! Their names come from an untrusted file, so each is resolved through any symbolic links, and is refused if it lies
//! outside the model's folder.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use lowtide_error::{Result, ensure, error};
use lowtide_ir::Storage;

use crate::not_a_model::explain_failed_download;
use crate::program::Files;

/// How much of a file's start is read to tell a failed download from weights.
const HEAD_BYTES: u64 = 128;

/// The folder of one model, and the files in it that have been opened so far.
pub(crate) struct ModelFolder<'a> {
    model: &'a Path,
    files: &'a dyn Files,
    /// The open files by the name that the model uses. Every tensor names its file again, and resolving a name takes a
    /// system call for each part of its path.
    by_name: HashMap<String, Storage>,
    /// The same files by their resolved paths, so that two names for one file share a descriptor.
    by_real_path: HashMap<PathBuf, Storage>,
}

impl<'a> ModelFolder<'a> {
    /// Starts from the folder that holds the file `model`.
    pub fn new(model: &'a Path, files: &'a dyn Files) -> Self {
        Self { model, files, by_name: HashMap::new(), by_real_path: HashMap::new() }
    }

    /// Opens the file at the relative path `name`, or returns it again if it is already open.
    pub fn open(&mut self, name: &str) -> Result<Storage> {
        const MAX_NAMES: usize = 1 << 14;
        if let Some(file) = self.by_name.get(name) {
            return Ok(file.clone());
        }
        ensure!(self.by_name.len() < MAX_NAMES, Model, "the model names more than the limit of {MAX_NAMES} files");
        let path = self.resolve(Path::new(name))?;
        let file = self.by_real_path.get(&path).cloned().map_or_else(|| self.files.open(&path), Ok)?;
        if let Some(refusal) = explain_failed_download(&file.window(0, file.size().min(HEAD_BYTES))?.to_vec()?) {
            return Err(refusal.at(name.escape_debug()));
        }
        self.by_real_path.insert(path, file.clone());
        self.by_name.insert(name.to_owned(), file.clone());
        Ok(file)
    }

    /// The real path of `name`, provided that it stays inside the model's folder.
    ///
    /// There is one exception. Download caches link both the model and its data into one folder of blobs, and build
    /// tools link both into a copy of the folder. So if the model is itself a link, its data may be a link to a file
    /// beside the model's real file, or to the same relative path there.
    fn resolve(&self, name: &Path) -> Result<PathBuf> {
        const OUTSIDE: &str = "Keep the data in the model's folder, as plain files";
        let stays_below = name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(stays_below, Model, "its data is at {name:?}, outside the model's folder. {OUTSIDE}");
        let real = |path: &Path| {
            self.files.real_path(path).map_err(|cause| {
                error!(Model, "its data is in {path:?}, which cannot be opened: {cause}")
                    .with_remedy("Copy that file along with the model")
            })
        };
        let folder = self.model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let (folder, model) = (real(folder)?, real(self.model)?);
        let data = real(&folder.join(name))?;
        ensure!(
            data.starts_with(&folder) || data.parent() == model.parent() || data == model.with_file_name(name),
            Model,
            "its data is at {name:?}, a link that leaves the model's folder. {OUTSIDE}"
        );
        Ok(data)
    }
}
