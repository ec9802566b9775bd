//! Tests cameras that deviate from the standards. What FFmpeg can play from them must play here too.

use lowtide::{ErrorKind, FeedOptions, Region};

use crate::mock::{Camera, Fault, Script};
use crate::setup::{Setup, assert_fails};
use crate::support::*;

scenarios!(markers_need_not_be_right, bad_sei_lose_no_picture, stale_parameter_sets_give_way);
scenarios!(a_relay_that_leaves_no_gap_is_found_out, a_lone_picture_is_not_held_back);
scenarios!(a_lost_idr_picture_is_noticed_when_frame_numbers_continue);
scenarios!(on_cpu, "needs libavcodec": careless_parameter_sets_are_taken);

const MARKER: u8 = 0x80;

/// Returns the indices of the frames that arrive before the camera hangs up, and the number of damaged places.
#[track_caller]
fn watch(setup: &Setup, script: Script) -> (Vec<usize>, u64) {
    let (video, camera) = (script.video, Camera::start(Script { hangs_up: true, ..script }));
    let options = options(|options| (options.frames, options.reconnect) = (96, false));
    let feed = runtime(setup).open_feed(camera.url(), &options).unwrap();
    let frames = feed.iter().map_while(Result::ok);
    let seen = frames.map(|frame| identify(video, frame.tensor()).expect("a wrong frame got through")).collect();
    (seen, feed.stats().damaged)
}

fn markers_need_not_be_right(setup: &Setup) {
    let always: Fault = |_, packets| packets.iter_mut().for_each(|packet| packet[1] |= MARKER);
    let never: Fault = |_, packets| packets.iter_mut().for_each(|packet| packet[1] &= !MARKER);
    let always_with_one_stamp: Fault = |_, packets| {
        for packet in packets {
            packet[1] |= MARKER;
            packet[4..8].fill(0);
        }
    };
    for video in ["camera.h264", "sliced.h265"] {
        // With no marker at all, nothing shows that the last picture is complete, so it is not delivered.
        for (fault, whole) in [(always, 24), (never, 23), (always_with_one_stamp, 24)] {
            let seen = watch(setup, Script { video, frames: 24, fault, ..Script::default() });
            assert_eq!(seen, ((0..whole).collect(), 0), "{video}");
        }
    }
}

fn a_lone_picture_is_not_held_back(setup: &Setup) {
    let camera = Camera::start(Script { frames: 1, ..Script::default() });
    let feed = runtime(setup).open_feed(camera.url(), &options(|_| {})).unwrap();
    assert_eq!((identify("camera.h264", next(&feed).tensor()), feed.stats().last_error), (Some(0), None));
}

fn a_relay_that_leaves_no_gap_is_found_out(setup: &Setup) {
    let edits: [fn(&mut Pictures); 3] = [
        |pictures| pictures[8].clear(),
        |pictures| drop(pictures[8].remove(0)),
        |pictures| drop(pictures[8].remove(1)),
    ];
    for video in ["camera.h264", "sliced.h265"] {
        for edit in edits {
            let seen = watch(setup, Script { video, frames: 24, edit, ..Script::default() });
            assert_eq!(seen, ((0..8).chain(12..24).collect(), 1), "{video}");
        }
    }
}

/// Frame numbers wrap at 16, so in groups of 17 pictures the one before each IDR picture has the number 0 too.
fn a_lost_idr_picture_is_noticed_when_frame_numbers_continue(setup: &Setup) {
    let edit = |pictures: &mut Pictures| {
        // Without its recovery points, this stream is one IDR picture and then plain P pictures.
        pictures.iter_mut().for_each(|picture| picture.retain(|nal| nal[0] & 0x1f != 6));
        *pictures = [&pictures[..17]; 5].concat();
        pictures[3 * 17].clear();
    };
    let seen = watch(setup, Script { video: "refresh.h264", frames: 5 * 17, edit, ..Script::default() });
    assert_eq!(seen, ((0..4).flat_map(|_| 0..17).collect(), 1));
}

/// Inserts an SEI unit of private data before each picture, cycling through several ways of being malformed.
fn add_bad_sei(pictures: &mut Pictures) {
    let header: &[u8] = if pictures[0][0][0] & 0x1f == 7 { &[6] } else { &[39 << 1, 1] };
    let private = |data: &[u8], len: usize| [header, &[5, 16 + len as u8], &[b'U'; 16], data, &[0x80]].concat();
    let faults = [
        // These have unescaped start codes, followed by what looks like an invalid unit, a slice or a parameter set.
        private(b"ab\0\0\x01\xbdxy", 8),
        private(b"\0\0\x01\x65\x88\x84\x21\0\0\x01\x26\x01\xaf", 13),
        private(b"\0\0\0\x01\x67\x64\0\0\x01\x42\x01\x01", 12),
        // These state the wrong size.
        private(b"ab", 200),
        private(b"abcdefg\0\0\x01\xe5x", 1),
        [&[header[0] | 0x80], &header[1..], &[5, 1, 1, 0x80]].concat(),
    ];
    pictures.iter_mut().zip(faults.iter().cycle()).for_each(|(picture, fault)| picture.insert(0, fault.clone()));
}

fn bad_sei_lose_no_picture(setup: &Setup) {
    for video in ["camera.h264", "camera.h265"] {
        let seen = watch(setup, Script { video, frames: 24, edit: add_bad_sei, ..Script::default() });
        assert_eq!(seen, ((0..24).collect(), 0), "{video}");
        let mut pictures = pictures(video);
        add_bad_sei(&mut pictures);
        assert_eq!(outcome(setup, video, &pictures), ((0..24).collect(), 0, 0), "{video}");
    }
}

fn stale_parameter_sets_give_way(setup: &Setup) {
    // These parameter sets describe a picture of 170 by 146, but the stream's pictures are 256 by 192.
    let conversation = String::from_utf8_lossy(&std::fs::read(video("h264.rtsp")).unwrap()).into_owned();
    let stale = conversation.lines().find(|line| line.starts_with("a=fmtp")).unwrap();
    let description = Some(&*format!("m=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n{stale}\r\n").leak());
    let camera = Camera::start(Script { video: "larger.h264", description, ..Script::default() });
    let open = |options: FeedOptions| runtime(setup).open_feed(camera.url(), &options);
    assert!(identify("larger.h264", next(&open(FeedOptions::default()).unwrap()).tensor()).is_some());
    let cropped = |width| open(FeedOptions::default().with_crop(Region { left: 100, top: 100, width, height: 90 }));
    assert_eq!(next(&cropped(150).unwrap()).tensor().shape(), [90, 150, 3]);
    assert_fails(cropped(157), ErrorKind::Input, &["256 wide"]);
}

fn careless_parameter_sets_are_taken(setup: &Setup) {
    const LEVEL: usize = 3;
    let faults: [fn(&mut Vec<u8>); 3] =
        [|set| set[LEVEL] = 10, |set| set.truncate(set.len() - 2), |set| set.extend([0x12, 0x34])];
    for (index, fault) in faults.into_iter().enumerate() {
        let mut pictures = pictures("camera.h264");
        pictures.iter_mut().flatten().filter(|nal| nal[0] & 0x1f == 7).for_each(fault);
        assert_eq!(outcome(setup, "camera.h264", &pictures), ((0..24).collect(), 0, 0), "fault {index}");
    }
}
