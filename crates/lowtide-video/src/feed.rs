//! A feed as its readers see it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use lowtide_error::{Error, Result, ensure, error};
use lowtide_memory::Ledger;
use lowtide_os::{Thread, fork, trim_heap};

use crate::address::Place;
use crate::ring::{Prospect, Ring};
use crate::stop::{Stop, closed};
use crate::worker::Worker;
use crate::{Address, Deadline, FeedOptions, FeedState, FeedStats, Frame, Hardware, lock};

/// Where a feed's memory is, and whose it is.
#[derive(Clone)]
pub struct Host {
    pub hardware: Arc<dyn Hardware>,
    pub ledger: Ledger,
    pub name: Arc<str>,
}

/// No method but `start` may be called [inside](fork::enter): the feed's thread may be waiting to get there.
pub struct Feed {
    name: Arc<str>,
    pub(crate) ring: Arc<Ring>,
    running: Mutex<Option<Running>>,
    generation: usize,
}

struct Running {
    /// Joined on drop.
    _thread: Thread,
    stop: Arc<Stop>,
    host: Host,
}

impl Feed {
    /// Starts the thread, and waits for nothing.
    pub fn start(address: Address, options: &FeedOptions, host: Host) -> Result<Self> {
        options.check()?;
        let is_live = options.realtime || matches!(address.place, Place::Camera(_));
        let (ring, stop) = (Arc::new(Ring::new(&host, options.frames, is_live)), Arc::new(Stop::new()?));
        let worker = Worker {
            place: address.place,
            options: options.clone(),
            host: host.clone(),
            ring: ring.clone(),
            stop: stop.clone(),
        };
        let thread = Thread::spawn(c"lowtide-feed", move || worker.run())
            .map_err(|cause| error!(MemoryLimit, "cannot start a feed's thread: {cause}"))?;
        let (name, running) = (host.name.clone(), Running { _thread: thread, stop, host });
        Ok(Self { name, ring, running: Mutex::new(Some(running)), generation: fork::generation() })
    }

    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub fn is_live(&self) -> bool {
        self.ring.is_live
    }

    /// Waits until the stream's format is known and its memory claimed, or an attempt has failed.
    pub fn wait_until_open(&self, timeout: Option<Duration>) -> Result<()> {
        self.check_process()?;
        let outcome = self.ring.watch(Deadline::after(timeout), |stats| match stats {
            FeedStats { state: FeedState::Closed, .. } => Some(Err(closed().at(&self.name))),
            FeedStats { size: Some(_), .. } => Some(Ok(())),
            FeedStats { last_error, .. } => last_error.clone().map(Err),
        });
        outcome.unwrap_or_else(|| Err(error!(Timeout, "{}: it is not open yet", self.name)))
    }

    /// `None` at the end of a file.
    pub fn read(&self, timeout: Option<Duration>) -> Result<Option<Frame>> {
        self.check_process()?;
        match self.ring.take(Deadline::after(timeout), |_| true) {
            Ok(frame) => Ok(Some(frame)),
            Err(Prospect::End) => Ok(None),
            Err(Prospect::Failure(error) | Prospect::AllHeld(error)) => Err(self.named(error)),
            Err(prospect) => {
                let late = error!(Timeout, "{}: no frame came in time", self.name);
                Err(match (prospect, self.ring.stats().last_error) {
                    (Prospect::Offline, Some(cause)) => late.with_remedy(format_args!("Reconnecting after {cause}")),
                    _ => late,
                })
            }
        }
    }

    pub fn stats(&self) -> FeedStats {
        if self.is_inherited() {
            FeedStats { state: FeedState::Closed, ..FeedStats::default() }
        } else {
            self.ring.stats()
        }
    }

    /// Ends reads in progress, joins the thread, and gives back all but the frames that are held.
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

    pub fn is_closed(&self) -> bool {
        self.stats().state == FeedState::Closed
    }

    pub(crate) fn host(&self) -> Option<Host> {
        lock(&self.running).as_ref().map(|running| running.host.clone())
    }

    /// Errors from the thread are named already.
    pub(crate) fn named(&self, error: Error) -> Error {
        if error.message().starts_with(&format!("{}: ", self.name)) { error } else { error.at(&self.name) }
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        ensure!(
            !self.is_inherited(),
            Closed,
            "{}: the feed stayed behind in the parent process. Open feeds after the fork",
            self.name
        );
        Ok(())
    }

    /// Its locks may then belong to a thread that does not exist here, and its sockets are still the parent's.
    pub(crate) fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.close();
        if self.is_inherited() {
            // The thread may have been changing any of it at the moment of the fork.
            std::mem::forget(std::mem::take(&mut self.running));
        }
    }
}
