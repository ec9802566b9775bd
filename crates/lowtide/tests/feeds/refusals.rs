//! Bad sources and options each get a clear error or a counted skip, and no message has a password.

use lowtide::{ErrorKind, FeedOptions, ModelOptions, Pixels, Region, Runtime};

use crate::mock::{Camera, PASSWORD, Script};
use crate::setup::{Setup, assert_fails, fixture};
use crate::support::*;

scenarios!(bad_files, bad_options, bad_cameras, a_cut_off_file_gives_what_it_has, a_damaged_sample_is_skipped);
scenarios!(a_misplaced_address_keeps_its_password);
scenarios!(on_cpu, "needs libavcodec": random_damage_never_breaks_the_decoder);
scenarios!(on_cpu, "needs libavcodec": a_missing_library_says_how_to_get_it);

fn bad_files(setup: &Setup) {
    let runtime = runtime(setup);
    let refuse =
        |path: &std::path::Path, words| assert_fails(runtime.open_feed(path, &options(|_| {})), ErrorKind::Feed, words);
    refuse(&video("sound.mp4"), &["sound.mp4", "no video track"]);
    refuse(&video("sound.mkv"), &["no video track"]);
    refuse(&video("mpeg4.mp4"), &["mp4v", "H.264 and H.265"]);
    refuse(&video("vp9.webm"), &["V_VP9", "H.264 and H.265"]);
    refuse(&video("transport.ts"), &["transport stream", "ffmpeg"]);
    refuse(&video("answers.json"), &["not an MP4"]);
    refuse(&video("."), &["folder"]);
    refuse("absent.mp4".as_ref(), &["absent.mp4", "No such file"]);
    refuse(scratch(b"").path(), &["empty"]);
    refuse(scratch(&std::fs::read(video("h264.mp4")).unwrap()[..4000]).path(), &["cut short", "moov"]);
    refuse(scratch(&std::fs::read(video("camera.h265")).unwrap()[..40]).path(), &["no H.264 or H.265 picture"]);
    for (brands, kind) in [(b"avif\0\0\0\0mif1", "an AVIF still"), (b"mif1\0\0\0\0heic", "a HEIC still")] {
        let picture = scratch(&[&b"\0\0\0\x14ftyp"[..], brands, b"\0\0\0\x0cmeta\0\0\0\0"].concat());
        assert_fails(runtime.open_feed(picture.path(), &options(|_| {})), ErrorKind::Feed, &[kind, "PNG"]);
    }
    assert_eq!(feed_entries(&runtime), []);
}

fn a_misplaced_address_keeps_its_password(setup: &Setup) {
    let (runtime, address) = (runtime(setup), format!("rtsp://ann:{PASSWORD}@camera/live"));
    let (mut as_entry, mut as_input) = (ModelOptions::default(), ModelOptions::default());
    (as_entry.entry, as_input.image_inputs) = (Some(address.clone()), vec![address.clone()]);
    for error in [
        runtime.load(&address, &ModelOptions::default()).unwrap_err(),
        lowtide::inspect(&address, &ModelOptions::default()).unwrap_err(),
        runtime.load(fixture("segmenter.pt"), &as_entry).unwrap_err(),
        runtime.load(fixture("segmenter.pt"), &as_input).unwrap_err(),
        address.parse::<lowtide::Device>().unwrap_err(),
    ] {
        assert!(error.message().contains("ann:***@camera") && !error.message().contains(PASSWORD), "{error}");
    }
}

fn bad_options(setup: &Setup) {
    let (runtime, plain) = (runtime(setup), FeedOptions::default);
    for (options, word) in [
        (plain().with_frames(0), "frames"),
        (plain().with_size(0, 5), "sides"),
        (plain().with_size(5, 5).with_pixels(Pixels::Nv12), "NV12"),
        (plain().with_timeout(std::time::Duration::MAX), "timeout"),
        (plain().with_crop(Region { left: 100, top: 0, width: 71, height: 9 }), "170 wide"),
        (plain().with_crop(Region { left: usize::MAX, top: 0, width: 1, height: 1 }), "outside"),
    ] {
        assert_fails(runtime.open_feed(video("h264.mp4"), &options), ErrorKind::Input, &[word]);
    }
}

#[track_caller]
fn refuse_camera(runtime: &Runtime, url: &str, word: &str) {
    let error = runtime.open_feed(url, &FeedOptions::default()).unwrap_err();
    assert!(error.kind() == ErrorKind::Feed && error.message().contains(word), "{error:?}");
    assert!(!error.message().contains(PASSWORD), "{error:?}");
}

