//! Parses one process's `/proc/PID/smaps`, and sorts its mappings into kinds.
//!
//! The kernel names only the main heap and the main stack. Thread stacks and malloc's arenas are recognised by the
//! alignment, flags and guard pages that the C library gives them.

use std::collections::HashMap;
use std::io::{self, BufRead};

use crate::kind::{ByKind, Kind};

/// glibc reserves each heap of a thread arena at a multiple of this size, and makes it writable from the bottom as it
/// fills.
const ARENA_BYTES: usize = 64 << 20;

/// The largest guard below a thread's stack. It is one page in glibc, two in musl, and 64 KiB on Arm.
const MAX_GUARD_BYTES: usize = 64 << 10;

/// Resident bytes, counted in two ways. `rss` counts each page in full, and `pss` divides each page among the processes
/// that map it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Residency {
    pub rss: usize,
    pub pss: usize,
}

/// All the mappings of one file.
#[derive(Debug, Default)]
pub struct File {
    pub share: Residency,
    pub is_code: bool,
}

/// The totals for one process.
#[derive(Debug, Default)]
pub struct Mappings {
    pub anonymous: ByKind<Residency>,
    /// The mapped files, by path.
    pub files: HashMap<String, File>,
    /// The bytes that no other process maps.
    pub private_bytes: usize,
    pub swapped_bytes: usize,
    pub count: usize,
    pub thread_stacks: usize,
}

/// One entry of `smaps`.
#[derive(Clone, Debug, Default)]
struct Region {
    start: usize,
    end: usize,
    access: String,
    path: String,
    share: Residency,
    private_bytes: usize,
    swapped_bytes: usize,
    /// Whether it was mapped with `MAP_NORESERVE`, as arenas are and stacks are not.
    is_unreserved: bool,
    /// glibc 2.42 marks the guard inside the stack's own mapping.
    has_inner_guard: bool,
}

impl Region {
    fn parse(header: &str) -> Option<Self> {
        let mut fields = header.splitn(6, ' ');
        let ((start, end), access) = (fields.next()?.split_once('-')?, fields.next()?.to_owned());
        let (start, end) = (usize::from_str_radix(start, 16).ok()?, usize::from_str_radix(end, 16).ok()?);
        Some(Self { start, end, access, path: fields.nth(3).unwrap_or("").trim().to_owned(), ..Self::default() })
    }

    fn read_field(&mut self, line: &[u8]) {
        let (name, value) = line.split_at(line.iter().position(|&byte| byte == b':').unwrap_or(0));
        let words = || value.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let size = || words().find_map(|word| str::from_utf8(word).ok()?.parse::<usize>().ok()).unwrap_or(0) << 10;
        match name {
            b"Rss" => self.share.rss = size(),
            b"Pss" => self.share.pss = size(),
            b"Private_Clean" | b"Private_Dirty" => self.private_bytes += size(),
            b"SwapPss" => self.swapped_bytes = size(),
            b"VmFlags" => {
                self.is_unreserved = words().any(|flag| flag == b"nr");
                self.has_inner_guard = words().any(|flag| flag == b"gu");
            }
            _ => {}
        }
    }

    fn is_inaccessible(&self) -> bool {
        self.access.starts_with("---") && self.path.is_empty()
    }

    /// Classifies a mapping that has no file. Its neighbours show whether it has a guard or a reserved remainder.
    fn anonymous_kind(&self, below: &Self, above: &Self) -> Kind {
        let is_writable = self.access.starts_with("rw");
        let has_guard =
            below.is_inaccessible() && below.end == self.start && below.end - below.start <= MAX_GUARD_BYTES;
        let ends_as_arena =
            self.end.is_multiple_of(ARENA_BYTES) || (above.is_inaccessible() && above.start == self.end);
        match self.path.as_str() {
            "[heap]" => Kind::MainHeap,
            "[vdso]" | "[vvar]" | "[vsyscall]" => Kind::Libraries,
            named if named.contains("stack") => Kind::Stacks,
            named if named.contains("malloc arena") => Kind::ThreadArenas,
            _ if is_writable && self.is_unreserved && self.start.is_multiple_of(ARENA_BYTES) && ends_as_arena => {
                Kind::ThreadArenas
            }
            _ if is_writable && !self.is_unreserved && (has_guard || self.has_inner_guard) => Kind::Stacks,
            _ => Kind::Anonymous,
        }
    }
}

