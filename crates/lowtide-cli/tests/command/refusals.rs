//! Bad input gets its cause, its remedy and a failing exit status.

use std::fs;

use serde_json::Value;

use crate::{DIGITS, Outcomes, fixtures, lowtide};

#[test]
fn models_that_cannot_run_say_why() {
    lowtide("run checkpoint.pt batch.npy").fails(1, &["weights", "torch.jit"]);
    lowtide("run quantised.pt batch.npy").fails(1, &["quantis", "float"]);
    lowtide("run spectral.pt batch.npy").fails(1, &["linalg_inv"]);
    lowtide("run nowhere.pt batch.npy").fails(1, &["nowhere.pt"]);
    lowtide("run rgb.png classifier.pt").fails(1, &["rgb.png"]);
}

#[test]
fn inputs_that_do_not_suit_the_model_say_why() {
    lowtide("plan classifier.pt --shape 1x4x8x8").fails(1, &["expects shape Nx3xHxW", "1x4x8x8"]);
    lowtide("run classifier.pt integers.npy").fails(1, &["expects f32", "i32"]);
    lowtide("run classifier.pt rgb.png").fails(1, &["at their own size", "--size"]);
    lowtide("run classifier.pt").fails(1, &["\"input\" is missing", "input=FILE"]);
    lowtide("run classifier.pt batch.npy batch.npy").fails(1, &["too many inputs", "takes \"input\""]);
    lowtide("run classifier.pt y=batch.npy").fails(1, &["no input named \"y\"", "takes \"input\""]);
    lowtide("run mixed.pt named.npz x=1 2").fails(1, &["\"x\" is given twice"]);
    lowtide("run mixed.pt named.npz count=two").fails(1, &["takes a value of type int, not \"two\""]);
    lowtide("run mixed.pt named.npz count=2.5").fails(1, &["takes a value of type int"]);
    lowtide("run identity.pt [[1],[2,3]]").fails(1, &["equal length"]);
    lowtide("plan classifier.pt").fails(1, &["--shape input="]);
    lowtide("run classifier.pt batch.npy --memory-limit 1K").fails(1, &["no room", "Raise the memory limit"]);
    let refused = lowtide("run classifier.pt batch.npy --memory-limit 1K --json").output().unwrap();
    let error = serde_json::from_slice::<serde_json::Value>(&refused.stdout).unwrap()["error"].take();
    assert_eq!(error["limit_bytes"], 1024);
    assert!(error["needed_bytes"].as_u64().unwrap() > error["available_bytes"].as_u64().unwrap());
    lowtide(&format!("run classifier.pt batch.npy --labels {DIGITS}/labels.txt")).fails(1, &["10 labels", "2x5"]);
}

#[test]
fn files_that_cannot_be_used_say_why() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("out.npy");
    lowtide("run identity.pt objects.npy").fails(1, &["objects.npy", "Python objects", "astype"]);
    lowtide("run identity.pt missing.npy").fails(1, &["missing.npy", "Check the path"]);
    lowtide("run identity.pt expected.json").fails(1, &["not a .npy, .npz, JPEG or PNG"]);
    lowtide("run identity.pt classifier.pt").fails(1, &["ZIP archive", "numpy.savez"]);
    lowtide("run identity.pt .").fails(1, &["cannot be read"]);
    lowtide("run identity.pt 1 -o out.txt").fails(1, &["Use .npy"]);
    lowtide("run identity.pt 1 -o nowhere/out.npy").fails(1, &["cannot write nowhere/out.npy"]);
    lowtide("run odd_names.pt 1 -o").arg(&file).fails(1, &["3 arrays", "Use .npz"]);
    lowtide("run identity.pt runs/lr=0.2.npy").fails(1, &["runs/lr=0.2.npy: there is no such file"]);
    lowtide("run identity.pt x=runs/lr=0.2.npy").fails(1, &["runs/lr=0.2.npy: it cannot be read"]);
    lowtide("run identity.pt photo.avif").fails(1, &["photo.avif", "an AVIF picture", "Convert it"]);
    assert!(!file.exists());
}

#[test]
fn files_that_are_cut_short_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("cut");
    for name in ["batch.npy", "named.npz", "rgb.png", "rgb.jpg", "progressive.jpg"] {
        let bytes = fs::read(fixtures().join(name)).unwrap();
        for len in [9, 60, bytes.len() / 2, bytes.len() - 25] {
            fs::write(&file, &bytes[..len]).unwrap();
            lowtide("run identity.pt").arg(&file).fails(1, &["cut short or damaged"]);
        }
    }
    fs::write(&file, b"").unwrap();
    lowtide("run identity.pt").arg(&file).fails(1, &["empty"]);
}

#[test]
fn flags_that_cannot_be_understood_say_how_to_write_them() {
    lowtide("plan classifier.pt --shape Nx3").fails(2, &["1x3x112x112"]);
    lowtide("plan classifier.pt --shape 1x3:complex").fails(2, &["not an element type", "f32"]);
    lowtide("run classifier.pt --memory-limit lots").fails(2, &["512M"]);
    lowtide("run classifier.pt --device tpu").fails(2, &["cpu, cuda"]);
    lowtide("run classifier.pt --mean 0,5").fails(2, &["point for decimals"]);
    lowtide("bench classifier.pt --seconds nan").fails(2, &["number of seconds"]);
    lowtide("run classifier.pt rgb.png --size 0").fails(1, &["size"]);
    lowtide("run classifier.pt batch.npy --threads 0").fails(1, &["threads must be"]);
    lowtide("run classifier.pt batch.npy --precision f16").fails(1, &["f32"]);
}

#[test]
fn json_callers_get_the_kind_of_error() {
    let kinds = [("spectral.pt batch.npy", "unsupported"), ("checkpoint.pt", "model"), ("classifier.pt", "input")];
    for (words, kind) in kinds {
        let output = lowtide(&format!("run --json {words}")).output().unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["error"]["kind"], kind);
    }
}
