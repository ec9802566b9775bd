//! Finds the parameters, buffers and constants of an exported program in its archive.

use std::collections::HashMap;

use lowtide_error::{Result, bail, ensure, error};
use lowtide_ir::Storage;

use super::schema::{self, Payloads, Size};
use crate::aten::StoredTensor;
use crate::zip::Archive;

pub(super) struct Weights<'a> {
    archive: &'a Archive,
    folders: Vec<(&'static str, Payloads)>,
    /// The opened entries by name, because several tensors can share one.
    storages: HashMap<String, Storage>,
}

impl<'a> Weights<'a> {
    pub fn open(archive: &'a Archive, model: &str) -> Result<Self> {
        ensure!(
            !archive.contains(&format!("data/weights/{model}.pt")),
            Unsupported,
            "the file is in the torch.export layout of PyTorch 2.8. Load and save it with PyTorch 2.9 or later"
        );
        let folders = ["weights", "constants"].into_iter().map(|folder| {
            let name = format!("data/{folder}/{model}_{folder}_config.json");
            Ok((folder, schema::parse(&name, &archive.read(&name)?.bytes, &archive.budget)?))
        });
        Ok(Self { archive, folders: folders.collect::<Result<_>>()?, storages: HashMap::new() })
    }

    pub fn stored_bytes(&self) -> u64 {
        self.storages.values().map(Storage::size).sum()
    }

    pub fn tensor(&mut self, name: &str) -> Result<StoredTensor> {
        let found = self.folders.iter().find_map(|(folder, payloads)| Some((folder, payloads.config.get(name)?)));
        let (folder, payload) =
            found.ok_or_else(|| error!(Model, "the file lacks the tensor `{name}`. Export it again"))?;
        let (false, Some(meta)) = (payload.use_pickle, &payload.tensor_meta) else {
            bail!(
                Unsupported,
                "`{name}` is a tensor subclass, such as a quantised weight. Export plain floating-point weights"
            );
        };
        let entry = format!("data/{folder}/{}", payload.path_name);
        self.archive.budget.spend(entry.len() / 8)?;
        let storage = self.storages.get(&entry).cloned().map_or_else(|| self.archive.tensor(&entry, name), Ok)?;
        self.storages.insert(entry, storage.clone());
        // A symbolic size becomes -1, which `StoredTensor::new` refuses.
        let number = |size: &Size| size.fixed().unwrap_or(-1);
        let [sizes, strides] = [&meta.sizes, &meta.strides].map(|sizes| sizes.iter().map(number).collect::<Vec<_>>());
        let tensor = StoredTensor::new(
            storage,
            schema::dtype(meta.dtype)?,
            number(&meta.storage_offset),
            &sizes,
            &strides,
            &self.archive.budget,
        );
        tensor.map_err(|error| error.at(name))
    }
}
