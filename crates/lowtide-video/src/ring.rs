//! The bounded queue of frames between a feed's thread and its readers.
//!
//! The ring has a fixed number of slots, and each goes round this cycle:
//!
//! ```text
//! free --acquire_slot--> being written --publish--> ready --take--> held by the caller --drop--> free
//! ```
//!
//! When no slot is free, a file waits, and a live feed reuses the slot of its oldest ready frame. One mutex guards the
//! slots, the feed's charge and its statistics.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

use lowtide_error::{Error, Result, error};
use lowtide_os::lock;

use crate::charge::ForkSafeCharge;
use crate::deadline::Deadline;
use crate::format::Pixels;
use crate::host::Host;
use crate::slots::{Lease, Slot, SlotOwner, Slots};
use crate::stats::{FeedState, FeedStats};
use crate::stop::closed;

/// A frame that the caller holds. Dropping it returns its slot to the ring.
pub struct Frame {
    /// The frame's memory.
    pub lease: Lease,
    /// The frame's number, time and shape.
    pub label: Label,
}

/// The description of a frame.
#[derive(Clone, Copy, Debug)]
pub struct Label {
    /// The frame's position in its feed, counted from 0. Dropped frames leave gaps.
    pub number: u64,
    /// The time since the feed's first frame.
    pub time: Duration,
    /// The height in pixels.
    pub height: usize,
    /// The width in pixels.
    pub width: usize,
    /// The layout of the bytes.
    pub pixels: Pixels,
}

impl Label {
    /// Returns the shape of the frame as a tensor of bytes.
    pub fn shape(&self) -> Vec<usize> {
        let Self { height, width, .. } = *self;
        if self.pixels == Pixels::Nv12 { vec![height * 3 / 2, width] } else { vec![height, width, 3] }
    }
}

/// A flag and a condition variable that several rings can signal, so that one thread can wait for all of them.
#[derive(Default)]
pub(crate) struct Notifier {
    pub is_notified: Mutex<bool>,
    pub condition: Condvar,
}

/// What a read would find at this moment.
pub(crate) enum Readiness {
    /// A frame is ready.
    Frame(Label),
    /// A frame is on its way.
    Soon,
    /// The camera is not connected.
    Offline,
    /// The caller holds every slot, and must drop a frame before another can come.
    AllHeld(Error),
    /// The file has ended, and all its frames have been read.
    End,
    /// The feed has failed or has been closed.
    Failure(Error),
}

pub(crate) struct Ring {
    state: Mutex<State>,
    changed: Condvar,
    pub is_live: bool,
}

struct State {
    /// It is `None` once the ring is closed.
    store: Option<Store>,
    ready: VecDeque<(Slot, Label)>,
    /// The number of slots that the caller holds.
    held: usize,
    /// Whether the feed's thread is waiting for a free slot.
    is_starved: bool,
    stats: FeedStats,
    notifiers: Vec<Weak<Notifier>>,
}

struct Store {
    slots: Slots,
    /// One charge covers everything that the feed holds, so that a refusal states its whole need.
    charge: ForkSafeCharge,
    /// The part of the charge that is for the decoder, the packets and the thread.
    beside_slots: usize,
}

impl Store {
    /// Makes the charge equal to what the slots and the rest take now.
    fn sync_charge(&mut self) -> Result<()> {
        let bytes = self.slots.bytes() + self.beside_slots;
        if bytes == self.charge.bytes() { Ok(()) } else { self.charge.resize(bytes, "its packets") }
    }
}

impl Ring {
    pub fn new(host: &Host, frames: usize, is_live: bool) -> Self {
        let store =
            Store { slots: Slots::new(&host.hardware, frames), charge: ForkSafeCharge::new(host), beside_slots: 0 };
        let state = State {
            store: Some(store),
            ready: VecDeque::with_capacity(frames),
            held: 0,
            is_starved: false,
            stats: FeedStats::default(),
            notifiers: Vec::new(),
        };
        Self { state: Mutex::new(state), changed: Condvar::new(), is_live }
    }

    /// Charges slots of `frame_bytes`, plus `beside_slots` for the decoder and packets, and then allocates the slots.
    pub fn reserve(&self, frame_bytes: usize, beside_slots: usize, what: &str) -> Result<()> {
        let mut state = lock(&self.state);
        let store = state.store.as_mut().ok_or_else(closed)?;
        store.charge.resize(store.slots.bytes_for(frame_bytes) + beside_slots, what)?;
        store.beside_slots = beside_slots;
        store.slots.resize(frame_bytes)?;
        store.sync_charge()
    }

    /// Changes the part of the charge that is not for the slots.
    pub fn charge_beside_slots(&self, bytes: usize) -> Result<()> {
        let mut state = lock(&self.state);
        let store = state.store.as_mut().ok_or_else(closed)?;
        store.beside_slots = bytes;
        store.sync_charge()
    }

