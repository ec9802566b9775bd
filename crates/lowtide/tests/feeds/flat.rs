//! Tests that feeds do not leak memory, threads or descriptors, as the operating system or the driver counts them.

use std::time::Duration;

use lowtide::{Feed, FeedOptions, Transport};

use crate::mock::{Camera, Script};
use crate::setup::{MIB, Setup, assert_grew_at_most, handles};
use crate::support::*;

scenarios!(a_stalled_reader, many_reconnects, many_frames, closing_gives_everything_back);
scenarios!(on_cpu, "needs libavcodec": the_charge_covers_the_decoder);

/// Checks that `work` changes neither the memory in use nor the numbers of threads and descriptors.
fn assert_flat(setup: &Setup, what: &str, feed: &Feed, work: impl FnOnce()) {
    let measure = || (setup.used(), feed.runtime().memory().total_bytes, handles());
    let before = measure();
    work();
    let after = measure();
    assert_grew_at_most(what, before.0, after.0, MIB);
    eprintln!("threads, descriptors and mappings: {:?}, then {:?}", before.2, after.2);
    assert_eq!((before.1, &before.2[..2]), (after.1, &after.2[..2]));
}

fn a_stalled_reader(setup: &Setup) {
    let camera = Camera::start(Script::default());
    let feed = runtime(setup).open_feed(camera.url(), &options(|_| {})).unwrap();
    let (held, seconds) = (next(&feed), setup.count(1, 60) as u64);
    wait_until(|| feed.stats().dropped > 50);
    let dropped = feed.stats().dropped;
    assert_flat(setup, &format!("a stall of {seconds} s"), &feed, || std::thread::sleep(Duration::from_secs(seconds)));
    eprintln!("frames dropped: {}", feed.stats().dropped);
    assert!(feed.stats().dropped > dropped && next(&feed).number() > dropped && feed.stats().reconnects == 0);
    assert_eq!(identify("camera.h264", held.tensor()), Some(held.number() as usize % 24));
}

fn many_reconnects(setup: &Setup) {
    for transport in [Transport::Tcp, Transport::Udp] {
        let flapping = Script { frames: 3, hangs_up: true, wants_password: true, ..Script::default() };
        // Even the steady camera hangs up now and then, because a new script takes effect only on a new connection.
        let (steady, camera) = (Script { frames: 300, ..flapping.clone() }, Camera::start(flapping.clone()));
        let feed = runtime(setup).open_feed(camera.url(), &options(|options| options.transport = transport)).unwrap();
        let reconnect = |count: u64| {
            *camera.shared.script.lock().unwrap() = flapping.clone();
            let goal = feed.stats().reconnects + count;
            while feed.stats().reconnects < goal {
                next(&feed);
            }
            *camera.shared.script.lock().unwrap() = steady.clone();
            // Read ten frames from one connection, so that descriptors are not counted in the middle of a reconnection.
            let mut run = (0, 0);
            while run.1 < 10 {
                next(&feed);
                let reconnects = feed.stats().reconnects;
                run = (reconnects, if reconnects == run.0 { run.1 + 1 } else { 0 });
            }
        };
        reconnect(10);
        let count = setup.count(40, 1000) as u64;
        assert_flat(setup, &format!("{count} reconnects by {transport:?}"), &feed, || reconnect(count));
    }
}

fn many_frames(setup: &Setup) {
    let camera = Camera::start(Script { interval: Duration::ZERO, video: "camera.h265", ..Script::default() });
    for (what, source) in [("a file", video("h264.mp4").into_os_string()), ("a camera", camera.url().into())] {
        let feed = runtime(setup).open_feed(source, &options(|options| options.repeat = true)).unwrap();
        // A file is closed for a moment between two passes. Waiting until the ring is full ensures that it is open when
        // descriptors are counted.
        let read = |count| {
            (0..count).for_each(|_| drop(next(&feed)));
            wait_until(|| feed.is_live() || feed.stats().decoded == feed.stats().delivered + 3);
        };
        read(24 * 4);
        let count = setup.count(1008, 100_008);
        assert_flat(setup, &format!("{count} frames of {what}"), &feed, || read(count));
    }
}

fn closing_gives_everything_back(setup: &Setup) {
    let round = || {
        let (camera, runtime) = (Camera::start(Script::default()), runtime(setup));
        let live = runtime.open_feed(camera.url(), &FeedOptions::default().with_transport(Transport::Udp)).unwrap();
        let feeds = [live, open(&runtime, "1080p.h264"), open(&runtime, "1080p.h265")];
        feeds.iter().for_each(|feed| (0..8).for_each(|_| drop(next(feed))));
        runtime.close();
        feeds
    };
    play(&open(&runtime(setup), "h264.mp4"));
    let (used, [threads, descriptors, _]) = (setup.used(), handles());
    let closed: Vec<_> = (0..setup.count(2, 30)).map(|_| round()).collect();
    assert_grew_at_most("after closing", used, setup.used(), 5 * MIB);
    wait_until(|| handles()[..2] == [threads, descriptors]);
    assert!(closed.iter().flatten().all(Feed::is_closed));
}

fn the_charge_covers_the_decoder(setup: &Setup) {
    let runtime = runtime(setup);
    for name in ["h264.mp4", "h265.mp4"] {
        play(&open(&runtime, name));
    }
    for name in ["1080p.h264", "1080p.h265"] {
        let before = setup.used();
        let feed = runtime.open_feed(video(name), &options(|options| options.repeat = true)).unwrap();
        // Holding three frames at once makes every slot of the ring resident.
        let most = (0..8).map(|_| [(); 3].map(|()| next(&feed))).map(|_held| setup.used()).max().unwrap();
        let charged = feed_entries(&runtime)[0].1;
        assert_grew_at_most(name, before, most, charged);
        assert!(charged < (most - before) * 3 / 2, "the charge is far above the need");
    }
}
