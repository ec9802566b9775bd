//! Runs one case on a back end, in every arrangement of memory that a caller could bring about.
//!
//! The case runs with guard bytes between the arena's buffers and with a packed arena, with aligned and misaligned
//! ports, and after the arena has been reallocated. Memory is poisoned before each call, so that reading an unwritten
//! byte spoils the result, and is compared afterwards to find stray writes.

use std::sync::Arc;
use std::time::Duration;

use lowtide_compile::{ALIGNMENT, Backend, Call, Executable, InputLayout, Lane, Memory, Options, Place, Plan, Target};
use lowtide_error::{ErrorKind, Result, bail, ensure};
use lowtide_ir::Array;

use crate::case::Fixture;
use crate::compare::compare;
use crate::guards::{GUARD_BYTES, GuardedMemory};
use crate::host_memory::HostMemory;

/// Repeated, this byte is NaN in every float type, so reading it spoils a result.
const NAN: u8 = 0xff;

/// Repeated, this byte is a huge number in every float type. It catches kernels that would ignore a NaN, or copy it
/// onto itself.
const HUGE: u8 = 0x7b;

pub(crate) struct Harness<'a> {
    pub backend: &'a dyn Backend,
    pub target: &'a dyn Target,
    pub lane: &'a mut dyn Lane,
    pub fixture: &'a Fixture,
}

/// A plan that is ready to run. Fields are dropped in order, so the executable is dropped before the weights that it
/// refers to.
struct Loaded {
    executable: Box<dyn Executable>,
    plan: Arc<Plan>,
    weights: (GuardedMemory, Box<dyn Memory>),
    ports: Box<dyn Memory>,
}

/// The conditions of one call.
#[derive(Clone, Copy)]
struct Trial {
    poison: u8,
    /// If true, the ports are at different addresses, which are aligned only to their element size.
    moved: bool,
    timed: bool,
    faulty: bool,
}

const PLAIN: Trial = Trial { poison: NAN, moved: false, timed: false, faulty: false };
const MOVED: Trial = Trial { poison: HUGE, moved: true, ..PLAIN };

