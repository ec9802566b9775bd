//! Tells a file's format from its content, and explains the files that hold no runnable model.

use std::path::{Path, PathBuf};

use lowtide_error::{Error, Result, bail, error};
use lowtide_ir::{Budget, Storage};

use crate::Files;
use crate::zip::Archive;

const HEAD_BYTES: u64 = 4096;
const PRE_ZIP_TORCH_SAVE: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const EXPORT_FROM_PYTORCH: &str = "Build the model in PyTorch, load the weights into it, and save it with \
    `torch.jit.trace(model.eval(), example).save(\"model.pt\")` or \
    `torch.export.save(torch.export.export(model.eval(), (example,)), \"model.pt2\")`";
const EXPORT_FROM_KERAS: &str =
    "Load it in Keras, write a SavedModel with `model.export(\"folder\")`, and open that folder";
const HTML_TAGS: [&str; 6] = ["<!doctype html", "<html", "<head", "<body", "<title", "<h1"];
const FORMATS: &str = "lowtide opens TorchScript, torch.export, ONNX, TensorFlow GraphDef and SavedModel files";

pub(crate) enum Format {
    TorchScript(Archive),
    TorchExport(Archive),
    Onnx(Storage),
    TensorFlow(TensorFlowFile),
}

/// A protobuf message of TensorFlow's.
pub(crate) struct TensorFlowFile {
    pub file: Storage,
    /// Where `file` is, also when the user named its folder.
    pub path: PathBuf,
    /// A `SavedModel` message, as opposed to a bare `GraphDef`.
    pub saved_model: bool,
    /// In protobuf's text format.
    pub text: bool,
}

pub(crate) fn recognise(path: &Path, files: &dyn Files, budget: &Budget) -> Result<Format> {
    let path = if path.is_dir() { saved_model_in(path)? } else { path.to_owned() };
    let file = files.open(&path)?;
    let head = file.window(0, file.size().min(HEAD_BYTES))?.to_vec()?;
    // A safetensors file starts with a length, which may be any two bytes.
    if head.starts_with(b"PK") && !is_safetensors(&head) {
        return recognise_archive(Archive::open(file, budget)?);
    }
    if let Some(refusal) = explain_other_file(&head) {
        return Err(refusal);
    }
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

fn recognise_archive(archive: Archive) -> Result<Format> {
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
    Err(if archive.contains("serialized_exported_program.json") {
        error!(Unsupported, "the file is in the torch.export layout of PyTorch 2.7 or older")
            .with_remedy("Export the model again with PyTorch 2.9 or later, or save it with `torch.jit.trace`")
    } else if archive.contains("model.json") {
        error!(Unsupported, "the file is a TorchScript archive of 2019 (model.json), which PyTorch no longer reads")
            .with_remedy("Export the model again, or load and save it with PyTorch 1.4")
    } else if archive.contains("data.pkl") {
        explain_torch_save(&archive.read("data.pkl")?.bytes)
    } else if archive.contains("config.json") && archive.names().any(|name| name.starts_with("model.weights")) {
        error!(Model, "the file is a Keras archive, which needs Keras to rebuild its layers. {EXPORT_FROM_KERAS}")
    } else {
        error!(Model, "the file is a ZIP archive, but not a model. If a model is inside, unpack it first. {FORMATS}")
    })
}

fn explain_torch_save(pickle: &[u8]) -> Error {
    // A pickled `nn.Module` carries its attribute dictionary, and a state dict does not.
    let pickle = &pickle[..pickle.len().min(1 << 20)];
    let holds = if contains(pickle, b"_parameters") || contains(pickle, b"\x80\x02c__main__\n") {
        "a pickled Python model (`torch.save(model)`): weights and class names, but not the classes' code"
    } else {
        "weights only (a `torch.save` checkpoint), and no computation"
    };
    error!(Model, "the file holds {holds}. {EXPORT_FROM_PYTORCH}")
}

fn explain_other_file(head: &[u8]) -> Option<Error> {
    let at = |offset: usize, magic: &[u8]| head.get(offset..).is_some_and(|rest| rest.starts_with(magic));
    Some(if head.is_empty() {
        error!(Model, "the file is empty. Copy, download or export it again")
    } else if is_safetensors(head) {
        error!(Model, "the file holds weights only (safetensors), and no computation. {EXPORT_FROM_PYTORCH}")
    } else if head[0] == 0x80 && (at(2, PRE_ZIP_TORCH_SAVE) || at(11, PRE_ZIP_TORCH_SAVE)) {
        explain_torch_save(head)
    } else if head[0] == 0x80 && matches!(head.get(1), Some(2..=5)) {
        error!(Model, "the file is a Python pickle, which holds no computation. {FORMATS}")
    } else if let Some(refusal) = explain_failed_download(head) {
        refusal
    } else if head.trim_ascii_start().starts_with(b"{") && is_text(head) {
        error!(Model, "the file is JSON, such as a configuration or a server's error, and not a model. {FORMATS}")
    } else if at(0, b"\x89HDF\r\n\x1a\n") {
        error!(Model, "the file is Keras HDF5 (.h5), which needs Keras to rebuild its layers. {EXPORT_FROM_KERAS}")
    } else if at(4, b"TFL3") {
        error!(Unsupported, "the file is a TensorFlow Lite model")
            .with_remedy("Open the SavedModel that it was converted from, or convert it to ONNX with tf2onnx")
    } else if at(0, b"GGUF") {
        error!(Unsupported, "the file holds weights only (GGUF), and no computation. {FORMATS}")
    } else if at(0, b"\x1f\x8b") || at(257, b"ustar") {
        error!(Model, "the file is a gzip or tar archive. Unpack it, and open the model inside")
    } else {
        return None;
    })
}

/// What a download or a clone leaves in the place of a file. No file of weights starts like these.
pub(crate) fn explain_failed_download(head: &[u8]) -> Option<Error> {
    let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii_start().to_ascii_lowercase();
    Some(if text.starts_with(b"version https://git-lfs") {
        error!(Model, "the file is a Git LFS pointer, not the model. Fetch the real file with `git lfs pull`")
    } else if text.starts_with(b"<") && HTML_TAGS.iter().any(|tag| contains(&text, tag.as_bytes())) && is_text(head) {
        error!(Model, "the file is an HTML page, not a model. Download it again, from the link to the raw file")
    } else if text.starts_with(b"<?xml version") {
        error!(Model, "the file is an XML document, such as a server's error, and not a model. Download it again")
    } else {
        return None;
    })
}

fn is_safetensors(head: &[u8]) -> bool {
    head.get(4..9) == Some(b"\0\0\0\0{")
}

fn contains(bytes: &[u8], needle: &[u8]) -> bool {
    bytes.windows(needle.len()).any(|window| window == needle)
}

fn is_text(head: &[u8]) -> bool {
    head.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
}

/// The first field name of a text protobuf, after any comments.
fn first_word(head: &[u8]) -> &[u8] {
    let mut lines = head.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii_start);
    let line = lines.find(|line| !line.is_empty() && line[0] != b'#').filter(|line| is_text(line)).unwrap_or_default();
    line.split(|byte| !byte.is_ascii_lowercase() && *byte != b'_').next().unwrap_or_default()
}

/// ONNX and SavedModel files start alike, but only ONNX has a graph in field 7 or operator sets in field 8.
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
