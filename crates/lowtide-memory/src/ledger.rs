//! Records who holds how many bytes, and keeps their sum within a limit. Memory is charged here before it is allocated.
//!
//! A charge has two sizes. Its *bytes* are what is really held, and appear in reports. Its *room* is a reservation
//! under the limit that stays when the bytes are given back, so that a sleeping model can always wake. The limit
//! applies to the larger of the two, which is what the charge has *claimed*.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use lowtide_error::{Error, Shortfall, error};
use lowtide_os::{Cgroup, Room, lock};

use crate::size::Bytes;

/// Room in a cgroup that is left alone, for the buffers and page tables that no ledger counts.
const CGROUP_MARGIN: usize = 8 << 20;

/// How far a ledger may grow on one reading of its cgroup, since a reading takes several system calls.
const GROWTH_PER_READING: usize = 1 << 20;

/// What some bytes are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Purpose {
    /// A GPU's context and code, or the stacks of threads.
    Device,
    /// A model's packed weights, or before its first plan the copy of its file.
    Weights,
    /// Compiled steps.
    Plans,
    /// Intermediate tensors and the kernels' scratch.
    Arena,
    /// A camera's or video's decoder, frames and packets.
    Feed,
    /// A model's parsed file, without its weights.
    Program,
    /// The heap that parsing, planning or computing a weight takes for a moment.
    Workspace,
}

impl Purpose {
    /// The purpose as reports spell it.
    pub fn name(self) -> &'static str {
        ["device", "weights", "plans", "arena", "feed", "program", "workspace"][self as usize]
    }
}

/// The bytes that one owner holds for one purpose.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// A model's or feed's name, or `runtime`.
    pub owner: Arc<str>,
    /// What the bytes are for.
    pub purpose: Purpose,
    /// How many there are.
    pub bytes: usize,
}

/// A list of charges and their limit. Clones are handles to the same ledger.
#[derive(Clone, Debug, Default)]
pub struct Ledger(Arc<Mutex<Books>>);

#[derive(Debug, Default)]
struct Books {
    limit: Option<usize>,
    /// It caps host memory where there is no limit.
    cgroup: Option<Cgroup>,
    /// How far `claimed` may grow before the cgroup is read again.
    cgroup_credit: usize,
    total: usize,
    /// The sum of what all charges have claimed: the total, and the room that is kept for what is asleep.
    claimed: usize,
    peak: usize,
    held: BTreeMap<(Purpose, Arc<str>), usize>,
}

impl Books {
    fn entries(&self) -> Vec<Entry> {
        self.held
            .iter()
            .map(|((purpose, owner), &bytes)| Entry { owner: owner.clone(), purpose: *purpose, bytes })
            .collect()
    }

    fn check(&mut self, needed: usize) -> Result<(), OverLimit> {
        let cgroup = self.cgroup.as_ref().filter(|_| needed > self.cgroup_credit).and_then(Cgroup::room);
        let (limit, available) = match (cgroup, self.limit.unwrap_or(usize::MAX)) {
            (Some(Room { limit, available }), _) => {
                // The kernel knows nothing of the room that is kept for what is asleep.
                let available = available.saturating_sub(CGROUP_MARGIN + self.claimed.saturating_sub(self.total));
                self.cgroup_credit = available.min(GROWTH_PER_READING);
                (limit, available)
            }
            (None, limit) => (limit, limit.saturating_sub(self.claimed)),
        };
        if needed <= available {
            return Ok(());
        }
        let mut largest = self.entries();
        largest.sort_by_key(|entry| std::cmp::Reverse(entry.bytes));
        largest.truncate(3);
        Err(OverLimit { needed, available, limit, is_cgroup: cgroup.is_some(), largest })
    }
}

impl Ledger {
    /// Makes an empty ledger. `None` is no limit.
    pub fn new(limit: Option<usize>) -> Self {
        Self(Arc::new(Mutex::new(Books { limit, ..Books::default() })))
    }

    /// A ledger of the host's memory. Without a limit, it refuses what would not fit in the process's cgroup.
    pub fn for_host(limit: Option<usize>) -> Self {
        let cgroup = if limit.is_none() { Cgroup::of_this_process() } else { None };
        Self(Arc::new(Mutex::new(Books { limit, cgroup, ..Books::default() })))
    }

    /// The limit that the ledger was given.
    pub fn limit(&self) -> Option<usize> {
        self.books().limit
    }

