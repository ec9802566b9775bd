//! Pictures, the image flags and the example model.

use std::fs;
use std::path::Path;

use serde_json::json;
use tempfile::NamedTempFile;

use crate::{DIGITS, Outcomes, assert_gives, expected, fixtures, lowtide, outputs, values};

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

#[test]
fn labels_may_be_saved_as_windows_saves_them() {
    let (file, text) = (NamedTempFile::new().unwrap(), "\u{feff}a\r\nß\r\nc\r\n");
    for bytes in [text.as_bytes().to_vec(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        fs::write(&file, bytes).unwrap();
        let run = lowtide("run identity.pt 1,3,2 --top 1 --labels").arg(file.path()).json();
        assert_eq!(outputs(&run)[0]["top"], json!([[{"index": 1, "label": "ß", "score": 3}]]));
    }
}

/// A file of the fixtures that `parts` names, with any other part as it is written.
fn joined(parts: &[&str]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    let bytes = parts.iter().flat_map(|part| fs::read(fixtures().join(part)).unwrap_or(part.as_bytes().to_vec()));
    fs::write(&file, bytes.collect::<Vec<_>>()).unwrap();
    file
}

#[test]
fn a_file_of_several_pictures_is_refused() {
    let sequences: [&[&str]; 8] = [
        &["rgb.jpg"; 5],
        &["preview.jpg", "progressive.jpg"],
        &["turned_6.jpg", "\0\0\0", "turned_6.jpg"],
        &["turned_6.jpg", "\r\n--frame\r\n\r\n", "turned_6.jpg"],
        &["rgb.jpg", "preview.jpg", "preview.jpg", "preview.jpg", "preview.jpg", "preview.jpg"],
        &["gain_map.jpg", "gain_map.jpg"],
        &["rgb.png", "rgb.png"],
        &["animated.png"],
    ];
    for parts in sequences {
        lowtide("run identity.pt").arg(joined(parts).path()).fails(1, &["several pictures", "ffmpeg"]);
    }
}

#[test]
fn a_photo_may_have_attachments() {
    let photos: [&[&str]; 4] = [
        &["rgb.jpg", "preview.jpg"],
        &["rgb.jpg", "../../../lowtide/tests/fixtures/feeds/h264.mp4"],
        &["turned_6.jpg", "DualShot_1", "rgb.jpg"],
        &["rgb.png", "trailing words"],
    ];
    for parts in photos {
        let pixels = &expected("pictures")[parts[0]];
        assert_gives(lowtide("run identity.pt --scale 1").arg(joined(parts).path()), pixels, 1e-4);
    }
}

/// `rgb.jpg` or `progressive.jpg` with another size in its frame header, so that decoding it would fail.
fn claiming(name: &str, side: u16) -> NamedTempFile {
    let (file, mut bytes) = (NamedTempFile::new().unwrap(), fs::read(fixtures().join(name)).unwrap());
    let header = bytes.windows(2).position(|marker| matches!(marker, [0xff, 0xc0 | 0xc2])).unwrap();
    bytes[header + 5..][..4].copy_from_slice(&side.to_be_bytes().repeat(2));
    fs::write(&file, bytes).unwrap();
    file
}

#[test]
fn a_picture_that_cannot_fit_is_refused_from_its_header() {
    for (name, size, phrase) in [("rgb.jpg", 1000, "no room"), ("progressive.jpg", 8, "no room to decode")] {
        let (file, words) = (claiming(name, 16000), format!("run identity.pt --size {size} --memory-limit 32M"));
        lowtide(&words).arg(file.path()).fails(1, &[file.path().to_str().unwrap(), phrase, "is needed"]);
    }
}

fn peak_bytes(picture: &Path) -> u64 {
    let run = lowtide("run identity.pt --size 4 --threads 1").args([picture; 2]).json();
    run["memory"]["peak_resident_bytes"].as_u64().unwrap()
}

#[test]
fn a_turned_picture_with_alpha_and_16_bits_is_held_once() {
    const SIDE: u32 = 1500;
    let (file, mut info) = (NamedTempFile::new().unwrap(), png::Info::with_size(SIDE, SIDE));
    (info.color_type, info.bit_depth) = (png::ColorType::Rgba, png::BitDepth::Sixteen);
    info.exif_metadata = Some(b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0".into());
    let mut encoder = png::Encoder::with_info(file.as_file(), info).unwrap();
    encoder.set_compression(png::Compression::NoCompression);
    encoder.write_header().unwrap().write_image_data(&vec![7; (SIDE * SIDE * 8) as usize]).unwrap();

    let (growth, pixels) = (peak_bytes(file.path()) - peak_bytes("rgb.png".as_ref()), u64::from(SIDE * SIDE * 6));
    assert!((pixels * 3 / 4..pixels * 3 / 2).contains(&growth), "{growth} bytes for {pixels}");
}
