//! Tests cameras that lose packets, hang up, fall silent or are read too slowly.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use lowtide::{ErrorKind, Feed, FeedState, Transport};

use crate::mock::{Camera, Fault, Script};
use crate::setup::{Setup, assert_fails};
use crate::support::*;

scenarios!(
    every_frame_comes_in_order,
    lost_and_damaged_packets_are_counted_skips,
    a_slow_reader_gets_the_newest_frames,
    a_lost_camera_comes_back_at_another_size,
    attempts_back_off,
    a_silent_camera_times_out,
    the_session_is_kept_alive_and_torn_down
);

/// Plays 24 frames into a ring that holds them all, and returns the indices of those that were delivered.
fn receive(setup: &Setup, video: &'static str, transport: Transport, fault: Fault) -> (Feed, Vec<usize>) {
    let camera = Camera::start(Script { video, frames: 25, fault, wants_password: true, ..Script::default() });
    let options = options(|options| (options.frames, options.transport) = (32, transport));
    let (feed, mut seen) = (runtime(setup).open_feed(camera.url(), &options).unwrap(), Vec::new());
    while seen.last() != Some(&23) {
        let frame = next(&feed);
        let index = identify(video, frame.tensor()).expect("a damaged frame got through");
        assert_eq!((frame.number(), frame.time()), (seen.len() as u64, Duration::from_millis(40 * index as u64)));
        seen.push(index);
    }
    feed.close();
    (feed, seen)
}

fn every_frame_comes_in_order(setup: &Setup) {
    let shuffle: Fault = |number, packets| {
        packets.push(packets[0].clone());
        if number > 0 {
            packets.swap(0, 1);
        }
    };
    for video in ["camera.h264", "camera.h265"] {
        for (transport, fault) in [(Transport::Tcp, Script::default().fault), (Transport::Udp, shuffle)] {
            let (feed, seen) = receive(setup, video, transport, fault);
            assert_eq!((seen, feed.stats().damaged), ((0..24).collect(), 0), "{video} by {transport:?}");
        }
    }
}

fn lost_and_damaged_packets_are_counted_skips(setup: &Setup) {
    let faults: [Fault; 4] = [
        |number, packets| packets.retain(|_| number != 8),
        |number, packets| packets.truncate(packets.len() - usize::from(number == 8)),
        |number, packets| packets.iter_mut().filter(|_| number == 8).for_each(|packet| packet.truncate(5)),
        |number, packets| packets.iter_mut().filter(|_| number == 8).for_each(|packet| packet[12..].fill(0xff)),
    ];
    for (index, fault) in faults.into_iter().enumerate() {
        for (video, transport) in [("camera.h264", Transport::Udp), ("camera.h265", Transport::Tcp)] {
            let (feed, seen) = receive(setup, video, transport, fault);
            // Frame 8 is damaged, and the next key frame is frame 12.
            assert_eq!(seen, (0..8).chain(12..24).collect::<Vec<_>>(), "{video} with fault {index}");
            assert!(feed.stats().damaged >= 1 && feed.stats().skipped >= 3, "{:?}", feed.stats());
        }
    }
}

fn a_slow_reader_gets_the_newest_frames(setup: &Setup) {
    let camera = Camera::start(Script { frames: 40, hangs_up: true, ..Script::default() });
    let feed = runtime(setup).open_feed(camera.url(), &options(|options| options.reconnect = false)).unwrap();
    wait_until(|| feed.stats().state == FeedState::Failed);
    for number in 37..40 {
        let frame = next(&feed);
        assert_eq!((frame.number(), identify("camera.h264", frame.tensor())), (number, Some(number as usize % 24)));
    }
    let stats = feed.stats();
    assert_eq!((stats.decoded, stats.delivered, stats.dropped), (40, 3, 37));
    assert_fails(feed.read(PATIENCE), ErrorKind::Feed, &["ann:***@127.0.0.1", "connection"]);
}

fn a_lost_camera_comes_back_at_another_size(setup: &Setup) {
    let camera = Camera::start(Script { frames: 6, hangs_up: true, ..Script::default() });
    let feed = runtime(setup).open_feed(camera.url(), &options(|_| {})).unwrap();
    let first = next(&feed);
    let (mut last, picture) = ((first.number(), first.time()), bytes(first.tensor()));
    for video in ["larger.h264", "camera.h265"] {
        camera.shared.script.lock().unwrap().video = video;
        loop {
            let frame = next(&feed);
            assert!(frame.number() > last.0 && frame.time() > last.1);
            last = (frame.number(), frame.time());
            if identify(video, frame.tensor()).is_some() {
                break;
            }
        }
    }
    let stats = feed.stats();
    assert!(stats.reconnects >= 2 && stats.size == Some((146, 170)) && stats.last_error.is_some(), "{stats:?}");
    assert_eq!(bytes(first.tensor()), picture);
}

fn attempts_back_off(setup: &Setup) {
    let (camera, start) = (Camera::start(Script { frames: 0, hangs_up: true, ..Script::default() }), Instant::now());
    let options = options(|options| options.reconnect_delay = Duration::from_millis(20));
    let feed = runtime(setup).start_feed(camera.url(), &options).unwrap();
    wait_until(|| camera.shared.connections.load(SeqCst) >= 5);
    assert!(start.elapsed() >= Duration::from_millis(20 + 40 + 80 + 160));
    assert_fails(feed.read(Some(Duration::ZERO)), ErrorKind::Timeout, &["no frame", "Reconnecting", "connection"]);
    *camera.shared.script.lock().unwrap() = Script::default();
    assert!(identify("camera.h264", next(&feed).tensor()).is_some());
}

fn a_silent_camera_times_out(setup: &Setup) {
    let (runtime, impatient) = (runtime(setup), options(|options| options.timeout = Duration::from_millis(200)));
    let mute = Camera::start(Script { answers: false, ..Script::default() });
    assert_fails(runtime.open_feed(mute.url(), &impatient), ErrorKind::Feed, &["did not answer"]);
    let frozen = Camera::start(Script { frames: 2, ..Script::default() });
    let feed = runtime.start_feed(frozen.url(), &impatient).unwrap();
    wait_until(|| feed.stats().last_error.is_some_and(|error| error.message().contains("sent no video")));
    wait_until(|| feed.stats().reconnects > 0);
}

fn the_session_is_kept_alive_and_torn_down(setup: &Setup) {
    let camera = Camera::start(Script { frames: 2, wants_password: true, ..Script::default() });
    let feed = runtime(setup).open_feed(camera.url(), &options(|_| {})).unwrap();
    wait_until(|| camera.shared.keep_alives.load(SeqCst) >= 3);
    feed.close();
    wait_until(|| camera.shared.teardowns.load(SeqCst) == 1);
    assert_eq!(camera.shared.connections.load(SeqCst), 1);
}
