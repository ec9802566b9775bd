//! The main loop of a feed's thread.
//!
//! It passes its source's events to a [`Pipeline`], and opens the source again if that is a lost camera or a repeating
//! file. How it ended is recorded in the ring, where readers find it.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::{Duration, Instant};

use lowtide_error::{ErrorKind, Result, ensure, error};

use crate::address::{Camera, Place};
use crate::context::FeedContext;
use crate::pipeline::Pipeline;
use crate::source::Source;
use crate::stats::FeedState;
use crate::thread_memory::ThreadMemory;
use crate::{file, rtsp};

/// The delay between attempts doubles up to this multiple of `reconnect_delay`.
const LONGEST_BACK_OFF: u32 = 32;
/// A camera that is sending packets must produce a frame within this multiple of the timeout.
const KEY_FRAME_PATIENCE: u32 = 3;

/// Plays the source until it ends, fails or is stopped. A panic is turned into an error for the readers.
pub(crate) fn run(context: &FeedContext) {
    let outcome = catch_unwind(AssertUnwindSafe(|| match &context.place {
        Place::File(path) => play_file(context, path),
        Place::Camera(camera) => watch_camera(context, camera),
    }));
    let outcome = outcome.unwrap_or_else(|_| Err(error!(Internal, "lowtide failed. Please report this")));
    // The decoder has been dropped, so release its charge. That fails only if closing has already released it.
    context.ring.charge_beside_slots(0).ok();
    context.ring.update(|stats| match outcome {
        Ok(()) => stats.state = FeedState::Ended,
        Err(error) => (stats.state, stats.last_error) = (FeedState::Failed, Some(error.at(&context.host.name))),
    });
}

fn play_file(context: &FeedContext, path: &Path) -> Result<()> {
    let thread_memory = ThreadMemory::new(context);
    let mut pipeline = Pipeline::new(context, &thread_memory);
    loop {
        let frames_before = pipeline.frames();
        file::play(path, &context.stop, &thread_memory, |source| play(context, source, &mut pipeline, None))?;
        ensure!(pipeline.frames() > frames_before, Feed, "it holds no frame that can be decoded");
        if !context.options.repeat {
            return Ok(());
        }
    }
}

/// Plays a camera, and reconnects whenever it is lost. The decoder is kept between connections, so a camera that
/// comes back cannot find that its memory has been taken.
fn watch_camera(context: &FeedContext, camera: &Camera) -> Result<()> {
    let thread_memory = ThreadMemory::new(context);
    let (mut pipeline, mut back_off, is_refused) = (Pipeline::new(context, &thread_memory), 1, Cell::new(false));
    loop {
        let frames_before = pipeline.frames();
        let outcome = rtsp::Session::open(camera, &is_refused, &context.options, &context.stop, &thread_memory)
            .and_then(|mut session| {
                play(context, &mut session, &mut pipeline, Some(context.options.timeout * KEY_FRAME_PATIENCE))
            });
        let error = match outcome {
            Err(error) if error.kind() == ErrorKind::Feed && context.options.reconnect && !is_refused.get() => {
                error.at(&context.host.name)
            }
            other => return other,
        };
        context.ring.update(|stats| (stats.state, stats.last_error) = (FeedState::Connecting, Some(error)));
        if pipeline.frames() > frames_before {
            back_off = 1;
        }
        context.stop.sleep_until(Instant::now() + context.options.reconnect_delay * back_off)?;
        back_off = (back_off * 2).min(LONGEST_BACK_OFF);
    }
}

/// Plays one connection or one pass over a file. The decoder is drained at the end, even if the source has failed.
/// With `patience`, it fails if no frame is produced for that long.
fn play(
    context: &FeedContext,
    source: &mut dyn Source,
    pipeline: &mut Pipeline,
    patience: Option<Duration>,
) -> Result<()> {
    pipeline.begin(source.track());
    let mut progress = (pipeline.frames(), Instant::now());
    let mut pump = || {
        while let Some(event) = source.next()? {
            context.stop.check()?;
            pipeline.accept(event)?;
            if pipeline.frames() > progress.0 {
                progress = (pipeline.frames(), Instant::now());
            }
            if let Some(patience) = patience.filter(|patience| progress.1.elapsed() > *patience) {
                return Err(error!(Feed, "the camera sent no key frame that could be decoded in {patience:?}")
                    .with_remedy("Shorten its key frame interval, or raise the timeout"));
            }
        }
        Ok(())
    };
    match pump() {
        Err(error) if error.kind() != ErrorKind::Feed => Err(error),
        outcome => pipeline.drain().and(outcome),
    }
}
