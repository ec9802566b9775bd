//! What all kernels share: the form that they are prepared into, and what they are given when they run.

use std::any::Any;
use std::sync::Arc;

use lowtide_compile::Method;

use crate::context::{Context, Outcome};
use crate::machine::Split;

/// A kernel with all its decisions made.
pub trait Job: Send + Sync + 'static {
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

pub fn into_method(job: impl Job) -> Arc<dyn Method> {
    Arc::new(JobMethod(job))
}

pub fn downcast<J: Job>(method: &dyn Method) -> Option<&dyn Job> {
    (method as &dyn Any).downcast_ref::<JobMethod<J>>().map(|method| &method.0 as &dyn Job)
}
