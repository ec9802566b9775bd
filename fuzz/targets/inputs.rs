//! Fuzzes what the command reads apart from models: .npy and .npz files, JPEG and PNG pictures, and the shapes,
//! literals and sizes that people type.
//!
//! These readers are private to the command, so their source files are compiled in here.

#![no_main]

#[path = "../../crates/lowtide-cli/src/files/mod.rs"]
mod files;
#[path = "../../crates/lowtide-cli/src/literal.rs"]
mod literal;
#[path = "../../crates/lowtide-cli/src/shape.rs"]
mod shape;

use std::io::Read;

use libfuzzer_sys::{Corpus, fuzz_target};
use lowtide::{Bytes, DType, Parameter, Tensor};
use tempfile::NamedTempFile;

use crate::files::{Contents, npy, npz};

/// Replaces the command's check with that of a small machine, so that a header which claims a huge size is refused.
mod host_memory {
    pub fn check(bytes: usize, what: impl std::fmt::Display) -> lowtide::Result<()> {
        lowtide_error::ensure!(bytes <= 1 << 20, MemoryLimit, "no room for {what}");
        Ok(())
    }
}

/// Returns the contents of the .npy file that lowtide would write for an array.
fn saved(array: &Tensor) -> impl Read {
    std::io::Cursor::new([&npy::header(&array.ty()), array.as_bytes().unwrap()].concat())
}

fn assert_same(read: &Tensor, again: &Tensor) {
    assert_eq!((read.ty(), read.as_bytes()), (again.ty(), again.as_bytes()));
}

/// An array must survive being written and read again, and a picture must decode to the type that its header gave.
fn read_file(data: &[u8]) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, data).unwrap();
    match files::read(file.path()) {
        Ok(Contents::Array(array)) => assert_same(&array, &npy::read(saved(&array), None).unwrap()),
        Ok(Contents::Archive(arrays)) => {
            let copy = NamedTempFile::new().unwrap();
            let entries = arrays.iter().map(|(name, array)| (name.as_str(), Ok(saved(array))));
            if npz::write(entries, copy.reopen().unwrap()).is_ok() {
                let again = npz::read(copy.reopen().unwrap()).unwrap();
                assert_eq!(again.len(), arrays.len());
                arrays.iter().zip(&again).for_each(|(read, again)| assert_same(&read.1, &again.1));
            }
        }
        Ok(Contents::Picture(picture)) => {
            for keeps_grey in [false, true] {
                if let (Ok(needs), Ok(pixels)) = (picture.needs(keeps_grey), picture.decode(keeps_grey)) {
                    assert_eq!(pixels.ty(), needs.pixels);
                }
            }
        }
        Ok(Contents::Video) | Err(_) => {}
    }
}

fn parse_word(text: &str) {
    _ = text.parse::<shape::ShapeFlag>();
    _ = text.parse::<Bytes>();
    for (annotation, dtype) in [(None, None), (None, Some(DType::U8)), (Some("Tuple[float, float]"), None)] {
        _ = literal::parse(text, &Parameter { annotation: annotation.map(Into::into), dtype, ..Parameter::default() });
    }
}

fuzz_target!(|data: &[u8]| -> Corpus {
    lowtide_fuzz::watch(data, || {
        read_file(data);
        if let Ok(text) = str::from_utf8(data) {
            parse_word(text);
        }
    })
});
