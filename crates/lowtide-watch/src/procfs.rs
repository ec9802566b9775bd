//! The cheap files of `/proc`, which anyone may read and which walk no page tables.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;

use lowtide_os::page_size;

/// `PF_FORKNOEXEC`.
const FORKED_WITHOUT_EXEC: u64 = 0x40;

/// One reading of a live process.
#[derive(Clone, Debug, Default)]
pub struct Process {
    pub id: u32,
    pub parent: u32,
    /// In clock ticks since boot. It tells a process from a later one with the same id.
    pub started: u64,
    pub name: String,
    pub threads: usize,
    pub address_bytes: usize,
    pub anonymous_bytes: usize,
    /// Resident pages of files and of shared memory.
    pub file_bytes: usize,
    /// It began as a copy of its parent, and has not become another program.
    pub is_fork: bool,
    /// It waits and cannot be interrupted, as the caller of `vfork` does.
    pub is_blocked: bool,
    folder: String,
}

impl Process {
    /// `None` if it has gone, or is hidden. One that has ended, or is the kernel's, has no address space.
    pub fn read(id: u32) -> Option<Self> {
        let stat = text(&format!("/proc/{id}/stat"))?;
        // The name may hold anything, brackets included.
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        let fields: Vec<&str> = rest.split_ascii_whitespace().collect();
        let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
        let sized = |folder: String| Some((sizes(&folder)?, folder));
        let mut own = sized(format!("/proc/{id}"))?;
        if own.0[0] == 0 {
            // A main thread that has left its other threads running shows no memory, but they do.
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

    /// One that ended before it could be read.
    pub fn ended(id: u32) -> Self {
        Self { id, ..Self::default() }
    }

    pub fn resident_bytes(&self) -> usize {
        self.anonymous_bytes + self.file_bytes
    }

    /// `None` where they may not be counted.
    pub fn descriptors(&self) -> Option<usize> {
        let folder = format!("{}/fd", self.folder);
        // Since Linux 6.2 the folder's size is the count.
        match fs::metadata(&folder).ok()?.size() {
            0 => Some(fs::read_dir(folder).ok()?.count()),
            count => Some(count as usize),
        }
    }

    pub fn command_line(&self) -> Vec<String> {
        let words = text(&format!("{}/cmdline", self.folder)).unwrap_or_default();
        match words.trim_end_matches('\0') {
            "" => vec![self.name.clone()],
            words => words.split('\0').map(str::to_owned).collect(),
        }
    }

    pub(crate) fn open_mappings(&self) -> io::Result<fs::File> {
        fs::File::open(format!("{}/smaps", self.folder))
    }
}

/// The address space, the resident bytes, and those of them that are files' or shared.
fn sizes(folder: &str) -> Option<[usize; 3]> {
    let text = text(&format!("{folder}/statm"))?;
    let mut sizes = text.split_ascii_whitespace().map(|pages| Some(pages.parse::<usize>().ok()? * page_size()));
    Some([sizes.next()??, sizes.next()??, sizes.next()??])
}

fn text(path: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

pub(crate) fn ids_in(folder: &str) -> impl Iterator<Item = u32> + use<> {
    fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

/// It changes whenever a process or thread is made.
pub(crate) fn newest_id() -> Option<u32> {
    text("/proc/loadavg")?.split_ascii_whitespace().nth(4)?.parse().ok().filter(|&id| id > 0)
}

/// Whether this process numbers processes otherwise than the host and its drivers do.
pub(crate) fn is_in_container() -> bool {
    // The kernel gives the first namespace this fixed number.
    fs::read_link("/proc/self/ns/pid").is_ok_and(|link| link.as_os_str() != "pid:[4026531836]")
}
