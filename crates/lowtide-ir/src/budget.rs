//! One bound on the time and the memory that a model file can make lowtide spend on it.
//!
//! Parsing, interpreting and building all draw on the same budget, before they do the work. Separate limits would add
//! up, and a file could come close to each in turn. Costs are counted and never measured, so a file that loads on one
//! machine loads on all.

use std::cell::Cell;
use std::rc::Rc;

use crate::{Result, ensure};

/// In units of about 8 ns.
const MAX_WORK: usize = 1 << 27;
const MAX_BYTES: usize = 208 << 20;

/// What has been drawn from a [`Budget`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spent {
    pub work: usize,
    pub bytes: usize,
}

/// Clones draw on the same budget. Once it is overdrawn, every further request fails.
#[derive(Clone, Debug, Default)]
pub struct Budget(Rc<Cell<Spent>>);

/// Memory that goes back to its budget when this is dropped.
#[derive(Debug)]
#[must_use]
pub struct Lease(Budget, usize);

impl Budget {
    pub fn spent(&self) -> Spent {
        self.0.get()
    }

    /// Counts what has already happened. If that was too much, the next request fails.
    #[inline]
    pub fn record(&self, work: usize, bytes: usize) {
        let before = self.0.get();
        self.0.set(Spent { work: before.work.saturating_add(work), bytes: before.bytes.saturating_add(bytes) });
    }

    /// Asks for time, and for memory that stays in use.
    #[inline]
    pub fn charge(&self, work: usize, bytes: usize) -> Result<()> {
        self.record(work, bytes);
        let Spent { work, bytes } = self.0.get();
        if work <= MAX_WORK && bytes <= MAX_BYTES { Ok(()) } else { refuse(work) }
    }

    #[inline]
    pub fn spend(&self, work: usize) -> Result<()> {
        self.charge(work, 0)
    }

    pub fn hold(&self, bytes: usize) -> Result<()> {
        self.charge(0, bytes)
    }

    pub fn release(&self, bytes: usize) {
        self.0.update(|spent| Spent { bytes: spent.bytes.saturating_sub(bytes), ..spent });
    }

    pub fn lease(&self, bytes: usize) -> Result<Lease> {
        self.hold(bytes).map(|()| Lease(self.clone(), bytes))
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

#[cold]
fn refuse(work: usize) -> Result<()> {
    const REMEDY: &str = "It may never end, or be damaged. If it is sound, shorten its loops or split it";
    ensure!(work <= MAX_WORK, Unsupported, "the model takes more than the limit of {MAX_WORK} steps to read. {REMEDY}");
    let limit = MAX_BYTES >> 20;
    crate::bail!(
        Unsupported,
        "the model's graph and tables, without its weights, pass the limit of {limit} MiB. {REMEDY}"
    )
}
