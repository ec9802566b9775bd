//! The deadline of a blocking call, and waiting on a condition variable until then.

use std::sync::{Condvar, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// The moment at which a wait ends. `None` means that it never does.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(pub Option<Instant>);

impl Deadline {
    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    pub fn has_passed(self) -> bool {
        self.0.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Waits on `condition` until it is notified or the deadline passes. The caller must check its state again.
    pub fn wait<'a, T>(self, condition: &Condvar, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        match self.0.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(left) => condition.wait_timeout(guard, left).unwrap_or_else(PoisonError::into_inner).0,
            None => condition.wait(guard).unwrap_or_else(PoisonError::into_inner),
        }
    }
}
