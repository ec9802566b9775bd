//! The figures that are followed over time.

const MIB: f64 = (1 << 20) as f64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    Gpu,
    Resident,
    Swapped,
    Threads,
    /// A thread that has ended keeps its stack until it is joined.
    Stacks,
    Descriptors,
    Mappings,
    AddressSpace,
}

impl Measure {
    /// Where several grow, the first explains the most.
    pub const ALL: [Self; 8] = [
        Self::Gpu,
        Self::Resident,
        Self::Swapped,
        Self::Threads,
        Self::Stacks,
        Self::Descriptors,
        Self::Mappings,
        Self::AddressSpace,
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
            Self::Gpu => ("gpu", "GPU memory"),
            Self::Resident => ("resident", "resident memory"),
            Self::Swapped => ("swapped", "swapped memory"),
            Self::Threads => ("threads", "threads"),
            Self::Stacks => ("thread_stacks", "thread stacks"),
            Self::Descriptors => ("descriptors", "descriptors"),
            Self::Mappings => ("mappings", "mappings"),
            Self::AddressSpace => ("address_space", "address space"),
        }
    }

    /// Otherwise it is a count.
    pub fn is_bytes(self) -> bool {
        matches!(self, Self::Gpu | Self::Resident | Self::Swapped | Self::AddressSpace)
    }

    /// The least change that means anything, in a figure of about `level`.
    pub(crate) fn resolution(self, level: f64) -> f64 {
        match self {
            Self::Resident | Self::Swapped => (level / 400.0).clamp(MIB / 4.0, 8.0 * MIB),
            // The driver counts in pages of 2 MiB.
            Self::Gpu => 3.0 * MIB,
            Self::AddressSpace => (level / 50.0).max(16.0 * MIB),
            Self::Threads | Self::Stacks | Self::Descriptors => 3.0,
            Self::Mappings => (level / 20.0).max(16.0),
        }
    }
}
