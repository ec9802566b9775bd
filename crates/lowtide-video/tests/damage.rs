//! Tests the parsers without a decoder, on intact streams and on truncated and corrupted copies of them.

use std::path::Path;

use lowtide_error::ErrorKind;
use lowtide_video::fuzzing::count_pictures;

/// Each stream, with the number of pictures that would go to the decoder. An edit list decodes more than it shows.
const STREAMS: [(&str, usize); 15] = [
    ("h264.mp4", 24),
    ("h265.mp4", 24),
    ("fragmented.mp4", 24),
    ("half-fragmented.mp4", 24),
    ("edited.mp4", 16 + 24),
    ("rare-444.mp4", 3),
    ("rare-interlaced.mp4", 3),
    ("h264.mkv", 24),
    ("live.mkv", 24),
    ("camera.h264", 24),
    ("reordered.h265", 24),
    ("open.h264", 24),
    ("open.h265", 24),
    ("h264.rtsp", 3),
    ("h265.rtsp", 3),
];

fn read(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../lowtide/tests/fixtures/feeds").join(name)).unwrap()
}

/// Returns the number of pictures, or `None` if the stream is refused. Damage may go unnoticed, but it must never cause
/// a panic or an internal error.
fn outcome(name: &str, bytes: &[u8]) -> Option<usize> {
    count_pictures(bytes).inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Feed, "{name}: {error}")).ok()
}

#[test]
fn intact_streams_give_every_picture() {
    for (name, pictures) in STREAMS {
        assert_eq!(count_pictures(&read(name)), Ok(pictures), "{name}");
    }
}

#[test]
fn a_cut_never_adds_pictures() {
    for (name, pictures) in STREAMS {
        let whole = read(name);
        for len in (0..whole.len()).step_by(29) {
            assert!(outcome(name, &whole[..len]) <= Some(pictures), "{name} cut at {len}");
        }
    }
}

#[test]
fn damage_is_refused_or_passed_over() {
    let mut state = 7u64;
    let mut random = |below: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % below
    };
    for (name, pictures) in STREAMS {
        let (whole, mut noticed) = (read(name), 0);
        for _ in 0..600 {
            let mut bytes = whole.clone();
            for _ in 0..=random(4) {
                // Favour both ends of the file, where the headers and indexes are.
                let (near, last) = (random(1200), bytes.len() - 4);
                let at = [near, last - near, random(last)][random(3)];
                let word = [0, 1, u32::MAX, i32::MAX as u32, random(1 << 31) as u32][random(5)].to_be_bytes();
                let len = 1 + random(4);
                bytes[at..at + len].copy_from_slice(&word[4 - len..]);
            }
            noticed += usize::from(outcome(name, &bytes) != Some(pictures));
        }
        assert!(noticed > 10, "{name}: {noticed}");
    }
}
