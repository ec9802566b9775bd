//! Tests that a refused password is never tried again, since cameras lock out clients that keep trying.

use std::sync::atomic::Ordering::SeqCst;

use lowtide::{ErrorKind, Feed, FeedState};

use crate::mock::{Camera, PASSWORD, Script};
use crate::setup::{Setup, assert_fails};
use crate::support::*;

scenarios!(on_cpu, "needs libavcodec":
    a_wrong_password_is_tried_once,
    a_password_that_is_changed_ends_the_feed,
    a_stale_nonce_is_no_refusal
);

fn guarded() -> Script {
    Script { wants_password: true, ..Script::default() }
}

/// Checks that the feed has failed because of its password. A failed feed has no thread left that could try again.
#[track_caller]
fn assert_given_up(feed: &Feed) {
    wait_until(|| feed.stats().state == FeedState::Failed);
    let error = feed.iter().find_map(Result::err).unwrap();
    assert!(!error.message().contains(PASSWORD), "{error}");
    assert_fails::<()>(Err(error), ErrorKind::Feed, &["refused the user name or password", "does not try again"]);
}

fn a_wrong_password_is_tried_once(setup: &Setup) {
    let camera = Camera::start(guarded());
    assert_given_up(&runtime(setup).start_feed(camera.url_with("hunter22"), &options(|_| {})).unwrap());
    assert_eq!((camera.shared.connections.load(SeqCst), camera.shared.failed_logins.load(SeqCst)), (1, 1));
}

fn a_password_that_is_changed_ends_the_feed(setup: &Setup) {
    // The first camera refuses a new connection, and the second refuses a keep-alive request. More than one login may
    // fail, because an attempt with an older nonce does not prove the password wrong.
    for script in [Script { frames: 3, hangs_up: true, ..guarded() }, guarded()] {
        let camera = Camera::start(script);
        let feed = runtime(setup).open_feed(camera.url(), &options(|_| {})).unwrap();
        camera.shared.has_new_password.store(true, SeqCst);
        assert_given_up(&feed);
        assert!((1..=3).contains(&camera.shared.failed_logins.load(SeqCst)));
    }
}

fn a_stale_nonce_is_no_refusal(setup: &Setup) {
    let camera = Camera::start(Script { stale_nonces: 2, ..guarded() });
    let feed = runtime(setup).open_feed(camera.url(), &options(|_| {})).unwrap();
    assert!(identify("camera.h264", next(&feed).tensor()).is_some());
    assert_eq!(camera.shared.connections.load(SeqCst), 1);
}
