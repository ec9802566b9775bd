//! Tests how long frames stay valid, what the memory limit allows, and what closing, idleness and forks do to a feed.

use std::time::Duration;

use lowtide::{ErrorKind, FeedOptions, FeedState, Image, Purpose, Runtime};

use crate::mock::{Camera, Script};
use crate::setup::{Setup, assert_fails, fixture};
use crate::support::*;

scenarios!(
    held_frames_are_never_overwritten,
    a_feed_that_does_not_fit_is_refused,
    closing_ends_reads_and_keeps_frames,
    idleness_and_trim_leave_feeds_playing
);
scenarios!(on_cpu, "needs libavcodec": a_forked_child_opens_its_own_feeds);

fn held_frames_are_never_overwritten(setup: &Setup) {
    let (runtime, camera) = (runtime(setup), Camera::start(Script::default()));
    for feed in [open(&runtime, "camera.h264"), runtime.open_feed(camera.url(), &options(|_| {})).unwrap()] {
        let mut held: Vec<_> = (0..3).map(|_| next(&feed)).map(|frame| (frame.number(), frame.into_tensor())).collect();
        assert_fails(feed.read(None), ErrorKind::Feed, &[feed.name(), "all 3", "held"]);
        wait_until(|| !feed.is_live() || feed.stats().dropped > 30);
        held.pop();
        let numbers: Vec<_> = (0..10).map(|_| next(&feed).number()).collect();
        assert!(feed.is_live() || numbers == (3..13).collect::<Vec<_>>(), "{numbers:?}");
        for (number, tensor) in held {
            assert_eq!(identify("camera.h264", &tensor), Some(number as usize % 24));
        }
    }
    let exactly = runtime.open_feed(video("larger.h264"), &FeedOptions::default().with_frames(6)).unwrap();
    assert_eq!(exactly.iter().collect::<Result<Vec<_>, _>>().unwrap().len(), 6);
}

fn a_feed_that_does_not_fit_is_refused(setup: &Setup) {
    let needed = {
        let runtime = runtime(setup);
        play(&open(&runtime, "h264.mp4"));
        runtime.memory().peak_bytes
    };
    let runtime = Runtime::new(&setup.options().with_memory_limit(needed)).unwrap();
    let feed = open(&runtime, "h264.mp4");
    let words = ["h265.mp4", "170x146 H.265", "is needed", "short", "h264.mp4 feed"];
    assert_fails(runtime.open_feed(video("h265.mp4"), &FeedOptions::default()), ErrorKind::MemoryLimit, &words);
    assert_eq!((play(&feed).len(), feed_entries(&runtime).len()), (24, 1));
    // On a GPU, the next runtime would otherwise find a context, and have its share of the limit to spare.
    runtime.close();

    let growing = scratch(&["camera.h264", "1080p.h264"].map(|name| std::fs::read(video(name)).unwrap()).concat());
    let roomier = Runtime::new(&setup.options().with_memory_limit(needed + (4 << 20))).unwrap();
    let feed = roomier.open_feed(growing.path(), &FeedOptions::default()).unwrap();
    (0..24).for_each(|_| drop(next(&feed)));
    assert_fails(feed.read(PATIENCE), ErrorKind::MemoryLimit, &["1920x1080", "is needed"]);
}

fn closing_ends_reads_and_keeps_frames(setup: &Setup) {
    let scripts = [Script { frames: 0, ..Script::default() }, Script { answers: false, ..Script::default() }];
    let (runtime, cameras) = (runtime(setup), scripts.map(Camera::start));
    let patient = options(|options| options.timeout = Duration::from_secs(3600));
    let feeds = cameras.each_ref().map(|camera| runtime.start_feed(camera.url(), &patient).unwrap());
    let file = open(&runtime, "h264.mp4");
    let frame = next(&file);
    assert_fails(feeds[1].wait_until_open(Some(Duration::from_millis(50))), ErrorKind::Timeout, &["not open yet"]);
    std::thread::scope(|scope| {
        let (reader, opener) = (scope.spawn(|| feeds[0].read(None)), scope.spawn(|| feeds[1].wait_until_open(None)));
        std::thread::sleep(Duration::from_millis(50));
        feeds[0].close();
        assert_fails(reader.join().unwrap(), ErrorKind::Closed, &["closed"]);
        runtime.close();
        assert_fails(opener.join().unwrap(), ErrorKind::Closed, &["closed"]);
    });
    assert_fails(file.read(None), ErrorKind::Closed, &["h264.mp4", "closed"]);
    assert_fails(runtime.open_feed(video("h264.mp4"), &patient), ErrorKind::Closed, &["closed"]);
    assert_eq!((file.stats().state, runtime.memory().total_bytes), (FeedState::Closed, 0));
    drop((file, feeds, runtime));
    assert_eq!(identify("h264.mp4", frame.tensor()), Some(0));
}

fn idleness_and_trim_leave_feeds_playing(setup: &Setup) {
    let runtime = Runtime::new(&setup.options().with_idle_timeout(Duration::from_millis(30))).unwrap();
    let model = runtime.load(fixture("segmenter.pt"), &setup.exact().with_image(Image::default())).unwrap();
    let feed = runtime.open_feed(video("h264.mp4"), &FeedOptions::default().with_size(20, 26)).unwrap();
    model.run_one(next(&feed).tensor()).unwrap();
    runtime.trim().unwrap();
    wait_until(|| {
        runtime.memory().entries.iter().all(|entry| matches!(entry.purpose, Purpose::Feed | Purpose::Device))
    });
    model.run_one(next(&feed).tensor()).unwrap();
    assert_eq!(play(&feed).len(), 22);
    feed.close();
    wait_until(|| runtime.memory().total_bytes == 0);
}

fn a_forked_child_opens_its_own_feeds(setup: &Setup) {
    let camera = Camera::start(Script { interval: Duration::ZERO, ..Script::default() });
    let runtime = runtime(setup);
    let feed = runtime.open_feed(camera.url(), &options(|_| {})).unwrap();
    for _ in 0..10 {
        let frame = next(&feed);
        // SAFETY: the child uses only lowtide and glibc's allocator, which both support a fork from a process with
        // threads. It ends with `_exit`, so it never returns into the test harness.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let checks = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                assert!(identify("camera.h264", frame.tensor()).is_some());
                assert_fails(feed.read(None), ErrorKind::Closed, &["parent process"]);
                drop((frame, feed));
                assert_eq!(play(&open(&runtime, "larger.h264")).len(), 6);
                runtime.close();
            }));
            // SAFETY: `_exit` ends the child at once, without running the parent's exit handlers.
            unsafe { libc::_exit(checks.is_err().into()) };
        }
        let mut status = -1;
        // SAFETY: `status` is a valid integer for `waitpid` to write.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(status, 0);
    }
    assert_eq!((feed.stats().reconnects, feed.stats().damaged), (0, 0));
}
