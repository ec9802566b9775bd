//! The back ends that share a primary context: whose ledger lists it, and who has lowered its stack limit.
//!
//! A runtime that creates the context pays for it under its limit. One that finds it there does not, since it makes the
//! process no larger. When nobody who pays is left, the oldest of the others inherits the context: its ledger lists it,
//! outside its limit.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use lowtide_error::Result;
use lowtide_memory::Charge;
use lowtide_nvidia::{Context, Device};
use lowtide_os::{fork, lock};

use crate::card::Card;
use crate::target::ContextCost;

/// The oldest first. The lock is held while a context is made, so that only one tenant finds it missing.
static TENANTS: Mutex<Vec<Tenant>> = Mutex::new(Vec::new());

struct Tenant {
    id: usize,
    device: Device,
    card: Card,
    /// Its limit has this much room for the context.
    cost: ContextCost,
    /// The context is one that lowtide created.
    is_ours: bool,
    /// It wants the stack limit low, and this is the limit to go back to.
    lowered_from: Option<usize>,
    inherited: Charge,
}

/// What a back end asks of its context.
pub struct Terms {
    pub lowers_stack_limit: bool,
    /// `None` to pay if the context has to be created.
    pub pays: Option<bool>,
    /// Stands for what it inherits.
    pub inherited: Charge,
}

/// One back end's place among the tenants.
pub struct Tenancy {
    id: usize,
    device: Device,
}

impl Tenancy {
    /// `admit` sees the cost, and may refuse it, before the context is created. The context must be dropped before the
    /// tenancy.
    pub fn begin(
        device: Device,
        card: Card,
        Terms { lowers_stack_limit, pays, inherited }: Terms,
        admit: impl FnOnce(ContextCost) -> Result<()>,
    ) -> Result<(Self, Arc<Context>, ContextCost)> {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
        let _inside = fork::enter();
        let mut tenants = lock(&TENANTS);
        let is_new = !device.has_primary_context()?;
        let cost = if pays.unwrap_or(is_new) { ContextCost::of(lowers_stack_limit) } else { ContextCost::Shared };
        admit(cost)?;
        let context = Context::primary(device)?;
        let lowered_from = match (lowers_stack_limit, is_new && context.is_ours) {
            (false, _) => None,
            (true, false) => lowered_from(&tenants, device),
            (true, true) => Some(context.stack_limit().and_then(|limit| context.set_stack_limit(0).map(|()| limit))?),
        };
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        tenants.push(Tenant { id, device, card, cost, is_ours: context.is_ours, lowered_from, inherited });
        bequeath(&mut tenants, device);
        Ok((Self { id, device }, context, cost))
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        let _inside = fork::enter();
        let mut tenants = lock(&TENANTS);
        let earlier_limit = lowered_from(&tenants, self.device);
        tenants.retain(|tenant| tenant.id != self.id);
        if let (Some(limit), None) = (earlier_limit, lowered_from(&tenants, self.device)) {
            // Only a full card or a ruined context refuses, and closing has nobody to tell.
            restore_stack_limit(self.device, limit).ok();
        }
        bequeath(&mut tenants, self.device);
    }
}

fn lowered_from(tenants: &[Tenant], device: Device) -> Option<usize> {
    tenants.iter().filter(|tenant| tenant.device.id == device.id).find_map(|tenant| tenant.lowered_from)
}

/// A context that went with its last tenant is not brought back, and a limit that other code has raised stays.
fn restore_stack_limit(device: Device, limit: usize) -> Result<()> {
    if !device.has_primary_context()? {
        return Ok(());
    }
    let context = Context::primary(device)?;
    if context.stack_limit()? < limit { context.set_stack_limit(limit) } else { Ok(()) }
}

/// Gives the oldest tenant the part of the context that nobody pays for.
fn bequeath(tenants: &mut [Tenant], device: Device) {
    let whole = ContextCost::of(lowered_from(tenants, device).is_some());
    let here = || tenants.iter().filter(|tenant| tenant.device.id == device.id);
    let paid = here().map(|tenant| tenant.cost.bytes(&tenant.card)).max().unwrap_or(0);
    if let Some(heir) = tenants.iter_mut().find(|tenant| tenant.device.id == device.id) {
        let unpaid = if heir.is_ours { whole.bytes(&heir.card).saturating_sub(paid) } else { 0 };
        heir.inherited.resize(unpaid).expect("a charge outside the limit always fits");
    }
}
