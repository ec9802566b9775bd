//! The heap that one piece of work takes for a moment: parsing a file, planning a shape or computing a weight.
//!
//! The work reserves bytes here before it allocates them. `malloc` keeps what is freed, so a workspace stays charged for
//! the most that was ever reserved in it, and gives those pages back when it ends.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use lowtide_error::{Error, Result};
use lowtide_os::{interrupt, lock, thread_id, trim_thread_heap};

use crate::ledger::{Charge, Ledger, OverLimit, Purpose};
use crate::size::Bytes;

/// What the workspaces of one runtime may take together outside its limit, as part of the fixed 16 MiB. It is enough to
/// plan most models, so a runtime that is filled exactly to its limit can still plan a smaller shape.
pub const FREE_WORKSPACE_BYTES: usize = 4 << 20;

/// The ledger is asked for this much at a time.
const GRANULE: usize = 64 << 10;

/// Clones are handles to the same workspace. The default one counts nothing and refuses nothing.
#[derive(Clone, Debug, Default)]
pub struct Workspace(Option<Arc<Mutex<State>>>);

#[derive(Debug)]
struct State {
    /// Such as `planning face.pt`.
    task: String,
    reserved: usize,
    /// The part that the runtime's free allowance covers.
    free: Charge,
    /// The rest, which counts against the limit.
    charged: Charge,
    refusal: Option<Error>,
}

/// Bytes of a workspace, which others may use once this is dropped.
#[derive(Debug, Default)]
#[must_use]
pub struct Reservation {
    workspace: Workspace,
    bytes: usize,
}

impl Workspace {
    /// It draws on `allowance` while that has room, and then on `ledger`.
    pub fn new(verb: &str, owner: &Arc<str>, allowance: &Ledger, ledger: &Ledger) -> Self {
        let [free, charged] = [allowance, ledger].map(|ledger| ledger.open(owner, Purpose::Workspace));
        let state = State { task: format!("{verb} {owner}"), reserved: 0, free, charged, refusal: None };
        Self(Some(Arc::new(Mutex::new(state))))
    }

    pub fn reserve(&self, bytes: usize) -> Result<Reservation> {
        let mut reservation = self.reserve_nothing();
        reservation.grow(bytes).map(|()| reservation)
    }

    pub fn reserve_nothing(&self) -> Reservation {
        Reservation { workspace: self.clone(), bytes: 0 }
    }

    /// The most that has been reserved at once.
    pub fn peak(&self) -> usize {
        self.0.as_ref().map_or(0, |state| lock(state).peak())
    }

    /// Reserves again all that has been released so far. Use it when some of that memory may still be allocated.
    pub fn reserve_peak(&self) -> Result<Reservation> {
        let freed = self.0.as_ref().map(|state| lock(state)).map_or(0, |state| state.peak() - state.reserved);
        self.reserve(freed)
    }

    /// Records that the work was refused memory that it needs outside the workspace, and gives the error.
    pub fn refuse(&self, over: &OverLimit) -> Error {
        let peak = self.peak();
        self.0
            .as_ref()
            .map_or_else(|| over.refuse("the work", "Raise the memory limit"), |state| lock(state).refuse(over, peak))
    }

    /// Fails if a reservation was ever refused, or if the work was interrupted. Call it when the work ends, because the
    /// work may have swallowed that error and skipped an optional step, which would change the result.
    pub fn check(&self) -> Result<()> {
        self.0.as_ref().and_then(|state| lock(state).refusal.clone()).map_or_else(interrupt::check, Err)
    }
}

impl State {
    fn peak(&self) -> usize {
        self.free.bytes() + self.charged.bytes()
    }

    fn grow(&mut self, bytes: usize) -> Result<()> {
        let (reserved, taken) = (self.reserved.saturating_add(bytes), self.peak());
        if reserved > taken {
            let wanted = reserved.checked_next_multiple_of(GRANULE).unwrap_or(usize::MAX);
            self.free.grow_towards(wanted - self.charged.bytes());
            if let Err(over) = self.charged.resize(wanted - self.free.bytes()) {
                return Err(self.refuse(&over, taken));
            }
        }
        self.reserved = reserved;
        Ok(())
    }

    fn refuse(&mut self, over: &OverLimit, taken: usize) -> Error {
        let what = format!("{}, which has taken {} so far", self.task, Bytes(taken));
        let remedy = "Raise the memory limit to the total that `plan` gives, or use a smaller input";
        self.refusal.get_or_insert(over.refuse(what, remedy)).clone()
    }
}

/// Whether this thread may leave a small workspace's pages with `malloc`, which makes its next one faster. Only the first
/// thread that asks may, since every thread's heap is its own and the allowance covers one.
fn may_keep_heap() -> bool {
    static KEEPER: AtomicUsize = AtomicUsize::new(0);
    let this_thread = thread_id();
    KEEPER.compare_exchange(0, this_thread, Relaxed, Relaxed).map_or_else(|keeper| keeper == this_thread, |_| true)
}

impl Drop for State {
    fn drop(&mut self) {
        if self.peak() > GRANULE && (self.peak() > FREE_WORKSPACE_BYTES || !may_keep_heap()) {
            trim_thread_heap(self.peak());
        }
    }
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn workspace(&self) -> &Workspace {
        &self.workspace
    }

    /// Changes nothing if the further bytes do not fit.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        self.workspace.0.iter().try_for_each(|state| lock(state).grow(bytes))?;
        self.bytes = self.bytes.saturating_add(bytes);
        Ok(())
    }

    /// Shrinks to `bytes`, if it is larger.
    pub fn shrink(&mut self, bytes: usize) {
        let freed = self.bytes.saturating_sub(bytes);
        self.workspace.0.iter().for_each(|state| lock(state).reserved -= freed);
        self.bytes -= freed;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_beyond_the_allowance_is_charged_until_the_end() {
        let (allowance, ledger) = (Ledger::new(Some(2 * GRANULE)), Ledger::new(Some(3 * GRANULE)));
        let workspace = Workspace::new("planning", &"face.pt".into(), &allowance, &ledger);
        drop(workspace.reserve(4 * GRANULE).unwrap());
        let held = workspace.reserve(3 * GRANULE).unwrap();
        assert_eq!((ledger.total(), workspace.peak()), (2 * GRANULE, 4 * GRANULE));
        assert!(workspace.reserve(3 * GRANULE).is_err());
        let refusal = workspace.check().unwrap_err();
        assert!(refusal.message().starts_with("no room for planning face.pt, which has taken 256.0 KiB so far"));
        drop((held, workspace));
        assert_eq!(ledger.total() + allowance.total(), 0);
    }
}
