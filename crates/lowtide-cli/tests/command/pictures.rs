//! Pictures, the image flags and the example model.

use serde_json::json;

use crate::{DIGITS, Outcomes, assert_gives, expected, lowtide, outputs, values};

#[test]
fn the_example_reads_its_digit_as_pytorch_does() {
    let words = format!("run {DIGITS}/digits.pt {DIGITS}/seven.png --labels {DIGITS}/labels.txt --top 2");
    assert_gives(&mut lowtide(&words), &expected("digits"), 1e-5);
    let top = outputs(&lowtide(&words).json())[0]["top"][0].clone();
    assert_eq!((&top[0]["index"], &top[0]["label"], top.as_array().unwrap().len()), (&json!(7), &json!("seven"), 2));

    let text = lowtide(&words).text();
    let best = text.lines().skip_while(|line| !line.starts_with("output: 1x10:f32")).nth(1);
    assert!(best.is_some_and(|line| line.ends_with(" seven")), "{text}");
    assert!(text.contains("memory on cpu") && text.contains("digits.pt weights"), "{text}");
}

#[test]
fn decodes_every_kind_of_picture_as_pillow_does() {
    for (name, pixels) in expected("pictures").as_object().unwrap() {
        assert_gives(lowtide("run identity.pt --scale 1").arg(name), pixels, 1e-4);
    }
}

#[test]
fn image_flags_do_what_pytorch_does() {
    for (flags, tensor) in expected("flags").as_object().unwrap() {
        assert_gives(&mut lowtide(&format!("run identity.pt rgb.png {flags}")), tensor, 1e-5);
    }
}

#[test]
fn a_declared_shape_gives_the_size_layout_and_channels() {
    assert_gives(&mut lowtide("run declared.onnx rgb.png"), &expected("declared"), 1e-5);
}

#[test]
fn each_of_several_pictures_gets_a_result_and_a_row_of_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let (file, pictures) = (folder.path().join("all.npy"), ["rgb.png", "turned_6.jpg", "deep.png"]);
    let run = lowtide("run classifier.pt --size 8").args(pictures).arg("-o").arg(&file).json();
    let mut rows = Vec::new();
    for (index, picture) in pictures.into_iter().enumerate() {
        let alone = lowtide("run classifier.pt --size 8").arg(picture).json();
        assert_eq!(run["results"][index], alone["results"][0]);
        assert_eq!(run["results"][index]["picture"], picture);
        rows.extend(values(&outputs(&alone)[0]));
    }
    assert_gives(lowtide("run identity.pt").arg(&file), &json!({"shape": [3, 5], "values": rows}), 0.0);
}
