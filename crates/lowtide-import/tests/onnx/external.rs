//! Tests that external data is found inside the model's folder, and refused outside it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use lowtide_error::ErrorKind;
use tempfile::TempDir;

use crate::reference::open;
use crate::{assert_fails, fixture, folder};

const DATA: &str = "external.data";

/// A temporary folder with the data in it, and the path of a model in its subfolder that looks for it at `location`.
fn model_naming(location: &str) -> (TempDir, PathBuf) {
    assert_eq!(location.len(), DATA.len(), "another length would need the file's other lengths changed");
    let (root, mut bytes) = (TempDir::new().unwrap(), fs::read(fixture("external")).unwrap());
    for start in 0..=bytes.len() - DATA.len() {
        if bytes[start..].starts_with(DATA.as_bytes()) {
            bytes[start..][..DATA.len()].copy_from_slice(location.as_bytes());
        }
    }
    let model = root.path().join("model/model.onnx");
    fs::create_dir_all(root.path().join("model/sub")).unwrap();
    fs::write(&model, bytes).unwrap();
    fs::copy(folder().join(DATA), root.path().join("tensor.bin")).unwrap();
    (root, model)
}

fn beside(model: &Path, name: &str) -> PathBuf {
    model.with_file_name(name)
}

#[test]
fn a_subfolder_is_within_reach() {
    let (root, model) = model_naming("sub/inner.bin");
    fs::rename(root.path().join("tensor.bin"), beside(&model, "sub/inner.bin")).unwrap();
    open(&model).unwrap();
}

#[test]
fn paths_that_leave_the_folder_are_refused() {
    for location in ["../tensor.bin", "/no/such/file"] {
        let (_root, model) = model_naming(location);
        assert_fails(open(&model), ErrorKind::Model, &[location, "outside the model's folder"]);
    }
}

#[test]
fn a_link_that_leaves_the_folder_is_refused() {
    let (root, model) = model_naming(DATA);
    symlink(root.path().join("tensor.bin"), beside(&model, DATA)).unwrap();
    assert_fails(open(&model), ErrorKind::Model, &["a link that leaves"]);
}

#[test]
fn a_model_and_its_data_may_be_links_into_one_cache() {
    let (root, model) = model_naming(DATA);
    symlink(root.path().join("tensor.bin"), beside(&model, DATA)).unwrap();
    fs::rename(&model, root.path().join("blob")).unwrap();
    symlink("../blob", &model).unwrap();
    open(&model).unwrap();
}

#[test]
fn missing_and_short_data_are_named() {
    let (_root, model) = model_naming(DATA);
    assert_fails(open(&model), ErrorKind::Model, &[DATA, "Copy that file"]);
    fs::write(beside(&model, DATA), [0; 2000]).unwrap();
    assert_fails(open(&model), ErrorKind::Model, &[DATA, "cut short"]);
}
