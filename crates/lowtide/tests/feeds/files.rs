//! Tests that files give the same frames as FFmpeg, in number, order, time and colour.

use std::time::Duration;

use lowtide::{Device, FeedOptions, FeedState, Image, Pixels, Region, Tensor};
use serde_json::json;

use crate::setup::{Setup, fixture, floats};
use crate::support::*;

scenarios!(
    frames_agree_with_ffmpeg,
    crop_and_channel_order_only_move_bytes,
    scaling_is_a_triangle_filter,
    a_change_of_size_is_followed,
    a_file_can_stand_in_for_a_camera,
    a_frame_goes_into_a_model
);

fn frames_agree_with_ffmpeg(setup: &Setup) {
    let runtime = runtime(setup);
    for (name, answer) in &answers() {
        // The copy has no extension, so its kind must be recognised from its content.
        let copy = scratch(&std::fs::read(video(name)).unwrap());
        let opened = runtime.open_feed(copy.path(), &FeedOptions::default());
        // Only some GPUs support these formats, and the others must refuse them.
        let may_be_refused = ["rare-422.mp4", "rare-444.mp4", "rare-gray.mp4"].contains(&name.as_str());
        if setup.device != Device::Cpu && may_be_refused && opened.is_err() {
            crate::setup::assert_fails(opened, lowtide::ErrorKind::Feed, &["this GPU cannot decode", "on the CPU"]);
            continue;
        }
        let (feed, mut times) = (opened.unwrap(), Vec::new());
        for (index, frame) in feed.iter().map(|frame| frame.expect(name)).enumerate() {
            assert_eq!(json!(frame.tensor().shape()[..2]), answer["size"], "{name}");
            assert_eq!((frame.number(), identify(name, frame.tensor())), (index as u64, Some(index)), "{name}");
            times.push((frame.time().as_secs_f64() * 1000.0).round() as u64);
        }
        assert_eq!(json!(times), answer["milliseconds"], "{name}");
        let stats = feed.stats();
        assert_eq!((stats.state, stats.dropped, stats.damaged, stats.skipped), (FeedState::Ended, 0, 0, 0), "{name}");
        if let Some(checksum) = answer.get("nv12_md5") {
            let feed = runtime.open_feed(copy.path(), &FeedOptions::default().with_pixels(Pixels::Nv12)).unwrap();
            assert_eq!(md5(play(&feed).concat()), *checksum, "{name}");
        }
    }
}

fn cut(pixels: &[u8], width: usize, region: Region) -> Vec<u8> {
    let rows = pixels.chunks(3 * width).skip(region.top).take(region.height);
    rows.flat_map(|row| &row[3 * region.left..][..3 * region.width]).copied().collect()
}

fn crop_and_channel_order_only_move_bytes(setup: &Setup) {
    let runtime = runtime(setup);
    for name in ["h264.mp4", "turned-left.mp4", "turned-over.mp4", "turned-right.mp4"] {
        let whole = next(&open(&runtime, name));
        for [left, top, width, height] in [[3, 5, 100, 41], [4, 2, 7, 8], [145, 145, 1, 1]] {
            let crop = Region { left, top, width, height };
            let feed = runtime.open_feed(video(name), &FeedOptions::default().with_crop(crop).with_pixels(Pixels::Bgr));
            let (frame, mut expected) =
                (next(&feed.unwrap()), cut(&bytes(whole.tensor()), whole.tensor().shape()[1], crop));
            expected.chunks_mut(3).for_each(<[u8]>::reverse);
            assert_eq!((frame.tensor().shape(), bytes(frame.tensor())), (&[height, width, 3][..], expected), "{name}");
        }
    }
}

