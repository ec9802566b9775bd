//! Arrays and values in, and files out.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::{Outcomes, assert_gives, expected, fixtures, lowtide, outputs, values};

fn names(run: &Value) -> Vec<&str> {
    outputs(run).iter().map(|output| output["name"].as_str().unwrap()).collect()
}

#[test]
fn matches_pytorch_from_f32_and_from_f64_in_fortran_order() {
    for input in ["batch.npy", "input=batch.npy", "batch_f64.npy"] {
        assert_gives(lowtide("run classifier.pt").arg(input), &expected("classifier"), 1e-6);
    }
}

#[test]
fn reads_every_type_in_any_order_and_endianness() {
    for archive in ["plain.npz", "swapped.npz"] {
        let run = lowtide("run echo.pt").arg(archive).json();
        let dtypes: Vec<&str> = outputs(&run).iter().map(|output| output["dtype"].as_str().unwrap()).collect();
        assert_eq!(dtypes, ["bool", "u8", "i8", "u16", "i16", "u32", "i32", "i64", "f16", "f32", "f64"]);
        assert_eq!(outputs(&run)[0]["values"], (0..24).map(|at| at > 0).collect::<Value>());
        for output in &outputs(&run)[1..] {
            assert_eq!(output["shape"], json!([2, 3, 4]));
            assert_eq!(values(output), (0..24).map(f64::from).collect::<Vec<_>>(), "{archive}: {output}");
        }
    }
}

#[test]
fn binds_files_and_values_by_name_and_in_order() {
    let spellings = [
        "named.npz count=2 gain=2",
        "unnamed.npz 2 2.0",
        "gain=2 shift=10.0 [1.0,2,3] 2",
        "x=1.,2,3 shift=10 count=2 gain=2",
    ];
    for inputs in spellings {
        let run = lowtide(&format!("run mixed.pt {inputs}")).json();
        assert_eq!(names(&run), ["output_0", "output_1_first", "output_2"]);
        let results: Vec<Vec<f64>> = outputs(&run).iter().map(values).collect();
        assert_eq!(results, [vec![22.0, 24.0, 26.0], vec![1.0, 2.0], vec![3.0]], "{inputs}");
    }
    assert_eq!(values(&outputs(&lowtide("run mixed.pt named.npz -1").json())[0]), [11.0, 12.0, 13.0]);
}

#[test]
fn writes_the_bytes_that_numpy_writes() {
    let folder = tempfile::tempdir().unwrap();
    let (array, archive) = (folder.path().join("out.npy"), folder.path().join("out.NPZ"));
    lowtide("run identity.pt batch.npy -o").arg(&array).text();
    assert_eq!(fs::read(array).unwrap(), fs::read(fixtures().join("batch.npy")).unwrap());

    let written = lowtide("run echo.pt swapped.npz -o").arg(&archive).json();
    assert_eq!(outputs(&lowtide("run echo.pt").arg(&archive).json()), outputs(&written));
}

#[test]
fn tells_files_by_content_whatever_their_name() {
    let folder = tempfile::tempdir().unwrap();
    let odd = folder.path().join("a=b é.jpg");
    fs::copy(fixtures().join("batch.npy"), &odd).unwrap();
    assert_gives(lowtide("run classifier.pt").arg(&odd), &expected("classifier"), 1e-6);

    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(&fs::read(odd).unwrap()).unwrap();
    drop(writer);
    assert_gives(lowtide("run classifier.pt /dev/stdin").stdin(reader), &expected("classifier"), 1e-6);
}

#[test]
fn archives_and_pictures_come_through_a_pipe() {
    for (model, name) in [("echo.pt", "swapped.npz"), ("identity.pt", "turned_6.jpg")] {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(&fs::read(fixtures().join(name)).unwrap()).unwrap();
        drop(writer);
        let piped = lowtide(&format!("run {model} /dev/stdin")).stdin(reader).json();
        assert_eq!(outputs(&piped), outputs(&lowtide(&format!("run {model} {name}")).json()));
    }
}

#[test]
fn arrays_saved_one_after_another_are_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, fs::read(fixtures().join("batch.npy")).unwrap().repeat(2)).unwrap();
    lowtide("run identity.pt").arg(file.path()).fails(1, &["several arrays"]);
}

#[test]
fn names_from_a_model_stay_text() {
    let folder = tempfile::tempdir().unwrap();
    let archive = folder.path().join("out.npz");
    let text = lowtide("run odd_names.pt 1 -o").arg(&archive).text();
    assert!(text.contains(r#"\u{1b}[2J"\nred: scalar:i64"#) && !text.contains('\x1b'), "{text}");
    assert_eq!(names(&lowtide("run odd_names.pt 1").json()), ["\x1b[2J\"\nred", "../up", "scores:0"]);
    assert_eq!(names(&lowtide("run echo.pt").arg(&archive).json()), ["_[2J\"_red", "_/up", "scores:0"]);
}

#[test]
fn a_closed_pipe_still_gets_the_file_written() {
    let folder = tempfile::tempdir().unwrap();
    let (array, (reader, writer)) = (folder.path().join("out.npy"), std::io::pipe().unwrap());
    drop(reader);
    let output =
        lowtide("run identity.pt batch.npy -o").arg(&array).stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
    assert!(array.exists());
}
