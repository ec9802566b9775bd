//! A lane's thread pool, which runs one batch of tasks (a *round*) at a time with work stealing.
//!
//! Each thread starts on its own queue of consecutive tasks, so that it tends to read the data that it wrote in the
//! previous step. When its queue is empty, it steals from the back of the others. The caller takes part as thread 0,
//! and waits only for workers that have entered the round, so a worker that is asleep or descheduled delays nothing.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use lowtide_error::{Result, error};
use lowtide_os::{Thread, lock};

/// How long a worker polls for the next round before it sleeps. It is long enough to last through the single-threaded
/// steps between two parallel ones.
const SPIN_TIME: Duration = Duration::from_micros(300);
/// The number of polls after which a waiting thread yields its core.
const SPINS: usize = 256;

// `Shared::state` has three fields. From the lowest bit up, they are the number of workers in the round, a flag that is
// set while workers may enter, and the number of the round.
const OPEN: u64 = 1 << 23;
const ROUND: u64 = OPEN << 1;
const ACTIVE_WORKERS: u64 = OPEN - 1;

/// Runs one task. Its arguments are the task's index, the thread's index, and whether this is the thread's first task
/// of the round.
type Work<'a> = dyn Fn(usize, usize, bool) + Sync + 'a;

/// Gives a value cache lines of its own, to avoid false sharing.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

/// The state that the caller and the workers share.
struct Shared {
    state: CachePadded<AtomicU64>,
    /// The current work, and the number of threads that may take part. It is written only while the round is closed and
    /// no worker is in it.
    round: UnsafeCell<Option<(*const Work<'static>, usize)>>,
    /// Each thread's range of unclaimed tasks, with its start in the low 32 bits and its end in the high 32 bits.
    queues: Box<[CachePadded<AtomicU64>]>,
    panicked: AtomicBool,
    stopping: AtomicBool,
    sleepers: AtomicUsize,
    sleep_lock: Mutex<()>,
    wakeup: Condvar,
}

// SAFETY: only `round` is not `Sync`. `ThreadPool::run` writes it while no worker is in a round, workers read it only
// while they are in one, and `state` orders the two. The closure that it points to is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: the pointer in `round` is to a `Sync` closure that `Shared` does not own, so any thread may hold it.
unsafe impl Send for Shared {}

/// The worker threads of one lane. Dropping it stops and joins them.
pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<Thread>,
    /// The id of the process that started the workers.
    process: u32,
}

impl ThreadPool {
    /// Starts `threads - 1` workers, since the calling thread counts as one.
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

    /// Replaces the pool if this process is a forked child. A child inherits no threads, and its copy of the shared
    /// state may have been taken in the middle of a round.
    pub fn restart_after_fork(&mut self) -> Result<()> {
        if self.process != std::process::id() {
            *self = Self::new(self.shared.queues.len())?;
        }
        Ok(())
    }

    /// Calls `work` once for each task, on threads whose indices are below `threads`. Returns false if a task panicked.
    #[must_use]
    pub fn run(&mut self, tasks: u32, threads: usize, work: &Work) -> bool {
        let shared = &*self.shared;
        let threads = threads.min(shared.queues.len());
        let boundary = |thread: usize| (u64::from(tasks) * thread as u64).div_ceil(threads as u64);
        for (thread, run) in shared.queues[..threads].iter().enumerate() {
            run.0.store(boundary(thread) | boundary(thread + 1) << 32, Relaxed);
        }
        // SAFETY: the previous call closed its round and waited until it was empty, so no worker is reading `round`.
        // Erasing the lifetime is sound because this call does the same before it returns.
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
    /// Wakes the sleeping workers. Taking the lock first ensures that none is between its last check and its wait.
    fn wake(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.sleep_lock.lock());
            self.wakeup.notify_all();
        }
    }

    /// Takes part in each round that is still open when this worker sees it, until the pool is dropped.
    fn worker_loop(&self, thread: usize) {
        let mut seen = 0;
        loop {
            self.wait_for_round_after(seen);
            let entered = self.state.0.fetch_update(Acquire, Acquire, |state| (state & OPEN != 0).then_some(state + 1));
            seen = entered.unwrap_or_else(|state| state) / ROUND;
            if entered.is_ok() {
                // SAFETY: this worker is counted in `state`, so `ThreadPool::run` is still waiting and does not write
                // `round`.
                if let Some((work, threads)) = unsafe { *self.round.get() }
                    && thread < threads
                {
                    // SAFETY: `ThreadPool::run` borrows the closure until this worker leaves the round, below.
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

    /// Runs the tasks in this thread's queue, and then steals from the other queues until all are empty.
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

/// Polls for a few microseconds, and returns whether the condition became true.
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
