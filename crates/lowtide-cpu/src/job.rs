//! The trait that every kernel implements, and its storage as a step's [`Method`].
//!
//! A job holds no addresses and no mutable state, so all the lanes that run a plan share one copy of it.
//!
//! # The job contract
//!
//! Kernels index memory without bounds checks. That is sound because of three invariants, which the safety comments in
//! this crate refer to by name.
//!
//! - **Checked operands.** Any index within an operand's shape addresses an element of a live buffer. The plan's
//!   checker ([`lowtide_compile::check`]) proves this of the layouts, and the caller of `Lane::run` provides the
//!   buffers. The strides, element types and weight sizes are as [`lowtide_compile::Kernel`] documents them, and no
//!   output element is also an input.
//! - **Private scratch.** A task has its thread's share of the scratch to itself.
//!   [`Scratch::take`](crate::context::Scratch::take) checks that each part lies within that share.
//! - **Disjoint units.** [`Context::run`] gives each unit to exactly one task, and every job defines its units so that
//!   no two write the same output element.
//!
//! A [`Task`](crate::context::Task) is *valid* for a job if [`Context::run`] made it from that job's [`Split`] during
//! [`Job::run`]. All three invariants hold for a valid task.

use std::any::Any;
use std::sync::Arc;

use lowtide_compile::Method;

use crate::context::{Context, Outcome};
use crate::machine::Split;

/// A kernel for which the algorithm, the block sizes and the division among threads have been chosen.
pub trait Job: Send + Sync + 'static {
    /// The name of the algorithm, for printed plans.
    fn name(&self) -> &'static str;

    /// How the units of work are divided among threads.
    fn split(&self) -> Split;

    /// The scratch that all its threads need together.
    fn scratch_bytes(&self) -> usize {
        self.split().scratch_bytes()
    }

    /// The heap memory that the job points to, not counting the job itself.
    fn heap_bytes(&self) -> usize {
        0
    }

    /// Computes the kernel's output.
    ///
    /// # Safety
    /// The context must hold the live buffers of the checked plan that this job was chosen for, and a scratch buffer of
    /// at least [`Job::scratch_bytes`]. Nothing else may write the inputs, or use the output or the scratch, until it
    /// returns.
    unsafe fn run(&self, context: &mut Context) -> Outcome;
}

/// A job as the [`Method`] of a step. It is generic so that the job needs no allocation beside the step's `Arc`.
struct JobMethod<J>(J);

impl<J: Job> Method for JobMethod<J> {
    fn name(&self) -> String {
        match self.0.split().threads {
            1 => self.0.name().to_owned(),
            threads => format!("{}, {threads} threads", self.0.name()),
        }
    }

    fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes()
    }

    fn heap_bytes(&self) -> usize {
        self.0.heap_bytes()
    }
}

/// Wraps a job for storage in a plan.
pub fn into_method(job: impl Job) -> Arc<dyn Method> {
    Arc::new(JobMethod(job))
}

/// The job inside a method, if it has type `J`.
pub fn downcast<J: Job>(method: &dyn Method) -> Option<&dyn Job> {
    (method as &dyn Any).downcast_ref::<JobMethod<J>>().map(|method| &method.0 as &dyn Job)
}
