//! Runs a plan's steps in order, in one arena and on one thread pool.
//!
//! The jobs are already in the plan, so preparing it only checks that they fit this lane and records where the weights
//! are.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use lowtide_compile::{Call, Executable, FilterPart, Lane, Memory, Plan, Precision, allocation_bytes};
use lowtide_error::{Result, bail, ensure, error};
use lowtide_os::interrupt;

use crate::buffers::Buffers;
use crate::context::{Context, Failure};
use crate::conv::{Packing, pack_in_place};
use crate::machine::Machine;
use crate::memory::HostMemory;
use crate::method::job_of;
use crate::threads::ThreadPool;

/// The resources for one call at a time.
pub struct CpuLane {
    machine: Machine,
    arena: HostMemory,
    pool: ThreadPool,
}

impl CpuLane {
    pub fn new(machine: Machine) -> Result<Self> {
        Ok(Self { machine, arena: HostMemory::new(0)?, pool: ThreadPool::new(machine.threads)? })
    }
}

/// A plan together with the addresses of its weights.
struct CpuExecutable {
    plan: Arc<Plan>,
    weights: Box<[usize]>,
    /// Whether any step runs on more than one thread.
    uses_workers: bool,
}

impl Executable for CpuExecutable {}

/// The heap memory that one lane's executable takes for this plan.
pub fn executable_bytes(plan: &Plan) -> usize {
    allocation_bytes(size_of::<CpuExecutable>()) + allocation_bytes(plan.weights.len() * size_of::<usize>())
}

impl Lane for CpuLane {
    fn resize_arena(&mut self, bytes: usize) -> Result<()> {
        self.arena.resize(bytes)
    }

    fn arena(&mut self) -> &mut dyn Memory {
        &mut self.arena
    }

    fn pack(&mut self, part: &FilterPart, packed: &mut [u8]) -> Result<bool> {
        self.pool.restart_after_fork()?;
        let packing = Packing::new(&part.shape, self.machine.simd);
        let is_done = pack_in_place(packing, part, bytemuck::cast_slice_mut(packed), &mut self.pool);
        ensure!(is_done, Internal, "packing a filter panicked");
        Ok(true)
    }

    fn prepare(&mut self, plan: &Arc<Plan>, weights: &[usize]) -> Result<Box<dyn Executable>> {
        ensure!(plan.precision == Precision::F32, Internal, "the CPU was given a plan in {}", plan.precision);
        let mut uses_workers = false;
        for step in &plan.steps {
            let scratch = step.scratch.map_or(0, |scratch| plan.buffer(scratch).bytes);
            let job = job_of(step)
                .filter(|job| job.scratch_bytes() <= scratch && job.split().threads <= self.machine.threads)
                .ok_or_else(|| error!(Internal, "the plan was made for another device"))?;
            uses_workers |= job.split().threads > 1;
        }
        Ok(Box::new(CpuExecutable { plan: plan.clone(), weights: weights.into(), uses_workers }))
    }

    unsafe fn run(
        &mut self,
        executable: &mut dyn Executable,
        call: Call,
        mut timings: Option<&mut [Duration]>,
    ) -> Result<()> {
        let Some(CpuExecutable { plan, weights, uses_workers }) = (executable as &dyn Any).downcast_ref() else {
            bail!(Internal, "the CPU was given another device's executable")
        };
        // Detecting a fork takes a system call, which would double the cost of a tiny model. So it is done only when
        // the workers are needed.
        if *uses_workers {
            self.pool.restart_after_fork()?;
        }
        let buffers = Buffers { plan, arena: self.arena.address(), weights, call };
        let mut context = Context { buffers, scratch: None, pool: &mut self.pool };
        for (index, step) in plan.steps.iter().enumerate() {
            let Some(job) = job_of(step) else { unreachable!("`prepare` checked every step") };
            let timing = timings.as_mut().and_then(|timings| timings.get_mut(index)).map(|slot| (slot, Instant::now()));
            context.scratch = step.scratch;
            // SAFETY: the job is this step's own, and `prepare` checked the size of its scratch. The contract of
            // `Lane::run` makes the arena, the weights and the call's buffers valid for this plan.
            match catch_unwind(AssertUnwindSafe(|| unsafe { job.run(&mut context) })) {
                Ok(Ok(())) => {}
                Ok(Err(Failure::Fault(fault))) => return Err(plan.fault(index, fault)),
                Ok(Err(Failure::Interrupted)) => return Err(interrupt::error()),
                Ok(Err(Failure::Panic)) | Err(_) => {
                    bail!(Internal, "the {} kernel panicked in step {index} ({})", step.kernel.name(), step.origin)
                }
            }
            if let Some((slot, start)) = timing {
                *slot = start.elapsed();
            }
        }
        Ok(())
    }
}
