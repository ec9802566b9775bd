//! The part of a runtime that its feeds depend on.

use std::sync::Arc;

use lowtide_memory::Ledger;

use crate::decoder::Hardware;

/// What a runtime gives to a feed: a device, and the account that its memory is charged to.
#[derive(Clone)]
pub struct Host {
    /// The device that decodes, and that holds the frames.
    pub hardware: Arc<dyn Hardware>,
    /// The runtime's ledger.
    pub ledger: Ledger,
    /// The feed's name in the ledger and in error messages.
    pub name: Arc<str>,
}
