//! Keeps track of the back ends (tenants) that share a primary context: whose ledger lists the context, and who has
//! lowered its stack limit.
//!
//! A runtime that creates the context pays for it under its limit. A runtime that finds it already there does not,
//! since it makes the process no larger. When no runtime that pays is left, the oldest of the others inherits the
//! context, which its ledger then lists outside its limit.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use lowtide_error::Result;
use lowtide_memory::Charge;
use lowtide_nvidia::{Context, Device};
use lowtide_os::{fork, lock};

use crate::card::Card;
use crate::target::ContextCost;

/// All tenants in the process, the oldest first. The lock is held while a context is created, so that only one tenant
/// can find it missing.
static TENANTS: Mutex<Vec<Tenant>> = Mutex::new(Vec::new());

struct Tenant {
    id: usize,
    device: Device,
    card: Card,
    /// The part of the context that this tenant's limit pays for.
    cost: ContextCost,
    /// Whether lowtide created the context. If other code did, no ledger lists it.
    is_ours: bool,
    /// If this tenant wants the stack limit at zero, the limit to restore afterwards.
    lowered_from: Option<usize>,
    /// Its charge for the part of the context that nobody pays for.
    inherited: Charge,
}

/// What a back end asks of its context.
pub struct Terms {
    pub lowers_stack_limit: bool,
    /// Whether it pays for the context. With `None`, it does if the context has to be created.
    pub pays: Option<bool>,
    /// An empty charge outside the limit, which grows if the back end inherits the context.
    pub inherited: Charge,
}

/// A back end's entry in the list of tenants, which is removed on drop.
pub struct Tenancy {
    id: usize,
    device: Device,
}

impl Tenancy {
    /// Joins the device's primary context, creating it if necessary. `charge_cost` is called before that, and may
    /// refuse. The context must be dropped before the tenancy.
    pub fn begin(
        device: Device,
        card: Card,
        Terms { lowers_stack_limit, pays, inherited }: Terms,
        charge_cost: impl FnOnce(ContextCost) -> Result<()>,
    ) -> Result<(Self, Arc<Context>, ContextCost)> {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
        let _inside = fork::enter();
        let mut tenants = lock(&TENANTS);
        let is_new = !device.has_primary_context()?;
        let cost = if pays.unwrap_or(is_new) { ContextCost::of(lowers_stack_limit) } else { ContextCost::Shared };
        charge_cost(cost)?;
        let context = Context::primary(device)?;
        let lowered_from = match (lowers_stack_limit, is_new && context.is_ours) {
            (false, _) => None,
            (true, false) => lowered_from(&tenants, device),
            (true, true) => Some(context.stack_limit().and_then(|limit| context.set_stack_limit(0).map(|()| limit))?),
        };
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        tenants.push(Tenant { id, device, card, cost, is_ours: context.is_ours, lowered_from, inherited });
        charge_unpaid_cost(&mut tenants, device);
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
            // This fails only if the card is full or the context is broken, and a drop has no way to report that.
            restore_stack_limit(self.device, limit).ok();
        }
        charge_unpaid_cost(&mut tenants, self.device);
    }
}

/// The stack limit to restore, if any tenant of this device wants it lowered.
fn lowered_from(tenants: &[Tenant], device: Device) -> Option<usize> {
    tenants.iter().filter(|tenant| tenant.device.id == device.id).find_map(|tenant| tenant.lowered_from)
}

/// Raises the stack limit back to `limit`. It does nothing if the context is gone, or if other code has already set a
/// higher limit.
fn restore_stack_limit(device: Device, limit: usize) -> Result<()> {
    if !device.has_primary_context()? {
        return Ok(());
    }
    let context = Context::primary(device)?;
    if context.stack_limit()? < limit { context.set_stack_limit(limit) } else { Ok(()) }
}

/// Charges the device's oldest tenant for the part of the context that no tenant pays for.
fn charge_unpaid_cost(tenants: &mut [Tenant], device: Device) {
    let whole = ContextCost::of(lowered_from(tenants, device).is_some());
    let here = || tenants.iter().filter(|tenant| tenant.device.id == device.id);
    let paid = here().map(|tenant| tenant.cost.bytes(&tenant.card)).max().unwrap_or(0);
    if let Some(oldest) = tenants.iter_mut().find(|tenant| tenant.device.id == device.id) {
        let unpaid = if oldest.is_ours { whole.bytes(&oldest.card).saturating_sub(paid) } else { 0 };
        oldest.inherited.resize(unpaid).expect("a charge outside the limit always fits");
    }
}
