//! The figures that are followed over time, and the smallest change that matters in each.

const MIB: f64 = (1 << 20) as f64;

/// One figure that is sampled for the whole process tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    Gpu,
    Resident,
    Swapped,
    Threads,
    /// The number of thread stacks. It can grow while the threads do not, because a thread that has ended keeps its
    /// stack until it is joined.
    Stacks,
    Descriptors,
    Mappings,
    AddressSpace,
}

impl Measure {
    /// Every measure, in order of priority. If several grow, the report leads with the first.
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

    /// Tells whether the figure is a number of bytes, as opposed to a count of things.
    pub fn is_bytes(self) -> bool {
        matches!(self, Self::Gpu | Self::Resident | Self::Swapped | Self::AddressSpace)
    }

    /// Returns the smallest change that is more than noise, when the figure is near `level`.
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
