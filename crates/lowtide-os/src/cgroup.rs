//! How much more memory the process can take before its control group has it killed.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

/// Version 1 writes "no limit" as a number near 2^63.
const UNLIMITED: usize = 1 << 62;

/// The names that one version of the kernel's interface uses.
#[derive(Debug)]
struct Interface {
    /// The hierarchy's folder, below the usual mount point.
    folder: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` whose pages the kernel takes back before it kills anything.
    reclaimable: &'static [&'static str],
}

const VERSION_1: Interface = Interface {
    folder: "memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    reclaimable: &["total_inactive_file", "total_active_file"],
};

const VERSION_2: Interface = Interface {
    folder: "",
    limit: "memory.max",
    usage: "memory.current",
    reclaimable: &["inactive_file", "active_file", "slab_reclaimable"],
};

/// Those of the process's group and its ancestors that limit memory.
#[derive(Debug)]
pub struct Cgroup {
    interface: &'static Interface,
    folders: Vec<PathBuf>,
}

/// The state of the group that has the least room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    pub limit: usize,
    pub available: usize,
}

/// The bytes that are left in the process's cgroup, or `None` if no group limits its memory.
pub fn host_room() -> Option<usize> {
    Cgroup::of_this_process()?.room().map(|room| room.available)
}

impl Cgroup {
    pub fn of_this_process() -> Option<Self> {
        Self::find(&read_to_string("/proc/self/cgroup").ok()?, Path::new("/sys/fs/cgroup"))
    }

    /// Each line of `membership` is `id:controllers:path`. A container may see its own group at the root of the mount
    /// while the path is still the host's. Looking at every ancestor that exists covers that case too.
    pub fn find(membership: &str, mount: &Path) -> Option<Self> {
        let path_of = |controller: &str| {
            let mut lines = membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            lines.find(|(controllers, _)| controllers.split(',').any(|name| name == controller)).map(|(_, path)| path)
        };
        [(&VERSION_1, "memory"), (&VERSION_2, "")].into_iter().find_map(|(interface, controller)| {
            let ancestors = Path::new(path_of(controller)?.trim_start_matches('/')).ancestors();
            let folders = ancestors.map(|group| mount.join(interface.folder).join(group));
            let folders: Vec<_> = folders.filter(|folder| interface.limit_of(folder).is_some()).collect();
            (!folders.is_empty()).then_some(Self { interface, folders })
        })
    }

    /// Reads the kernel's present figures, since other code and other processes share the group.
    pub fn room(&self) -> Option<Room> {
        self.folders.iter().filter_map(|folder| self.interface.room_of(folder)).min_by_key(|room| room.available)
    }
}

impl Interface {
    fn limit_of(&self, folder: &Path) -> Option<usize> {
        read_number(&folder.join(self.limit)).filter(|&limit| limit < UNLIMITED)
    }

    fn room_of(&self, folder: &Path) -> Option<Room> {
        let (limit, usage) = (self.limit_of(folder)?, read_number(&folder.join(self.usage)).unwrap_or(0));
        let statistics = read_to_string(folder.join("memory.stat")).unwrap_or_default();
        let lines = statistics.lines().filter_map(|line| line.split_once(' '));
        let reclaimable: usize = lines
            .filter(|(name, _)| self.reclaimable.contains(name))
            .flat_map(|(_, bytes)| bytes.parse::<usize>())
            .sum();
        Some(Room { limit, available: limit.saturating_sub(usage.saturating_sub(reclaimable)) })
    }
}

fn read_number(path: &Path) -> Option<usize> {
    read_to_string(path).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room(membership: &str, files: &[(&str, &str)]) -> Option<Room> {
        let mount = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = mount.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        Cgroup::find(membership, mount.path())?.room()
    }

    #[test]
    fn the_tightest_ancestor_decides_and_the_page_cache_counts_as_room() {
        let files = [
            ("pod/memory.max", "1000\n"),
            ("pod/memory.current", "900\n"),
            ("pod/memory.stat", "anon 600\nfile 300\ninactive_file 200\nactive_file 50\n"),
            ("pod/app/memory.max", "800\n"),
            ("pod/app/memory.current", "100\n"),
            ("pod/app/task/memory.max", "max\n"),
        ];
        assert_eq!(room("0::/pod/app/task\n", &files), Some(Room { limit: 1000, available: 350 }));
        assert_eq!(room("0::/elsewhere\n", &files), None);
    }

    #[test]
    fn a_version_1_container_finds_its_group_at_the_root() {
        let membership = "4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc\n0::/\n";
        let files = [("memory/memory.limit_in_bytes", "500\n"), ("memory/memory.usage_in_bytes", "620\n")];
        assert_eq!(room(membership, &files), Some(Room { limit: 500, available: 0 }));
        assert_eq!(room(membership, &[("memory/memory.limit_in_bytes", "9223372036854771712\n")]), None);
    }
}
