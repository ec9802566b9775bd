//! What a model needs from the runtime that it is in.
//!
//! The runtime owns its models, and a model that is short of room must reach the others' caches. This trait lets it do
//! so without knowing the runtime's type.

use lowtide_error::Result;

use crate::device::Device;
use crate::resources::lanes::{LaneGuard, Lanes};
use crate::resources::ledgers::Ledgers;

pub(crate) trait Host {
    fn device(&self) -> Device;
    fn ledgers(&self) -> &Ledgers;
    fn lanes(&self) -> &Lanes;

    /// Whether the runtime has an idle timeout.
    fn may_sleep(&self) -> bool;

    /// Waits for a lane, and makes sure that the idle timer is running.
    fn acquire_lane(&self) -> Result<LaneGuard<'_>>;

    /// Evicts all but the latest plan of every model, and tells whether there were any.
    fn evict_older_plans(&self) -> bool;

    /// Evicts parsed programs that are not in use, until `bytes` are free. It evicts none if they hold less than that.
    fn evict_programs(&self, bytes: usize) -> bool;

    /// Evicts all older plans and all unused programs, and tells whether there were any.
    fn empty_caches(&self) -> bool;
}
