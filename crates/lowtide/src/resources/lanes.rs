//! A runtime's lanes: one for each call that may run at once.
//!
//! A lane has an arena, and a thread pool or a CUDA stream, which all of the runtime's models share. A call takes a
//! lane from the idle list, and puts it back when its [`LaneGuard`] is dropped. Holding a lane also keeps the device
//! open, since closing the device takes all of them.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use lowtide_compile::{Backend, Lane};
use lowtide_error::{Error, Result, error};
use lowtide_memory::{Charge, Ledger, Purpose};
use lowtide_os::{interrupt, lock};

use super::ledgers::{RUNTIME, over_limit};
use super::open_device::OpenDevice;
use super::overlap::Span;
use crate::options::RuntimeOptions;

/// So many callers can wait without the queue having to allocate.
const USUAL_WAITERS: usize = 64;

pub(crate) struct Lanes {
    state: Mutex<State>,
    changed: Condvar,
    /// `None` while the runtime is asleep or closed.
    opened: Mutex<Option<OpenDevice>>,
    pays_for_context: bool,
    options: RuntimeOptions,
    ledger: Ledger,
}

struct State {
    idle: Vec<Slot>,
    is_closed: bool,
    last_used: Instant,
    /// Those who wait, with their tickets. They are served in order of arrival, so that none starves.
    queue: VecDeque<(u64, Want)>,
    next_ticket: u64,
    /// The size of each lane's arena, by the lane's index.
    arenas: Vec<usize>,
    /// The charge is the largest arena times the number of lanes, so a shape that has fitted once fits in whichever
    /// lane is free.
    charge: Charge,
}

/// Which lanes a thread is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Want {
    Any,
    /// The lane with this index. Waiting for one lane holds up nobody who can use another.
    Nth(usize),
    All,
}

impl State {
    /// The position of an idle lane that `want` can use, and that nobody with an earlier ticket is waiting for.
    fn offer(&self, want: Want, ticket: u64) -> Option<usize> {
        if want == Want::All && self.idle.len() < self.arenas.len() {
            return None;
        }
        let suits = |want: Want, slot: &Slot| !matches!(want, Want::Nth(index) if index != slot.index);
        let earlier = || self.queue.iter().take_while(|(other, _)| *other < ticket);
        let is_spoken_for = |slot: &Slot| earlier().any(|&(_, other)| want == Want::All || suits(other, slot));
        self.idle.iter().rposition(|slot| suits(want, slot) && !is_spoken_for(slot))
    }
}

/// The error for using a runtime that has been closed.
pub(crate) fn closed() -> Error {
    error!(Closed, "the runtime is closed. Make a new one")
}

/// The state of one lane, which moves between the idle list and a guard.
#[derive(Default)]
pub(crate) struct Slot {
    pub index: usize,
    /// The back end's lane, which is `None` until it is first used.
    lane: Option<Box<dyn Lane>>,
    arena_bytes: usize,
    /// These three lists are reused from call to call, so that a warm call allocates nothing.
    pub addresses: Vec<usize>,
    pub streams: Vec<usize>,
    pub spans: Vec<Span>,
}

/// The exclusive use of one lane, which ends when this is dropped.
pub(crate) struct LaneGuard<'a> {
    lanes: &'a Lanes,
    pub slot: Slot,
}

impl Lanes {
    pub fn new(opened: OpenDevice, options: RuntimeOptions, ledger: Ledger) -> Self {
        let state = State {
            idle: (0..options.concurrency).rev().map(|index| Slot { index, ..Slot::default() }).collect(),
            is_closed: false,
            last_used: Instant::now(),
            next_ticket: 0,
            queue: VecDeque::with_capacity(USUAL_WAITERS),
            arenas: vec![0; options.concurrency],
            charge: ledger.open(&RUNTIME.into(), Purpose::Arena),
        };
        let (pays_for_context, opened) = (opened.pays_for_context, Mutex::new(Some(opened)));
        Self { state: Mutex::new(state), changed: Condvar::new(), opened, pays_for_context, options, ledger }
    }

    pub fn count(&self) -> usize {
        self.options.concurrency
    }

    /// The CPU threads that each call may use.
    pub fn threads(&self) -> usize {
        self.options.threads_per_call()
    }

    pub fn reported_bytes(&self) -> Option<usize> {
        lock(&self.opened).as_ref()?.backend.reported_bytes()
    }

    pub fn card_bytes(&self) -> Option<usize> {
        lock(&self.opened).as_ref()?.backend.card_bytes()
    }

