//! What all kernels share: the form that they are prepared into, and what they are given when they run.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use lowtide_compile::{ALIGNMENT, BufferId, Call, Fault, Operand, Place, Plan};
use lowtide_os::{FloatMode, interrupt};

use crate::copy::Matrix;
use crate::simd::Simd;
use crate::threads::Pool;

/// Work of fewer cycles than this is not worth another thread.
const CYCLES_FOR_A_THREAD: usize = 8_000;
/// Enough tasks to even out the threads' speeds.
const TASKS_FOR_A_THREAD: usize = 8;
/// A few milliseconds. An interrupt is noticed between tasks, so long work is cut into tasks no longer than this.
const CYCLES_FOR_A_TASK: usize = 10_000_000;

/// All that a job is tuned for.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub simd: Simd,
    pub threads: usize,
    /// Takes the methods that need the least memory, which leaves out Winograd's.
    pub is_frugal: bool,
}

impl Machine {
    /// The threads that work of about this many cycles should use.
    pub fn threads_for(self, cycles: usize) -> usize {
        (cycles / CYCLES_FOR_A_THREAD).clamp(1, self.threads)
    }

    /// Shares out `units` like pieces of work.
    pub fn split(self, units: usize, cycles_each: usize) -> Split {
        let cycles = units.saturating_mul(cycles_each);
        let threads = self.threads_for(cycles).min(units);
        let each = (cycles / threads / CYCLES_FOR_A_THREAD).clamp(1, TASKS_FOR_A_THREAD);
        let tasks = if threads == 1 { 1 } else { threads * each };
        let tasks = tasks.max((cycles / CYCLES_FOR_A_TASK).min(u32::MAX as usize));
        Split { units, tasks: tasks.min(units), threads, scratch_each: 0 }
    }
}

/// How a job's units of work are shared out. It never affects the results.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    pub units: usize,
    pub tasks: usize,
    pub threads: usize,
    scratch_each: usize,
}

impl Split {
    /// One task for each unit, for units that are large.
    pub fn singly(units: usize, threads: usize) -> Self {
        Self { units, tasks: units.min(u32::MAX as usize), threads: threads.min(units), scratch_each: 0 }
    }

    /// Gives each thread this many bytes, at the start of the step's scratch.
    pub fn with_scratch(self, bytes: usize) -> Self {
        Self { scratch_each: bytes.next_multiple_of(ALIGNMENT), ..self }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.threads * self.scratch_each
    }
}

/// Part `index` of `0..len` cut into `parts` that differ by one at most.
pub fn part(len: usize, parts: usize, index: usize) -> Range<usize> {
    let (least, extra) = (len / parts, len % parts);
    let start = index * least + index.min(extra);
    start..start + least + usize::from(index < extra)
}

/// `0..len` in pieces of `size`, the last of which may be shorter.
pub fn pieces(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let piece = move |start: usize| (start < len).then(|| start..len.min(start + size));
    std::iter::successors(piece(0), move |last| piece(last.end))
}

/// The largest size, up to `limit`, that cuts `len` into pieces that are all about as long.
pub fn even_size(len: usize, limit: usize) -> usize {
    len.div_ceil(len.div_ceil(limit.max(1)))
}

/// A kernel with all its decisions made.
pub trait Job: Send + Sync {
    /// The algorithm, for printed plans.
    fn name(&self) -> &'static str;

    fn split(&self) -> Split;

    fn scratch_bytes(&self) -> usize {
        self.split().scratch_bytes()
    }

    /// What it holds on the heap, beside itself.
    fn heap_bytes(&self) -> usize {
        0
    }

    /// # Safety
    /// The context has the buffers of the plan that the kernel is part of, and the scratch that the job asked for.
    unsafe fn run(&self, context: &mut Context) -> Outcome;
}

pub enum Failure {
    Fault(Fault),
    Panic,
    Interrupted,
}

pub type Outcome = Result<(), Failure>;

/// An operand of a fixed rank.
#[derive(Clone, Copy, Debug)]
pub struct View<const RANK: usize> {
    buffer: BufferId,
    offset_bytes: isize,
    pub shape: [usize; RANK],
    pub strides: [isize; RANK],
}

impl<const RANK: usize> View<RANK> {
    pub fn new(operand: &Operand) -> Self {
        let layout = &operand.layout;
        Self {
            buffer: operand.buffer,
            offset_bytes: layout.offset * operand.dtype.size() as isize,
            shape: std::array::from_fn(|axis| layout.shape[axis]),
            strides: std::array::from_fn(|axis| layout.strides[axis]),
        }
    }

    /// The address of an element of type `T`, given by its leading indices.
    #[inline(always)]
    pub fn at<T, const N: usize>(&self, buffers: &Buffers, index: [usize; N]) -> *mut T {
        let first = buffers.address::<T>(self.buffer).wrapping_byte_offset(self.offset_bytes);
        first.wrapping_offset((0..N).map(|axis| index[axis] as isize * self.strides[axis]).sum())
    }

    #[inline(always)]
    pub fn start<T>(&self, buffers: &Buffers) -> *mut T {
        self.at(buffers, [])
    }
}

impl View<4> {
    /// The last two axes, at these first two indices.
    pub fn matrix(&self, buffers: &Buffers, index: [usize; 2]) -> Matrix<f32> {
        let column_stride = if self.shape[3] == 1 { 1 } else { self.strides[3] };
        Matrix::new(self.at(buffers, index), self.strides[2], column_stride)
    }
}

/// Where one call's buffers are.
#[derive(Clone, Copy)]
pub struct Buffers<'a> {
    pub plan: &'a Plan,
    pub arena: usize,
    pub weights: &'a [usize],
    pub call: Call<'a>,
}

impl Buffers<'_> {
    #[inline]
    pub fn address<T>(&self, buffer: BufferId) -> *mut T {
        std::ptr::with_exposed_provenance_mut(match self.plan.buffers[buffer.0].place {
            Place::Arena { offset, .. } => self.arena + offset,
            Place::Weight(index) => self.weights[index],
            Place::Input(index) => self.call.inputs[index],
            Place::Output(index) => self.call.outputs[index],
        })
    }
}

/// Some consecutive units of a job's work.
pub struct Task<'a> {
    pub units: Range<usize>,
    pub buffers: &'a Buffers<'a>,
    /// This thread's part of the scratch.
    pub scratch: *mut f32,
    /// Otherwise the scratch holds what this thread's last task of this job left there.
    pub is_first: bool,
}

pub struct Context<'a> {
    pub buffers: Buffers<'a>,
    pub scratch: Option<BufferId>,
    pub pool: &'a mut Pool,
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
            let scratch = scratch.map_or(std::ptr::null_mut(), |scratch| buffers.address::<f32>(scratch));
            work(Task {
                units: part(split.units, split.tasks, index),
                buffers,
                scratch: scratch.wrapping_byte_add(thread * split.scratch_each),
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
