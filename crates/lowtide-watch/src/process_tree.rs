//! Follows a process and its descendants as they start and end, and adds up the memory that they hold.
//!
//! A [`Census`] is exact, but its cost grows with the memory. Between two censuses, the totals follow the kernel's
//! cheap counters. Those do not tell the kinds apart, so a change is attributed to the kind that changed most between
//! the last two censuses.

use std::collections::{BTreeMap, HashSet};

use lowtide_os::procfs::{Process, newest_id, process_ids};

use crate::census::Census;
use crate::kind::{ByKind, Kind};
use crate::series::Series;

const ANONYMOUS_KINDS: [Kind; 4] = [Kind::Anonymous, Kind::MainHeap, Kind::ThreadArenas, Kind::Stacks];
const FILE_KINDS: [Kind; 3] = [Kind::Libraries, Kind::Shared, Kind::MappedFiles];

/// The number of ended processes that are remembered for the report. The largest ones are kept.
const MAX_ENDED: usize = 8;
const POINTS_FOR_A_PROCESS: usize = 128;

/// The seconds between searches for new members. A search is costly, since it lists every process on the machine.
const SEARCH_INTERVAL: f64 = 0.15;

/// One process of the tree, with its history.
pub(crate) struct Member {
    pub process: Process,
    /// Its anonymous memory over time. That is where leaks show.
    pub anonymous: Series,
    pub peak_bytes: usize,
    is_readable: bool,
    /// Three figures from the last census: its anonymous bytes, its file bytes, and the bytes that its exit would free.
    counted: [usize; 3],
}

/// The watched process and all of its descendants.
pub(crate) struct ProcessTree {
    root: u32,
    /// The watcher's own id, if orphaned descendants become its children.
    adopter: Option<u32>,
    pub members: BTreeMap<u32, Member>,
    pub ended: Vec<Member>,
    pub seen: usize,
    pub was_unreadable: bool,
    /// The processes that are known to be outside the tree, so that each is read only once.
    unrelated: HashSet<u32>,
    newest_id: Option<u32>,
    next_search: f64,
    counted: ByKind<usize>,
    /// How much each kind changed between the last two censuses.
    changes: ByKind<usize>,
    /// The bytes freed by members that have ended since the last census.
    freed_bytes: usize,
}

impl ProcessTree {
    pub fn new(root: Process, adopter: Option<u32>) -> Self {
        let mut tree = Self {
            root: root.id,
            adopter,
            members: BTreeMap::new(),
            ended: Vec::new(),
            seen: 0,
            was_unreadable: false,
            unrelated: HashSet::from([std::process::id()]),
            newest_id: None,
            next_search: 0.0,
            counted: ByKind::default(),
            changes: ByKind::default(),
            freed_bytes: 0,
        };
        tree.add_member(root);
        tree
    }

    /// Tells whether the root process is still running.
    pub fn is_alive(&self) -> bool {
        self.members.get(&self.root).is_some_and(|root| root.process.address_bytes > 0)
    }

    /// Reads every member's counters again, and looks for new members when a search is due.
    pub fn refresh(&mut self, time: f64) {
        let ended =
            self.members.extract_if(.., |_, member| member.read_again().map(|now| member.update(now)).is_none());
        for (_, member) in ended {
            self.freed_bytes += member.counted[2];
            self.ended.push(member);
        }
        self.ended.sort_by_key(|member| (member.process.id != self.root, std::cmp::Reverse(member.peak_bytes)));
        self.ended.truncate(MAX_ENDED);
        if time >= self.next_search {
            self.discover();
            self.next_search = time + SEARCH_INTERVAL.min(time / 4.0);
        }
        for member in self.members.values_mut() {
            member.anonymous.push(time, member.process.anonymous_bytes as f64);
            member.peak_bytes = member.peak_bytes.max(member.process.resident_bytes());
        }
    }