    /// The bytes that all charges hold.
    pub fn total(&self) -> usize {
        self.books().total
    }

    /// The highest total so far.
    pub fn peak(&self) -> usize {
        self.books().peak
    }

    /// The bytes by owner and purpose.
    pub fn entries(&self) -> Vec<Entry> {
        self.books().entries()
    }

    /// Whether `needed` more bytes would fit now.
    pub fn check(&self, needed: usize) -> Result<(), OverLimit> {
        self.books().check(needed)
    }

    /// Whether the process's cgroup, if that is what caps this ledger, has room for `bytes` that are about to be touched.
    /// They may be the caller's, or have been charged earlier, when the kernel could not count them.
    pub fn check_cgroup(&self, bytes: usize) -> Result<(), OverLimit> {
        let mut books = self.books();
        if books.cgroup.is_some() { books.check(bytes) } else { Ok(()) }
    }

    /// Makes a charge of no bytes, which can then be resized.
    pub fn open(&self, owner: &Arc<str>, purpose: Purpose) -> Charge {
        Charge { ledger: self.clone(), account: (purpose, owner.clone()), bytes: 0, room: 0, is_capped: true }
    }

    /// The same, for memory that was there before the owner and so cannot be refused. It is listed, and is part of the
    /// total, but takes no room under the limit.
    pub fn open_outside_limit(&self, owner: &Arc<str>, purpose: Purpose) -> Charge {
        let mut charge = self.open(owner, purpose);
        charge.is_capped = false;
        charge
    }

    /// Charges `bytes`, or fails if they do not fit.
    pub fn charge(&self, owner: &Arc<str>, purpose: Purpose, bytes: usize) -> Result<Charge, OverLimit> {
        let mut charge = self.open(owner, purpose);
        charge.resize(bytes)?;
        Ok(charge)
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        lock(&self.0)
    }
}

/// Bytes that count in a ledger until this is dropped. Keep it beside the memory that it stands for.
#[derive(Debug)]
pub struct Charge {
    ledger: Ledger,
    account: (Purpose, Arc<str>),
    bytes: usize,
    room: usize,
    is_capped: bool,
}

impl Charge {
    /// The bytes that it holds.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// What it counts for against the limit: the larger of its bytes and its room.
    pub fn claimed(&self) -> usize {
        self.claim_for(self.bytes)
    }

    fn claim_for(&self, bytes: usize) -> usize {
        if self.is_capped { bytes.max(self.room) } else { 0 }
    }

    /// Reserves up to `room` of what it has claimed now, so that nobody else can take that, however far it shrinks.
    pub fn keep_room(&mut self, room: usize) {
        let mut books = self.ledger.books();
        books.claimed -= self.claimed();
        self.room = room.min(self.claimed());
        books.claimed += self.claimed();
    }

    /// Changes the bytes that it holds. It fails, and changes nothing, if they do not fit.
    pub fn resize(&mut self, bytes: usize) -> Result<(), OverLimit> {
        let mut books = self.ledger.books();
        let growth = self.claim_for(bytes).saturating_sub(self.claimed());
        books.check(growth)?;
        books.cgroup_credit = books.cgroup_credit.saturating_sub(growth);
        books.claimed = books.claimed - self.claimed() + self.claim_for(bytes);
        books.total = books.total - self.bytes + bytes;
        books.peak = books.peak.max(books.total);
        match books.held.get(&self.account).unwrap_or(&0) - self.bytes + bytes {
            0 => books.held.remove(&self.account),
            held => books.held.insert(self.account.clone(), held),
        };
        self.bytes = bytes;
        Ok(())
    }

    /// Reserves `room` under the limit, or as much of it as is free, without holding any more bytes.
    pub fn reserve_room(&mut self, room: usize) {
        let mut books = self.ledger.books();
        let (before, growth) = (self.claimed(), room.saturating_sub(self.claimed()));
        self.room = room.min(before + books.check(growth).map_or_else(|over| over.available, |()| growth));
        books.claimed = books.claimed - before + self.claimed();
    }

    /// Grows to `bytes`, or as far towards them as the limit allows.
    pub fn grow_towards(&mut self, bytes: usize) {
        if let Err(over) = self.resize(bytes) {
            // Another thread may have taken that room meanwhile, and then this stays as it is.
            self.resize(self.claimed() + over.available).ok();
        }
    }

