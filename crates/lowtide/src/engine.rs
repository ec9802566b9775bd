//! What a runtime's handles share, and the ways in which its memory is given back.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lowtide_ir::Result;
use lowtide_memory::{Ledger, trim_heap};

use crate::feeds::Feeds;
use crate::lanes::{Held, Lanes};
use crate::loaded::Loaded;
use crate::{Device, fork, lock};

/// `None` once the model is closed.
pub(crate) type ModelState = Arc<Mutex<Option<Loaded>>>;

pub(crate) struct Engine {
    pub device: Device,
    pub ledger: Ledger,
    pub lanes: Lanes,
    pub models: Mutex<Vec<ModelState>>,
    pub feeds: Feeds,
}

impl Engine {
    pub fn trim(&self) -> Result<()> {
        let mut all = self.lanes.hold_all()?;
        self.for_each_model(Loaded::trim);
        self.lanes.keep_room(0);
        all.iter_mut().try_for_each(|held| held.shrink_arena(0))?;
        trim_heap();
        Ok(())
    }

    /// Closes one model, and shrinks the arenas to what the others have needed.
    pub fn unload(&self, model: &ModelState) {
        let _inside = fork::enter();
        let Ok(mut all) = self.lanes.hold_all() else { return };
        *lock(model) = None;
        lock(&self.models).retain(|other| !Arc::ptr_eq(other, model));
        let needed = self.largest_arena();
        self.lanes.keep_room(needed);
        for held in &mut all {
            // An arena that cannot shrink stays as it is, and stays on the books.
            held.shrink_arena(needed).ok();
        }
        trim_heap();
    }

    /// Gives back everything, the device included, if nothing has been used for `timeout`. It then sets `asleep` before
    /// any call can go on. Otherwise it tells how long to wait before asking again. An open feed keeps the device.
    pub fn sleep_if_unused(&self, timeout: Duration, asleep: &AtomicBool) -> Duration {
        let _inside = fork::enter();
        let mut all = match self.lanes.hold_all_if_unused(timeout) {
            Ok(all) => all,
            Err(wait) => return wait,
        };
        self.lanes.keep_room(self.largest_arena());
        self.for_each_model(|model| model.sleep(&self.ledger));
        if self.feeds.is_empty() {
            self.release_device(&mut all);
            asleep.store(true, Ordering::SeqCst);
        } else {
            self.lanes.release_lanes(&mut all);
            trim_heap();
        }
        timeout
    }

    pub fn close(&self) {
        let _inside = fork::enter();
        let Ok(mut all) = self.lanes.hold_all() else { return };
        for model in std::mem::take(&mut *lock(&self.models)) {
            *lock(&model) = None;
        }
        self.release_device(&mut all);
        self.lanes.close();
    }

    /// Drops the older plans of the models that nobody is using or planning just now. It tells whether that gave room.
    pub fn drop_older_plans(&self) -> bool {
        let before = self.ledger.total();
        for mut model in lock(&self.models).iter().filter_map(|model| model.try_lock().ok()) {
            model.iter_mut().for_each(Loaded::drop_older_plans);
        }
        self.ledger.total() < before
    }

    fn largest_arena(&self) -> usize {
        let mut largest = 0;
        self.for_each_model(|model| largest = model.largest_arena().max(largest));
        largest
    }

    fn release_device(&self, all: &mut [Held]) {
        self.lanes.release_device(all);
        trim_heap();
    }

    fn for_each_model(&self, mut visit: impl FnMut(&mut Loaded)) {
        lock(&self.models).iter().for_each(|model| lock(model).iter_mut().for_each(&mut visit));
    }
}
