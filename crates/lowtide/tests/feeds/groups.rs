//! Tests groups, which read many feeds together.

use std::time::Duration;

use lowtide::{ErrorKind, FeedGroup, FeedOptions, Image, Tensor};

use crate::mock::{Camera, Script};
use crate::setup::{Setup, assert_fails, fixture, floats};
use crate::support::*;

scenarios!(
    a_batch_is_its_frames,
    sizes_take_turns,
    dead_cameras_hold_up_nobody,
    a_timeout_says_why_cameras_are_down,
    a_failure_is_told_once,
    batches_are_held_like_frames
);

fn a_batch_is_its_frames(setup: &Setup) {
    let (runtime, names) = (runtime(setup), ["h264.mp4", "larger.h264", "h265.mkv"]);
    let model = runtime.load(fixture("segmenter.pt"), &setup.exact().with_image(Image::default())).unwrap();
    let open_all =
        || names.map(|name| runtime.open_feed(video(name), &FeedOptions::default().with_size(20, 26)).unwrap());
    let (alone, group) = (open_all().each_ref().map(play), FeedGroup::new(&open_all()).unwrap());
    for number in 0..24 {
        let batch = group.read(PATIENCE).unwrap().unwrap();
        let feeds = if number < 6 { vec![0, 1, 2] } else { vec![0, 2] };
        assert!(batch.rows().iter().map(|row| (row.feed, row.number)).eq(feeds.iter().map(|&feed| (feed, number))));
        let frames: Vec<_> = feeds.iter().map(|&feed| &alone[feed][number as usize][..]).collect();
        assert_eq!((bytes(&batch.tensor()), batch.padded_tensor().shape()), (frames.concat(), &[3, 20, 26, 3][..]));
        assert_eq!(bytes(&batch.row(1).unwrap()), frames[1]);
        let together = floats(&model.run_one(&batch.padded_tensor()).unwrap());
        for (frame, row) in frames.iter().zip(together.chunks(together.len() / 3)) {
            let single = floats(&model.run_one(&Tensor::from_slice(frame, &[20, 26, 3]).unwrap()).unwrap());
            assert!(single.iter().zip(row).all(|(single, row)| (single - row).abs() < 1e-4));
        }
    }
    assert!(group.read(PATIENCE).unwrap().is_none());
}

fn sizes_take_turns(setup: &Setup) {
    let (runtime, names) = (runtime(setup), ["h264.mp4", "larger.h264", "h265.mp4"]);
    let (group, mut counts) = (FeedGroup::new(&names.map(|name| open(&runtime, name))).unwrap(), Vec::new());
    while let Some(batch) = group.read(PATIENCE).unwrap() {
        let (tensor, pixels) = (batch.tensor(), bytes(&batch.tensor()));
        for (row, frame) in batch.rows().iter().zip(pixels.chunks(pixels.len() / tensor.shape()[0])) {
            let frame = Tensor::from_slice(frame, &tensor.shape()[1..]).unwrap();
            assert_eq!(identify(names[row.feed], &frame), Some(row.number as usize));
        }
        counts.push(batch.rows().len());
    }
    assert_eq!((&counts[..2], counts.iter().sum()), (&[2, 1][..], 54));
}

fn dead_cameras_hold_up_nobody(setup: &Setup) {
    let scripts =
        [Script { answers: false, ..Script::default() }, Script { frames: 2, ..Script::default() }, Script::default()];
    let (runtime, cameras) = (runtime(setup), scripts.map(Camera::start));
    // With this timeout, a group that waited for either dead camera would fail the test.
    let options = options(|options| options.timeout = Duration::from_secs(3600));
    let group =
        FeedGroup::new(&cameras.each_ref().map(|camera| runtime.start_feed(camera.url(), &options).unwrap())).unwrap();
    let mut counts = [0; 3];
    while counts[2] < 30 || counts[1] == 0 {
        group.read_frames(PATIENCE).unwrap().unwrap().iter().for_each(|(feed, _)| counts[*feed] += 1);
    }
    assert!(counts[0] == 0 && counts[1] <= 2, "{counts:?}");
    group.feeds()[1..].iter().for_each(|feed| feed.close());
    assert_fails(group.read(Some(Duration::from_millis(20))), ErrorKind::Timeout, &["in time"]);
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| group.read(None));
        group.close();
        assert!(reader.join().unwrap().unwrap().is_none());
    });
}

fn a_timeout_says_why_cameras_are_down(setup: &Setup) {
    let (runtime, camera) = (runtime(setup), Camera::start(Script::default()));
    let feed = runtime.start_feed(camera.url() + "way", &options(|_| {})).unwrap();
    wait_until(|| feed.stats().last_error.is_some());
    let read = FeedGroup::new(&[feed]).unwrap().read(Some(Duration::ZERO));
    assert_fails(read, ErrorKind::Timeout, &["in time", "ann:***@127.0.0.1", "no such stream"]);
}

fn a_failure_is_told_once(setup: &Setup) {
    let (runtime, file) = (runtime(setup), scratch(&std::fs::read(video("h265.mp4")).unwrap()[..6000]));
    let feeds = [runtime.open_feed(file.path(), &FeedOptions::default()).unwrap(), open(&runtime, "h264.mp4")];
    let (group, mut errors) = (FeedGroup::new(&feeds).unwrap(), Vec::new());
    while let Some(read) = group.read(PATIENCE).transpose() {
        errors.extend(read.err().map(|error| error.to_string()));
    }
    assert!(errors.len() == 1 && errors[0].starts_with(feeds[0].name()), "{errors:?}");
    assert_eq!(feeds[1].stats().delivered, 24);
    assert_fails(FeedGroup::new(&[]), ErrorKind::Input, &["at least one"]);
    assert_fails(FeedGroup::new(&[feeds[1].clone(), feeds[1].clone()]), ErrorKind::Input, &["twice"]);
    let stranger = open(&crate::support::runtime(setup), "h264.mp4");
    assert_fails(FeedGroup::new(&[feeds[1].clone(), stranger]), ErrorKind::Input, &["another runtime"]);
}

fn batches_are_held_like_frames(setup: &Setup) {
    let runtime = runtime(setup);
    let group = FeedGroup::new(&[open(&runtime, "h264.mp4"), open(&runtime, "h264.mp4")]).unwrap();
    let [first, second] = [(); 2].map(|()| group.read(PATIENCE).unwrap().unwrap().into_tensor());
    let pixels = bytes(&first);
    assert_fails(group.read(PATIENCE), ErrorKind::Feed, &["all 2", "held"]);
    drop(second);
    assert_eq!(group.read(PATIENCE).unwrap().unwrap().rows()[0].number, 2);
    let owners: Vec<_> = feed_entries(&runtime).into_iter().map(|(owner, _)| owner).collect();
    assert_eq!(owners, ["batches", "h264.mp4", "h264.mp4 #2"]);
    runtime.close();
    assert_eq!((runtime.memory().total_bytes, bytes(&first)), (0, pixels));
}
