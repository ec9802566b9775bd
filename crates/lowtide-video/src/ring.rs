//! The frames between a feed's thread and its readers.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

use lowtide_error::{Error, Result, error};

use crate::claim::Claim;
use crate::slots::{Home, Slot, Slots};
use crate::stop::closed;
use crate::{Deadline, FeedState, FeedStats, Host, Lease, Pixels, lock};

pub struct Frame {
    pub lease: Lease,
    pub label: Label,
}

#[derive(Clone, Copy, Debug)]
pub struct Label {
    pub number: u64,
    pub time: Duration,
    pub height: usize,
    pub width: usize,
    pub pixels: Pixels,
}

impl Label {
    pub fn shape(&self) -> Vec<usize> {
        let Self { height, width, .. } = *self;
        if self.pixels == Pixels::Nv12 { vec![height * 3 / 2, width] } else { vec![height, width, 3] }
    }
}

/// Lets one thread wait for many rings.
#[derive(Default)]
pub(crate) struct Bell {
    pub has_rung: Mutex<bool>,
    pub rung: Condvar,
}

/// What a read would find.
pub(crate) enum Prospect {
    Frame(Label),
    /// A frame is on its way.
    Soon,
    /// The camera is lost.
    Offline,
    /// The caller must let go of a frame first.
    AllHeld(Error),
    End,
    Failure(Error),
}

pub(crate) struct Ring {
    state: Mutex<State>,
    changed: Condvar,
    pub is_live: bool,
}

struct State {
    /// `None` once it is closed.
    store: Option<Store>,
    ready: VecDeque<(Slot, Label)>,
    held: usize,
    /// The thread has a frame, and no slot for it.
    is_starved: bool,
    stats: FeedStats,
    bells: Vec<Weak<Bell>>,
}

struct Store {
    slots: Slots,
    /// All that the feed holds is in one claim, so that a refusal tells the whole need.
    claim: Claim,
    beside_slots: usize,
}

impl Store {
    fn settle(&mut self) -> Result<()> {
        let bytes = self.slots.bytes() + self.beside_slots;
        if bytes == self.claim.bytes() { Ok(()) } else { self.claim.resize(bytes, "its packets") }
    }
}

impl Ring {
    pub fn new(host: &Host, frames: usize, is_live: bool) -> Self {
        let store = Store { slots: Slots::new(&host.hardware, frames), claim: Claim::new(host), beside_slots: 0 };
        let state = State {
            store: Some(store),
            ready: VecDeque::with_capacity(frames),
            held: 0,
            is_starved: false,
            stats: FeedStats::default(),
            bells: Vec::new(),
        };
        Self { state: Mutex::new(state), changed: Condvar::new(), is_live }
    }

    /// Claims `beside_slots` for the decoder and packets, and gives the slots their size.
    pub fn reserve(&self, frame_bytes: usize, beside_slots: usize, what: &str) -> Result<()> {
        let mut state = lock(&self.state);
        let store = state.store.as_mut().ok_or_else(closed)?;
        store.claim.resize(store.slots.bytes_for(frame_bytes) + beside_slots, what)?;
        store.beside_slots = beside_slots;
        store.slots.resize(frame_bytes)?;
        store.settle()
    }

    pub fn claim_beside_slots(&self, bytes: usize) -> Result<()> {
        let mut state = lock(&self.state);
        let store = state.store.as_mut().ok_or_else(closed)?;
        store.beside_slots = bytes;
        store.settle()
    }

