//! A process and its descendants, as they come and go, and what they hold together.
//!
//! A census is exact but costs time in proportion to the memory. Between two of them the totals follow the kernel's cheap
//! counters, and the change is put down to the kind that changed most before.

use std::collections::{BTreeMap, HashSet};

use crate::procfs::{ids_in, newest_id};
use crate::{ByKind, Census, Kind, Process, Series};

const ANONYMOUS_KINDS: [Kind; 4] = [Kind::Anonymous, Kind::MainHeap, Kind::ThreadArenas, Kind::Stacks];
const FILE_KINDS: [Kind; 3] = [Kind::Libraries, Kind::Shared, Kind::MappedFiles];

/// How many of the processes that have ended are remembered: the largest.
const DEPARTED: usize = 8;
const POINTS_FOR_A_PROCESS: usize = 128;

/// Seconds between searches for new members, which list every process on the machine.
const SEARCH_INTERVAL: f64 = 0.15;

pub(crate) struct Member {
    pub process: Process,
    /// Its anonymous memory, which is what leaks.
    pub anonymous: Series,
    pub peak_bytes: usize,
    is_readable: bool,
    /// Its anonymous and file bytes when they were last counted, and how many bytes its end would then have freed.
    counted: [usize; 3],
}

pub(crate) struct Family {
    root: u32,
    /// The process to which orphans pass, if that is the watcher.
    adopter: Option<u32>,
    pub members: BTreeMap<u32, Member>,
    pub departed: Vec<Member>,
    pub seen: usize,
    pub was_unreadable: bool,
    /// Processes that are known not to belong, so that each is read only once.
    strangers: HashSet<u32>,
    newest_id: Option<u32>,
    next_search: f64,
    counted: ByKind<usize>,
    /// How much each kind changed between the last two censuses.
    changes: ByKind<usize>,
    /// By members that have ended since the last census.
    freed_bytes: usize,
}

impl Family {
    pub fn new(root: Process, adopter: Option<u32>) -> Self {
        let mut family = Self {
            root: root.id,
            adopter,
            members: BTreeMap::new(),
            departed: Vec::new(),
            seen: 0,
            was_unreadable: false,
            strangers: HashSet::from([std::process::id()]),
            newest_id: None,
            next_search: 0.0,
            counted: ByKind::default(),
            changes: ByKind::default(),
            freed_bytes: 0,
        };
        family.admit(root);
        family
    }

    /// Whether the first process is still running.
    pub fn is_alive(&self) -> bool {
        self.members.get(&self.root).is_some_and(|root| root.process.address_bytes > 0)
    }

    /// Reads every member again, and looks for new ones.
    pub fn refresh(&mut self, time: f64) {
        let ended =
            self.members.extract_if(.., |_, member| member.read_again().map(|now| member.update(now)).is_none());
        for (_, member) in ended {
            self.freed_bytes += member.counted[2];
            self.departed.push(member);
        }
        self.departed.sort_by_key(|member| (member.process.id != self.root, std::cmp::Reverse(member.peak_bytes)));
        self.departed.truncate(DEPARTED);
        if time >= self.next_search {
            self.discover();
            self.next_search = time + SEARCH_INTERVAL.min(time / 4.0);
        }
        for member in self.members.values_mut() {
            member.anonymous.push(time, member.process.anonymous_bytes as f64);
            member.peak_bytes = member.peak_bytes.max(member.process.resident_bytes());
        }
    }

    fn discover(&mut self) {
        let newest = newest_id();
        if std::mem::replace(&mut self.newest_id, newest) == newest && newest.is_some() {
            return;
        }
        let listed: HashSet<u32> = ids_in("/proc").collect();
        self.strangers.retain(|id| listed.contains(id));
        let unknown = listed.into_iter().filter(|id| !self.members.contains_key(id) && !self.strangers.contains(id));
        let mut unknown: Vec<Process> = unknown.filter_map(Process::read).collect();
        let born = self.members.get(&self.root).map_or(u64::MAX, |root| root.process.started);
        while let Some(at) = unknown.iter().position(|process| {
            self.members.contains_key(&process.parent)
                || (Some(process.parent) == self.adopter && process.started >= born)
        }) {
            let child = unknown.swap_remove(at);
            let parent = self.members.get(&child.parent).map(|parent| &parent.process);
            // Between `vfork` and `exec` a child shows its parent's very memory as its own.
            if parent
                .is_some_and(|parent| child.is_fork && parent.is_blocked && parent.address_bytes == child.address_bytes)
            {
                self.newest_id = None;
            } else if child.address_bytes > 0 {
                self.admit(child);
            }
        }
        self.strangers.extend(unknown.iter().map(|process| process.id));
    }

    fn admit(&mut self, process: Process) {
        // Until a census says otherwise, a fork's pages are taken to be its parent's, and so are any child's files.
        let inherited = if process.is_fork { process.anonymous_bytes } else { 0 };
        let (counted, anonymous) = ([inherited, process.file_bytes, 0], Series::new(POINTS_FOR_A_PROCESS));
        self.members.insert(process.id, Member { process, anonymous, peak_bytes: 0, is_readable: true, counted });
        self.seen += 1;
    }

    pub fn take_census(&mut self) -> Census {
        // A fork that nobody has seen yet would take its share of the pages with it. Some containers make up the newest id.
        self.newest_id = None;
        self.discover();
        let mut census = Census::default();
        for member in self.members.values_mut() {
            let private = census.add(&member.process);
            let Some(process) = member.read_again() else {
                // It ended while it was being counted. What it shared stays with the others.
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

    /// The last census, with what has changed since.
    pub fn by_kind(&self) -> ByKind<usize> {
        let (mut anonymous, mut files, mut unreadable) = (-(self.freed_bytes as isize), 0isize, 0);
        for Member { process, counted, is_readable, .. } in self.members.values() {
            let own = process.anonymous_bytes as isize - counted[0] as isize;
            let mapped = process.file_bytes as isize - counted[1] as isize;
            if *is_readable {
                // Several members may be touching the same pages of a file.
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

    /// Gives a change to the busiest of `kinds`, and to the next whatever that one cannot lose.
    fn spread<const N: usize>(&self, mut change: isize, mut kinds: [Kind; N], bytes: &mut ByKind<usize>) {
        kinds.sort_by_key(|&kind| std::cmp::Reverse(self.changes[kind]));
        for kind in kinds {
            let taken = change.max(-(bytes[kind] as isize));
            (bytes[kind], change) = (bytes[kind].saturating_add_signed(taken), change - taken);
        }
    }
}

impl Member {
    /// `None` once it has ended.
    fn read_again(&self) -> Option<Process> {
        Process::read(self.process.id).filter(|now| now.started == self.process.started && now.address_bytes > 0)
    }

    fn update(&mut self, now: Process) {
        if self.process.is_fork && !now.is_fork {
            // It has become another program, and no longer has its parent's pages.
            self.counted = [self.counted[2], now.file_bytes, self.counted[2]];
        }
        self.process = now;
    }
}
