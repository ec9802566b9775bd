//! A file opens if its importer is in the build, and is otherwise refused with the name of the missing feature.
//!
//! Run this with each feature alone too, as in `cargo test -p lowtide-import --no-default-features --features onnx`.

use std::path::Path;

use lowtide_error::ErrorKind;
use lowtide_import::{DiskFiles, ImportOptions};

#[test]
fn a_format_opens_or_names_its_feature() {
    let formats = [
        ("onnx/quantized.onnx", "ONNX", "`onnx`", cfg!(feature = "onnx")),
        ("tensorflow/keras_vision.pb", "TensorFlow", "`tensorflow`", cfg!(feature = "tensorflow")),
        ("tensorflow/version_2", "TensorFlow", "`tensorflow`", cfg!(feature = "tensorflow")),
        ("torch/residual.pt2", "torch.export", "`torch-export`", cfg!(feature = "torch-export")),
        ("torch/residual.traced.pt", "TorchScript", "`torchscript`", cfg!(feature = "torchscript")),
    ];
    for (file, format, feature, is_built) in formats {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(file);
        match lowtide_import::open(&path, &DiskFiles, &ImportOptions::default()) {
            Ok(program) => assert!(is_built && program.description().format.starts_with(format), "{file}"),
            Err(error) => {
                assert!(!is_built && error.kind() == ErrorKind::Unsupported, "{file}: {error}");
                assert!(error.message().contains(format) && error.message().contains(feature), "{file}: {error}");
            }
        }
    }
}
