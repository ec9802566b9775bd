//! Limits the time and the memory that a model file can make lowtide spend on it.
//!
//! Parsing, interpreting and graph building all charge the same budget before they do their work. Separate limits would
//! add up, because a hostile file could come close to each of them in turn. Costs are counted rather than timed, so a
//! file that loads on one machine loads on every machine.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use lowtide_error::{Result, ensure};
use lowtide_memory::{Reservation, Workspace};
use lowtide_os::interrupt;

/// The limit on work. One unit of work stands for about 8 ns.
const MAX_WORK: usize = 1 << 27;
/// The limit on the memory of the parsed program, the graph and its tables. Weights are not included.
const MAX_BYTES: usize = 208 << 20;

/// How much may be spent between two checkpoints. This is a fraction of a millisecond of work, or the memory of a few
/// dozen nodes.
const STRIDE: Spent = Spent { work: 1 << 14, bytes: 32 << 10 };

/// The work and the memory that have been charged to a [`Budget`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spent {
    pub work: usize,
    pub bytes: usize,
}

/// A running total of work and memory, which fails every request once a limit has been passed.
///
/// Clones share one total. The memory is also reserved in a [`Workspace`], which is how a runtime's memory limit covers
/// parsing and tracing.
#[derive(Clone, Debug, Default)]
pub struct Budget(Rc<State>);

#[derive(Debug, Default)]
struct State {
    spent: Cell<Spent>,
    /// While the total stays within this checkpoint, a request succeeds without checking the limits, growing the
    /// reservation or polling for an interrupt.
    checkpoint: Cell<Spent>,
    /// The part of `spent.bytes` that an earlier budget has already reserved, and that must not be reserved again.
    inherited: Cell<usize>,
    reservation: RefCell<Reservation>,
}

/// Temporary memory that is charged to a [`Budget`], and returned to it when the lease is dropped.
#[derive(Debug)]
#[must_use]
pub struct Lease(Budget, usize);

impl Budget {
    /// Creates a budget that reserves its memory in `workspace`.
    pub fn within(workspace: &Workspace) -> Self {
        Self(Rc::new(State { reservation: workspace.reserve_nothing().into(), ..State::default() }))
    }

    /// Returns the totals so far.
    pub fn spent(&self) -> Spent {
        self.0.spent.get()
    }

    /// Counts what an earlier budget spent against this one's limits, without reserving its memory a second time.
    pub fn inherit(&self, earlier: Spent) -> Result<()> {
        self.0.inherited.update(|bytes| bytes + earlier.bytes);
        self.charge(earlier.work, earlier.bytes)
    }

    /// Adds work and memory that have already been spent. If they pass a limit, the next request fails.
    #[inline]
    pub fn record(&self, work: usize, bytes: usize) {
        let before = self.spent();
        self.0.spent.set(Spent { work: before.work.saturating_add(work), bytes: before.bytes.saturating_add(bytes) });
    }

    /// Charges work, and memory that will stay in use. It fails if a limit is passed or the thread has been
    /// interrupted.
    #[inline]
    pub fn charge(&self, work: usize, bytes: usize) -> Result<()> {
        self.record(work, bytes);
        let (spent, checkpoint) = (self.spent(), self.0.checkpoint.get());
        if spent.work <= checkpoint.work && spent.bytes <= checkpoint.bytes { Ok(()) } else { self.pass_checkpoint() }
    }

    /// Charges work only.
    #[inline]
    pub fn spend(&self, work: usize) -> Result<()> {
        self.charge(work, 0)
    }

    /// Charges memory only. It stays charged until [`Budget::release`] returns it.
    pub fn hold(&self, bytes: usize) -> Result<()> {
        self.charge(0, bytes)
    }

    /// Returns memory that was charged earlier.
    pub fn release(&self, bytes: usize) {
        self.0.spent.update(|spent| Spent { bytes: spent.bytes.saturating_sub(bytes), ..spent });
    }

    /// Charges memory until the returned lease is dropped.
    pub fn lease(&self, bytes: usize) -> Result<Lease> {
        self.hold(bytes).map(|()| Lease(self.clone(), bytes))
    }

    /// Transfers the reservation for the memory that is still charged to an object that outlives the budget, such as
    /// the graph.
    pub(crate) fn take_reservation(&self) -> Reservation {
        let mut reservation = self.0.reservation.take();
        reservation.shrink(self.spent().bytes.saturating_sub(self.0.inherited.get()));
        reservation
    }

    /// Checks the limits and the interrupt, reserves the memory up to the next checkpoint, and sets that checkpoint.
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
    /// Charges more memory, which is returned with the rest of the lease.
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
