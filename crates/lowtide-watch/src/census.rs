//! The resident memory of one or more processes by kind, with the pages that they share counted once.

use std::collections::HashMap;
use std::io::BufReader;

use crate::smaps::{File, Mappings, Share, file_kind};
use crate::{ByKind, Kind, Process};

/// Reading it walks the processes' page tables, which takes about 10 ms for each GiB.
#[derive(Debug, Default)]
pub struct Census {
    anonymous: ByKind<Share>,
    files: HashMap<String, File>,
    pub swapped_bytes: usize,
    pub mappings: usize,
    pub thread_stacks: usize,
}

impl Share {
    /// Keeps the largest whole and the sum of the divided sizes.
    fn join(&mut self, other: Self) {
        *self = Self { whole: self.whole.max(other.whole), divided: self.divided + other.divided };
    }

    /// Neither figure can exceed the pages in use. The sum is exact for what only these processes map, and the largest
    /// whole for a library that others map too. For one process this is what `top` shows.
    fn bytes(self) -> usize {
        self.whole.max(self.divided)
    }
}

impl Census {
    /// Counts a process in, and gives the bytes that it shares with no other. If its mappings may not be read, all of its
    /// memory counts as [`Kind::Unreadable`], and this gives `None`.
    pub fn add(&mut self, process: &Process) -> Option<usize> {
        let read = process.open_mappings().and_then(|file| Mappings::read(BufReader::new(file)));
        let Ok(mappings) = read else {
            if Process::read(process.id).is_none_or(|again| again.address_bytes == 0) {
                return Some(0);
            }
            // Its files may well be the others' too.
            let share = Share { whole: process.resident_bytes(), divided: process.anonymous_bytes };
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

    pub fn by_kind(&self) -> ByKind<usize> {
        let mut bytes = ByKind::default();
        Kind::ALL.into_iter().for_each(|kind| bytes[kind] = self.anonymous[kind].bytes());
        self.files.iter().for_each(|(path, file)| bytes[file_kind(path, file.is_code)] += file.share.bytes());
        bytes
    }

    /// Each library's path and bytes, the largest first.
    pub(crate) fn libraries(&self) -> Vec<(&str, usize)> {
        let code = self.files.iter().filter(|(path, file)| file_kind(path, file.is_code) == Kind::Libraries);
        let mut libraries: Vec<_> = code.map(|(path, file)| (path.as_str(), file.share.bytes())).collect();
        libraries.sort_by_key(|&(path, bytes)| (std::cmp::Reverse(bytes), path));
        libraries
    }

    pub(crate) fn maps(&self, part_of_path: &str) -> bool {
        self.files.keys().any(|path| path.contains(part_of_path))
    }
}