    /// Adds the descendants that have started since the last search.
    fn discover(&mut self) {
        let newest = newest_id();
        if std::mem::replace(&mut self.newest_id, newest) == newest && newest.is_some() {
            return;
        }
        let listed: HashSet<u32> = process_ids().collect();
        self.unrelated.retain(|id| listed.contains(id));
        let unknown = listed.into_iter().filter(|id| !self.members.contains_key(id) && !self.unrelated.contains(id));
        let mut unknown: Vec<Process> = unknown.filter_map(Process::read).collect();
        let born = self.members.get(&self.root).map_or(u64::MAX, |root| root.process.started);
        while let Some(at) = unknown.iter().position(|process| {
            self.members.contains_key(&process.parent)
                || (Some(process.parent) == self.adopter && process.started >= born)
        }) {
            let child = unknown.swap_remove(at);
            let parent = self.members.get(&child.parent).map(|parent| &parent.process);
            // Between `vfork` and `exec`, a child reports its parent's memory as its own. It is left for the next
            // search.
            if parent
                .is_some_and(|parent| child.is_fork && parent.is_blocked && parent.address_bytes == child.address_bytes)
            {
                self.newest_id = None;
            } else if child.address_bytes > 0 {
                self.add_member(child);
            }
        }
        self.unrelated.extend(unknown.iter().map(|process| process.id));
    }

    fn add_member(&mut self, process: Process) {
        // Until the next census, assume that a forked child shares all its pages with its parent, and that any child
        // shares its files.
        let inherited = if process.is_fork { process.anonymous_bytes } else { 0 };
        let (counted, anonymous) = ([inherited, process.file_bytes, 0], Series::new(POINTS_FOR_A_PROCESS));
        self.members.insert(process.id, Member { process, anonymous, peak_bytes: 0, is_readable: true, counted });
        self.seen += 1;
    }

    pub fn take_census(&mut self) -> Census {
        // Force a search, because an unnoticed fork would take its share of the PSS out of the total. The newest id is
        // no safe shortcut here, since some containers report a false one.
        self.newest_id = None;
        self.discover();
        let mut census = Census::default();
        for member in self.members.values_mut() {
            let private = census.add(&member.process);
            let Some(process) = member.read_again() else {
                // The process ended while it was being counted. The pages that it shared remain with the others.
                member.counted[2] = private.unwrap_or(0);
                continue;
            };
            member.counted = [process.anonymous_bytes, process.file_bytes, private.unwrap_or(process.anonymous_bytes)];
            (member.is_readable, member.process) = (private.is_some(), process);
            self.was_unreadable |= private.is_none();
        }
        let counted = census.by_kind();
        Kind::ALL.into_iter().for_each(|kind| self.changes[kind] = counted[kind].abs_diff(self.counted[kind]));
        (self.counted, self.freed_bytes) = (counted, 0);
        census
    }

    /// Estimates the bytes of each kind now, from the last census and the change in the counters since.
    pub fn by_kind(&self) -> ByKind<usize> {
        let (mut anonymous, mut files, mut unreadable) = (-(self.freed_bytes as isize), 0isize, 0);
        for Member { process, counted, is_readable, .. } in self.members.values() {
            let own = process.anonymous_bytes as isize - counted[0] as isize;
            let mapped = process.file_bytes as isize - counted[1] as isize;
            if *is_readable {
                // Several members may be touching the same pages of a file, so take the largest change and not the sum.
                (anonymous, files) = (anonymous + own, std::cmp::max_by_key(files, mapped, |change| change.abs()));
            } else {
                unreadable += own;
            }
        }
        let mut bytes = self.counted;
        bytes[Kind::Unreadable] = bytes[Kind::Unreadable].saturating_add_signed(unreadable);
        self.spread(anonymous, ANONYMOUS_KINDS, &mut bytes);
        self.spread(files, FILE_KINDS, &mut bytes);
        bytes
    }

    /// Attributes a change to whichever of `kinds` changed most before. A fall that would take that kind below zero
    /// spills over to the next.
    fn spread<const N: usize>(&self, mut change: isize, mut kinds: [Kind; N], bytes: &mut ByKind<usize>) {
        kinds.sort_by_key(|&kind| std::cmp::Reverse(self.changes[kind]));
        for kind in kinds {
            let taken = change.max(-(bytes[kind] as isize));
            (bytes[kind], change) = (bytes[kind].saturating_add_signed(taken), change - taken);
        }
    }
}

impl Member {
    /// Reads the process again, or returns `None` once it has ended or its id has been reused.
    fn read_again(&self) -> Option<Process> {
        Process::read(self.process.id).filter(|now| now.started == self.process.started && now.address_bytes > 0)
    }

    fn update(&mut self, now: Process) {
        if self.process.is_fork && !now.is_fork {
            // The process has called `exec`, so it no longer has its parent's pages.
            self.counted = [self.counted[2], now.file_bytes, self.counted[2]];
        }
        self.process = now;
    }
}
