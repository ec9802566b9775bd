//! Lets the caller stop long work part of the way through.
//!
//! The caller gives a question, "should this stop?", to [`interruptible`]. Loops and waits on the same thread call
//! [`check`], which asks that question at intervals. It is found through a thread-local, so the parsers, passes and
//! kernels in between need no parameter for it.

use std::cell::Cell;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use lowtide_error::{Error, Result, error};

use crate::lock::lock;

/// Work that ends sooner than this never asks.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(40);
const LONGEST_INTERVAL: Duration = Duration::from_millis(120);

/// Asking may be slow, as when it waits for Python's global lock. The interval is this many times as long, if it can be.
const WORK_PER_QUESTION: u32 = 30;

/// How often a wait wakes up to [`check`].
const WAIT_SLICE: Duration = Duration::from_millis(20);

struct Scope<'a> {
    should_stop: &'a dyn Fn() -> bool,
    next_question: Cell<Option<Instant>>,
    is_stopped: Cell<bool>,
}

/// Puts the earlier scope back when it is dropped.
struct Restore(*const Scope<'static>);

impl Drop for Restore {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

thread_local! {
    /// It has no destructor, so it does not keep the library from being unloaded.
    static CURRENT: Cell<*const Scope<'static>> = const { Cell::new(std::ptr::null()) };
}

/// Runs `work`, and makes the loads, calls and waits in it fail with [`Interrupted`](lowtide_error::ErrorKind::Interrupted)
/// once `should_stop` returns true. The model and its runtime stay usable.
///
/// `should_stop` is called on this thread, about every 40 ms while the work lasts. It must not use the runtime.
pub fn interruptible<T>(should_stop: &dyn Fn() -> bool, work: impl FnOnce() -> T) -> T {
    let scope = Scope { should_stop, next_question: Cell::new(None), is_stopped: Cell::new(false) };
    let _restore = Restore(CURRENT.replace((&raw const scope).cast()));
    work()
}

/// Runs `work` so that nothing interrupts it, as closing must run.
pub fn shielded<T>(work: impl FnOnce() -> T) -> T {
    let _restore = Restore(CURRENT.replace(std::ptr::null()));
    work()
}

/// Whether this thread's work should stop. Once it is true it stays true, so code that swallows an error stops anyway.
#[inline]
pub fn is_requested() -> bool {
    // SAFETY: a pointer that is not null points into a frame of `interruptible` further up this thread's stack. That
    // frame puts the earlier pointer back before the scope goes, also when it unwinds.
    unsafe { CURRENT.get().as_ref() }.is_some_and(Scope::poll)
}

/// Fails if this thread's work should stop.
#[inline]
pub fn check() -> Result<()> {
    if is_requested() { Err(error()) } else { Ok(()) }
}

/// What interrupted work fails with.
#[cold]
pub fn error() -> Error {
    error!(Interrupted, "the work was interrupted. The model can still be used")
}

/// Locks `mutex` once `is_waiting` is false of its contents, as [`Condvar::wait_while`] does, or fails if interrupted.
pub fn wait_while<'a, T>(
    mutex: &'a Mutex<T>,
    changed: &Condvar,
    mut is_waiting: impl FnMut(&mut T) -> bool,
) -> Result<MutexGuard<'a, T>> {
    if CURRENT.get().is_null() {
        return Ok(changed.wait_while(lock(mutex), is_waiting).unwrap_or_else(PoisonError::into_inner));
    }
    loop {
        let waited = changed.wait_timeout_while(lock(mutex), WAIT_SLICE, &mut is_waiting);
        let (guard, outcome) = waited.unwrap_or_else(PoisonError::into_inner);
        if !outcome.timed_out() {
            return Ok(guard);
        }
        // The question may wait for a thread that wants this mutex.
        drop(guard);
        check()?;
    }
}

impl Scope<'_> {
    fn poll(&self) -> bool {
        let now = Instant::now();
        match self.next_question.get() {
            None => self.next_question.set(Some(now + SHORTEST_INTERVAL)),
            Some(due) if now >= due && !self.is_stopped.get() => {
                self.is_stopped.set((self.should_stop)());
                let interval = (now.elapsed() * WORK_PER_QUESTION).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
                self.next_question.set(Some(now + interval));
            }
            Some(_) => {}
        }
        self.is_stopped.get()
    }
}

#[cfg(test)]
mod tests {
    use lowtide_error::ErrorKind;

    use super::*;

    #[test]
    fn a_wait_ends_when_asked_and_the_request_ends_with_its_scope() {
        let questions = Cell::new(0);
        let should_stop = || questions.replace(questions.get() + 1) == 1;
        interruptible(&should_stop, || {
            let error = wait_while(&Mutex::new(()), &Condvar::new(), |()| true).unwrap_err();
            assert_eq!((error.kind(), is_requested(), questions.get()), (ErrorKind::Interrupted, true, 2));
        });
        assert!(!is_requested());
    }
}
