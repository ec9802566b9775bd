//! The thread that puts an unused runtime to sleep.
//!
//! The thread exists only while there is something to give back. It ends once the runtime is asleep, and the next call
//! starts another, so a sleeping runtime has no threads at all.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use lowtide_error::{Result, error};
use lowtide_os::{Thread, fork, lock};

use crate::engine::Engine;

pub(crate) struct IdleTimer {
    timeout: Duration,
    watcher: Mutex<Option<Watcher>>,
}

/// One run of the timer's thread.
struct Watcher {
    /// Dropping this joins the thread.
    _thread: Thread,
    signal: Arc<Signal>,
    /// The fork generation that started the thread. A forked child has no such thread, and starts its own.
    generation: usize,
}

/// How the timer and its thread tell each other that the thread is to end.
#[derive(Default)]
struct Signal {
    /// The timer sets this to stop the thread, and the thread sets it when it has put the runtime to sleep.
    ending: AtomicBool,
    waiting: Mutex<()>,
    woken: Condvar,
}

impl Signal {
    fn is_ending(&self) -> bool {
        self.ending.load(Ordering::SeqCst)
    }

    /// Sleeps for up to `time`, and tells whether the thread is to end.
    fn ends_within(&self, time: Duration) -> bool {
        drop(self.woken.wait_timeout_while(lock(&self.waiting), time, |()| !self.is_ending()));
        self.is_ending()
    }

    fn end(&self) {
        let _waiting = lock(&self.waiting);
        self.ending.store(true, Ordering::SeqCst);
        self.woken.notify_one();
    }
}

impl IdleTimer {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, watcher: Mutex::default() }
    }

    /// Makes sure that the engine, one of whose lanes the caller holds, will be put to sleep once it is unused.
    pub fn watch(&self, engine: &Arc<Engine>) -> Result<()> {
        let mut watcher = lock(&self.watcher);
        if watcher
            .as_ref()
            .is_some_and(|watcher| watcher.generation == fork::generation() && !watcher.signal.is_ending())
        {
            return Ok(());
        }
        *watcher = None;
        let (signal, timeout) = (Arc::new(Signal::default()), self.timeout);
        let (engine, heard) = (engine.clone(), signal.clone());
        let thread = Thread::spawn(c"lowtide-idle", move || {
            let mut wait = timeout;
            while !heard.ends_within(wait) {
                wait = engine.sleep_if_unused(timeout, &heard.ending);
            }
        });
        let thread = thread.map_err(|cause| error!(MemoryLimit, "cannot start the idle timer's thread: {cause}"))?;
        *watcher = Some(Watcher { _thread: thread, signal, generation: fork::generation() });
        Ok(())
    }

    /// Joins the thread. The caller must not be [holding up forks](fork::enter): a waiting fork would block the thread,
    /// which would then never end.
    pub fn stop(&self) {
        let watcher = {
            let _inside = fork::enter();
            lock(&self.watcher).take()
        };
        drop(watcher);
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // After a fork, the thread stayed behind in the parent.
        if self.generation == fork::generation() {
            self.signal.end();
        }
    }
}
