//! The thread that puts an unused runtime to sleep. It runs only while there is something to give back.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use lowtide_ir::{Result, error};

use crate::engine::Engine;
use crate::{fork, lock};

pub(crate) struct IdleTimer {
    timeout: Duration,
    watcher: Mutex<Option<Watcher>>,
}

struct Watcher {
    thread: JoinHandle<()>,
    /// Set by either side: the thread is to end, or has decided to.
    ending: Arc<AtomicBool>,
    generation: usize,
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
            .is_some_and(|watcher| watcher.generation == fork::generation() && !watcher.ending.load(Ordering::SeqCst))
        {
            return Ok(());
        }
        watcher.take().into_iter().for_each(Watcher::end);
        let (ending, timeout) = (Arc::new(AtomicBool::new(false)), self.timeout);
        let (engine, flag) = (engine.clone(), ending.clone());
        let thread = thread::Builder::new().name("lowtide-idle".into()).spawn(move || {
            let mut wait = timeout;
            while !flag.load(Ordering::SeqCst) {
                thread::park_timeout(wait);
                if !flag.load(Ordering::SeqCst) {
                    wait = engine.sleep_if_unused(timeout, &flag);
                }
            }
        });
        let thread = thread.map_err(|cause| error!(MemoryLimit, "cannot start the idle timer's thread: {cause}"))?;
        *watcher = Some(Watcher { thread, ending, generation: fork::generation() });
        Ok(())
    }

    /// Joins the thread. The caller is not [inside](fork::enter), where the thread could be waiting to get.
    pub fn stop(&self) {
        let watcher = {
            let _inside = fork::enter();
            lock(&self.watcher).take()
        };
        watcher.into_iter().for_each(Watcher::end);
    }
}

impl Watcher {
    fn end(self) {
        if self.generation != fork::generation() {
            // The thread stayed behind in the parent.
            return std::mem::forget(self.thread);
        }
        self.ending.store(true, Ordering::SeqCst);
        self.thread.thread().unpark();
        self.thread.join().ok();
    }
}