impl Harness<'_> {
    /// Runs the case in each arrangement, and also with ports in host memory if `staged` is set.
    pub fn run(&mut self, staged: bool) -> Result<()> {
        let mut guarded = self.load(GUARD_BYTES, false)?;
        self.call(&mut guarded, PLAIN).map_err(|error| error.at("with guards in the arena"))?;
        self.call(&mut guarded, MOVED).map_err(|error| error.at("with moved, misaligned ports"))?;
        drop(guarded);

        let mut packed = self.load(0, false)?;
        if self.fixture.inputs.iter().any(|input| input.faulty.is_some()) {
            self.call(&mut packed, Trial { faulty: true, ..PLAIN }).map_err(|error| error.at("with faulty inputs"))?;
        }
        self.call(&mut packed, Trial { poison: NAN, ..MOVED }).map_err(|error| error.at("in the packed arena"))?;
        self.lane.resize_arena(0)?;
        self.fit_arena(&packed.plan)?;
        self.call(&mut packed, Trial { timed: true, ..PLAIN }).map_err(|error| error.at("timed, in a new arena"))?;
        drop(packed);

        if staged {
            let mut loaded = self.load(0, true)?;
            for trial in [PLAIN, MOVED] {
                self.call(&mut loaded, trial).map_err(|error| error.at("with staged ports"))?;
            }
        }
        Ok(())
    }

    fn load(&mut self, guard_bytes: usize, staged: bool) -> Result<Loaded> {
        let Fixture { graph, inputs, expected, .. } = self.fixture;
        let inputs = inputs.iter().map(|input| InputLayout {
            strides: (!input.layout.is_contiguous()).then(|| input.layout.strides.clone()),
            staged,
        });
        let options = Options { inputs: inputs.collect(), staged_outputs: vec![staged; expected.len()], guard_bytes };
        let plan = Arc::new(lowtide_compile::compile(graph, self.target, &options).map_err(|e| e.at("compiling"))?);

        let (mut weights, mut offsets) = (GuardedMemory::new(GUARD_BYTES, NAN), Vec::new());
        for (index, weight) in plan.weights.iter().enumerate() {
            let mut next = weights.append(format!("weight {index}"), weight.bytes, 0, false).start;
            offsets.push(next);
            weight.write(self.target, &Default::default(), &mut |bytes| {
                weights.bytes[next..][..bytes.len()].copy_from_slice(bytes);
                next += bytes.len();
                Ok(())
            })?;
            let mut in_place = vec![u64::MAX; weight.bytes / 8];
            let in_place = bytemuck::cast_slice_mut(&mut in_place);
            ensure!(
                !weight.pack_in_place(self.lane, &Default::default(), in_place)?
                    || *in_place == weights.bytes[next - weight.bytes..next],
                Internal,
                "weight {index} differs when it is packed in place"
            );
        }
        let mut memory = self.backend.allocate(weights.bytes.len())?;
        memory.write(0, &weights.bytes)?;
        let addresses: Vec<usize> = offsets.iter().map(|offset| memory.address() + offset).collect();

        let room = |port: &lowtide_compile::Port| plan.buffer(port.buffer).bytes + GUARD_BYTES + 3 * ALIGNMENT;
        let port_bytes = GUARD_BYTES + plan.inputs.iter().chain(&plan.outputs).map(room).sum::<usize>();
        let ports = if staged { Box::new(HostMemory::new(port_bytes)) } else { self.backend.allocate(port_bytes)? };
        self.fit_arena(&plan)?;
        let executable = self.lane.prepare(&plan, &addresses).map_err(|error| error.at("preparing"))?;
        Ok(Loaded { executable, plan, weights: (weights, memory), ports })
    }

    fn fit_arena(&mut self, plan: &Plan) -> Result<()> {
        self.lane.resize_arena((plan.arena_bytes + GUARD_BYTES).next_multiple_of(self.target.page_bytes()))
    }

    fn call(&mut self, loaded: &mut Loaded, trial: Trial) -> Result<()> {
        let Loaded { executable, plan, weights, ports: memory } = loaded;
        let mut ports = GuardedMemory::new(GUARD_BYTES, trial.poison);
        let shift = |array: &Array| if trial.moved { ALIGNMENT + array.dtype().size() } else { 0 };
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        for (index, (input, port)) in self.fixture.inputs.iter().zip(&plan.inputs).enumerate() {
            let (contents, planned) = (input.contents(trial.faulty), plan.buffer(port.buffer).bytes);
            ensure!(planned == contents.bytes().len(), Internal, "the plan gives input {index} {planned} bytes");
            let range = ports.append(format!("input {index}"), planned, shift(contents), false);
            ports.bytes[range.clone()].copy_from_slice(contents.bytes());
            inputs.push(memory.address() + range.start);
        }
        ensure!(plan.outputs.len() == self.fixture.expected.len(), Internal, "the plan has other outputs");
        for (index, (expected, port)) in self.fixture.expected.iter().zip(&plan.outputs).enumerate() {
            ensure!(port.ty == *expected.ty(), Internal, "the plan gives output {index} the type {}", port.ty);
            outputs.push(ports.append(format!("output {index}"), port.ty.bytes(), shift(expected), true));
        }
        memory.write(0, &ports.bytes)?;
        let arena = guard_arena(plan, trial.poison);
        self.lane.arena().write(0, &arena.bytes)?;

        let addresses: Vec<usize> = outputs.iter().map(|range| memory.address() + range.start).collect();
        let call = Call { inputs: &inputs, outputs: &addresses, streams: &[] };
        let mut timings = vec![Duration::MAX; plan.steps.len()];
        // SAFETY: `load` prepared the executable on this lane, `loaded` keeps its weights allocated, and `fit_arena`
        // sized the arena for this plan. The ports are disjoint parts of `memory`, with the plan's sizes and aligned to
        // their elements, and nothing else uses `memory` during the call.
        let outcome = unsafe { self.lane.run(executable.as_mut(), call, trial.timed.then_some(&mut timings)) };

        let after = ports.read_back(memory.as_ref())?;
        arena.read_back(self.lane.arena())?;
        weights.0.read_back(weights.1.as_ref())?;
        match outcome {
            Err(error) if trial.faulty && error.kind() == ErrorKind::Input => return Ok(()),
            Ok(()) if trial.faulty => bail!(Internal, "the call succeeded, and should have failed"),
            outcome => outcome?,
        }
        ensure!(!trial.timed || !timings.contains(&Duration::MAX), Internal, "a step was not timed");
        for (index, (range, expected)) in outputs.into_iter().zip(&self.fixture.expected).enumerate() {
            let actual = Array::from_bytes(expected.ty().clone(), &after[range])?;
            compare(&actual, expected, self.fixture.bound, plan.precision).map_err(|error| {
                let node = &self.fixture.graph[self.fixture.graph.outputs()[index]];
                error.at(format_args!("output {index} ({:?}, {}) of {}", node.op, node.ty, summarise(plan)))
            })?;
        }
        Ok(())
    }
}

fn guard_arena(plan: &Plan, poison: u8) -> GuardedMemory {
    let mut arena = GuardedMemory::new(plan.arena_bytes + GUARD_BYTES, poison);
    for (index, buffer) in plan.buffers.iter().enumerate() {
        if let Place::Arena { offset, .. } = buffer.place {
            arena.mark(format!("arena buffer {index}"), offset..offset + buffer.bytes, true);
        }
    }
    arena
}

/// Lists the plan's kernels briefly, as in `[copy, conv x2, pool]`.
fn summarise(plan: &Plan) -> String {
    let runs = plan.steps.chunk_by(|a, b| a.kernel.name() == b.kernel.name()).map(|run| match run.len() {
        1 => run[0].kernel.name().to_owned(),
        count => format!("{} x{count}", run[0].kernel.name()),
    });
    format!("[{}]", runs.collect::<Vec<_>>().join(", "))
}
