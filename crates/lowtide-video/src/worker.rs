//! The main loop of a feed's thread.
//!
//! It passes its source's events to a [`Pipeline`], and opens the source again if that is a lost camera or a repeating
//! file. How it ended is recorded in the ring, where readers find it.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lowtide_error::{ErrorKind, Result, ensure, error};

use crate::address::{Camera, Place};
use crate::budget::Budget;
use crate::pipeline::Pipeline;
use crate::ring::Ring;
use crate::source::Source;
use crate::stop::Stop;
use crate::{FeedOptions, FeedState, Host, file, rtsp};

/// The delay between attempts doubles up to this multiple of `reconnect_delay`.
const LONGEST_BACK_OFF: u32 = 32;
/// A camera that is sending packets must produce a frame within this multiple of the timeout.
const KEY_FRAME_PATIENCE: u32 = 3;

/// Everything that a feed's thread works with. It shares the ring and the stop signal with the feed's handle.
pub(crate) struct Worker {
    pub place: Place,
    pub options: FeedOptions,
    pub host: Host,
    pub ring: Arc<Ring>,
    pub stop: Arc<Stop>,
}

impl Worker {
    /// Plays the source until it ends, fails or is stopped. A panic is turned into an error for the readers.
    pub fn run(&self) {
        let outcome = catch_unwind(AssertUnwindSafe(|| match &self.place {
            Place::File(path) => self.play_file(path),
            Place::Camera(camera) => self.watch_camera(camera),
        }));
        let outcome = outcome.unwrap_or_else(|_| Err(error!(Internal, "lowtide failed. Please report this")));
        // The decoder has been dropped, so release its charge. That fails only if closing has already released it.
        self.ring.claim_beside_slots(0).ok();
        self.ring.update(|stats| match outcome {
            Ok(()) => stats.state = FeedState::Ended,
            Err(error) => (stats.state, stats.last_error) = (FeedState::Failed, Some(error.at(&self.host.name))),
        });
    }

    fn play_file(&self, path: &Path) -> Result<()> {
        let budget = Budget::new(self);
        let mut pipeline = Pipeline::new(self, &budget);
        loop {
            let frames_before = pipeline.frames();
            file::play(path, &self.stop, &budget, |source| self.play(source, &mut pipeline, None))?;
            ensure!(pipeline.frames() > frames_before, Feed, "it holds no frame that can be decoded");
            if !self.options.repeat {
                return Ok(());
            }
        }
    }

    /// Plays a camera, and reconnects whenever it is lost. The decoder is kept between connections, so a camera that
    /// comes back cannot find that its memory has been taken.
    fn watch_camera(&self, camera: &Camera) -> Result<()> {
        let budget = Budget::new(self);
        let (mut pipeline, mut back_off, is_refused) = (Pipeline::new(self, &budget), 1, Cell::new(false));
        loop {
            let frames_before = pipeline.frames();
            let outcome =
                rtsp::Session::open(camera, &is_refused, &self.options, &self.stop, &budget).and_then(|mut session| {
                    self.play(&mut session, &mut pipeline, Some(self.options.timeout * KEY_FRAME_PATIENCE))
                });
            let error = match outcome {
                Err(error) if error.kind() == ErrorKind::Feed && self.options.reconnect && !is_refused.get() => {
                    error.at(&self.host.name)
                }
                other => return other,
            };
            self.ring.update(|stats| (stats.state, stats.last_error) = (FeedState::Connecting, Some(error)));
            if pipeline.frames() > frames_before {
                back_off = 1;
            }
            self.stop.sleep_until(Instant::now() + self.options.reconnect_delay * back_off)?;
            back_off = (back_off * 2).min(LONGEST_BACK_OFF);
        }
    }

    /// Plays one connection or one pass over a file. The decoder is drained at the end, even if the source has failed.
    /// With `patience`, it fails if no frame is produced for that long.
    fn play(&self, source: &mut dyn Source, pipeline: &mut Pipeline, patience: Option<Duration>) -> Result<()> {
        pipeline.begin(source.track());
        let mut progress = (pipeline.frames(), Instant::now());
        let mut pump = || {
            while let Some(event) = source.next()? {
                self.stop.check()?;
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
}
