//! The kinds into which resident memory is split.

use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The program's own code too.
    Libraries,
    MappedFiles,
    Shared,
    Stacks,
    MainHeap,
    ThreadArenas,
    Anonymous,
    /// All that a process holds whose mappings may not be read.
    Unreadable,
}

impl Kind {
    /// The steadiest first, which is the order in which charts stack them.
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

    /// Its name in JSON.
    pub fn key(self) -> &'static str {
        self.names().0
    }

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
