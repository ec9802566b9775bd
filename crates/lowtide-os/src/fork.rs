//! Lets a process fork at any moment.
//!
//! A child has only the thread that forked, so a lock or a lane that another thread held would never come back. A
//! thread therefore counts itself as *inside* while it holds such things. A fork waits until no thread is inside, and
//! no thread can enter while a fork waits. Spawning a program the usual way (`posix_spawn`, `vfork`) runs no handlers
//! and does not wait.

use std::cell::Cell;
use std::sync::Once;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

static THREADS_INSIDE: AtomicUsize = AtomicUsize::new(0);
static FORKS_WAITING: AtomicUsize = AtomicUsize::new(0);
static GENERATION: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// It has no destructor, so it does not keep the library from being unloaded.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// A guard that keeps forks waiting while it lives. Guards may nest.
pub struct Inside {
    is_outermost: bool,
}

/// Counts this thread as inside, after waiting for any fork that has already begun.
pub fn enter() -> Inside {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers touch only atomics. The C library forgets them if this library is unloaded.
    HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
    if IS_INSIDE.replace(true) {
        return Inside { is_outermost: false };
    }
    loop {
        THREADS_INSIDE.fetch_add(1, SeqCst);
        if FORKS_WAITING.load(SeqCst) == 0 {
            return Inside { is_outermost: true };
        }
        THREADS_INSIDE.fetch_sub(1, SeqCst);
        wait_for_zero(&FORKS_WAITING);
    }
}

/// Runs `wait`, and lets a fork go ahead meanwhile. That avoids a deadlock when the forking thread holds what this
/// thread waits for, such as Python's global lock. A child that is forked meanwhile cannot use what this thread holds.
pub fn step_outside<T>(wait: impl FnOnce() -> T) -> T {
    if !IS_INSIDE.get() {
        return wait();
    }
    drop(Inside { is_outermost: true });
    let result = wait();
    // The guard further up the stack still stands for this entry.
    std::mem::forget(enter());
    result
}

/// A number that differs between a process and its forked children, by which an object can tell that it was inherited.
pub fn generation() -> usize {
    GENERATION.load(SeqCst)
}

impl Drop for Inside {
    fn drop(&mut self) {
        if self.is_outermost {
            IS_INSIDE.set(false);
            THREADS_INSIDE.fetch_sub(1, SeqCst);
        }
    }
}

/// Waits by polling. A condition variable would have a lock of its own, which the child could inherit while it is held.
fn wait_for_zero(count: &AtomicUsize) {
    while count.load(SeqCst) != 0 {
        std::thread::sleep(Duration::from_micros(200));
    }
}

extern "C" fn before() {
    FORKS_WAITING.fetch_add(1, SeqCst);
    // A GPU driver may fork to start a tool while lowtide is calling it. That child never returns to lowtide.
    if !IS_INSIDE.get() {
        wait_for_zero(&THREADS_INSIDE);
    }
}

extern "C" fn in_parent() {
    FORKS_WAITING.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    FORKS_WAITING.store(0, SeqCst);
    THREADS_INSIDE.store(usize::from(IS_INSIDE.get()), SeqCst);
    GENERATION.fetch_add(1, SeqCst);
}
