//! Tests that files which users open by mistake get a helpful error, and that a model cannot read outside its folder.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use lowtide_import::{DiskFiles, ImportOptions};
use tempfile::TempDir;

const SAVED_MODEL: &str = "tensorflow/version_2";
const SHARD: &str = "variables/variables.data-00000-of-00001";
const SAVED_MODEL_FILES: [&str; 3] = ["saved_model.pb", "variables/variables.index", SHARD];
const POINTER: &[u8] = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 12345\n";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// Creates a temporary folder with copies of the named fixtures of `family`.
fn copies(family: &str, names: &[&str]) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("variables")).unwrap();
    for name in names {
        fs::write(folder.path().join(name), fs::read(fixture(family).join(name)).unwrap()).unwrap();
    }
    folder
}

fn refusal(model: &Path) -> Option<String> {
    lowtide_import::open(model, &DiskFiles, &ImportOptions::default()).err().map(|error| error.to_string())
}

#[track_caller]
fn assert_says(model: &Path, words: &str) {
    let refusal = refusal(model);
    assert!(refusal.as_ref().is_some_and(|refusal| refusal.contains(words)), "{refusal:?} lacks {words:?}");
}

/// Returns each test model as a temporary folder, the name to open in it, and its files.
fn models() -> Vec<(TempDir, &'static str, &'static [&'static str])> {
    let models: [(_, _, &[_]); 7] = [
        ("torch", "residual.traced.pt", &["residual.traced.pt"]),
        ("torch", "residual.pt2", &["residual.pt2"]),
        ("onnx", "quantized.onnx", &["quantized.onnx"]),
        ("onnx", "external.onnx", &["external.onnx", "external.data"]),
        ("tensorflow", "keras_vision.pb", &["keras_vision.pb"]),
        (SAVED_MODEL, "", &SAVED_MODEL_FILES),
        ("tensorflow/version_1", "", &["saved_model.pbtxt"]),
    ];
    models.into_iter().map(|(family, model, files)| (copies(family, files), model, files)).collect()
}

/// Calls `check` with each model and each of its files, and restores the file afterwards.
fn for_each_file(check: impl Fn(&Path, &Path, &[u8])) {
    for (folder, model, files) in models() {
        for file in files.iter().map(|name| folder.path().join(name)) {
            let whole = fs::read(&file).unwrap();
            check(&folder.path().join(model), &file, &whole);
            fs::remove_file(&file).unwrap();
            fs::write(&file, whole).unwrap();
        }
    }
}

#[test]
fn a_download_that_was_cut_off() {
    for_each_file(|model, file, whole| {
        // The shard ends with an object graph, which nothing reads.
        let needed = if file.ends_with(SHARD) { 24 } else { whole.len() };
        for sevenths in 1..7 {
            fs::write(file, &whole[..needed * sevenths / 7]).unwrap();
            assert_says(model, "cut short");
        }
    });
}

#[test]
fn what_a_failed_download_leaves() {
    let pages: [&[u8]; 3] = [
        b"<!DOCTYPE html>\n<html lang=\"en\">",
        "\u{feff}<!-- Not found -->\r\n<HTML><HEAD>".as_bytes(),
        b"<?xml version=\"1.0\"?>\n<!DOCTYPE html PUBLIC",
    ];
    let others = [(POINTER, "Git LFS pointer"), (b"<?xml version=\"1.0\"?><Error>AccessDenied</Error>", "XML")];
    for_each_file(|model, file, _| {
        for (content, words) in pages.map(|page| (page, "HTML page")).into_iter().chain(others) {
            fs::write(file, content).unwrap();
            assert_says(model, words);
        }
    });
}

#[test]
fn safetensors_whatever_the_length_of_its_header() {
    let file = tempfile::NamedTempFile::new().unwrap();
    // These lengths have the same first bytes as a pickle, a ZIP archive, gzip and ONNX.
    for length in [0x0280u64, 0x4b50, 0x8b1f, 0x08] {
        fs::write(&file, [&length.to_le_bytes()[..], b"{\"__metadata__\":{}}"].concat()).unwrap();
        assert_says(file.path(), "safetensors");
    }
    fs::write(&file, b"{\"error\": \"Repository not found\"}").unwrap();
    assert_says(file.path(), "JSON");
}

#[test]
fn a_pipe_is_never_opened() {
    for_each_file(|model, file, _| {
        fs::remove_file(file).unwrap();
        assert!(Command::new("mkfifo").arg(file).status().unwrap().success());
        assert_says(model, "not a regular file");
    });
}

#[test]
fn variables_may_not_link_out_of_the_folder() {
    for name in [SHARD, "variables/variables.index", "variables"] {
        let (model, elsewhere) = (copies(SAVED_MODEL, &SAVED_MODEL_FILES), TempDir::new().unwrap());
        fs::rename(model.path().join(name), elsewhere.path().join("moved")).unwrap();
        symlink(elsewhere.path().join("moved"), model.path().join(name)).unwrap();
        assert_says(model.path(), "a link that leaves");
    }
}

#[test]
fn a_saved_model_may_be_all_links_into_a_cache_or_a_copy() {
    let (original, blobs) = (copies(SAVED_MODEL, &SAVED_MODEL_FILES), TempDir::new().unwrap());
    let (mirror, snapshot) = (copies(SAVED_MODEL, &[]), copies(SAVED_MODEL, &[]));
    for (number, name) in SAVED_MODEL_FILES.iter().enumerate() {
        let (file, blob) = (original.path().join(name), blobs.path().join(number.to_string()));
        fs::copy(&file, &blob).unwrap();
        symlink(file, mirror.path().join(name)).unwrap();
        symlink(blob, snapshot.path().join(name)).unwrap();
    }
    assert_eq!([refusal(mirror.path()), refusal(snapshot.path())], [None, None]);
}
