//! A lane's thread pool.
//!
//! Each thread starts on its own run of consecutive tasks, so that it tends to meet the data that it made in the step
//! before, and then takes tasks from the far ends of the others' runs. The caller never waits for a worker that has not
//! joined in, so one that is asleep or has lost its core costs nothing.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use lowtide_error::{Result, error};
use lowtide_os::{Thread, lock};

/// How long a worker looks for more work before it sleeps: enough to bridge the small steps between two large ones.
const SPIN_TIME: Duration = Duration::from_micros(300);
/// Looks between offers of the core to another thread.
const SPINS: usize = 256;

// `Shared::state` counts the workers that are in the round in its low bits, and the rounds in its high ones.
const OPEN: u64 = 1 << 23;
const ROUND: u64 = OPEN << 1;
const ACTIVE_WORKERS: u64 = OPEN - 1;

/// Takes the index of a task, that of the thread that runs it, and whether it is that thread's first of the round.
type Work<'a> = dyn Fn(usize, usize, bool) + Sync + 'a;

/// Something that has cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

struct Shared {
    state: CachePadded<AtomicU64>,
    /// The work and the number of threads that may share it. Written only while no round is open and nobody is inside.
    round: UnsafeCell<Option<(*const Work<'static>, usize)>>,
    /// For each thread, the first of its unclaimed tasks in the low half, and their end in the high half.
    queues: Box<[CachePadded<AtomicU64>]>,
    panicked: AtomicBool,
    stopping: AtomicBool,
    sleepers: AtomicUsize,
    sleep_lock: Mutex<()>,
    wakeup: Condvar,
}

// SAFETY: `state` orders all access to `round`, and the work that it points to is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: as above.
unsafe impl Send for Shared {}

pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<Thread>,
    process: u32,
}

impl ThreadPool {
    /// `threads` counts the caller.
    pub fn new(threads: usize) -> Result<Self> {
        let shared = Arc::new(Shared {
            state: CachePadded::default(),
            round: UnsafeCell::new(None),
            queues: (0..threads).map(|_| CachePadded::default()).collect(),
            panicked: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            sleepers: AtomicUsize::new(0),
            sleep_lock: Mutex::new(()),
            wakeup: Condvar::new(),
        });
        let mut pool = Self { shared, workers: Vec::with_capacity(threads - 1), process: std::process::id() };
        for index in 1..threads {
            let shared = pool.shared.clone();
            pool.workers.push(Thread::spawn(c"lowtide-cpu", move || shared.worker_loop(index)).map_err(|cause| {
                error!(Device, "cannot start thread {} of {threads}: {cause}. Ask for fewer threads", index + 1)
            })?);
        }
        Ok(pool)
    }

    /// A forked child inherits no threads, and the shared state may be that of any moment. It starts afresh.
    pub fn restart_after_fork(&mut self) -> Result<()> {
        if self.process != std::process::id() {
            *self = Self::new(self.shared.queues.len())?;
        }
        Ok(())
    }

    /// Calls `work` once for each task, on threads with indices below `threads`. Returns false if it panicked.
    #[must_use]
    pub fn run(&mut self, tasks: u32, threads: usize, work: &Work) -> bool {
        let shared = &*self.shared;
        let threads = threads.min(shared.queues.len());
        let boundary = |thread: usize| (u64::from(tasks) * thread as u64).div_ceil(threads as u64);
        for (thread, run) in shared.queues[..threads].iter().enumerate() {
            run.0.store(boundary(thread) | boundary(thread + 1) << 32, Relaxed);
        }
        // SAFETY: the last round is closed and empty. The lifetime is erased, but so is this round before we return.
        unsafe {
            *shared.round.get() = Some((std::mem::transmute::<*const Work, *const Work<'static>>(work), threads))
        };
        shared.state.0.fetch_add(ROUND | OPEN, SeqCst);
        shared.wake();
        shared.run_tasks(work, 0, threads);
        shared.state.0.fetch_and(!OPEN, Relaxed);
        while !spin_until(|| shared.state.0.load(Acquire) & ACTIVE_WORKERS == 0) {
            std::thread::yield_now();
        }
        !(shared.panicked.load(Relaxed) && shared.panicked.swap(false, Relaxed))
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            self.shared.stopping.store(true, SeqCst);
            self.shared.state.0.fetch_add(ROUND, SeqCst);
            self.shared.wake();
        }
    }
}

impl Shared {
    fn wake(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.sleep_lock.lock());
            self.wakeup.notify_all();
        }
    }

    /// A worker's whole life.
    fn worker_loop(&self, thread: usize) {
        let mut seen = 0;
        loop {
            self.wait_for_round_after(seen);
            let entered = self.state.0.fetch_update(Acquire, Acquire, |state| (state & OPEN != 0).then_some(state + 1));
            seen = entered.unwrap_or_else(|state| state) / ROUND;
            if entered.is_ok() {
                // SAFETY: while this thread is counted as inside, the caller stays in `run` and writes nothing.
                if let Some((work, threads)) = unsafe { *self.round.get() }
                    && thread < threads
                {
                    // SAFETY: as above.
                    self.run_tasks(unsafe { &*work }, thread, threads);
                }
                self.state.0.fetch_sub(1, Release);
            } else if self.stopping.load(SeqCst) {
                return;
            }
        }
    }

    fn wait_for_round_after(&self, seen: u64) {
        let has_begun = || self.state.0.load(SeqCst) / ROUND != seen;
        let start = Instant::now();
        while start.elapsed() < SPIN_TIME {
            if spin_until(has_begun) {
                return;
            }
            std::thread::yield_now();
        }
        let sleep_lock = lock(&self.sleep_lock);
        self.sleepers.fetch_add(1, SeqCst);
        drop(self.wakeup.wait_while(sleep_lock, |()| !has_begun()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    /// Runs tasks until none is unclaimed.
    fn run_tasks(&self, work: &Work, thread: usize, threads: usize) {
        let claim = |owner: usize| {
            let take = |run: u64| if owner == thread { run + 1 } else { run - (1 << 32) };
            let any_left = |run: u64| u64::from(run as u32) < run >> 32;
            let run =
                self.queues[owner].0.fetch_update(Relaxed, Relaxed, |run| any_left(run).then(|| take(run))).ok()?;
            Some(if owner == thread { run as u32 as usize } else { (run >> 32) as usize - 1 })
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let mut is_first = true;
            for owner in (thread..threads).chain(0..thread) {
                while let Some(task) = claim(owner) {
                    work(task, thread, std::mem::take(&mut is_first));
                }
            }
        }));
        if outcome.is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

/// Whether the condition came true within a few microseconds.
fn spin_until(condition: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        condition() || {
            std::hint::spin_loop();
            false
        }
    })
}

#[cfg(test)]
mod tests;