/// A reference implementation of Pillow's bilinear filter, written from its definition.
fn scaled(pixels: &[u8], from: (usize, usize), to: (usize, usize)) -> Vec<u8> {
    let taps = |source: usize, target: usize, index: usize| {
        let scale = source as f64 / target as f64;
        let weight = |at: usize| 1.0 - (at as f64 + 0.5 - (index as f64 + 0.5) * scale).abs() / scale.max(1.0);
        (0..source).map(|at| (at, weight(at))).filter(|(_, weight)| *weight > 0.0).collect::<Vec<_>>()
    };
    let columns: Vec<_> = (0..to.1).map(|x| taps(from.1, to.1, x)).collect();
    let mut result = Vec::new();
    for rows in (0..to.0).map(|y| taps(from.0, to.0, y)) {
        for (columns, channel) in columns.iter().flat_map(|columns| (0..3).map(move |channel| (columns, channel))) {
            let all = rows.iter().flat_map(|(y, a)| columns.iter().map(move |(x, b)| (y * from.1 + x, a * b)));
            let sum: f64 = all.clone().map(|(at, weight)| f64::from(pixels[3 * at + channel]) * weight).sum();
            result.push((sum / all.map(|(_, weight)| weight).sum::<f64>()).round() as u8);
        }
    }
    result
}

fn scaling_is_a_triangle_filter(setup: &Setup) {
    let (runtime, crop) = (runtime(setup), Region { left: 11, top: 6, width: 101, height: 80 });
    for name in ["h264.mp4", "turned-left.mp4"] {
        let cropped = FeedOptions::default().with_crop(crop);
        let source = play(&runtime.open_feed(video(name), &cropped).unwrap()).pop().unwrap();
        for (height, width) in [(23, 37), (40, 130), (97, 101), (1, 1)] {
            let feed = runtime.open_feed(video(name), &cropped.clone().with_size(height, width)).unwrap();
            let expected = scaled(&source, (crop.height, crop.width), (height, width));
            assert!(largest_difference(&play(&feed).pop().unwrap(), &expected) <= 1, "{name} at {height}x{width}");
        }
    }
}

fn a_change_of_size_is_followed(setup: &Setup) {
    let (runtime, parts) = (runtime(setup), [("reordered.h264", 24), ("larger.h264", 6), ("camera.h264", 24)]);
    let file = scratch(&parts.map(|(name, _)| std::fs::read(video(name)).unwrap()).concat());
    let feed = runtime.open_feed(file.path(), &FeedOptions::default()).unwrap();
    let first = next(&feed);
    for (name, index) in parts.iter().flat_map(|&(name, count)| (0..count).map(move |index| (name, index))).skip(1) {
        assert_eq!(identify(name, next(&feed).tensor()), Some(index), "{name}");
    }
    assert!(feed.read(PATIENCE).unwrap().is_none());
    assert_eq!(identify("reordered.h264", first.tensor()), Some(0));
    let fixed = runtime.open_feed(file.path(), &FeedOptions::default().with_size(20, 30)).unwrap();
    assert_eq!(play(&fixed).iter().map(Vec::len).collect::<Vec<_>>(), [20 * 30 * 3; 54]);
}

fn a_file_can_stand_in_for_a_camera(setup: &Setup) {
    let start = std::time::Instant::now();
    let live = options(|options| (options.realtime, options.repeat) = (true, true));
    let feed = runtime(setup).open_feed(video("h264.mp4"), &live).unwrap();
    wait_until(|| feed.stats().dropped > 24);
    let frame = next(&feed);
    assert!(frame.number() > 24 && frame.time() <= start.elapsed(), "{frame:?}");
    assert_eq!(frame.time(), Duration::from_millis(40 * frame.number()));
    assert_eq!(identify("h264.mp4", frame.tensor()), Some(frame.number() as usize % 24));
}

fn a_frame_goes_into_a_model(setup: &Setup) {
    let runtime = runtime(setup);
    let image = Image { size: Some((20, 26)), ..Image::default() };
    let model = runtime.load(fixture("segmenter.pt"), &setup.exact().with_image(image)).unwrap();
    let (feed, mut addresses) = (open(&runtime, "h265.mp4"), std::collections::BTreeSet::new());
    for frame in feed.iter().map(Result::unwrap) {
        assert_eq!(frame.tensor().device(), setup.device);
        addresses.insert(frame.tensor().address());
        let copy = Tensor::from_vec(bytes(frame.tensor()), frame.tensor().shape()).unwrap();
        assert_eq!(floats(&model.run_one(frame.tensor()).unwrap()), floats(&model.run_one(&copy).unwrap()));
    }
    assert!((1..=FeedOptions::default().frames).contains(&addresses.len()));
}
