//! Makes a plan for new arguments: compiles it, makes room for it under the limit, and allocates what it needs.
//!
//! Nothing is allocated until the whole plan is known to fit, so a refusal leaves the runtime as it was, apart from
//! caches that were evicted on the way.

use std::sync::{Arc, Mutex};

use lowtide_compile::{Plan, Weight};
use lowtide_error::Result;
use lowtide_ir::ShapeText;
use lowtide_memory::{FREE_WORKSPACE_BYTES, Ledger, OverLimit, Purpose, Workspace};
use lowtide_os::lock;

use super::Loaded;
use super::host::Host;
use super::plan_cache::Prepared;
use super::residency::{Packer, Residency};
use crate::argument::{Argument, for_each_tensor};
use crate::device::Device;
use crate::resources::lanes::LaneGuard;
use crate::resources::ledgers::over_limit;
use crate::resources::sizes::{arena_bytes, host_plan_bytes, plan_bytes};
use crate::source::{Compiled, Source};

/// A call for which there is no plan yet.
pub(super) struct Request<'a> {
    pub source: &'a Source,
    pub arguments: &'a [Argument<'a>],
    pub results: Device,
    pub signature: u128,
}

impl Loaded {
    /// Makes the plan and puts it in the cache. The caller also gets the lane whose arena has been grown for it.
    pub(super) fn plan<'h>(&self, request: &Request, host: &'h dyn Host) -> Result<(Arc<Prepared>, LaneGuard<'h>)> {
        let mut residency = lock(&self.residency);
        let residency = residency.as_mut().ok_or_else(|| self.closed())?;
        residency.replanning.room.keep_room(0);
        let compile_and_allocate = |workspace: &Workspace| {
            let compiled = self.compile_to_fit(request, residency, host, workspace)?;
            Ok((self.allocate(compiled, request, residency, host, workspace)?, workspace.peak()))
        };
        let planned =
            host.ledgers().with_workspace("planning", &self.name, || host.empty_caches(), compile_and_allocate);
        if let (Ok((_, workspace_bytes)), true) = (&planned, host.may_sleep()) {
            let bytes = request.source.heap_bytes() + request.source.parsing_bytes.max(*workspace_bytes);
            residency.replanning.bytes = bytes.saturating_sub(FREE_WORKSPACE_BYTES);
        }
        residency.replanning.reserve();
        let ((prepared, lane), _) = planned?;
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
            host.acquire_lane()?.backend()?;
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

    /// Makes room for the weights, claims it and copies the files.
    pub(super) fn wake(&self, source: &Source, residency: &mut Residency, host: &dyn Host) -> Result<()> {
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
    ) -> Result<(Prepared, LaneGuard<'h>)> {
        let (target, ledgers, lanes) = (&*self.target, host.ledgers(), host.lanes().count());
        let charge = |ledger: &Ledger, bytes| {
            let charge = ledger.charge(&self.name, Purpose::Plans, bytes);
            charge.map_err(|over| over_limit(format_args!("a plan of {}", self.name), &over))
        };
        // The plan and its recipes are still on the heap, so making the weights cannot reuse what planning took.
        let _planned = workspace.reserve_peak()?;
        let lane = host.acquire_lane()?;
        // The device stays open without the lane, because the runtime does not sleep while a model is being planned.
        let (backend, files) = (lane.backend()?, &request.source.files);
        let lane = residency.packs_from_copy().then_some(lane);
        let mut packer = Packer { target, backend: &*backend, files, ledgers, workspace, lane };
        let weights = residency.provide(&plan, &mut packer)?;
        let mut lane = packer.lane.map_or_else(|| host.acquire_lane(), Ok)?;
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
