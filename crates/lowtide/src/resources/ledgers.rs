//! The ledgers of a runtime: what it holds on its device, and what it holds on the host.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use lowtide_error::{ErrorKind, Result};
use lowtide_memory::{FREE_WORKSPACE_BYTES, Ledger, Workspace};

use super::gate::Gate;
use crate::device::Device;

/// The owner, in a ledger, of what belongs to no model.
pub(crate) const RUNTIME: &str = "runtime";

pub(crate) struct Ledgers {
    /// The runtime's limit applies to this one.
    pub device: Ledger,
    /// For the CPU it is the same ledger. For a GPU only the process's cgroup caps it.
    pub host: Ledger,
    /// The part of the fixed 16 MiB that workspaces use before they count against the limit.
    allowance: Ledger,
    /// Shared by all who have a workspace.
    working: Gate,
    /// How many workspaces have begun and ended, by which one can tell whether it was alone.
    begun: AtomicU64,
    ended: AtomicU64,
}

impl Ledgers {
    pub fn new(device: Device, limit: Option<usize>) -> Self {
        let host = Ledger::for_host(limit.filter(|_| device == Device::Cpu));
        let device = if device == Device::Cpu { host.clone() } else { Ledger::new(limit) };
        let (allowance, [begun, ended]) = (Ledger::new(Some(FREE_WORKSPACE_BYTES)), Default::default());
        Self { device, host, allowance, working: Gate::default(), begun, ended }
    }

    /// Runs `work`, which is `verb`ing the model `owner`, in a new workspace.
    ///
    /// What refuses the work may be only in its way for the moment. So it is tried once more, alone, if other threads had
    /// workspaces meanwhile, or if the workspace itself was refused and `empty_caches` says that it made room.
    pub fn with_workspace<T>(
        &self,
        verb: &str,
        owner: &Arc<str>,
        empty_caches: impl FnOnce() -> bool,
        mut work: impl FnMut(&Workspace) -> Result<T>,
    ) -> Result<T> {
        let mut attempt = || {
            self.begun.fetch_add(1, SeqCst);
            let workspace = Workspace::new(verb, owner, &self.allowance, &self.host);
            let outcome = work(&workspace);
            // The check may ask the caller whether to stop, which can block, and a successful outcome may hold a lane.
            let was_workspace = outcome.is_err() && workspace.check().is_err();
            drop(workspace);
            self.ended.fetch_add(1, SeqCst);
            (outcome, was_workspace)
        };
        let ended_before = self.ended.load(SeqCst);
        let (refusal, was_workspace) = match self.working.share().map(|_pass| attempt())? {
            (Err(error), was_workspace) if error.kind() == ErrorKind::MemoryLimit => (error, was_workspace),
            (outcome, _) => return outcome,
        };
        let was_alone = self.begun.load(SeqCst) == ended_before + 1;
        let has_more_room = was_workspace && empty_caches();
        if was_alone && !has_more_room {
            return Err(refusal);
        }
        let _alone = self.working.exclude()?;
        attempt().0
    }
}

/// The error that refuses `what`, with the usual remedies.
pub(crate) fn over_limit(what: impl std::fmt::Display, over: &lowtide_memory::OverLimit) -> lowtide_error::Error {
    over.refuse(what, "Raise the memory limit, use a smaller input, or close a model")
}
