//! Reads what `/proc` says about any process, and about the machine.
//!
//! Apart from [`Process::open_mappings`], these files are cheap to read, because the kernel walks no page tables for
//! them, and any user may read them.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;

use crate::mapping::page_size;

/// The kernel's `PF_FORKNOEXEC` flag, which marks a process that has forked and has not yet called `exec`.
const FORKED_WITHOUT_EXEC: u64 = 0x40;

/// One reading of a live process.
#[derive(Clone, Debug, Default)]
pub struct Process {
    pub id: u32,
    pub parent: u32,
    /// Its start time in clock ticks since boot, which tells it from a later process with the same id.
    pub started: u64,
    pub name: String,
    pub threads: usize,
    /// The size of its address space. It is 0 for a process that has ended and for a kernel thread.
    pub address_bytes: usize,
    pub anonymous_bytes: usize,
    /// The resident bytes of files and of shared memory.
    pub file_bytes: usize,
    /// Whether it began as a copy of its parent and has not called `exec` since.
    pub is_fork: bool,
    /// Whether it is in an uninterruptible wait, as the caller of `vfork` is.
    pub is_blocked: bool,
    folder: String,
}

impl Process {
    /// Reads a process, or returns `None` if it has gone or is hidden from this user.
    pub fn read(id: u32) -> Option<Self> {
        let stat = text(&format!("/proc/{id}/stat"))?;
        // The name is in parentheses and may itself contain them, so it ends at the last one.
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        let fields: Vec<&str> = rest.split_ascii_whitespace().collect();
        let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
        let sized = |folder: String| Some((sizes(&folder)?, folder));
        let mut own = sized(format!("/proc/{id}"))?;
        if own.0[0] == 0 {
            // If the main thread has exited while others run on, it reports no memory. Any other thread reports all of
            // it.
            let mut threads =
                ids_in(&format!("/proc/{id}/task")).filter_map(|task| sized(format!("/proc/{id}/task/{task}")));
            own = threads.find(|(sizes, _)| sizes[0] > 0).unwrap_or(own);
        }
        let ([address_bytes, resident, file_bytes], folder) = own;
        Some(Self {
            id,
            parent: number(4)? as u32,
            started: number(22)?,
            name: name.to_owned(),
            threads: number(20)? as usize,
            address_bytes,
            anonymous_bytes: resident.saturating_sub(file_bytes),
            file_bytes,
            is_fork: number(9)? & FORKED_WITHOUT_EXEC != 0,
            is_blocked: fields.first() == Some(&"D"),
            folder,
        })
    }

    /// Stands for a process that ended before it could be read.
    pub fn ended(id: u32) -> Self {
        Self { id, ..Self::default() }
    }

    /// Returns its resident set size.
    pub fn resident_bytes(&self) -> usize {
        self.anonymous_bytes + self.file_bytes
    }

    /// Counts its open file descriptors, or returns `None` if this user may not.
    pub fn descriptors(&self) -> Option<usize> {
        let folder = format!("{}/fd", self.folder);
        // Since Linux 6.2 the folder's size is the count.
        match fs::metadata(&folder).ok()?.size() {
            0 => Some(fs::read_dir(folder).ok()?.count()),
            count => Some(count as usize),
        }
    }

    /// Returns the words of its command line, or its name if it has none.
    pub fn command_line(&self) -> Vec<String> {
        let words = text(&format!("{}/cmdline", self.folder)).unwrap_or_default();
        match words.trim_end_matches('\0') {
            "" => vec![self.name.clone()],
            words => words.split('\0').map(str::to_owned).collect(),
        }
    }

    /// Opens its `smaps` file. Reading that walks the page tables, and needs the right to trace the process.
    pub fn open_mappings(&self) -> io::Result<fs::File> {
        fs::File::open(format!("{}/smaps", self.folder))
    }
}

/// Returns three sizes in bytes: the address space, the resident set, and the part of that which is files or shared.
fn sizes(folder: &str) -> Option<[usize; 3]> {
    let text = text(&format!("{folder}/statm"))?;
    let mut sizes = text.split_ascii_whitespace().map(|pages| Some(pages.parse::<usize>().ok()? * page_size()));
    Some([sizes.next()??, sizes.next()??, sizes.next()??])
}

fn text(path: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

/// Lists every process that this user can see.
pub fn process_ids() -> impl Iterator<Item = u32> {
    ids_in("/proc")
}

fn ids_in(folder: &str) -> impl Iterator<Item = u32> + use<> {
    fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

/// Returns the id that the kernel gave out last. While it stays the same, no process or thread has started.
pub fn newest_id() -> Option<u32> {
    text("/proc/loadavg")?.split_ascii_whitespace().nth(4)?.parse().ok().filter(|&id| id > 0)
}

/// Tells whether this process is in a PID namespace, where ids differ from those that the host's drivers report.
pub fn is_in_container() -> bool {
    // The kernel gives the first namespace this fixed number.
    fs::read_link("/proc/self/ns/pid").is_ok_and(|link| link.as_os_str() != "pid:[4026531836]")
}

/// Returns the bytes that the machine can still provide, in memory and in swap together.
pub fn available_bytes() -> Option<usize> {
    let figures = text("/proc/meminfo")?;
    let kib = |name: &str| -> Option<usize> {
        figures.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
    };
    Some((kib("MemAvailable:")? + kib("SwapFree:").unwrap_or(0)) * 1024)
}

/// Tells whether this process ignores a signal, as it ignores `SIGHUP` under `nohup`.
pub fn ignores_signal(signal: i32) -> bool {
    let status = text("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & 1 << (signal - 1) != 0)
}
