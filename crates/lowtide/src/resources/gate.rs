//! A readers-writer lock that guards no data, and whose waits can be interrupted.

use std::sync::{Condvar, Mutex};

use lowtide_error::Result;
use lowtide_os::{interrupt, lock};

/// Any number of threads may share the gate, or one may have it alone.
#[derive(Default)]
pub(crate) struct Gate {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    sharers: usize,
    /// Someone is alone inside, or waits to be. Nobody else may enter meanwhile, so that wait cannot starve.
    is_barred: bool,
    waiters: usize,
}

/// A thread's place inside the gate, until it is dropped.
#[must_use]
pub(crate) struct Pass<'a> {
    gate: &'a Gate,
    is_exclusive: bool,
}

impl Gate {
    /// Enters beside any other sharers. It waits while a thread has the gate alone, or is waiting to.
    pub fn share(&self) -> Result<Pass<'_>> {
        self.wait(|state| !state.is_barred, |state| state.sharers += 1)?;
        Ok(Pass { gate: self, is_exclusive: false })
    }

    /// Enters alone, once all sharers have left.
    pub fn exclude(&self) -> Result<Pass<'_>> {
        self.wait(|state| !state.is_barred, |state| state.is_barred = true)?;
        let pass = Pass { gate: self, is_exclusive: true };
        self.wait(|state| state.sharers == 0, |_| ()).map(|()| pass)
    }

    /// Enters alone, or gives `None` at once if anyone is inside.
    pub fn try_exclude(&self) -> Option<Pass<'_>> {
        let mut state = lock(&self.state);
        let is_free = !state.is_barred && state.sharers == 0;
        state.is_barred |= is_free;
        is_free.then(|| Pass { gate: self, is_exclusive: true })
    }

    /// Waits for a condition that comes true only as other threads leave.
    pub fn wait_until(&self, condition: impl Fn() -> bool) -> Result<()> {
        self.wait(|_| condition(), |_| ())
    }

    fn wait(&self, is_ready: impl Fn(&State) -> bool, then: impl FnOnce(&mut State)) -> Result<()> {
        let mut state = lock(&self.state);
        if !is_ready(&state) {
            state.waiters += 1;
            drop(state);
            let waited = interrupt::wait_while(&self.state, &self.changed, |state| !is_ready(state));
            state = waited.inspect_err(|_| lock(&self.state).waiters -= 1)?;
            state.waiters -= 1;
        }
        then(&mut state);
        Ok(())
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.gate.state);
        if self.is_exclusive {
            state.is_barred = false;
        } else {
            state.sharers -= 1;
        }
        // Waking nobody would still cost a system call.
        if state.waiters > 0 {
            self.gate.changed.notify_all();
        }
    }
}