    /// Waits for whichever lane is free first.
    pub fn acquire_any(&self) -> Result<LaneGuard<'_>> {
        self.acquire_in_turn(Want::Any, |idle, offered| LaneGuard { lanes: self, slot: idle.remove(offered) })
    }

    /// Waits for the lane with this index.
    pub fn acquire_nth(&self, index: usize) -> Result<LaneGuard<'_>> {
        self.acquire_in_turn(Want::Nth(index), |idle, offered| LaneGuard { lanes: self, slot: idle.remove(offered) })
    }

    /// Waits for the calls in progress, and keeps new ones waiting.
    pub fn acquire_all(&self) -> Result<Vec<LaneGuard<'_>>> {
        self.acquire_in_turn(Want::All, |idle, _| self.take_all(idle))
    }

    /// Takes every lane if none has been used for `timeout`. Otherwise it gives the least time until that can be so.
    pub fn acquire_all_if_unused(&self, timeout: Duration) -> Result<Vec<LaneGuard<'_>>, Duration> {
        let mut state = lock(&self.state);
        let is_busy = state.idle.len() < self.count() || !state.queue.is_empty();
        match timeout.saturating_sub(if is_busy { Duration::ZERO } else { state.last_used.elapsed() }) {
            Duration::ZERO => Ok(self.take_all(&mut state.idle)),
            wait => Err(wait),
        }
    }

    fn take_all(&self, idle: &mut Vec<Slot>) -> Vec<LaneGuard<'_>> {
        idle.drain(..).map(|slot| LaneGuard { lanes: self, slot }).collect()
    }

    /// Gives `take` the idle lanes, and the position of the one that is offered.
    fn acquire_in_turn<T>(&self, want: Want, take: impl FnOnce(&mut Vec<Slot>, usize) -> T) -> Result<T> {
        let mut state = lock(&self.state);
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        let mut offered = state.offer(want, ticket);
        if offered.is_none() {
            state.queue.push_back((ticket, want));
            drop(state);
            let leave_queue = |state: &mut State| {
                state.queue.retain(|&(other, _)| other != ticket);
                self.wake_waiters(state);
            };
            let waited = interrupt::wait_while(&self.state, &self.changed, |state| {
                offered = state.offer(want, ticket);
                offered.is_none()
            });
            state = waited.inspect_err(|_| leave_queue(&mut lock(&self.state)))?;
            leave_queue(&mut state);
        }
        offered.filter(|_| !state.is_closed).map(|offered| take(&mut state.idle, offered)).ok_or_else(closed)
    }

    fn wake_waiters(&self, state: &State) {
        // Waking nobody would still cost a system call.
        if !state.queue.is_empty() {
            self.changed.notify_all();
        }
    }

    pub fn arena_bytes(&self, index: usize) -> usize {
        lock(&self.state).arenas[index]
    }

    /// The further bytes that would be charged if every arena had to hold `bytes`.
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
    pub fn release_device(&self, all: &mut [LaneGuard]) {
        self.release_lanes(all);
        *lock(&self.opened) = None;
    }

    /// Joins the threads of `all` the lanes and unmaps their arenas, but leaves the device open.
    pub fn release_lanes(&self, all: &mut [LaneGuard]) {
        for LaneGuard { slot, .. } in all {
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

impl LaneGuard<'_> {
    /// The open device. This opens it again if the runtime was asleep.
    pub fn backend(&self) -> Result<Arc<dyn Backend>> {
        let Lanes { opened, pays_for_context, options, ledger, .. } = self.lanes;
        let mut opened = lock(opened);
        let awake = opened.take().map_or_else(|| OpenDevice::new(options, ledger, Some(*pays_for_context)), Ok)?;
        Ok(opened.insert(awake).backend.clone())
    }

    /// The GPU's video decoder, or `None` on the CPU.
    #[cfg(all(feature = "cuda", feature = "video"))]
    pub fn nvdec(&self) -> Result<Option<lowtide_video::Gpu>> {
        self.backend()?;
        lock(&self.lanes.opened).as_mut().map_or(Ok(None), |device| device.nvdec(&self.lanes.ledger))
    }

    /// The back end's lane, which is opened when it is first used.
    pub fn open_lane(&mut self) -> Result<&mut dyn Lane> {
        let lane = self.slot.lane.take().map_or_else(|| self.backend()?.open_lane(), Ok)?;
        Ok(self.slot.lane.insert(lane).as_mut())
    }

    /// Makes this lane's arena at least `bytes` large, or fails if that does not fit.
    pub fn grow_arena(&mut self, bytes: usize) -> Result<()> {
        let Some(growth @ 1..) = bytes.checked_sub(self.slot.arena_bytes) else { return Ok(()) };
        // Every lane's arena was charged with the first one's, but a cgroup counts pages only once they are touched.
        self.lanes.ledger.check_cgroup(growth).map_err(|over| over_limit("the arena", &over))?;
        self.resize_arena(bytes)
    }

    /// Makes this lane's arena at most `bytes` large.
    pub fn shrink_arena(&mut self, bytes: usize) -> Result<()> {
        if bytes < self.slot.arena_bytes { self.resize_arena(bytes) } else { Ok(()) }
    }

    /// The ledger holds the larger of the old and the new size while the arena changes.
    fn resize_arena(&mut self, bytes: usize) -> Result<()> {
        self.lanes.account(self.slot.index, bytes.max(self.slot.arena_bytes))?;
        let resized = self.open_lane().and_then(|lane| lane.resize_arena(bytes));
        if resized.is_ok() {
            self.slot.arena_bytes = bytes;
        }
        self.lanes.account(self.slot.index, self.slot.arena_bytes).and(resized)
    }
}

impl Drop for LaneGuard<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.lanes.state);
        state.idle.push(std::mem::take(&mut self.slot));
        state.last_used = Instant::now();
        self.lanes.wake_waiters(&state);
    }
}
