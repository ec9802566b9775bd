//! What the command reads beside models: .npy, .npz and EXIF, and shapes, literals and sizes as people type them.
//!
//! These readers are private to the command, so their files are compiled in here, with the few names that they use.

#![no_main]

extern crate self as lowtide;

#[path = "../../crates/lowtide-cli/src/files/exif.rs"]
mod exif;
#[path = "../../crates/lowtide-cli/src/literal.rs"]
mod literal;
#[path = "../../crates/lowtide-cli/src/files/npy.rs"]
mod npy;
#[path = "../../crates/lowtide-cli/src/files/npz.rs"]
mod npz;
#[path = "../../crates/lowtide-cli/src/shape.rs"]
mod shape;

use libfuzzer_sys::{Corpus, fuzz_target};
use lowtide_memory::{Bytes};
use lowtide_error::{Error, Result, error};
use lowtide_import::Parameter;
use lowtide_ir::{Array, DType, Layout, Scalar, TensorType, Tree};

fn damaged(format: &str, cause: impl std::fmt::Display) -> Error {
    error!(Input, "the {format} file is damaged: {cause}")
}

/// What was read must come back the same from a file that lowtide writes.
fn arrays(data: &[u8]) {
    if let Ok(array) = npy::read(data) {
        let mut written = Vec::new();
        npy::write(&array, &mut written).unwrap();
        assert_eq!(npy::read(&written), Ok(array));
    }
    if let Ok(arrays) = npz::read(data) {
        let mut written = Vec::new();
        if npz::write(&arrays, &mut written).is_ok() {
            assert_eq!(npz::read(&written).map(|again| again.len()), Ok(arrays.len()));
        }
    }
}

fn words(text: &str) {
    _ = text.parse::<shape::ShapeFlag>();
    _ = text.parse::<Bytes>();
    for (annotation, dtype) in [(None, None), (None, Some(DType::U8)), (Some("Tuple[float, float]"), None)] {
        _ = literal::parse(text, &Parameter { annotation: annotation.map(Into::into), dtype, ..Parameter::default() });
    }
}

fuzz_target!(|data: &[u8]| -> Corpus {
    lowtide_fuzz::watch(data, || {
        arrays(data);
        let stored = Layout::contiguous(&[1, 2, 5, 3]);
        assert_eq!(exif::upright(stored.clone(), data).extent(), stored.extent());
        if let Ok(text) = str::from_utf8(data) {
            words(text);
        }
    })
});
