//! Runs a job's tasks on the lane's threads.
//!
//! A job passes its [`Split`] and a closure to [`Context::run`]. The closure is called once for each [`Task`], on
//! whichever thread claims it.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use lowtide_compile::{BufferId, Fault};
use lowtide_os::{FloatMode, interrupt};

use crate::buffers::Buffers;
use crate::machine::Split;
use crate::ranges::part;
use crate::threads::ThreadPool;

/// The reason why a job stopped early.
pub enum Failure {
    Fault(Fault),
    Panic,
    Interrupted,
}

/// The result of running a job.
pub type Outcome = Result<(), Failure>;

/// One thread's share of a step's scratch buffer, which a task carves into typed parts.
#[derive(Clone, Copy)]
pub struct Scratch {
    start: *mut u8,
    bytes: usize,
}

impl Scratch {
    /// Splits off room for `count` values from the front. The same sequence of calls gives the same addresses in every
    /// task of a thread. It panics if the share is too small or the part would be misaligned.
    #[inline]
    pub fn take<T>(&mut self, count: usize) -> *mut T {
        let (start, bytes) = (self.start.cast::<T>(), count * size_of::<T>());
        assert!(bytes <= self.bytes && start.is_aligned(), "a job uses scratch that it did not ask for");
        *self = Self { start: self.start.wrapping_add(bytes), bytes: self.bytes - bytes };
        start
    }
}

/// A range of a job's units, with the memory that one thread needs to compute them.
pub struct Task<'a> {
    pub units: Range<usize>,
    pub buffers: &'a Buffers<'a>,
    /// This thread's share of the scratch.
    pub scratch: Scratch,
    /// Whether this is the thread's first task in this run of the job. If it is not, the scratch still holds what the
    /// thread's previous task left there.
    pub is_first: bool,
}

/// What a lane lends to a job for one run.
pub struct Context<'a> {
    pub buffers: Buffers<'a>,
    pub scratch: Option<BufferId>,
    pub pool: &'a mut ThreadPool,
}

impl Context<'_> {
    /// Like [`Context::run`], but flushes subnormal numbers to zero. Trained models have subnormal weights, which are
    /// very slow to multiply, and a matrix product uses each of them many times. Other kernels must keep subnormal
    /// numbers, as the frameworks do.
    pub fn run_products(&mut self, split: Split, work: &(dyn Fn(Task) + Sync)) -> Outcome {
        self.run(split, &|task| {
            let _mode = FloatMode::Flushing.enter();
            work(task);
        })
    }

    /// Calls `work` once for each task of `split`. After an interrupt it skips the remaining tasks. It returns only
    /// when no task is running.
    pub fn run(&mut self, split: Split, work: &(dyn Fn(Task) + Sync)) -> Outcome {
        let (buffers, scratch) = (&self.buffers, self.scratch);
        let is_interrupted = AtomicBool::new(false);
        let task = |index: usize, thread: usize, is_first: bool| {
            // Thread 0 is the caller, which is the only one that can be interrupted.
            if thread == 0 && interrupt::is_requested() {
                is_interrupted.store(true, Relaxed);
            }
            if is_interrupted.load(Relaxed) {
                return;
            }
            let scratch = scratch.map_or(std::ptr::null_mut(), |scratch| buffers.address::<u8>(scratch));
            work(Task {
                units: part(split.units, split.tasks, index),
                buffers,
                scratch: Scratch {
                    start: scratch.wrapping_add(thread * split.scratch_each),
                    bytes: split.scratch_each,
                },
                is_first,
            });
        };
        if split.threads == 1 {
            (0..split.tasks).for_each(|index| task(index, 0, index == 0));
        } else if !self.pool.run(split.tasks as u32, split.threads, &task) {
            return Err(Failure::Panic);
        }
        if is_interrupted.into_inner() { Err(Failure::Interrupted) } else { Ok(()) }
    }
}
