//! Recognises a file's format from its content, never from its name.
//!
//! PyTorch's formats are ZIP archives, and are told apart by the names of their entries. ONNX and TensorFlow files are
//! protobuf messages, which have no magic number, so they are told apart by the tags of their first fields.

use std::path::{Path, PathBuf};

use lowtide_error::{Result, bail, error};
use lowtide_ir::{Budget, Storage};

#[cfg(any(feature = "torch-export", feature = "torchscript"))]
use crate::not_a_model::explain_other_archive;
use crate::not_a_model::{FORMATS, explain_other_file, is_safetensors, is_text};
use crate::program::Files;
#[cfg(any(feature = "torch-export", feature = "torchscript"))]
use crate::zip::Archive;

/// How much of the file's start is examined.
const HEAD_BYTES: u64 = 4096;
/// A recognised file, opened as far as recognising it required.
pub(crate) enum Format {
    #[cfg(any(feature = "torch-export", feature = "torchscript"))]
    TorchScript(Archive),
    #[cfg(any(feature = "torch-export", feature = "torchscript"))]
    TorchExport(Archive),
    Onnx(Storage),
    TensorFlow(TensorFlowFile),
}

#[cfg(not(all(feature = "onnx", feature = "tensorflow", feature = "torch-export", feature = "torchscript")))]
impl Format {
    /// The error for a file of this format, in a build without its importer.
    pub fn importer_left_out(&self) -> lowtide_error::Error {
        let (format, feature) = match self {
            #[cfg(any(feature = "torch-export", feature = "torchscript"))]
            Self::TorchScript(_) => ("TorchScript", "torchscript"),
            #[cfg(any(feature = "torch-export", feature = "torchscript"))]
            Self::TorchExport(_) => ("torch.export", "torch-export"),
            Self::Onnx(_) => ("ONNX", "onnx"),
            Self::TensorFlow(_) => ("TensorFlow", "tensorflow"),
        };
        error!(Unsupported, "the file is in the {format} format, and this build of lowtide has no importer for it")
            .with_remedy(format_args!("Build lowtide with the Cargo feature `{feature}`"))
    }
}

/// A TensorFlow file, and which of the four kinds it is.
pub(crate) struct TensorFlowFile {
    pub file: Storage,
    /// The path of `file` itself, even if the user named its folder.
    pub path: PathBuf,
    /// Whether it is a `SavedModel` message, as opposed to a bare `GraphDef`.
    pub saved_model: bool,
    /// Whether it is in protobuf's text format.
    pub text: bool,
}

pub(crate) fn recognise(path: &Path, files: &dyn Files, budget: &Budget) -> Result<Format> {
    let path = if path.is_dir() { saved_model_in(path)? } else { path.to_owned() };
    let file = files.open(&path)?;
    let head = file.window(0, file.size().min(HEAD_BYTES))?.to_vec()?;
    // A safetensors file starts with the length of its header, whose low bytes may happen to be `PK`.
    if head.starts_with(b"PK") && !is_safetensors(&head) {
        return recognise_archive(file, budget);
    }
    if let Some(refusal) = explain_other_file(&head) {
        return Err(refusal);
    }
    // A binary message starts with a tag, `field_number << 3 | wire_type`. Each arm lists the fields that can come
    // first.
    let (saved_model, text) = match (first_word(&head), head[0]) {
        (b"node" | b"library" | b"versions", _) => (false, true),
        (b"saved_model_schema_version" | b"meta_graphs", _) => (true, true),
        (_, 0x08 | 0x12 | 0x3a | 0x42) if has_onnx_fields(&file) => return Ok(Format::Onnx(file)),
        (_, 0x08) => (true, false),
        (_, 0x0a | 0x12 | 0x22) if !is_text(&head) => (false, false),
        _ => bail!(Model, "the file is not a model in a known format. {FORMATS}"),
    };
    Ok(Format::TensorFlow(TensorFlowFile { file, path, saved_model, text }))
}

fn saved_model_in(folder: &Path) -> Result<PathBuf> {
    let found = ["saved_model.pb", "saved_model.pbtxt"].iter().map(|name| folder.join(name)).find(|path| path.exists());
    found.ok_or_else(|| {
        error!(Model, "{} is a folder with no saved_model.pb in it", folder.display())
            .with_remedy("Name a model file, or the folder that holds saved_model.pb")
    })
}

/// A build without PyTorch's importers has no ZIP reader, so it cannot tell their two formats apart.
#[cfg(not(any(feature = "torch-export", feature = "torchscript")))]
fn recognise_archive(_: Storage, _: &Budget) -> Result<Format> {
    bail!(
        Unsupported,
        "the file is a ZIP archive, as TorchScript and torch.export models are, and this build of lowtide has no \
         importer for either. Build lowtide with the Cargo feature `torchscript` for a .pt file, or `torch-export` for \
         a .pt2 file"
    )
}

#[cfg(any(feature = "torch-export", feature = "torchscript"))]
fn recognise_archive(file: Storage, budget: &Budget) -> Result<Format> {
    let archive = Archive::open(file, budget)?;
    if archive.names().any(|name| name.contains("aotinductor/")) && !archive.contains("models/model.json") {
        bail!(
            Unsupported,
            "the file is an AOTInductor package, which holds machine code for PyTorch and no graph. Save the exported \
             program itself, with `torch.export.save(program, \"model.pt2\")`"
        );
    }
    if archive.contains("archive_format") {
        return Ok(Format::TorchExport(archive));
    }
    if archive.contains("constants.pkl") {
        return Ok(Format::TorchScript(archive));
    }
    Err(explain_other_archive(&archive)?)
}

/// The first field name of a text protobuf, after any comments.
fn first_word(head: &[u8]) -> &[u8] {
    let mut lines = head.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii_start);
    let line = lines.find(|line| !line.is_empty() && line[0] != b'#').filter(|line| is_text(line)).unwrap_or_default();
    line.split(|byte| !byte.is_ascii_lowercase() && *byte != b'_').next().unwrap_or_default()
}

/// ONNX and SavedModel files start with the same tag, but only ONNX has a graph (field 7) or opsets (field 8).
fn has_onnx_fields(file: &Storage) -> bool {
    let mut offset = 0;
    for _ in 0..64 {
        let Some(tag) = read_varint(file, &mut offset) else { break };
        let Some(value) = read_varint(file, &mut offset) else { break };
        match (tag >> 3, tag & 7) {
            (7 | 8, 2) => return true,
            (_, 2) => offset = offset.saturating_add(value),
            (_, 0) => {}
            _ => break,
        }
    }
    false
}

fn read_varint(file: &Storage, offset: &mut u64) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let mut byte = [0];
        file.read_at(*offset, &mut byte).ok()?;
        *offset += 1;
        value |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            return Some(value);
        }
    }
    None
}
