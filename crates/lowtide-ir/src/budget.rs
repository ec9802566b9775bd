//! One bound on the time and the memory that a model file can make lowtide spend on it.
//!
//! Parsing, interpreting and building all draw on the same budget, before they do the work. Separate limits would add
//! up, and a file could come close to each in turn. Costs are counted and never measured, so a file that loads on one
//! machine loads on all.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use lowtide_error::{Result, ensure};
use lowtide_memory::{Reservation, Workspace};
use lowtide_os::interrupt;

/// In units of about 8 ns.
const MAX_WORK: usize = 1 << 27;
const MAX_BYTES: usize = 208 << 20;

/// The distance between checkpoints: a fraction of a millisecond, and a few dozen nodes.
const STRIDE: Spent = Spent { work: 1 << 14, bytes: 32 << 10 };

/// What has been drawn from a [`Budget`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spent {
    pub work: usize,
    pub bytes: usize,
}

/// Clones draw on the same budget. Once it is overdrawn, every further request fails.
///
/// Its memory is also reserved in a [`Workspace`], which is how a runtime's limit covers parsing and tracing.
#[derive(Clone, Debug, Default)]
pub struct Budget(Rc<State>);

#[derive(Debug, Default)]
struct State {
    spent: Cell<Spent>,
    /// Requests that stay within this need no look at the limits, the workspace or an interrupt.
    checkpoint: Cell<Spent>,
    /// The bytes of `spent` that are charged elsewhere.
    inherited: Cell<usize>,
    reservation: RefCell<Reservation>,
}

/// Memory that goes back to its budget when this is dropped.
#[derive(Debug)]
#[must_use]
pub struct Lease(Budget, usize);

impl Budget {
    pub fn within(workspace: &Workspace) -> Self {
        Self(Rc::new(State { reservation: workspace.reserve_nothing().into(), ..State::default() }))
    }

    pub fn spent(&self) -> Spent {
        self.0.spent.get()
    }

    /// Counts what an earlier budget spent against this one's limits. Its memory has been charged already.
    pub fn inherit(&self, earlier: Spent) -> Result<()> {
        self.0.inherited.update(|bytes| bytes + earlier.bytes);
        self.charge(earlier.work, earlier.bytes)
    }

    /// Counts what has already happened. If that was too much, the next request fails.
    #[inline]
    pub fn record(&self, work: usize, bytes: usize) {
        let before = self.spent();
        self.0.spent.set(Spent { work: before.work.saturating_add(work), bytes: before.bytes.saturating_add(bytes) });
    }

    /// Asks for time, and for memory that stays in use.
    #[inline]
    pub fn charge(&self, work: usize, bytes: usize) -> Result<()> {
        self.record(work, bytes);
        let (spent, checkpoint) = (self.spent(), self.0.checkpoint.get());
        if spent.work <= checkpoint.work && spent.bytes <= checkpoint.bytes { Ok(()) } else { self.pass_checkpoint() }
    }

    #[inline]
    pub fn spend(&self, work: usize) -> Result<()> {
        self.charge(work, 0)
    }

    pub fn hold(&self, bytes: usize) -> Result<()> {
        self.charge(0, bytes)
    }

    pub fn release(&self, bytes: usize) {
        self.0.spent.update(|spent| Spent { bytes: spent.bytes.saturating_sub(bytes), ..spent });
    }

    pub fn lease(&self, bytes: usize) -> Result<Lease> {
        self.hold(bytes).map(|()| Lease(self.clone(), bytes))
    }

    /// Hands the memory that is still held to whatever outlives the budget.
    pub(crate) fn take_reservation(&self) -> Reservation {
        let mut reservation = self.0.reservation.take();
        reservation.shrink(self.spent().bytes.saturating_sub(self.0.inherited.get()));
        reservation
    }

    #[cold]
    fn pass_checkpoint(&self) -> Result<()> {
        const REMEDY: &str = "It may never end, or be damaged. If it is sound, shorten its loops or split it";
        let Spent { work, bytes } = self.spent();
        ensure!(
            work <= MAX_WORK,
            Unsupported,
            "the model takes more than the limit of {MAX_WORK} steps to read. {REMEDY}"
        );
        ensure!(
            bytes <= MAX_BYTES,
            Unsupported,
            "the model's graph and tables, without its weights, pass the limit of {} MiB. {REMEDY}",
            MAX_BYTES >> 20
        );
        interrupt::check()?;
        let next = Spent { work: MAX_WORK.min(work + STRIDE.work), bytes: MAX_BYTES.min(bytes + STRIDE.bytes) };
        let mut reservation = self.0.reservation.borrow_mut();
        let growth = next.bytes.saturating_sub(self.0.inherited.get() + reservation.bytes());
        reservation.grow(growth)?;
        self.0.checkpoint.set(next);
        Ok(())
    }
}

impl Lease {
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        self.1 = self.1.saturating_add(bytes);
        self.0.hold(bytes)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.release(self.1);
    }
}
