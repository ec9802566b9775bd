//! A ledger charge that a feed's thread may change at any moment, even while another thread forks.
//!
//! Every change is made inside [`fork::enter`], so a child process never inherits the ledger in a locked state.

use std::fmt::Display;

use lowtide_error::Result;
use lowtide_memory::{Charge, Purpose};
use lowtide_os::fork;

use crate::host::Host;

/// The charge is in an `Option` only so that `drop` can release it while it holds off forks.
pub(crate) struct ForkSafeCharge(Option<Charge>);

impl ForkSafeCharge {
    pub fn new(host: &Host) -> Self {
        Self(Some(host.ledger.open(&host.name, Purpose::Feed)))
    }

    pub fn bytes(&self) -> usize {
        self.0.as_ref().map_or(0, Charge::bytes)
    }

    /// Sets the charge to `bytes`. If they do not fit, nothing changes, and the error says that `what` needed them.
    pub fn resize(&mut self, bytes: usize, what: impl Display) -> Result<()> {
        let _inside = fork::enter();
        self.0.iter_mut().try_for_each(|charge| charge.resize(bytes)).map_err(|over| {
            over.refuse(what, "Raise the memory limit, ask for smaller or fewer frames, or close a feed")
        })
    }
}

impl Drop for ForkSafeCharge {
    fn drop(&mut self) {
        let _inside = fork::enter();
        self.0 = None;
    }
}
