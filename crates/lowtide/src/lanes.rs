//! A runtime's lanes: one for each call that may run at once, with an arena that all of the runtime's models share.
//!
//! Holding a lane is also what keeps a model's memory in place during a call: whatever takes memory away holds all.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use lowtide_compile::{Backend, Lane};
use lowtide_cuda::video::VideoDevice;
use lowtide_ir::{Result, ensure};
use lowtide_memory::{Charge, Ledger, Purpose};

use crate::call::Span;
use crate::opened::{Opened, RUNTIME};
use crate::{RuntimeOptions, lock, over_limit};

pub(crate) struct Lanes {
    state: Mutex<State>,
    changed: Condvar,
    /// `None` while the runtime is asleep or closed.
    opened: Mutex<Option<Opened>>,
    pays_for_context: bool,
    options: RuntimeOptions,
    ledger: Ledger,
}

struct State {
    idle: Vec<Slot>,
    is_closed: bool,
    last_used: Instant,
    /// Callers are served in order of arrival, so that none starves.
    next_ticket: u64,
    serving: u64,
    /// The size of each lane's arena.
    arenas: Vec<usize>,
    /// For the largest arena, times the number of lanes: a shape that fitted once fits in whichever lane is free.
    charge: Charge,
}

#[derive(Default)]
pub(crate) struct Slot {
    pub index: usize,
    /// Opened when it is first used.
    lane: Option<Box<dyn Lane>>,
    arena_bytes: usize,
    /// Kept from call to call, so that a call need not allocate them.
    pub addresses: Vec<usize>,
    pub streams: Vec<usize>,
    pub spans: Vec<Span>,
}

/// A lane, until this is dropped.
pub(crate) struct Held<'a> {
    lanes: &'a Lanes,
    pub slot: Slot,
}

impl Lanes {
    pub fn new(opened: Opened, options: RuntimeOptions, ledger: Ledger) -> Self {
        let state = State {
            idle: (0..options.concurrency).rev().map(|index| Slot { index, ..Slot::default() }).collect(),
            is_closed: false,
            last_used: Instant::now(),
            next_ticket: 0,
            serving: 0,
            arenas: vec![0; options.concurrency],
            charge: ledger.open(&RUNTIME.into(), Purpose::Arena),
        };
        let (pays_for_context, opened) = (opened.pays_for_context, Mutex::new(Some(opened)));
        Self { state: Mutex::new(state), changed: Condvar::new(), opened, pays_for_context, options, ledger }
    }

    pub fn count(&self) -> usize {
        self.options.concurrency
    }

    /// For each call.
    pub fn threads(&self) -> usize {
        self.options.threads_per_call()
    }

    pub fn reported_bytes(&self) -> Option<usize> {
        lock(&self.opened).as_ref()?.backend.reported_bytes()
    }

    pub fn card_bytes(&self) -> Option<usize> {
        lock(&self.opened).as_ref()?.backend.card_bytes()
    }