    /// Returns a slot to write the next frame into. If none is free, a file waits for one. A live feed drops its oldest
    /// ready frame instead, and gets `None` if the caller holds every slot.
    pub fn acquire_slot(&self) -> Result<Option<Slot>> {
        let mut guard = lock(&self.state);
        loop {
            let state = &mut *guard;
            let store = state.store.as_mut().ok_or_else(closed)?;
            if let Some(slot) = store.slots.take()? {
                state.is_starved = false;
                return store.sync_charge().map(|()| Some(slot));
            }
            if !self.is_live {
                if !std::mem::replace(&mut state.is_starved, true) {
                    self.notify(state);
                }
                guard = Deadline(None).wait(&self.changed, guard);
                continue;
            }
            state.stats.dropped += 1;
            let Some((oldest, _)) = state.ready.pop_front() else {
                state.stats.decoded += 1;
                return Ok(None);
            };
            store.slots.put(oldest);
        }
    }

    /// Puts back a slot whose frame will not be published.
    pub fn abandon(&self, slot: Slot) {
        if let Some(store) = &mut lock(&self.state).store {
            store.slots.put(slot);
        }
    }

    /// Makes a written slot available to readers. `label` receives the frame's number.
    pub fn publish(&self, slot: Slot, label: impl FnOnce(u64) -> Label) {
        let mut state = lock(&self.state);
        if state.store.is_some() {
            let label = label(state.stats.decoded);
            state.stats.size = Some((label.height, label.width));
            state.ready.push_back((slot, label));
            state.stats.decoded += 1;
            self.notify(&state);
        }
    }

    /// Changes the statistics and wakes the waiters, unless the ring is closed.
    pub fn update(&self, change: impl FnOnce(&mut FeedStats)) {
        let mut state = lock(&self.state);
        if state.store.is_some() {
            change(&mut state.stats);
            self.notify(&state);
        }
    }

    pub fn stats(&self) -> FeedStats {
        lock(&self.state).stats.clone()
    }

    /// Waits until `answer` returns `Some` for the statistics, or until the deadline.
    pub fn watch<T>(&self, deadline: Deadline, answer: impl Fn(&FeedStats) -> Option<T>) -> Option<T> {
        let mut state = lock(&self.state);
        while answer(&state.stats).is_none() && !deadline.has_passed() {
            state = deadline.wait(&self.changed, state);
        }
        answer(&state.stats)
    }

    pub fn readiness(&self) -> Readiness {
        self.readiness_of(&lock(&self.state))
    }

    fn readiness_of(&self, state: &State) -> Readiness {
        let Some(store) = &state.store else { return Readiness::Failure(closed()) };
        let count = store.slots.count();
        match (state.ready.front(), state.stats.state, &state.stats.last_error) {
            (Some((_, label)), ..) => Readiness::Frame(*label),
            (_, FeedState::Ended, _) => Readiness::End,
            (_, FeedState::Failed, Some(error)) => Readiness::Failure(error.clone()),
            // For a file this is an error only once its thread needs a slot, because there may be no further frame.
            _ if state.held == count && (self.is_live || state.is_starved) => Readiness::AllHeld(
                error!(Feed, "all {count} of its frames are still held")
                    .with_remedy("Let go of one, copy those that you keep, or open the feed with more frames"),
            ),
            (_, FeedState::Connecting, _) if self.is_live => Readiness::Offline,
            _ => Readiness::Soon,
        }
    }

    /// Takes the oldest frame if `wanted` accepts it, waiting until the deadline. Otherwise returns the reason why
    /// there is none.
    pub fn take(self: &Arc<Self>, deadline: Deadline, wanted: impl Fn(&Label) -> bool) -> Result<Frame, Readiness> {
        let mut state = lock(&self.state);
        loop {
            if let Some((slot, label)) = state.ready.pop_front_if(|(_, label)| wanted(label)) {
                state.held += 1;
                state.stats.delivered += 1;
                return Ok(Frame { lease: Lease::new(slot, self.clone()), label });
            }
            match self.readiness_of(&state) {
                Readiness::Soon | Readiness::Offline if !deadline.has_passed() => {}
                other => return Err(other),
            }
            state = deadline.wait(&self.changed, state);
        }
    }

    /// Registers a notifier, which is signalled whenever the ring changes.
    pub fn attach(&self, notifier: &Arc<Notifier>) {
        let notifiers = &mut lock(&self.state).notifiers;
        notifiers.retain(|notifier| notifier.strong_count() > 0);
        notifiers.push(Arc::downgrade(notifier));
    }

    /// Closes the ring and wakes every waiter. Returns the slots and the charge, which the caller must drop only after
    /// the feed's thread has freed its decoder.
    pub fn close(&self) -> impl Sized {
        let mut state = lock(&self.state);
        state.stats.state = FeedState::Closed;
        self.notify(&state);
        (std::mem::take(&mut state.ready), state.store.take())
    }

    fn notify(&self, state: &State) {
        self.changed.notify_all();
        for notifier in state.notifiers.iter().filter_map(Weak::upgrade) {
            *lock(&notifier.is_notified) = true;
            notifier.condition.notify_all();
        }
    }
}

impl SlotOwner for Ring {
    fn take_back(&self, slot: Slot) {
        let mut state = lock(&self.state);
        state.held -= 1;
        if let Some(store) = &mut state.store {
            store.slots.put(slot);
        }
        if state.is_starved {
            self.changed.notify_all();
        }
    }
}
