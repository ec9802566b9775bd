//! A runtime's lanes: one for each call that may run at once, with an arena that all of the runtime's models share.
//!
//! Holding a lane is also what keeps a model's memory in place during a call: whatever takes memory away holds all.

use std::sync::{Arc, Condvar, Mutex, PoisonError};

use lowtide_compile::{Backend, Lane};
use lowtide_ir::{Result, error};
use lowtide_memory::Charge;

use crate::{lock, over_limit};

pub(crate) struct Lanes {
    count: usize,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    idle: Vec<Slot>,
    /// `None` once the runtime is closed.
    backend: Option<Arc<dyn Backend>>,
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
}

/// A lane, until this is dropped.
pub(crate) struct Held<'a> {
    lanes: &'a Lanes,
    pub slot: Slot,
    pub backend: Arc<dyn Backend>,
}

impl Lanes {
    pub fn new(backend: Arc<dyn Backend>, count: usize, charge: Charge) -> Self {
        let idle = (0..count).rev().map(|index| Slot { index, ..Slot::default() }).collect();
        let state = State { idle, backend: Some(backend), next_ticket: 0, serving: 0, arenas: vec![0; count], charge };
        Self { count, state: Mutex::new(state), changed: Condvar::new() }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn backend(&self) -> Option<Arc<dyn Backend>> {
        lock(&self.state).backend.clone()
    }

    pub fn hold_one(&self) -> Result<Held<'_>> {
        self.in_turn(1, |idle, backend| Held {
            lanes: self,
            slot: idle.pop().unwrap_or_default(),
            backend: backend.clone(),
        })
    }

    /// Waits for the calls in progress, and keeps new ones waiting.
    pub fn hold_all(&self) -> Result<Vec<Held<'_>>> {
        self.in_turn(self.count, |idle, backend| {
            idle.drain(..).map(|slot| Held { lanes: self, slot, backend: backend.clone() }).collect()
        })
    }

    fn in_turn<T>(&self, needed: usize, take: impl FnOnce(&mut Vec<Slot>, &Arc<dyn Backend>) -> T) -> Result<T> {
        let mut state = lock(&self.state);
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        let waiting = |state: &mut State| state.serving != ticket || state.idle.len() < needed;
        let state = &mut *self.changed.wait_while(state, waiting).unwrap_or_else(PoisonError::into_inner);
        state.serving += 1;
        self.wake_waiters(state);
        let backend = state.backend.as_ref().ok_or_else(|| error!(Closed, "the runtime is closed. Make a new one"))?;
        Ok(take(&mut state.idle, backend))
    }

    fn wake_waiters(&self, state: &State) {
        // Waking nobody would still cost a system call.
        if state.serving != state.next_ticket {
            self.changed.notify_all();
        }
    }

    /// How much more would be charged for arenas of `bytes`.
    pub fn growth(&self, bytes: usize) -> usize {
        bytes.saturating_mul(self.count).saturating_sub(lock(&self.state).charge.bytes())
    }

    /// Records one arena's size, if the limit allows it.
    fn account(&self, index: usize, bytes: usize) -> Result<()> {
        let mut state = lock(&self.state);
        let others = state.arenas.iter().enumerate().filter(|(other, _)| *other != index).map(|(_, &bytes)| bytes);
        let largest = others.fold(bytes, usize::max);
        state.charge.resize(largest.saturating_mul(self.count)).map_err(|over| over_limit("the arena", &over))?;
        state.arenas[index] = bytes;
        Ok(())
    }

    /// Ends the lanes, which are `all` held, and lets go of the device. Those who wait are told that it is closed.
    pub fn close(&self, mut all: Vec<Held>) {
        all.iter_mut().for_each(Held::shut);
        lock(&self.state).backend = None;
    }
}

impl Held<'_> {
    pub fn lane(&mut self) -> Result<&mut dyn Lane> {
        let lane = self.slot.lane.take().map_or_else(|| self.backend.open_lane(), Ok)?;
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

    /// Joins the lane's threads and unmaps its arena. No executable that it prepared may run afterwards.
    pub fn shut(&mut self) {
        (self.slot.lane, self.slot.arena_bytes) = (None, 0);
        self.lanes.account(self.slot.index, 0).expect("giving bytes back always fits");
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.lanes.state);
        state.idle.push(std::mem::take(&mut self.slot));
        self.lanes.wake_waiters(&state);
    }
}
