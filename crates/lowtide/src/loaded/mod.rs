//! An open model: its source, its weights and its plans, and the way from a call's arguments to a plan that can run.
//!
//! A warm call locks only the plan cache, and only to look in it. Planning takes neither that lock nor a lane, so other
//! calls go on meanwhile. The locks are taken in this order: `users`, `planning`, the runtime's workspaces, a lane.

mod call;
mod host;
mod plan_cache;
mod planning;
mod residency;
mod weights;

use std::sync::{Arc, Mutex};

use lowtide_compile::Target;
use lowtide_error::{Error, Result, error};
use lowtide_import::Description;
use lowtide_ir::{TensorType, Tree};
use lowtide_memory::Ledger;
use lowtide_os::{interrupt, lock};

pub(crate) use self::host::Host;
use self::plan_cache::PlanCache;
pub(crate) use self::plan_cache::Prepared;
use self::planning::Request;
use self::residency::Residency;
use crate::argument::{Argument, signature};
use crate::device::Device;
use crate::resources::gate::{Gate, Pass};
use crate::resources::lanes::LaneGuard;
use crate::source::Source;

pub(crate) struct Loaded {
    pub name: Arc<str>,
    pub description: Arc<Description>,
    pub target: Arc<dyn Target>,
    /// Calls share this gate. Closing and sleeping take it alone.
    users: Gate,
    /// This gate is taken alone while a plan is made, so that threads which bring the same new shape plan it only once.
    planning: Gate,
    plans: Mutex<PlanCache>,
    /// This is `None` once the model is closed.
    source: Mutex<Option<Arc<Source>>>,
    /// This too is `None` once the model is closed. Only a thread that has one of the gates alone locks it.
    residency: Mutex<Option<Residency>>,
}

impl Loaded {
    /// Claims room for the weights under the limit, and copies the model's files.
    pub fn new(source: Source, target: Arc<dyn Target>, host: &dyn Host) -> Result<Self> {
        let (name, description, source) = (source.name.clone(), source.description.clone(), Arc::new(source));
        let mut residency = Residency::new(&name, host.device(), host.ledgers());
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
    ) -> Result<(Arc<Prepared>, LaneGuard<'h>)> {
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
        Ok((prepared, host.acquire_lane()?))
    }

    /// The types of the results for these arguments, if their plan is in the cache.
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

    /// Drops every plan. One that a call is running goes when that call ends.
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
            residency.replanning.reserve();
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

    /// The error for using this model after it has been closed.
    pub fn closed(&self) -> Error {
        error!(Closed, "{} is closed. Load it again", self.name)
    }
}
