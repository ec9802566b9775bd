//! The handle through which a feed is started, read and closed.
//!
//! A [`Feed`] owns the thread that decodes, and shares a [`Ring`] with it. Reading takes frames out of that ring.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use lowtide_error::{Error, Result, ensure, error};
use lowtide_os::{Thread, fork, lock, trim_heap};

use crate::address::{Address, Place};
use crate::context::FeedContext;
use crate::deadline::Deadline;
use crate::host::Host;
use crate::options::FeedOptions;
use crate::ring::{Frame, Readiness, Ring};
use crate::stats::{FeedState, FeedStats};
use crate::stop::{StopSignal, closed};
use crate::worker;

/// An open camera or video file.
///
/// Only `start` may be called inside [`fork::enter`]. The other methods may wait for the feed's thread, which could
/// itself be waiting to enter, and that would deadlock.
pub struct Feed {
    name: Arc<str>,
    pub(crate) ring: Arc<Ring>,
    /// It is `None` once the feed is closed.
    running: Mutex<Option<Running>>,
    /// The fork generation in which the feed was started. A different one means that this is a child process.
    generation: usize,
}

struct Running {
    /// Dropping this joins the thread.
    _thread: Thread,
    stop: Arc<StopSignal>,
    host: Host,
}

impl Feed {
    /// Starts the feed's thread, and returns without waiting for the source to open.
    pub fn start(address: Address, options: &FeedOptions, host: Host) -> Result<Self> {
        options.check()?;
        let is_live = options.realtime || matches!(address.place, Place::Camera(_));
        let (ring, stop) = (Arc::new(Ring::new(&host, options.frames, is_live)), Arc::new(StopSignal::new()?));
        let context = FeedContext {
            place: address.place,
            options: options.clone(),
            host: host.clone(),
            ring: ring.clone(),
            stop: stop.clone(),
        };
        let thread = Thread::spawn(c"lowtide-feed", move || worker::run(&context))
            .map_err(|cause| error!(MemoryLimit, "cannot start a feed's thread: {cause}"))?;
        let (name, running) = (host.name.clone(), Running { _thread: thread, stop, host });
        Ok(Self { name, ring, running: Mutex::new(Some(running)), generation: fork::generation() })
    }

    /// Returns the feed's name, which has no password in it.
    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    /// Whether the feed drops the frames that are not read in time, as a camera does.
    pub fn is_live(&self) -> bool {
        self.ring.is_live
    }

    /// Waits until the stream's format is known and its memory is charged, or until an attempt to open it has failed.
    pub fn wait_until_open(&self, timeout: Option<Duration>) -> Result<()> {
        self.check_process()?;
        let outcome = self.ring.watch(Deadline::after(timeout), |stats| match stats {
            FeedStats { state: FeedState::Closed, .. } => Some(Err(closed().at(&self.name))),
            FeedStats { size: Some(_), .. } => Some(Ok(())),
            FeedStats { last_error, .. } => last_error.clone().map(Err),
        });
        outcome.unwrap_or_else(|| Err(error!(Timeout, "{}: it is not open yet", self.name)))
    }

    /// Waits for the next frame. Returns `None` at the end of a file.
    pub fn read(&self, timeout: Option<Duration>) -> Result<Option<Frame>> {
        self.check_process()?;
        match self.ring.take(Deadline::after(timeout), |_| true) {
            Ok(frame) => Ok(Some(frame)),
            Err(Readiness::End) => Ok(None),
            Err(Readiness::Failure(error) | Readiness::AllHeld(error)) => Err(self.named(error)),
            Err(readiness) => {
                let late = error!(Timeout, "{}: no frame came in time", self.name);
                Err(match (readiness, self.ring.stats().last_error) {
                    (Readiness::Offline, Some(cause)) => late.with_remedy(format_args!("Reconnecting after {cause}")),
                    _ => late,
                })
            }
        }
    }

    /// Returns a snapshot of the feed's state and counters.
    pub fn stats(&self) -> FeedStats {
        if self.is_inherited() {
            FeedStats { state: FeedState::Closed, ..FeedStats::default() }
        } else {
            self.ring.stats()
        }
    }

    /// Interrupts any reads, joins the thread, and frees everything except the frames that the caller still holds.
    pub fn close(&self) {
        if self.is_inherited() {
            return;
        }
        let mut running = lock(&self.running);
        let Some(Running { stop, .. }) = &*running else { return };
        stop.request();
        let memory = self.ring.close();
        *running = None;
        drop(memory);
        trim_heap();
    }

    /// Whether the feed has been closed, or belongs to the parent of this process.
    pub fn is_closed(&self) -> bool {
        self.stats().state == FeedState::Closed
    }

    pub(crate) fn host(&self) -> Option<Host> {
        lock(&self.running).as_ref().map(|running| running.host.clone())
    }

    /// Prefixes an error with the feed's name, unless the feed's thread has already done so.
    pub(crate) fn named(&self, error: Error) -> Error {
        if error.message().starts_with(&format!("{}: ", self.name)) { error } else { error.at(&self.name) }
    }

    /// Fails in a forked child, where the feed's thread does not exist.
    pub(crate) fn check_process(&self) -> Result<()> {
        ensure!(
            !self.is_inherited(),
            Closed,
            "{}: the feed stayed behind in the parent process. Open feeds after the fork",
            self.name
        );
        Ok(())
    }

    /// Whether the feed was inherited through a fork. Its locks may then be held by a thread that does not exist in
    /// this process, and its sockets still belong to the parent.
    pub(crate) fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.close();
        if self.is_inherited() {
            // The thread may have been changing this state at the moment of the fork, so it is leaked instead of
            // dropped.
            std::mem::forget(std::mem::take(&mut self.running));
        }
    }
}