    /// A slot to write the next frame in. A file waits for one. A live feed takes that of its oldest frame, or has none
    /// if the caller holds them all.
    pub fn vacancy(&self) -> Result<Option<Slot>> {
        let mut guard = lock(&self.state);
        loop {
            let state = &mut *guard;
            let store = state.store.as_mut().ok_or_else(closed)?;
            if let Some(slot) = store.slots.take()? {
                state.is_starved = false;
                return store.settle().map(|()| Some(slot));
            }
            if !self.is_live {
                if !std::mem::replace(&mut state.is_starved, true) {
                    self.announce(state);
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

    /// Returns a slot that could not be written.
    pub fn abandon(&self, slot: Slot) {
        if let Some(store) = &mut lock(&self.state).store {
            store.slots.put(slot);
        }
    }

    pub fn publish(&self, slot: Slot, label: impl FnOnce(u64) -> Label) {
        let mut state = lock(&self.state);
        if state.store.is_some() {
            let label = label(state.stats.decoded);
            state.stats.size = Some((label.height, label.width));
            state.ready.push_back((slot, label));
            state.stats.decoded += 1;
            self.announce(&state);
        }
    }

    pub fn update(&self, change: impl FnOnce(&mut FeedStats)) {
        let mut state = lock(&self.state);
        if state.store.is_some() {
            change(&mut state.stats);
            self.announce(&state);
        }
    }

    pub fn stats(&self) -> FeedStats {
        lock(&self.state).stats.clone()
    }

    /// Waits until `answer` has one, or the deadline.
    pub fn watch<T>(&self, deadline: Deadline, answer: impl Fn(&FeedStats) -> Option<T>) -> Option<T> {
        let mut state = lock(&self.state);
        while answer(&state.stats).is_none() && !deadline.has_passed() {
            state = deadline.wait(&self.changed, state);
        }
        answer(&state.stats)
    }

    pub fn prospect(&self) -> Prospect {
        self.prospect_of(&lock(&self.state))
    }

    fn prospect_of(&self, state: &State) -> Prospect {
        let Some(store) = &state.store else { return Prospect::Failure(closed()) };
        let count = store.slots.count();
        match (state.ready.front(), state.stats.state, &state.stats.last_error) {
            (Some((_, label)), ..) => Prospect::Frame(*label),
            (_, FeedState::Ended, _) => Prospect::End,
            (_, FeedState::Failed, Some(error)) => Prospect::Failure(error.clone()),
            // A file may turn out to have no further frame, which is no error.
            _ if state.held == count && (self.is_live || state.is_starved) => Prospect::AllHeld(
                error!(Feed, "all {count} of its frames are still held")
                    .with_remedy("Let go of one, copy those that you keep, or open the feed with more frames"),
            ),
            (_, FeedState::Connecting, _) if self.is_live => Prospect::Offline,
            _ => Prospect::Soon,
        }
    }

    /// The oldest frame, or what stood in its way at the deadline.
    pub fn take(self: &Arc<Self>, deadline: Deadline, wanted: impl Fn(&Label) -> bool) -> Result<Frame, Prospect> {
        let mut state = lock(&self.state);
        loop {
            if let Some((slot, label)) = state.ready.pop_front_if(|(_, label)| wanted(label)) {
                state.held += 1;
                state.stats.delivered += 1;
                return Ok(Frame { lease: Lease::new(slot, self.clone()), label });
            }
            match self.prospect_of(&state) {
                Prospect::Soon | Prospect::Offline if !deadline.has_passed() => {}
                other => return Err(other),
            }
            state = deadline.wait(&self.changed, state);
        }
    }

    pub fn attach(&self, bell: &Arc<Bell>) {
        let bells = &mut lock(&self.state).bells;
        bells.retain(|bell| bell.strong_count() > 0);
        bells.push(Arc::downgrade(bell));
    }

    /// Ends all waiting. It gives the memory, which the caller drops once the thread has let go of the decoder.
    pub fn close(&self) -> impl Sized {
        let mut state = lock(&self.state);
        state.stats.state = FeedState::Closed;
        self.announce(&state);
        (std::mem::take(&mut state.ready), state.store.take())
    }

    fn announce(&self, state: &State) {
        self.changed.notify_all();
        for bell in state.bells.iter().filter_map(Weak::upgrade) {
            *lock(&bell.has_rung) = true;
            bell.rung.notify_all();
        }
    }
}

impl Home for Ring {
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