    /// Moves the bytes to a new charge, and leaves none in this one.
    pub fn take(&mut self) -> Self {
        let (bytes, room) = (std::mem::take(&mut self.bytes), std::mem::take(&mut self.room));
        Self { ledger: self.ledger.clone(), account: self.account.clone(), bytes, room, is_capped: self.is_capped }
    }

    /// Empties `other`, and keeps all that it had claimed as room, so that nobody can take it in between.
    pub fn inherit_room(&mut self, other: &mut Self) {
        let claimed = other.claimed();
        other.keep_room(claimed);
        other.shrink(0);
        (self.room, other.room) = (self.claimed() + claimed, 0);
    }

    /// Shrinks to `bytes`, if it is larger.
    pub fn shrink(&mut self, bytes: usize) {
        self.resize(bytes.min(self.bytes)).expect("giving bytes back always fits");
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.keep_room(0);
        self.shrink(0);
    }
}

/// A request that does not fit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OverLimit {
    /// The further bytes that were asked for.
    pub needed: usize,
    /// The bytes that were left.
    pub available: usize,
    /// The limit that applied.
    pub limit: usize,
    /// The limit is that of the process's cgroup, and not the runtime's own.
    pub is_cgroup: bool,
    /// The entries that hold the most, largest first.
    pub largest: Vec<Entry>,
}

impl OverLimit {
    /// The error that refuses `what`, with these numbers.
    pub fn refuse(&self, what: impl fmt::Display, remedy: &str) -> Error {
        let shortfall =
            Shortfall { needed_bytes: self.needed, available_bytes: self.available, limit_bytes: self.limit };
        error!(MemoryLimit, "no room for {what}: {self}. {remedy}").with_shortfall(shortfall)
    }
}

impl fmt::Display for OverLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [needed, available, limit] = [self.needed, self.available, self.limit].map(Bytes);
        let whose = if self.is_cgroup { "container's (cgroup's) " } else { "" };
        write!(f, "{needed} is needed, but {available} of the {whose}limit of {limit} is available")?;
        write!(f, " ({} short)", Bytes(self.needed - self.available))?;
        for (index, Entry { owner, purpose, bytes }) in self.largest.iter().enumerate() {
            let lead = if index == 0 { ". The largest owners are" } else { "," };
            write!(f, "{lead} {owner} {} ({})", purpose.name(), Bytes(*bytes))?;
        }
        Ok(())
    }
}

impl std::error::Error for OverLimit {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inherited_room_is_claimed_but_not_held() {
        let (ledger, owner) = (Ledger::new(Some(1000)), Arc::from("face.pt"));
        let mut room = ledger.open(&owner, Purpose::Weights);
        for bytes in [600, 100] {
            room.inherit_room(&mut ledger.charge(&owner, Purpose::Plans, bytes).unwrap());
        }
        assert_eq!((ledger.total(), ledger.check(301).unwrap_err().available), (0, 300));
        room.resize(1000).unwrap();
        drop(room);
        ledger.check(1000).unwrap();
    }

    #[test]
    fn a_charge_outside_the_limit_is_listed_and_takes_no_room() {
        let ledger = Ledger::new(Some(1000));
        let mut context = ledger.open_outside_limit(&"context".into(), Purpose::Device);
        context.resize(5000).unwrap();
        assert_eq!((ledger.total(), ledger.check(1001).unwrap_err().available), (5000, 1000));
        drop(context);
        assert_eq!((ledger.total(), ledger.check(1001).unwrap_err().available), (0, 1000));
    }

    #[test]
    fn refuses_with_the_numbers_and_changes_nothing() {
        let (ledger, owner) = (Ledger::new(Some(1000)), Arc::from("face.pt"));
        let mut weights = ledger.charge(&owner, Purpose::Weights, 700).unwrap();
        let refusal = ledger.charge(&owner, Purpose::Arena, 301).unwrap_err();
        assert_eq!(
            refusal.to_string(),
            "301 B is needed, but 300 B of the limit of 1000 B is available (1 B short). \
             The largest owners are face.pt weights (700 B)"
        );
        assert!(weights.resize(1001).is_err());
        assert_eq!((weights.bytes(), ledger.total()), (700, 700));
        weights.resize(1000).unwrap();
        drop(weights);
        assert_eq!((ledger.total(), ledger.peak(), ledger.entries()), (0, 1000, Vec::new()));
    }
}
