//! Reads ONNX's external data: tensors that are stored in files beside the model.

use std::collections::BTreeMap;

use lowtide_error::{Result, error};
use lowtide_ir::{Checksum, Storage};

use crate::folder::ModelFolder;
use crate::protobuf::Message;

/// Where a tensor is stored, from the entries of its `external_data`.
#[derive(Default)]
pub struct Location {
    file: String,
    offset: u64,
    length: Option<u64>,
    /// The SHA-1 of the whole file.
    digest: Option<[u8; 20]>,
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
            "checksum" => self.digest = parse_digest(&value),
            "location" => self.file = value,
            _ => {}
        }
        Ok(())
    }
}

/// Parses a SHA-1 in hexadecimal. The standard does not say how a digest is written, so any other form is not verified.
fn parse_digest(text: &str) -> Option<[u8; 20]> {
    let bytes = (0..text.len()).step_by(2).map(|at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok());
    bytes.collect::<Option<Vec<u8>>>()?.try_into().ok()
}

/// The files that a model's tensors name.
pub struct ExternalData<'a> {
    folder: ModelFolder<'a>,
    /// The digest of each file. It is `None` if the file's tensors disagree, which means that the exporter hashed each
    /// tensor, and not the whole file as the standard says.
    digests: BTreeMap<String, Option<[u8; 20]>>,
}

impl<'a> ExternalData<'a> {
    pub fn new(folder: ModelFolder<'a>) -> Self {
        Self { folder, digests: BTreeMap::new() }
    }

    /// The tensor's bytes. Their length is `expected`, unless the location gives one.
    pub fn open(&mut self, location: &Location, expected: u64) -> Result<Storage> {
        let Location { file, offset, length, digest } = location;
        let window = self.folder.open(file)?.window(*offset, length.unwrap_or(expected));
        if digest.is_some() {
            let known = self.digests.entry(file.clone()).or_insert(*digest);
            *known = known.filter(|known| Some(*known) == *digest);
        }
        window.map_err(|error| error.at(file.escape_debug()))
    }

    /// Registers the digests for the runtime to verify. Call it after all tensors have been opened.
    pub fn expect_digests(mut self) -> Result<()> {
        for (file, digest) in self.digests {
            if let Some(digest) = digest {
                self.folder.open(&file)?.expect(Checksum::Sha1(digest), "the model's external data".into())?;
            }
        }
        Ok(())
    }
}
