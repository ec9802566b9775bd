//! Tensors kept in files beside the model, which may name no file outside its folder.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use lowtide_ir::{Result, Storage, ensure, error};

use crate::Files;
use crate::protobuf::Message;

/// A tensor's `external_data`.
#[derive(Default)]
pub struct Location {
    file: String,
    offset: u64,
    length: Option<u64>,
}

impl Location {
    pub fn add_entry(&mut self, mut entry: Message) -> Result<()> {
        let (mut key, mut value) = (String::new(), String::new());
        while let Some(field) = entry.next_field()? {
            match field.number {
                1 => key = field.string()?,
                2 => value = field.string()?,
                _ => {}
            }
        }
        let number = || value.parse().map_err(|_| error!(Model, "external data has {key} {value:?}, not a number"));
        match key.as_str() {
            "offset" => self.offset = number()?,
            "length" => self.length = Some(number()?),
            "location" => self.file = value,
            _ => {}
        }
        Ok(())
    }
}

pub struct ExternalFiles<'a> {
    model: &'a Path,
    files: &'a dyn Files,
    /// By real path, so that no spelling opens a file twice.
    opened: HashMap<PathBuf, Storage>,
}

impl<'a> ExternalFiles<'a> {
    pub fn new(model: &'a Path, files: &'a dyn Files) -> Self {
        Self { model, files, opened: HashMap::new() }
    }

    /// The tensor's bytes, `expected` of them unless the location gives a length.
    pub fn open(&mut self, location: &Location, expected: u64) -> Result<Storage> {
        let path = self.resolve(Path::new(&location.file))?;
        let file = match self.opened.get(&path) {
            Some(file) => file.clone(),
            None => self.files.open(&path)?,
        };
        let window = file.window(location.offset, location.length.unwrap_or(expected));
        self.opened.insert(path, file);
        window.map_err(|error| error.at(location.file.escape_debug()))
    }

    /// Download caches link both the model and its data into one folder of blobs. So where the model is itself a link,
    /// its data may also be a link to a neighbour of the model's real file.
    fn resolve(&self, name: &Path) -> Result<PathBuf> {
        const OUTSIDE: &str = "Keep the data in the model's folder, as plain files";
        let stays_below = name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(stays_below, Model, "its data is at {name:?}, outside the model's folder. {OUTSIDE}");
        let real = |path: &Path| {
            path.canonicalize().map_err(|cause| {
                error!(Model, "its data is in {path:?}, which cannot be opened: {cause}")
                    .with_remedy("Copy that file along with the model")
            })
        };
        let folder = self.model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let (folder, model) = (real(folder)?, real(self.model)?);
        let data = real(&folder.join(name))?;
        ensure!(
            data.starts_with(&folder) || data.parent() == model.parent(),
            Model,
            "its data is at {name:?}, a link that leaves the model's folder. {OUTSIDE}"
        );
        Ok(data)
    }
}
