//! Tensors kept in files beside the model.

use lowtide_ir::{Result, Storage, error};

use crate::folder::ModelFolder;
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

    /// The tensor's bytes, `expected` of them unless the location gives a length.
    pub fn open(&self, folder: &mut ModelFolder, expected: u64) -> Result<Storage> {
        let window = folder.open(&self.file)?.window(self.offset, self.length.unwrap_or(expected));
        window.map_err(|error| error.at(self.file.escape_debug()))
    }
}
