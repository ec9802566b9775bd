//! The state behind a runtime's handles: its resources and its open models.
//!
//! This file has the four ways in which a runtime gives memory back: trimming, closing one model, sleeping after the idle
//! timeout, and closing. The first two take one lane at a time, so that other models' calls go on. The last two let go of
//! the device, and so take all lanes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lowtide_error::Result;
use lowtide_os::{fork, interrupt, lock, trim_heap};

use crate::device::Device;
use crate::loaded::Loaded;
#[cfg(feature = "video")]
use crate::open_feeds::OpenFeeds;
use crate::resources::lanes::{self, Lanes};
use crate::resources::ledgers::Ledgers;
use crate::source::Source;

pub(crate) struct Engine {
    pub device: Device,
    pub ledgers: Ledgers,
    pub lanes: Lanes,
    #[cfg(feature = "video")]
    pub feeds: OpenFeeds,
    models: Mutex<Models>,
}

#[derive(Default)]
struct Models {
    open: Vec<Arc<Loaded>>,
    /// The runtime is closing, and takes no more.
    is_closed: bool,
}

impl Engine {
    pub fn new(device: Device, ledgers: Ledgers, lanes: Lanes) -> Self {
        Self {
            device,
            ledgers,
            lanes,
            #[cfg(feature = "video")]
            feeds: OpenFeeds::default(),
            models: Mutex::default(),
        }
    }

    /// Registers a newly loaded model, or fails if the runtime is closing.
    pub fn add(&self, model: &Arc<Loaded>) -> Result<()> {
        let mut models = lock(&self.models);
        if models.is_closed {
            return Err(lanes::closed());
        }
        models.open.push(model.clone());
        Ok(())
    }

    /// Drops every plan and shrinks the arenas. The models keep their weights.
    pub fn trim(&self) -> Result<()> {
        self.models().iter().for_each(|model| model.trim());
        self.lanes.keep_room(0);
        // Every lane is visited, so the calls that still ran evicted plans have ended when this returns.
        (0..self.lanes.count())
            .try_for_each(|index| self.lanes.acquire_nth(index)?.shrink_arena(self.largest_arena()))?;
        trim_heap();
        Ok(())
    }

    /// Closes one model, and shrinks the arenas to what the others have needed. Their calls go on meanwhile.
    pub fn unload(&self, model: &Arc<Loaded>) {
        let _inside = fork::enter();
        model.close();
        lock(&self.models).open.retain(|other| !Arc::ptr_eq(other, model));
        self.lanes.keep_room(self.largest_arena());
        for index in (0..self.lanes.count()).filter(|&index| self.lanes.arena_bytes(index) > self.largest_arena()) {
            let lane = interrupt::shielded(|| self.lanes.acquire_nth(index));
            // An arena that cannot shrink stays as it is, and stays on the books.
            lane.and_then(|mut lane| lane.shrink_arena(self.largest_arena())).ok();
        }
        trim_heap();
    }

    /// Gives back everything, the device included, if nothing has been used for `timeout`. It then sets `asleep` before
    /// any call can go on. Otherwise it tells how long to wait before asking again. An open feed keeps the device.
    pub fn sleep_if_unused(&self, timeout: Duration, asleep: &AtomicBool) -> Duration {
        let _inside = fork::enter();
        let mut all = match self.lanes.acquire_all_if_unused(timeout) {
            Ok(all) => all,
            Err(wait) => return wait,
        };
        // A model that is being planned holds no lane.
        if !self.models().iter().all(|model| model.try_sleep(&self.ledgers.device)) {
            return timeout;
        }
        self.lanes.keep_room(self.largest_arena());
        if !self.has_feeds() {
            self.lanes.release_device(&mut all);
            asleep.store(true, Ordering::SeqCst);
        } else {
            self.lanes.release_lanes(&mut all);
        }
        trim_heap();
        timeout
    }

    /// Waits for the calls in progress, closes every model, and lets go of the device.
    pub fn close(&self) {
        let _inside = fork::enter();
        lock(&self.models).is_closed = true;
        self.models().iter().for_each(|model| model.close());
        lock(&self.models).open = Vec::new();
        let Ok(mut all) = interrupt::shielded(|| self.lanes.acquire_all()) else { return };
        self.lanes.release_device(&mut all);
        self.lanes.close();
        trim_heap();
    }

    /// Evicts all but the latest plan of every model, and tells whether there were any.
    pub fn evict_older_plans(&self) -> bool {
        self.models().iter().filter(|model| model.evict_older_plans()).count() > 0
    }

    /// The bytes of the parsed programs that could be evicted now.
    pub fn program_bytes(&self) -> usize {
        self.sources().map(|source| source.program_bytes()).sum()
    }

    /// Evicts parsed programs, those of the earliest models first, until `bytes` are free or none is left.
    pub fn evict_programs(&self, bytes: usize) -> bool {
        let (mut sources, mut freed) = (self.sources(), 0);
        while let Some(source) = sources.next().filter(|_| freed < bytes) {
            freed += source.evict_program();
        }
        if freed > 0 {
            trim_heap();
        }
        freed > 0
    }

    fn has_feeds(&self) -> bool {
        #[cfg(feature = "video")]
        return !self.feeds.is_empty();
        #[cfg(not(feature = "video"))]
        false
    }

    /// A copy of the list, so that no model is ever locked while the list is.
    fn models(&self) -> Vec<Arc<Loaded>> {
        lock(&self.models).open.clone()
    }

    fn sources(&self) -> impl Iterator<Item = Arc<Source>> {
        self.models().into_iter().filter_map(|model| model.source())
    }

    /// The largest arena that any open model has needed since it was last trimmed.
    fn largest_arena(&self) -> usize {
        self.models().iter().map(|model| model.largest_arena()).max().unwrap_or(0)
    }
}
