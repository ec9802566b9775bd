//! What an open model holds: its source, its weights and a bounded cache of plans.

use std::sync::{Arc, Mutex};

use lowtide_compile::{Executable, Plan, Target};
use lowtide_ir::{Result, ShapeText, TensorType, Tree, error};
use lowtide_memory::{Charge, Purpose, trim_heap};

use crate::argument::{for_each_tensor, signature};
use crate::footprint::{arena_bytes, heap_bytes, plan_bytes};
use crate::lanes::Held;
use crate::runtime::Shared;
use crate::source::{Compiled, Source};
use crate::weights::{Bound, Weights, block_bytes};
use crate::{Argument, Device, over_limit};

/// The least recently used plans go when a model's plans hold more than this, though the latest two always stay.
const PLAN_CACHE_BYTES: usize = 4 << 20;

pub(crate) struct Loaded {
    /// The least recently used first.
    plans: Vec<Arc<Prepared>>,
    weights: Weights,
    /// The claim for the weights, until the first plan makes them.
    loading: Option<Charge>,
    source: Source,
    target: Arc<dyn Target>,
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
    _charge: Charge,
}

impl Loaded {
    pub fn new(source: Source, target: Arc<dyn Target>, runtime: &Shared) -> Result<Self> {
        let claim = source.loading_bytes(runtime.device, target.precision());
        let refuse = |over| over_limit(format_args!("the weights of {}", source.name), &over);
        let loading = runtime.ledger.charge(&source.name, Purpose::Weights, claim).map_err(refuse)?;
        source.files.take_copy()?;
        Ok(Self { plans: Vec::new(), weights: Weights::default(), loading: Some(loading), source, target })
    }

    pub fn trim(&mut self) {
        self.plans = Vec::new();
    }

    pub fn largest_arena(&self) -> usize {
        self.plans.iter().map(|prepared| prepared.arena_bytes).max().unwrap_or(0)
    }

    /// The plan for a call, from the cache or newly admitted.
    pub fn prepared(
        &mut self,
        arguments: &[Argument],
        results: Device,
        runtime: &Shared,
        held: &mut Held,
    ) -> Result<Arc<Prepared>> {
        let signature = signature(self.source.parameters(), arguments, results)?;
        if let Some(position) = self.plans.iter().rposition(|prepared| prepared.signature == signature) {
            self.plans[position..].rotate_left(1);
            return Ok(self.plans[self.plans.len() - 1].clone());
        }
        let compiled = self.source.compile(arguments, runtime.device, results, &*self.target)?;
        self.make_room(&compiled.plan, arguments, runtime)?;
        let prepared = Arc::new(self.admit(compiled, signature, runtime, held)?);
        self.plans.push(prepared.clone());
        let mut cached: usize = self.plans.iter().map(|prepared| prepared.cached_bytes).sum();
        while cached > PLAN_CACHE_BYTES && self.plans.len() > 2 {
            cached -= self.plans.remove(0).cached_bytes;
        }
        Ok(prepared)
    }

    /// Refuses a plan that does not fit the limit, before any of it is allocated. Older plans make way if that helps.
    fn make_room(&mut self, plan: &Plan, arguments: &[Argument], runtime: &Shared) -> Result<()> {
        loop {
            let target = &*self.target;
            let needed = block_bytes(self.weights.missing(&plan.weights), target)
                .saturating_add(plan_bytes(plan, runtime.device, target, runtime.lanes.count()))
                .saturating_add(runtime.lanes.growth(arena_bytes(plan, target)))
                .saturating_sub(self.loading.as_ref().map_or(0, Charge::bytes));
            let Err(over) = runtime.ledger.check(needed) else { return Ok(()) };
            if self.plans.iter().map(|prepared| prepared.cached_bytes).sum::<usize>() < over.needed - over.available {
                let mut shapes = Vec::new();
                for_each_tensor(arguments, |tensor| shapes.push(ShapeText(tensor.shape()).to_string()));
                return Err(over_limit(format_args!("running {} on {}", self.source.name, shapes.join(", ")), &over));
            }
            self.plans.remove(0);
        }
    }

    fn admit(
        &mut self,
        Compiled { plan, outputs }: Compiled,
        signature: u128,
        runtime: &Shared,
        held: &mut Held,
    ) -> Result<Prepared> {
        let (target, name, lanes) = (self.target.clone(), self.source.name.clone(), runtime.lanes.count());
        let refuse = |over| over_limit(format_args!("planning {name}"), &over);
        let is_first = self.loading.is_some();
        let missing = self.weights.missing(&plan.weights);
        let mut unclaimed = runtime.ledger.open(&name, Purpose::Weights);
        let charge = self.loading.as_mut().unwrap_or(&mut unclaimed);
        charge.resize(block_bytes(missing.iter().copied(), &*target)).map_err(refuse)?;
        let block =
            (!missing.is_empty()).then(|| self.weights.add(&missing, charge, &*held.backend, &*target)).transpose()?;
        if let Some(block) =
            block.as_ref().filter(|_| is_first || missing.iter().any(|weight| weight.is_stored_filter()))
        {
            self.weights.keep(block.clone());
        }
        if self.loading.take().is_some() {
            self.source.files.drop_copy();
            trim_heap();
        }

        let weights =
            self.weights.bind(&plan.weights).ok_or_else(|| error!(Internal, "a weight of {name} is missing"))?;
        let charge = runtime
            .ledger
            .charge(&name, Purpose::Plans, plan_bytes(&plan, runtime.device, &*target, lanes))
            .map_err(refuse)?;
        let arena_bytes = arena_bytes(&plan, &*target);
        held.grow_arena(arena_bytes)?;
        let on_host = if runtime.device == Device::Cpu { 0 } else { heap_bytes(&plan) };
        Ok(Prepared {
            executables: (0..lanes).map(|_| Mutex::default()).collect(),
            cached_bytes: charge.bytes() + on_host + self.weights.passing_bytes(&weights),
            weights,
            plan: Arc::new(plan),
            outputs: Arc::new(outputs),
            arena_bytes,
            signature,
            _charge: charge,
        })
    }
}
