//! The kinds into which resident memory is split. Each kind has its own usual causes of growth.

use std::ops::{Index, IndexMut};

/// What a mapping is used for, as far as that can be told from outside the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Files that contain code, including the program's own.
    Libraries,
    /// All other files.
    MappedFiles,
    /// Shared mappings and device memory.
    Shared,
    /// The stacks of all threads.
    Stacks,
    /// The heap that `malloc` grows with `brk`.
    MainHeap,
    /// The heaps that glibc's `malloc` gives to other threads.
    ThreadArenas,
    /// All other anonymous memory, such as large blocks and the heaps of other allocators.
    Anonymous,
    /// All the memory of a process whose mappings we may not read.
    Unreadable,
}

impl Kind {
    /// Every kind, the steadiest first. Charts stack them in this order.
    pub const ALL: [Self; 8] = [
        Self::Libraries,
        Self::MappedFiles,
        Self::Shared,
        Self::Stacks,
        Self::MainHeap,
        Self::ThreadArenas,
        Self::Anonymous,
        Self::Unreadable,
    ];

    /// Returns its name in JSON.
    pub fn key(self) -> &'static str {
        self.names().0
    }

    /// Returns its name in reports.
    pub fn label(self) -> &'static str {
        self.names().1
    }

    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Libraries => ("libraries", "code and libraries"),
            Self::MappedFiles => ("mapped_files", "mapped files"),
            Self::Shared => ("shared_memory", "shared and device memory"),
            Self::Stacks => ("stacks", "stacks"),
            Self::MainHeap => ("main_heap", "main heap"),
            Self::ThreadArenas => ("thread_arenas", "malloc's thread arenas"),
            Self::Anonymous => ("anonymous", "other anonymous memory"),
            Self::Unreadable => ("unreadable", "unreadable processes"),
        }
    }
}

/// A value for each kind.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ByKind<T>([T; Kind::ALL.len()]);

impl ByKind<usize> {
    /// Returns the sum over all kinds.
    pub fn total(&self) -> usize {
        self.0.iter().sum()
    }
}

impl<T> Index<Kind> for ByKind<T> {
    type Output = T;

    fn index(&self, kind: Kind) -> &T {
        &self.0[kind as usize]
    }
}

impl<T> IndexMut<Kind> for ByKind<T> {
    fn index_mut(&mut self, kind: Kind) -> &mut T {
        &mut self.0[kind as usize]
    }
}