    pub fn hold_one(&self) -> Result<Held<'_>> {
        self.in_turn(1, |idle| Held { lanes: self, slot: idle.pop().unwrap_or_default() })
    }

    /// Waits for the calls in progress, and keeps new ones waiting.
    pub fn hold_all(&self) -> Result<Vec<Held<'_>>> {
        self.in_turn(self.count(), |idle| self.take_all(idle))
    }

    /// Every lane if none has been held for `timeout`, or else the least time until that can be so.
    pub fn hold_all_if_unused(&self, timeout: Duration) -> Result<Vec<Held<'_>>, Duration> {
        let mut state = lock(&self.state);
        let is_busy = state.idle.len() < self.count() || state.serving != state.next_ticket;
        match timeout.saturating_sub(if is_busy { Duration::ZERO } else { state.last_used.elapsed() }) {
            Duration::ZERO => Ok(self.take_all(&mut state.idle)),
            wait => Err(wait),
        }
    }

    fn take_all(&self, idle: &mut Vec<Slot>) -> Vec<Held<'_>> {
        idle.drain(..).map(|slot| Held { lanes: self, slot }).collect()
    }

    fn in_turn<T>(&self, needed: usize, take: impl FnOnce(&mut Vec<Slot>) -> T) -> Result<T> {
        let mut state = lock(&self.state);
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        let waiting = |state: &mut State| state.serving != ticket || state.idle.len() < needed;
        let state = &mut *self.changed.wait_while(state, waiting).unwrap_or_else(PoisonError::into_inner);
        state.serving += 1;
        self.wake_waiters(state);
        ensure!(!state.is_closed, Closed, "the runtime is closed. Make a new one");
        Ok(take(&mut state.idle))
    }

    fn wake_waiters(&self, state: &State) {
        // Waking nobody would still cost a system call.
        if state.serving != state.next_ticket {
            self.changed.notify_all();
        }
    }

    /// How much more would be charged for arenas of `bytes`.
    pub fn growth(&self, bytes: usize) -> usize {
        bytes.saturating_mul(self.count()).saturating_sub(lock(&self.state).charge.claimed())
    }

    /// Keeps room under the limit for arenas of up to `bytes` each, while there are none.
    pub fn keep_room(&self, bytes: usize) {
        lock(&self.state).charge.keep_room(bytes.saturating_mul(self.count()));
    }

    /// Records one arena's size, if the limit allows it.
    fn account(&self, index: usize, bytes: usize) -> Result<()> {
        let mut state = lock(&self.state);
        let others = state.arenas.iter().enumerate().filter(|(other, _)| *other != index).map(|(_, &bytes)| bytes);
        let largest = others.fold(bytes, usize::max);
        state.charge.resize(largest.saturating_mul(self.count())).map_err(|over| over_limit("the arena", &over))?;
        state.arenas[index] = bytes;
        Ok(())
    }

    /// Joins the threads of `all` the lanes, unmaps their arenas and lets go of the device. No executable may remain.
    /// The next use opens them again.
    pub fn release_device(&self, all: &mut [Held]) {
        self.release_lanes(all);
        *lock(&self.opened) = None;
    }

    /// The same, but the device stays open.
    pub fn release_lanes(&self, all: &mut [Held]) {
        for Held { slot, .. } in all {
            *slot = Slot { index: slot.index, ..Slot::default() };
        }
        let mut state = lock(&self.state);
        state.arenas.fill(0);
        state.charge.shrink(0);
    }

    /// Refuses all who ask for a lane from now on.
    pub fn close(&self) {
        lock(&self.state).is_closed = true;
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.state).is_closed
    }
}

impl Held<'_> {
    /// Wakes the device if it is asleep.
    pub fn backend(&self) -> Result<Arc<dyn Backend>> {
        let Lanes { opened, pays_for_context, options, ledger, .. } = self.lanes;
        let mut opened = lock(opened);
        let awake = opened.take().map_or_else(|| Opened::new(options, ledger, Some(*pays_for_context)), Ok)?;
        Ok(opened.insert(awake).backend.clone())
    }

    pub fn video(&self) -> Result<Option<VideoDevice>> {
        self.backend()?;
        lock(&self.lanes.opened).as_mut().map_or(Ok(None), Opened::video)
    }

    pub fn lane(&mut self) -> Result<&mut dyn Lane> {
        let lane = self.slot.lane.take().map_or_else(|| self.backend()?.open_lane(), Ok)?;
        Ok(self.slot.lane.insert(lane).as_mut())
    }

    pub fn grow_arena(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.slot.arena_bytes { self.resize_arena(bytes) } else { Ok(()) }
    }

    pub fn shrink_arena(&mut self, bytes: usize) -> Result<()> {
        if bytes < self.slot.arena_bytes { self.resize_arena(bytes) } else { Ok(()) }
    }

    fn resize_arena(&mut self, bytes: usize) -> Result<()> {
        self.lanes.account(self.slot.index, bytes.max(self.slot.arena_bytes))?;
        let resized = self.lane().and_then(|lane| lane.resize_arena(bytes));
        if resized.is_ok() {
            self.slot.arena_bytes = bytes;
        }
        self.lanes.account(self.slot.index, self.slot.arena_bytes).and(resized)
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.lanes.state);
        state.idle.push(std::mem::take(&mut self.slot));
        state.last_used = Instant::now();
        self.lanes.wake_waiters(&state);
    }
}
