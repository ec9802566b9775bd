//! After a loss, no wrong frame comes out, and all that is left out is counted.

use lowtide::{Device, FeedOptions};

use crate::setup::Setup;
use crate::support::*;

scenarios!(a_missing_reference_is_noticed, a_gradual_refresh_is_waited_for, an_open_group_loses_only_its_leaders);
scenarios!(with_libavcodec, "needs libavcodec": a_missing_slice_is_noticed, b_frames_of_a_damaged_frame_are_skipped);

const SUPPLEMENT: u8 = 6;
const DELIMITER: u8 = 9;

/// The NAL units, with their start codes, of each picture of a raw H.264 stream that has delimiters.
type Pictures = Vec<Vec<Vec<u8>>>;

fn kind(nal: &[u8]) -> u8 {
    nal[3] & 0x1f
}

fn pictures(name: &str) -> Pictures {
    let stream = std::fs::read(video(name)).unwrap();
    let starts: Vec<_> =
        (0..=stream.len()).filter(|&at| at == stream.len() || stream[at..].starts_with(&[0, 0, 1])).collect();
    let nals: Vec<_> = starts.windows(2).map(|nal| stream[nal[0]..nal[1]].to_vec()).collect();
    nals.chunk_by(|_, nal| kind(nal) != DELIMITER).map(<[_]>::to_vec).collect()
}

/// Which frames come out, the damaged places and the skipped frames.
#[track_caller]
fn outcome(setup: &Setup, name: &str, pictures: &Pictures) -> (Vec<usize>, u64, u64) {
    let (runtime, file) = (runtime(setup), scratch(&pictures.concat().concat()));
    let feed = runtime.open_feed(file.path(), &FeedOptions::default()).unwrap();
    let seen: Vec<_> = feed.iter().map(|frame| identify(name, frame.unwrap().tensor())).collect();
    assert!(!seen.contains(&None), "a wrong frame got through: {seen:?}");
    (seen.into_iter().flatten().collect(), feed.stats().damaged, feed.stats().skipped)
}

/// Only the decoder can tell, since nothing around the slice is amiss.
fn a_missing_slice_is_noticed(setup: &Setup) {
    let mut pictures = pictures("camera.h264");
    pictures[8].pop();
    assert_eq!(outcome(setup, "camera.h264", &pictures), ((0..8).chain(12..24).collect(), 1, 4));
}

/// The sixth to be decoded is the ninth to be shown, after three B-frames that depend on it.
fn b_frames_of_a_damaged_frame_are_skipped(setup: &Setup) {
    let mut pictures = pictures("open.h264");
    pictures[5].pop();
    assert_eq!(outcome(setup, "open.h264", &pictures), ((0..5).chain(12..24).collect(), 1, 7));
}

fn a_missing_reference_is_noticed(setup: &Setup) {
    // The second is an IDR picture.
    for (lost, skipped) in [(8, 3), (6, 5)] {
        let mut pictures = pictures("camera.h264");
        pictures.remove(lost);
        assert_eq!(outcome(setup, "camera.h264", &pictures), ((0..lost).chain(12..24).collect(), 1, skipped));
    }
    let mut pictures = pictures("open.h264");
    pictures.remove(5);
    assert_eq!(outcome(setup, "open.h264", &pictures), ((0..5).chain(12..24).collect(), 1, 6));
}

/// Three B-frames follow the second key frame and are shown before it. They also need the frame before them.
fn an_open_group_loses_only_its_leaders(setup: &Setup) {
    let pictures = pictures("open.h264").split_off(9);
    assert_eq!(outcome(setup, "open.h264", &pictures), ((12..24).collect(), 0, 3));
}

/// A refresh starts at every eighth frame, and is done seven frames later.
fn a_gradual_refresh_is_waited_for(setup: &Setup) {
    let mut pictures = pictures("refresh.h264");
    pictures.remove(3);
    // NVDEC starts only at an intra picture, and this stream has no second one.
    let resumed = if setup.device == Device::Cpu { 15 } else { 24 };
    let expected = ((0..3).chain(resumed..24).collect(), 1, resumed as u64 - 4);
    assert_eq!(outcome(setup, "refresh.h264", &pictures), expected);
    for supplement in pictures.iter_mut().flatten().filter(|nal| kind(nal) == SUPPLEMENT) {
        let private_message = [5, 17].into_iter().chain([b'A'; 17]);
        supplement.splice(4..4, private_message);
    }
    assert_eq!(outcome(setup, "refresh.h264", &pictures), expected);
}