/// Reads all the entries, in the order of their addresses.
fn read_regions(mut smaps: impl BufRead) -> io::Result<Vec<Region>> {
    let (mut regions, mut line) = (Vec::<Region>::new(), Vec::new());
    while smaps.read_until(b'\n', &mut line)? > 0 {
        if line[0].is_ascii_uppercase() {
            regions.last_mut().into_iter().for_each(|region| region.read_field(&line));
        } else if let Some(region) = Region::parse(&String::from_utf8_lossy(&line)) {
            // The kernel produces the list in pieces, and repeats a mapping that has grown between two of them.
            regions.truncate(regions.partition_point(|earlier| earlier.start < region.start));
            regions.push(region);
        }
        line.clear();
    }
    Ok(regions)
}

impl Mappings {
    pub fn read(smaps: impl BufRead) -> io::Result<Self> {
        let (regions, nothing) = (read_regions(smaps)?, Region::default());
        let mut mappings = Self { count: regions.len(), ..Self::default() };
        for (at, region) in regions.iter().enumerate() {
            let [below, above] = [at.wrapping_sub(1), at + 1].map(|at| regions.get(at).unwrap_or(&nothing));
            mappings.add(below, region, above);
        }
        Ok(mappings)
    }

    fn add(&mut self, below: &Region, region: &Region, above: &Region) {
        self.private_bytes += region.private_bytes;
        self.swapped_bytes += region.swapped_bytes;
        let share = if region.path.is_empty() || (region.path.starts_with('[') && !region.access.ends_with('s')) {
            let kind = region.anonymous_kind(below, above);
            self.thread_stacks += usize::from(kind == Kind::Stacks);
            &mut self.anonymous[kind]
        } else {
            let file = self.files.entry(region.path.clone()).or_default();
            file.is_code |= region.access.contains('x');
            &mut file.share
        };
        share.rss += region.share.rss;
        share.pss += region.share.pss;
    }
}

/// Classifies a mapping that has a path.
pub fn file_kind(path: &str, is_code: bool) -> Kind {
    if !path.starts_with('/') || ["/dev/", "/memfd:", "/SYSV"].iter().any(|prefix| path.starts_with(prefix)) {
        Kind::Shared
    } else if is_code {
        Kind::Libraries
    } else {
        Kind::MappedFiles
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn region(range: &str, access: &str, path: &str, kib: usize, flags: &str) -> String {
        format!(
            "{range} {access} 00000000 00:00 0      {path}\nRss:  {kib} kB\nPss:  {} kB\nVmFlags: {flags}\n",
            kib / 2
        )
    }

    #[test]
    fn tells_arenas_and_stacks_from_mappings_that_resemble_them() {
        let smaps = [
            region("1000-2000", "r-xp", "/opt/my app (1)/lib.so", 4, "rd ex"),
            region("2000-3000", "rw-p", "/opt/my app (1)/lib.so", 2, "rd wr ac"),
            region("3000-9000", "rw-p", "[heap]", 8, "rd wr ac"),
            // It grows while the list is being read, and so comes twice.
            region("4000000-4011000", "rw-p", "", 12, "rd wr nr"),
            region("4000000-4021000", "rw-p", "", 16, "rd wr nr"),
            region("4021000-8000000", "---p", "", 0, "nr"),
            // Just above an arena's closed part, and aligned as an arena is.
            region("8000000-c000000", "rw-p", "", 32, "rd wr ac"),
            // Two full heaps, which the kernel shows as one.
            region("10000000-18000000", "rw-p", "", 64, "rd wr nr"),
            region("20000000-20001000", "---p", "", 0, ""),
            region("20001000-20801000", "rw-p", "", 128, "rd wr ac nh"),
            region("30000000-30801000", "rw-p", "", 256, "rd wr ac nh gu"),
            region("40000000-40100000", "rw-s", "/dev/zero (deleted)", 512, "rd wr sh"),
        ];
        let mappings = Mappings::read(smaps.concat().as_bytes()).unwrap();
        let kinds = [Kind::MainHeap, Kind::ThreadArenas, Kind::Anonymous, Kind::Stacks];
        assert_eq!(kinds.map(|kind| mappings.anonymous[kind].rss >> 10), [8, 80, 32, 384]);
        assert_eq!((mappings.count, mappings.thread_stacks), (11, 2));
        let library = &mappings.files["/opt/my app (1)/lib.so"];
        assert_eq!((library.share, library.is_code), (Residency { rss: 6 << 10, pss: 3 << 10 }, true));
        assert_eq!(file_kind("/dev/zero (deleted)", false), Kind::Shared);
    }
}
