//! x

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use lowtide_compile::{BufferId, Fault};
use lowtide_os::{FloatMode, interrupt};

use crate::buffers::Buffers;
use crate::machine::Split;
use crate::ranges::part;
use crate::threads::ThreadPool;

pub enum Failure {
    Fault(Fault),
    Panic,
    Interrupted,
}

pub type Outcome = Result<(), Failure>;

#[derive(Clone, Copy)]
pub struct Scratch {
    start: *mut u8,
    bytes: usize,
}

impl Scratch {
    #[inline]
    pub fn take<T>(&mut self, count: usize) -> *mut T {
        let (start, bytes) = (self.start.cast::<T>(), count * size_of::<T>());
        assert!(bytes <= self.bytes && start.is_aligned(), "a job uses scratch that it did not ask for");
        *self = Self { start: self.start.wrapping_add(bytes), bytes: self.bytes - bytes };
        start
    }
}

/// Some consecutive units of a job's work.
pub struct Task<'a> {
    pub units: Range<usize>,
    pub buffers: &'a Buffers<'a>,
    /// This thread's part of the scratch.
    pub scratch: Scratch,
    /// Otherwise the scratch holds what this thread's last task of this job left there.
    pub is_first: bool,
}

pub struct Context<'a> {
    pub buffers: Buffers<'a>,
    pub scratch: Option<BufferId>,
    pub pool: &'a mut ThreadPool,
}

impl Context<'_> {
    /// As [`Context::run`], with subnormal numbers flushed to zero. Trained models have subnormal weights, and a sum of
    /// products meets each of them many times. Other kernels must keep them, as the frameworks do.
    pub fn run_products(&mut self, split: Split, work: &(dyn Fn(Task) + Sync)) -> Outcome {
        self.run(split, &|task| {
            let _mode = FloatMode::Flushing.enter();
            work(task);
        })
    }

    /// Returns when every unit is done, or after an interrupt when none is running.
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
