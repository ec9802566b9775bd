//! An open model: its source, its weights and its plans, and the way from a call's arguments to a plan that can run.
//!
//! A warm call locks only the plan cache, and only to look in it. Planning takes neither that lock nor a lane, so other
//! calls go on meanwhile. The locks are taken in this order: `users`, `planning`, the runtime's workspaces, a lane.

use std::sync::{Arc, Mutex};

use lowtide_compile::{Plan, Target, Weight};
use lowtide_error::{Error, Result, error};
use lowtide_import::Description;
use lowtide_ir::{ShapeText, TensorType, Tree};
use lowtide_memory::{Ledger, OverLimit, Purpose, Workspace};
use lowtide_os::{interrupt, lock};

use crate::argument::{Argument, for_each_tensor, signature};
use crate::device::Device;
use crate::gate::{Gate, Pass};
use crate::lanes::{Held, Lanes};
use crate::ledgers::{Ledgers, over_limit};
use crate::plan_cache::{PlanCache, Prepared};
use crate::residency::{Packer, Residency};
use crate::sizes::{arena_bytes, host_plan_bytes, plan_bytes};
use crate::source::{Compiled, Source};

/// What a model needs from the runtime that it is in.
pub(crate) trait Host {
    fn device(&self) -> Device;
    fn ledgers(&self) -> &Ledgers;
    fn lanes(&self) -> &Lanes;

    /// Waits for a lane, and makes sure that the idle timer is running.
    fn hold_lane(&self) -> Result<Held<'_>>;

    /// Evicts every model's older plans, and tells whether there were any.
    fn evict_older_plans(&self) -> bool;

    /// Evicts parsed programs that are not in use, until `bytes` are free. It evicts none if they hold less than that.
    fn evict_programs(&self, bytes: usize) -> bool;

    /// Evicts all of both, and tells whether there were any.
    fn empty_caches(&self) -> bool;
}

pub(crate) struct Loaded {
    pub name: Arc<str>,
    pub description: Arc<Description>,
    pub target: Arc<dyn Target>,
    /// Calls share it. Closing and sleeping take it alone.
    users: Gate,
    /// Held while a plan is made, so that threads which bring the same new shape plan it once.
    planning: Gate,
    plans: Mutex<PlanCache>,
    /// `None` once the model is closed.
    source: Mutex<Option<Arc<Source>>>,
    /// Likewise. Only a thread that holds one of the gates alone locks it.
    residency: Mutex<Option<Residency>>,
}

impl Loaded {
    /// Claims the weights and copies the files.
    pub fn new(source: Source, target: Arc<dyn Target>, host: &dyn Host) -> Result<Self> {
        let (name, description, source) = (source.name.clone(), source.description.clone(), Arc::new(source));
        let mut residency = Residency::new(&name, host.device(), &host.ledgers().device);
        let ([users, planning], plans) = (Default::default(), Mutex::default());
        let loaded = Self {
            name,
            description,
            target,
            users,
            planning,
            plans,
            source: Some(source.clone()).into(),
            residency: None.into(),
        };
        loaded.wake(&source, &mut residency, host)?;
        *lock(&loaded.residency) = Some(residency);
        Ok(loaded)
    }

