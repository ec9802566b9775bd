//! A lane on the GPU, which runs one call at a time with its own stream and arena.
//!
//! A call waits for the caller's streams, copies host inputs into the arena, replays the plan's graph, copies host
//! outputs back, and waits for its stream. Finally it checks the fault word, in which kernels report bad values such as
//! an index out of range.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use lowtide_compile::{Call, Executable, Lane, Memory, Place, Plan, Port};
use lowtide_error::{Result, bail, ensure};
use lowtide_nvidia::driver::{self, Driver, Handle};
use lowtide_nvidia::{Arena, Context, Current, Modules, Owned};

use crate::card::Card;
use crate::graph::{Addresses, Graph};
use crate::launch::decode_fault;

/// The GPU's implementation of [`Lane`].
pub struct CudaLane {
    card: Card,
    modules: Arc<Modules>,
    arena: Arena,
    stream: Arc<Owned>,
    /// It is recorded on each of the caller's streams, so that the lane's stream can wait for their work.
    event: Owned,
    fault: FaultWord,
}

/// The word in which kernels report faults. It is host memory that is mapped for the GPU, so reading it needs no copy.
struct FaultWord {
    host: Owned<usize>,
    device_address: usize,
}

impl FaultWord {
    fn new(context: &Arc<Context>) -> Result<Self> {
        let mut device_address = 0;
        // SAFETY: `cuMemFreeHost` is the destructor of what `cuMemHostAlloc` makes. The allocation is mappable, and is
        // large and aligned enough for the word that is written to it.
        unsafe {
            let allocate =
                |d: &Driver, at: &mut usize| d.allocate_host(at, size_of::<u64>(), driver::HOST_ALLOC_DEVICE_MAP);
            let host = Owned::new(context, allocate, Driver::free_host)?;
            context.enter()?.host_on_device(&mut device_address, host.raw(), 0)?;
            (host.raw() as *mut u64).write_volatile(0);
            Ok(Self { host, device_address })
        }
    }

    /// Reads the word and clears it. The lane's stream must be idle.
    fn take(&mut self) -> u64 {
        let word = self.host.raw() as *mut u64;
        // SAFETY: `host` owns the aligned word, and no kernel is running since `run` has waited for the stream.
        unsafe {
            let code = word.read_volatile();
            word.write_volatile(0);
            code
        }
    }
}

impl CudaLane {
    pub fn new(context: &Arc<Context>, card: Card, modules: &Arc<Modules>) -> Result<Self> {
        let stream = Arc::new(Owned::stream(context)?);
        Ok(Self {
            card,
            modules: Arc::clone(modules),
            arena: Arena::new(&stream, card.page_bytes)?,
            stream,
            event: Owned::event(context, false)?,
            fault: FaultWord::new(context)?,
        })
    }

    /// Lists the staged ports, whose data is copied between the host and the arena. Each item is the address in the
    /// arena, the address on the host, and the size.
    fn staged<'a>(
        &self,
        plan: &'a Plan,
        ports: &'a [Port],
        hosts: &'a [usize],
    ) -> impl Iterator<Item = [usize; 3]> + use<'a> {
        let arena = self.arena.region.address;
        ports.iter().map(|port| plan.buffer(port.buffer)).zip(hosts).filter_map(move |(buffer, &host)| {
            match buffer.place {
                Place::Arena { offset, .. } if buffer.bytes > 0 => Some([arena + offset, host, buffer.bytes]),
                _ => None,
            }
        })
    }

    /// Queues all of a call's work on the lane's stream.
    ///
    /// # Safety
    /// The contract of [`Lane::run`] must hold until the stream has finished.
    unsafe fn enqueue(
        &self,
        driver: &Current,
        graph: &Graph,
        call: &Call,
        timings: Option<&mut [Duration]>,
    ) -> Result<()> {
        let (plan, stream) = (&graph.plan, self.stream.raw());
        // SAFETY: the caller of `Lane::run` guarantees the call's streams and buffers, and `run` has checked that the
        // arena is large enough for the plan.
        unsafe {
            for &producer in call.streams {
                if self.stream.context.can_follow(driver, Handle(producer))? {
                    driver.record_event(self.event.raw(), Handle(producer))?;
                    driver.wait_for_event(stream, self.event.raw(), 0)?;
                }
            }
            for [device, host, bytes] in self.staged(plan, &plan.inputs, call.inputs) {
                driver.copy_to_device(device, host as *const u8, bytes, stream)?;
            }
            match timings {
                Some(timings) => graph.measure(driver, stream, timings)?,
                None => graph.start(driver, stream)?,
            }
            for [device, host, bytes] in self.staged(plan, &plan.outputs, call.outputs) {
                driver.copy_to_host(host as *mut u8, device, bytes, stream)?;
            }
        }
        Ok(())
    }
}

impl Lane for CudaLane {
    fn resize_arena(&mut self, bytes: usize) -> Result<()> {
        self.arena.resize(bytes)
    }

    fn arena(&mut self) -> &mut dyn Memory {
        &mut self.arena
    }

    fn prepare(&mut self, plan: &Arc<Plan>, weights: &[usize]) -> Result<Box<dyn Executable>> {
        ensure!(weights.len() == plan.weights.len(), Internal, "a plan was given the wrong number of weights");
        let addresses = Addresses { arena: self.arena.region.address, weights, fault_word: self.fault.device_address };
        Ok(Box::new(Graph::new(&self.stream.context, &self.card, &self.modules, plan, &addresses)?))
    }

    unsafe fn run(
        &mut self,
        executable: &mut dyn Executable,
        call: Call,
        timings: Option<&mut [Duration]>,
    ) -> Result<()> {
        let Some(graph) = (executable as &mut dyn Any).downcast_mut::<Graph>() else {
            bail!(Internal, "the GPU was given another back end's executable");
        };
        // A stray access would ruin the context for everyone who shares it, so these cheap checks are worth making.
        let plan = &graph.plan;
        ensure!(
            plan.arena_bytes <= self.arena.region.bytes
                && call.inputs.len() == plan.inputs.len()
                && call.outputs.len() == plan.outputs.len(),
            Internal,
            "a call does not match its plan"
        );
        let current = self.stream.context.enter()?;
        graph.bind(&current, &call)?;
        // SAFETY: the caller of `Lane::run` keeps the call's tensors and the plan's weights valid until it returns. The
        // stream is waited for even after a failure, so no work outlives them.
        let outcome =
            unsafe { self.enqueue(&current, graph, &call, timings).and(current.synchronize_stream(self.stream.raw())) };
        let fault = decode_fault(self.fault.take());
        outcome?;
        fault.map_or(Ok(()), |(step, fault)| Err(graph.plan.fault(step, fault)))
    }
}
