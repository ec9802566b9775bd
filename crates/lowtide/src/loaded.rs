//! What an open model holds: its source, its weights and a bounded cache of plans.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use lowtide_compile::{Executable, Plan, Target, Weight};
use lowtide_ir::{Result, ShapeText, TensorType, Tree, error};
use lowtide_memory::{Charge, Ledger, Purpose, trim_heap};

use crate::argument::{for_each_tensor, signature};
use crate::engine::Engine;
use crate::footprint::{arena_bytes, heap_bytes, plan_bytes};
use crate::lanes::Held;
use crate::source::{Compiled, Source};
use crate::weights::{Bound, Weights, block_bytes};
use crate::{Argument, Device, ModelFile, over_limit};

/// The least recently used plans go when a model's plans hold more than this, though the latest two always stay.
const PLAN_CACHE_BYTES: usize = 4 << 20;

pub(crate) struct Loaded {
    /// The least recently used first.
    plans: Vec<Arc<Prepared>>,
    weights: Weights,
    stage: Stage,
    /// The most that a plan has needed since the last trim.
    largest_arena: usize,
    source: Source,
    target: Arc<dyn Target>,
}

enum Stage {
    /// Nothing is held but the parsed program, and room under the limit to wake in.
    Asleep(Charge),
    /// The file's copy and the claim for the weights are held, until the first plan makes them.
    Loading(Charge),
    Running,
}

/// A plan with its weights in place.
pub(crate) struct Prepared {
    /// One for each lane, made when that lane first runs the plan.
    pub executables: Vec<Mutex<Option<Box<dyn Executable>>>>,
    pub weights: Bound,
    pub plan: Arc<Plan>,
    pub outputs: Arc<Tree<TensorType>>,
    pub arena_bytes: usize,
    signature: u128,
    /// What dropping it would free, on the host and the device together.
    cached_bytes: usize,
    charge: Charge,
}

impl Loaded {
    pub fn new(source: Source, target: Arc<dyn Target>, engine: &Engine) -> Result<Self> {
        let (plans, weights) = (Vec::new(), Weights::default());
        let stage = Stage::Asleep(engine.ledger.open(&source.name, Purpose::Weights));
        let mut loaded = Self { plans, weights, stage, largest_arena: 0, source, target };
        loaded.wake(engine).map(|()| loaded)
    }

    fn wake(&mut self, engine: &Engine) -> Result<()> {
        let Self { source, target, stage: Stage::Asleep(charge), .. } = self else { return Ok(()) };
        let claim = source.loading_bytes(engine.device, target.precision());
        let charged = charge
            .resize(claim)
            .or_else(|over| if engine.drop_older_plans() { charge.resize(claim) } else { Err(over) });
        charged.map_err(|over| over_limit(format_args!("the weights of {}", source.name), &over))?;
        source.files.take_copy(engine.lanes.threads()).inspect_err(|_| {
            source.files.drop_copy();
            charge.shrink(0);
        })?;
        charge.keep_room(0);
        self.stage = Stage::Loading(charge.take());
        Ok(())
    }

    pub fn files(&self) -> Arc<[ModelFile]> {
        self.source.files.loaded()
    }

    pub fn trim(&mut self) {
        (self.plans, self.largest_arena) = (Vec::new(), 0);
    }

    pub fn drop_older_plans(&mut self) {
        let latest = self.plans.pop();
        self.plans.retain(|prepared| Arc::strong_count(prepared) > 1);
        self.plans.extend(latest);
    }

    pub fn sleep(&mut self, ledger: &Ledger) {
        let mut room = ledger.open(&self.source.name, Purpose::Weights);
        match &mut self.stage {
            Stage::Asleep(_) => return,
            Stage::Loading(charge) => room.inherit_room(charge),
            Stage::Running => {
                // No call is running, so the plans and then the weights have no other owner.
                let latest = self.plans.pop().and_then(Arc::into_inner);
                latest.into_iter().for_each(|mut latest| room.inherit_room(&mut latest.charge));
                self.plans = Vec::new();
                std::mem::take(&mut self.weights).leave_room(&mut room);
            }
        }
        self.source.files.drop_copy();
        self.stage = Stage::Asleep(room);
    }

    pub fn largest_arena(&self) -> usize {
        self.largest_arena
    }

    pub fn planned_outputs(&self, arguments: &[Argument], results: Device) -> Option<Arc<Tree<TensorType>>> {
        let signature = signature(self.source.parameters(), arguments, results).ok()?;
        self.plans.iter().rfind(|prepared| prepared.signature == signature).map(|prepared| prepared.outputs.clone())
    }

