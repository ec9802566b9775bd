//! What the operating system says about this process.

/// Figures from the kernel, which counts all that the process holds, lowtide's or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessMemory {
    pub resident_bytes: usize,
    pub peak_resident_bytes: usize,
    pub threads: usize,
}

impl ProcessMemory {
    /// `None` where there is no `/proc`.
    pub fn read() -> Option<Self> {
        Self::read_with_files().map(|(memory, _)| memory)
    }

    /// With the part of the resident bytes that is program code and other mapped files, from the same reading.
    pub fn read_with_files() -> Option<(Self, usize)> {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let field = |name: &str| -> Option<usize> {
            status.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
        };
        let resident_bytes = field("VmRSS:")? * 1024;
        let peak_resident_bytes = field("VmHWM:").map_or(resident_bytes, |kib| kib * 1024);
        let file_bytes = field("RssFile:").unwrap_or(0) * 1024;
        Some((Self { resident_bytes, peak_resident_bytes, threads: field("Threads:")? }, file_bytes))
    }
}

/// Asks `malloc` to return its free pages. glibc otherwise keeps what parsing and planning once used.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` has no preconditions, and touches no memory in use.
    unsafe {
        libc::malloc_trim(0);
    }
}