fn bad_cameras(setup: &Setup) {
    let runtime = runtime(setup);
    let camera = Camera::start(Script { wants_password: true, ..Script::default() });
    refuse_camera(&runtime, &camera.url_with("hunter22"), "refused the user name or password");
    refuse_camera(&runtime, &camera.url().replace("ann:hunter2@", ""), "wants a user name");
    refuse_camera(&runtime, &format!("{}?password={PASSWORD}", camera.url()), "no such stream");
    refuse_camera(&runtime, &camera.url().replace("rtsp://", "http://"), "rtsp://");
    refuse_camera(&runtime, &camera.url().replace("://", ":/"), "No such file");

    let feed = runtime.open_feed(camera.url(), &FeedOptions::default()).unwrap();
    let shown = format!("{feed:?} {:?} {:?} {}", feed.stats(), runtime.memory(), runtime.memory());
    assert!(shown.contains("rtsp://ann:***@127.0.0.1") && !shown.contains(PASSWORD), "{shown}");
    drop(feed);

    for (description, word) in [("m=video 0 RTP/AVP 26\r\n", "codec is JPEG"), ("m=audio 0 RTP/AVP 0\r\n", "no video")]
    {
        camera.shared.script.lock().unwrap().description = Some(description);
        refuse_camera(&runtime, &camera.url(), word);
    }
    // The local end of a connection holds a port on which nobody listens.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let holder = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    refuse_camera(&runtime, &format!("rtsp://ann:{PASSWORD}@{}/", holder.local_addr().unwrap()), "Connection refused");
}

fn a_cut_off_file_gives_what_it_has(setup: &Setup) {
    let runtime = runtime(setup);
    for name in ["h265.mp4", "fragmented.mp4", "h264.mkv", "live.mkv"] {
        let whole = std::fs::read(video(name)).unwrap();
        let file = scratch(&whole[..whole.len() * 2 / 3]);
        let feed = runtime.open_feed(file.path(), &FeedOptions::default()).unwrap();
        let mut reads: Vec<_> = feed.iter().map(|frame| frame.map(|frame| identify(name, frame.tensor()))).collect();
        assert_fails(reads.pop().unwrap(), ErrorKind::Feed, &["cut short"]);
        let seen: Vec<usize> = reads.into_iter().map(|read| read.unwrap().unwrap()).collect();
        assert!(seen.len() >= 8 && seen.is_sorted(), "{name}: {seen:?}");
    }
}

fn a_damaged_sample_is_skipped(setup: &Setup) {
    let runtime = runtime(setup);
    for name in ["h264.mp4", "h265.mp4", "live.mkv"] {
        let mut damaged = std::fs::read(video(name)).unwrap();
        // It is longer than any picture.
        let middle = damaged.len() * 2 / 5;
        damaged[middle..middle + 1500].fill(0xff);
        let file = scratch(&damaged);
        let feed = runtime.open_feed(file.path(), &FeedOptions::default()).unwrap();
        let seen: Vec<_> = feed.iter().map(|frame| identify(name, frame.unwrap().tensor())).collect();
        assert!(seen.len() < 24 && seen.last() == Some(&Some(23)) && feed.stats().damaged > 0, "{name}: {seen:?}");
    }
}

fn random_damage_never_breaks_the_decoder(setup: &Setup) {
    let (runtime, mut state) = (Runtime::new(&setup.options().with_memory_limit(64 << 20)).unwrap(), 1u64);
    let mut random = |below: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % below
    };
    let (names, mut noticed) = (answers().keys().cloned().collect::<Vec<_>>(), 0);
    let rounds = setup.count(150, 20_000);
    for name in names.iter().cycle().take(rounds) {
        let mut bytes = std::fs::read(video(name)).unwrap();
        for _ in 0..=random(8) {
            let at = random(bytes.len());
            bytes[at] = random(256) as u8;
        }
        let file = scratch(&bytes);
        let outcome = runtime.open_feed(file.path(), &FeedOptions::default()).and_then(|feed| {
            while feed.read(PATIENCE)?.is_some() {}
            Ok(feed.stats().damaged)
        });
        if let Err(error) = &outcome {
            assert!(matches!(error.kind(), ErrorKind::Feed | ErrorKind::MemoryLimit), "{name}: {error:?}");
        }
        noticed += usize::from(outcome != Ok(0));
    }
    assert!((rounds / 5..rounds * 9 / 10).contains(&noticed), "{noticed}");
    assert_eq!(feed_entries(&runtime), []);
}

fn a_missing_library_says_how_to_get_it(setup: &Setup) {
    // SAFETY: the scenario has its process to itself, and no thread of it reads the environment yet.
    unsafe { std::env::set_var("LOWTIDE_LIBAVCODEC", video("answers.json")) };
    let opened = runtime(setup).open_feed(video("h264.mp4"), &FeedOptions::default());
    assert_fails(opened, ErrorKind::Feed, &["LOWTIDE_LIBAVCODEC", "answers.json", "apt install ffmpeg"]);
}
