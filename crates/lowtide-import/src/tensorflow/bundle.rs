//! Reads a SavedModel's checkpoint, which TensorFlow calls a tensor bundle.
//!
//! An index maps each key to a type, a shape and a range of bytes in one of the shard files.

use std::collections::{HashMap, HashSet};

use lowtide_error::{Result, bail, ensure, error};
use lowtide_ir::{Budget, Checksum, Lease, Storage, TensorType};

use super::proto::{DataType, PartialShape, Tensor, read_shape, stored_tensor};
use super::table;
use crate::folder::ModelFolder;
use crate::protobuf::Message;

pub(super) struct Bundle<'a> {
    folder: ModelFolder<'a>,
    budget: &'a Budget,
    shard_count: i64,
    /// The serialised `BundleEntryProto` of each wanted key.
    entries: HashMap<Vec<u8>, Vec<u8>>,
    /// Accounts for the memory of `entries`, and of the checksums that the runtime has yet to verify.
    lease: Lease,
}

impl<'a> Bundle<'a> {
    /// Reads the index of the SavedModel in `folder`, keeping the entries of the `wanted` keys.
    pub fn open(mut folder: ModelFolder<'a>, wanted: &HashSet<&[u8]>, budget: &'a Budget) -> Result<Self> {
        let index = folder.open("variables/variables.index");
        let index =
            index.map_err(|error| error.with_remedy("Copy the SavedModel's whole folder, with its variables"))?;
        let mut bundle = Self { folder, budget, shard_count: 0, entries: HashMap::new(), lease: budget.lease(0)? };
        let read = table::for_each_entry(&index, budget, |key, value| {
            if key.is_empty() {
                bundle.read_header(value)?;
            } else if wanted.contains(key) {
                bundle.lease.grow(160 + key.len() + value.len())?;
                bundle.entries.insert(key.to_vec(), value.to_vec());
            }
            Ok(())
        });
        read.map_err(|error| error.at("variables/variables.index"))?;
        Ok(bundle)
    }

    fn read_header(&mut self, header: &[u8]) -> Result<()> {
        let mut header = Message::new(header.to_vec().into(), self.budget);
        while let Some(field) = header.next_field()? {
            match field.number {
                1 => self.shard_count = field.int()?,
                2 => ensure!(field.int()? == 0, Unsupported, "the checkpoint was written on a big-endian machine"),
                _ => {}
            }
        }
        Ok(())
    }

    /// The value of the variable `name`, which is stored under `key`.
    pub fn tensor(&mut self, key: &str, name: &str) -> Result<Tensor> {
        let Some(entry) = self.entries.get(key.as_bytes()) else {
            bail!(Model, "the checkpoint has no tensor {key}. Its files may belong to another model");
        };
        self.budget.charge(256 + entry.len() / 16, 512)?;
        let mut entry = Message::new(entry.clone().into(), self.budget);
        let (mut data_type, mut shape) = (DataType::default(), PartialShape(Some(Vec::new())));
        let (mut shard, mut offset, mut size, mut crc) = (0, 0, 0, None);
        while let Some(field) = entry.next_field()? {
            match field.number {
                1 => data_type = DataType::new(field.int()?),
                2 => shape = read_shape(field.message()?)?,
                3 => shard = field.int()?,
                4 => offset = field.int()? as u64,
                5 => size = field.int()? as u64,
                6 => crc = Some(table::unmasked(field.fixed32()?)),
                7 => bail!(Unsupported, "{key} is partitioned into slices. Export the model without partitioning"),
                _ => {}
            }
        }
        let dtype = match data_type.dtype() {
            Ok(dtype) => dtype,
            Err(error) => return Ok(Tensor::Unsupported(error)),
        };
        let sizes = shape.complete().ok_or_else(|| error!(Model, "{key} has the incomplete shape {shape}"))?;
        let content = self.shard(shard)?.window(offset, size)?;
        if let Some(crc) = crc {
            let label = format!("variable `{}` ({})", name.escape_debug(), key.escape_debug());
            self.lease.grow(160 + label.capacity())?;
            content.expect(Checksum::Crc32c(crc), label)?;
        }
        stored_tensor(content, TensorType::new(dtype, sizes)?).map(Tensor::Whole)
    }

    fn shard(&mut self, number: i64) -> Result<Storage> {
        let count = self.shard_count;
        ensure!((0..count).contains(&number), Model, "the checkpoint refers to shard {number} of {count}");
        self.folder.open(&format!("variables/variables.data-{number:05}-of-{count:05}"))
    }
}
