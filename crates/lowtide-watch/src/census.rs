//! Adds up the resident memory of one or more processes by kind, counting the pages that they share only once.
//!
//! The figures come from `/proc/PID/smaps`, which gives each mapping's resident set size (RSS) and its proportional set
//! size (PSS). In the PSS, each page is divided among all the processes that map it.

use std::collections::HashMap;
use std::io::BufReader;

use lowtide_os::procfs::Process;

use crate::kind::{ByKind, Kind};
use crate::smaps::{File, Mappings, Residency, file_kind};

/// An exact count of memory by kind. Taking one makes the kernel walk the processes' page tables, which costs about 10
/// ms for each GiB.
#[derive(Debug, Default)]
pub struct Census {
    anonymous: ByKind<Residency>,
    files: HashMap<String, File>,
    /// The bytes that are in swap, with shared pages counted once.
    pub swapped_bytes: usize,
    /// The number of mappings in all the processes.
    pub mappings: usize,
    /// The number of mappings that look like a thread's stack.
    pub thread_stacks: usize,
}

impl Residency {
    /// Combines the figures of two processes, by keeping the larger RSS and the sum of the PSS.
    fn join(&mut self, other: Self) {
        *self = Self { rss: self.rss.max(other.rss), pss: self.pss + other.pss };
    }

    /// Estimates the bytes in use as the larger of the two figures, since neither can be too high.
    ///
    /// The summed PSS is exact for pages that only these processes map. The largest RSS is better for a library that
    /// other programs map too. For a single process, the result is what `top` shows.
    fn bytes(self) -> usize {
        self.rss.max(self.pss)
    }
}

impl Census {
    /// Adds a process to the count, and returns the bytes that it shares with no other process.
    ///
    /// If we may not read its mappings, all of its memory counts as [`Kind::Unreadable`] and the result is `None`.
    pub fn add(&mut self, process: &Process) -> Option<usize> {
        let read = process.open_mappings().and_then(|file| Mappings::read(BufReader::new(file)));
        let Ok(mappings) = read else {
            if Process::read(process.id).is_none_or(|again| again.address_bytes == 0) {
                return Some(0);
            }
            // The other processes may well map the same files, so only its anonymous memory is added to theirs.
            let share = Residency { rss: process.resident_bytes(), pss: process.anonymous_bytes };
            self.anonymous[Kind::Unreadable].join(share);
            return None;
        };
        Kind::ALL.into_iter().for_each(|kind| self.anonymous[kind].join(mappings.anonymous[kind]));
        for (path, file) in mappings.files {
            let known = self.files.entry(path).or_default();
            known.share.join(file.share);
            known.is_code |= file.is_code;
        }
        self.swapped_bytes += mappings.swapped_bytes;
        self.mappings += mappings.count;
        self.thread_stacks += mappings.thread_stacks;
        Some(mappings.private_bytes)
    }

    /// Returns the resident bytes of each kind.
    pub fn by_kind(&self) -> ByKind<usize> {
        let mut bytes = ByKind::default();
        Kind::ALL.into_iter().for_each(|kind| bytes[kind] = self.anonymous[kind].bytes());
        self.files.iter().for_each(|(path, file)| bytes[file_kind(path, file.is_code)] += file.share.bytes());
        bytes
    }

    /// Returns each library's path and resident bytes, the largest first.
    pub(crate) fn libraries(&self) -> Vec<(&str, usize)> {
        let code = self.files.iter().filter(|(path, file)| file_kind(path, file.is_code) == Kind::Libraries);
        let mut libraries: Vec<_> = code.map(|(path, file)| (path.as_str(), file.share.bytes())).collect();
        libraries.sort_by_key(|&(path, bytes)| (std::cmp::Reverse(bytes), path));
        libraries
    }

    /// Tells whether any of the processes maps a file whose path contains this text.
    pub(crate) fn maps(&self, part_of_path: &str) -> bool {
        self.files.keys().any(|path| path.contains(part_of_path))
    }
}