    /// Keeps the model from closing and from sleeping. A plan must be dropped before the pass that it was found with.
    pub fn enter(&self) -> Result<Pass<'_>> {
        self.users.share()
    }

    /// The plan for a call, from the cache or newly made, and a lane to run it on. The caller has [entered](Self::enter).
    pub fn prepare<'h>(
        &self,
        arguments: &[Argument],
        results: Device,
        host: &'h dyn Host,
    ) -> Result<(Arc<Prepared>, Held<'h>)> {
        let source = lock(&self.source).clone().ok_or_else(|| self.closed())?;
        let signature = signature(&self.description.inputs, arguments, results)?;
        let cached = || lock(&self.plans).get(signature);
        let prepared = match cached() {
            Some(prepared) => prepared,
            None => {
                let _planning = self.planning.exclude()?;
                match cached() {
                    Some(prepared) => prepared,
                    None => return self.plan(&Request { source: &source, arguments, results, signature }, host),
                }
            }
        };
        Ok((prepared, host.hold_lane()?))
    }

    pub fn planned_outputs(&self, arguments: &[Argument], results: Device) -> Option<Arc<Tree<TensorType>>> {
        let signature = signature(&self.description.inputs, arguments, results).ok()?;
        lock(&self.plans).outputs(signature)
    }

    pub fn largest_arena(&self) -> usize {
        lock(&self.plans).largest_arena
    }

    pub fn source(&self) -> Option<Arc<Source>> {
        lock(&self.source).clone()
    }

    pub fn evict_older_plans(&self) -> bool {
        let evicted = lock(&self.plans).evict_older();
        !evicted.is_empty()
    }

    /// A plan that a call is running goes when that call ends.
    pub fn trim(&self) {
        let _evicted = std::mem::take(&mut *lock(&self.plans));
    }

    /// Gives back everything but room under the limit to wake in. It does nothing and says so if the model is in use.
    pub fn try_sleep(&self, ledger: &Ledger) -> bool {
        let Some(_alone) = self.users.try_exclude() else { return false };
        if let (Some(source), Some(residency)) = (self.source(), &mut *lock(&self.residency)) {
            // No call is running, so the plans have no other owner. The latest one's room is kept too.
            let latest = lock(&self.plans).evict_all().pop().and_then(Arc::into_inner);
            let latest = latest.map(|Prepared { on_device, .. }| on_device);
            source.sleep();
            residency.sleep(&source.files, ledger, latest.into_iter());
        }
        true
    }

    /// Waits for the model's calls in progress, and frees all that it holds.
    pub fn close(&self) {
        let _alone = interrupt::shielded(|| self.users.exclude());
        self.trim();
        *lock(&self.residency) = None;
        *lock(&self.source) = None;
    }

    pub fn closed(&self) -> Error {
        error!(Closed, "{} is closed. Load it again", self.name)
    }

    fn plan<'h>(&self, request: &Request, host: &'h dyn Host) -> Result<(Arc<Prepared>, Held<'h>)> {
        let mut residency = lock(&self.residency);
        let residency = residency.as_mut().ok_or_else(|| self.closed())?;
        let (prepared, lane) = host.ledgers().with_workspace(
            "planning",
            &self.name,
            || host.empty_caches(),
            |workspace| {
                let compiled = self.compile_to_fit(request, residency, host, workspace)?;
                self.allocate(compiled, request, residency, host, workspace)
            },
        )?;
        let prepared = Arc::new(prepared);
        let _evicted = lock(&self.plans).insert(prepared.clone());
        Ok((prepared, lane))
    }

    /// Compiles a plan and makes room for it under the limit, or refuses it before any of it is allocated.
    fn compile_to_fit(
        &self,
        request: &Request,
        residency: &mut Residency,
        host: &dyn Host,
        workspace: &Workspace,
    ) -> Result<Compiled> {
        let Request { source, arguments, results, .. } = *request;
        let compile = |target| source.compile(arguments, host.device(), results, target, workspace);
        let compiled = compile(&*self.target)?;
        if residency.is_asleep() {
            // The device comes first, because it is charged as it wakes.
            host.hold_lane()?.backend()?;
            self.wake(source, residency, host)?;
        }
        let Err(refusal) = self.make_room_for(&compiled.plan, request, residency, host) else { return Ok(compiled) };
        // A smaller shape may choose kernels with more scratch, and must still fit where a larger one did.
        let largest_arena = self.largest_arena();
        let Some(frugal) = self.target.frugal().filter(|_| largest_arena > 0) else { return Err(refusal) };
        drop(compiled);
        let compiled = compile(&*frugal)?;
        if arena_bytes(&compiled.plan, &*frugal) > largest_arena {
            return Err(refusal);
        }
        self.make_room_for(&compiled.plan, request, residency, host).map(|()| compiled)
    }

    fn wake(&self, source: &Source, residency: &mut Residency, host: &dyn Host) -> Result<()> {
        let bytes = source.loading_bytes(host.device(), self.target.precision());
        let refuse = |over| over_limit(format_args!("the weights of {}", self.name), &over);
        self.make_room(|| bytes.saturating_sub(residency.claimed()), host)?.map_err(refuse)?;
        residency.wake(bytes, &source.files, host.ledgers(), host.lanes().threads())
    }

    fn make_room_for(&self, plan: &Plan, request: &Request, residency: &Residency, host: &dyn Host) -> Result<()> {
        let (target, lanes) = (&*self.target, host.lanes());
        let fixed = plan_bytes(plan, host.device(), target, lanes.count());
        // An evicted plan may take weights with it that this one needs, so the sum is worked out again each time.
        let needed = || {
            let bytes = residency.missing_bytes(plan, target).saturating_add(fixed);
            bytes.saturating_add(lanes.growth(arena_bytes(plan, target))).saturating_sub(residency.claimed())
        };
        // The results are the caller's, but the cgroup counts them too.
        let results = plan.outputs.iter().map(|port| port.ty.bytes()).fold(0, usize::saturating_add);
        let room = self.make_room(needed, host)?;
        room.and_then(|()| host.ledgers().device.check_cgroup(needed().saturating_add(results))).map_err(|over| {
            let mut shapes = Vec::new();
            for_each_tensor(request.arguments, |tensor| shapes.push(ShapeText(tensor.shape()).to_string()));
            over_limit(format_args!("running {} on {}", self.name, shapes.join(", ")), &over)
        })
    }

    /// Evicts what can be made again, until the `needed` bytes fit on the device. This model's own plans and other models'
    /// programs go only if that is enough. The outer error is an interrupt.
    fn make_room(&self, needed: impl Fn() -> usize, host: &dyn Host) -> Result<Result<(), OverLimit>> {
        loop {
            let Err(over) = host.ledgers().device.check(needed()) else { return Ok(Ok(())) };
            let short = (over.needed - over.available).saturating_sub(lock(&self.plans).device_bytes());
            if short == 0 {
                let evicted = lock(&self.plans).evict_one();
                // Its memory comes back when the calls that run it end. They need nothing that is held here.
                self.users.wait_until(|| evicted.as_ref().is_none_or(|evicted| Arc::strong_count(evicted) == 1))?;
                continue;
            }
            if !(host.evict_older_plans() || (host.device() == Device::Cpu && host.evict_programs(short))) {
                return Ok(Err(over));
            }
        }
    }

    /// Charges the plan's weights, steps and arena to the ledger, and allocates them.
    fn allocate<'h>(
        &self,
        Compiled { mut plan, outputs, .. }: Compiled,
        request: &Request,
        residency: &mut Residency,
        host: &'h dyn Host,
        workspace: &Workspace,
    ) -> Result<(Prepared, Held<'h>)> {
        let (target, ledgers, lanes) = (&*self.target, host.ledgers(), host.lanes().count());
        let charge = |ledger: &Ledger, bytes| {
            let charge = ledger.charge(&self.name, Purpose::Plans, bytes);
            charge.map_err(|over| over_limit(format_args!("a plan of {}", self.name), &over))
        };
        // The plan and its recipes are still on the heap, so making the weights cannot reuse what planning took.
        let _planned = workspace.reserve_peak()?;
        let mut lane = host.hold_lane()?;
        let mut packer = Packer { target, files: &request.source.files, ledgers, workspace, lane: &mut lane };
        let weights = residency.provide(&plan, &mut packer)?;
        let on_device = charge(&ledgers.device, plan_bytes(&plan, host.device(), target, lanes))?;
        let on_host = charge(&ledgers.host, host_plan_bytes(&plan, host.device()))?;
        let arena_bytes = arena_bytes(&plan, target);
        lane.grow_arena(arena_bytes)?;
        plan.weights.iter_mut().for_each(Weight::forget_recipe);
        let prepared = Prepared {
            executables: (0..lanes).map(|_| Mutex::default()).collect(),
            weights,
            plan: Arc::new(plan),
            outputs: Arc::new(outputs),
            arena_bytes,
            signature: request.signature,
            on_device,
            on_host,
        };
        Ok((prepared, lane))
    }
}

/// A call for which there is no plan yet.
struct Request<'a> {
    source: &'a Source,
    arguments: &'a [Argument<'a>],
    results: Device,
    signature: u128,
}