    /// The plan for a call, from the cache or newly admitted.
    pub fn prepared(
        &mut self,
        arguments: &[Argument],
        results: Device,
        engine: &Engine,
        held: &mut Held,
    ) -> Result<Arc<Prepared>> {
        let signature = signature(self.source.parameters(), arguments, results)?;
        if let Some(position) = self.plans.iter().rposition(|prepared| prepared.signature == signature) {
            self.plans[position..].rotate_left(1);
            return Ok(self.plans[self.plans.len() - 1].clone());
        }
        let mut compiled = self.source.compile(arguments, engine.device, results, &*self.target)?;
        held.backend()?;
        self.wake(engine)?;
        if let Err(refusal) = self.make_room(&compiled.plan, arguments, engine) {
            // A smaller shape may choose kernels with more scratch, and must still fit where a larger one did.
            let Some(frugal) = self.target.frugal().filter(|_| self.largest_arena > 0) else { return Err(refusal) };
            compiled = self.source.compile(arguments, engine.device, results, &*frugal)?;
            if arena_bytes(&compiled.plan, &*frugal) > self.largest_arena {
                return Err(refusal);
            }
            self.make_room(&compiled.plan, arguments, engine)?;
        }
        let prepared = Arc::new(self.admit(compiled, signature, engine, held)?);
        self.largest_arena = self.largest_arena.max(prepared.arena_bytes);
        self.plans.push(prepared.clone());
        let mut cached: usize = self.plans.iter().map(|prepared| prepared.cached_bytes).sum();
        while cached > PLAN_CACHE_BYTES && self.plans.len() > 2 {
            cached -= self.plans.remove(0).cached_bytes;
        }
        Ok(prepared)
    }

    /// Refuses a plan that does not fit the limit, before any of it is allocated. Older plans make way if that helps.
    fn make_room(&mut self, plan: &Plan, arguments: &[Argument], engine: &Engine) -> Result<()> {
        loop {
            let target = &*self.target;
            let needed = block_bytes(self.weights.missing(&plan.weights), target)
                .saturating_add(plan_bytes(plan, engine.device, target, engine.lanes.count()))
                .saturating_add(engine.lanes.growth(arena_bytes(plan, target)))
                .saturating_sub(if let Stage::Loading(charge) = &self.stage { charge.bytes() } else { 0 });
            let Err(over) = engine.ledger.check(needed) else { return Ok(()) };
            if self.plans.iter().map(|prepared| prepared.cached_bytes).sum::<usize>() < over.needed - over.available {
                if engine.drop_older_plans() {
                    continue;
                }
                let mut shapes = Vec::new();
                for_each_tensor(arguments, |tensor| shapes.push(ShapeText(tensor.shape()).to_string()));
                return Err(over_limit(format_args!("running {} on {}", self.source.name, shapes.join(", ")), &over));
            }
            let unused = self.plans.iter().position(|prepared| Arc::strong_count(prepared) == 1);
            let evicted = self.plans.remove(unused.unwrap_or(0));
            // Its memory comes back when the calls on other lanes end, and they need no lock that is held here.
            while Arc::strong_count(&evicted) > 1 {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }

    fn admit(
        &mut self,
        Compiled { mut plan, outputs }: Compiled,
        signature: u128,
        engine: &Engine,
        held: &mut Held,
    ) -> Result<Prepared> {
        let (target, name, lanes) = (self.target.clone(), self.source.name.clone(), engine.lanes.count());
        let refuse = |over| over_limit(format_args!("planning {name}"), &over);
        let is_first = matches!(self.stage, Stage::Loading(_));
        let missing = self.weights.missing(&plan.weights);
        let mut unclaimed = engine.ledger.open(&name, Purpose::Weights);
        let charge = if let Stage::Loading(charge) = &mut self.stage { charge } else { &mut unclaimed };
        charge.resize(block_bytes(missing.iter().copied(), &*target)).map_err(refuse)?;
        let block = (!missing.is_empty()).then(|| self.weights.add(&missing, charge, held, &*target)).transpose()?;
        self.source.files.drop_copy();
        if is_first {
            self.weights.keep(block.clone());
            self.stage = Stage::Running;
            trim_heap();
        }

        let weights =
            self.weights.bind(&plan.weights).ok_or_else(|| error!(Internal, "a weight of {name} is missing"))?;
        let charge = engine
            .ledger
            .charge(&name, Purpose::Plans, plan_bytes(&plan, engine.device, &*target, lanes))
            .map_err(refuse)?;
        let arena_bytes = arena_bytes(&plan, &*target);
        held.grow_arena(arena_bytes)?;
        plan.weights.iter_mut().for_each(Weight::forget_recipe);
        let on_host = if engine.device == Device::Cpu { 0 } else { heap_bytes(&plan) };
        Ok(Prepared {
            executables: (0..lanes).map(|_| Mutex::default()).collect(),
            cached_bytes: charge.bytes() + on_host + self.weights.passing_bytes(&weights),
            weights,
            plan: Arc::new(plan),
            outputs: Arc::new(outputs),
            arena_bytes,
            signature,
            charge,
        })
    }
}
