//! Errors for the files that users open by mistake, such as checkpoints, Keras files and failed downloads.
//!
//! Each is identified by its first bytes or by the names in its archive, so that the error can say what the file is and
//! how to get a model from it.

use lowtide_error::{Error, Result, error};

#[cfg(any(feature = "torch-export", feature = "torchscript"))]
use crate::zip::Archive;

/// The magic number that `torch.save` wrote before it used ZIP archives.
const PRE_ZIP_TORCH_SAVE: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const EXPORT_FROM_PYTORCH: &str = "Build the model in PyTorch, load the weights into it, and save it with \
    `torch.jit.trace(model.eval(), example).save(\"model.pt\")` or \
    `torch.export.save(torch.export.export(model.eval(), (example,)), \"model.pt2\")`";
const EXPORT_FROM_KERAS: &str =
    "Load it in Keras, write a SavedModel with `model.export(\"folder\")`, and open that folder";
const HTML_TAGS: [&str; 6] = ["<!doctype html", "<html", "<head", "<body", "<title", "<h1"];
pub(crate) const FORMATS: &str =
    "lowtide opens TorchScript, torch.export, ONNX, TensorFlow GraphDef and SavedModel files";

/// The error for a ZIP archive that is in neither of PyTorch's supported layouts.
#[cfg(any(feature = "torch-export", feature = "torchscript"))]
pub(crate) fn explain_other_archive(archive: &Archive) -> Result<Error> {
    Ok(if archive.contains("serialized_exported_program.json") {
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

/// The error for a file that starts with `head`, if that marks a known kind of file which is not a model.
pub(crate) fn explain_other_file(head: &[u8]) -> Option<Error> {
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

/// The error for what a failed download or clone leaves in place of a file. Weights never start like these, so this
/// check is safe for files of raw data too.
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

pub(crate) fn is_safetensors(head: &[u8]) -> bool {
    head.get(4..9) == Some(b"\0\0\0\0{")
}

fn contains(bytes: &[u8], needle: &[u8]) -> bool {
    bytes.windows(needle.len()).any(|window| window == needle)
}

pub(crate) fn is_text(head: &[u8]) -> bool {
    head.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
}
