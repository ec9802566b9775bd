//! A runtime stays within the processor time and the memory of its container.
//!
//! The limits are written to a file system that only the test's process sees, in the forms of both versions of cgroups.

use std::process::Command;

use lowtide::{Device, ErrorKind, ModelOptions, Runtime, RuntimeOptions};

use crate::setup::{MIB, assert_works, fixture, isolated, picture};
use crate::wide::Wide;

fn hide_the_real_cgroups() {
    // SAFETY: it only gives this thread a list of mounts of its own.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
    for arguments in ["--make-rprivate /", "--types tmpfs cgroups /sys/fs/cgroup"] {
        assert!(Command::new("mount").args(arguments.split(' ')).status().unwrap().success());
    }
}

fn write_to_each_group(files: &[(&str, &str)]) {
    for line in std::fs::read_to_string("/proc/self/cgroup").unwrap().lines() {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let folder = format!("/sys/fs/cgroup/{controllers}{group}");
        std::fs::create_dir_all(&folder).unwrap();
        files.iter().for_each(|(name, text)| std::fs::write(format!("{folder}/{name}"), text).unwrap());
    }
}

#[test]
#[ignore = "needs the right to mount"]
fn default_threads_follow_the_quota() {
    isolated(concat!(module_path!(), "::default_threads_follow_the_quota"), Device::Cpu, |_| {
        let has_one = || Runtime::new(&RuntimeOptions::default()).unwrap().device_description().contains("1 thread)");
        assert!(!has_one(), "this test needs two cores");
        hide_the_real_cgroups();
        write_to_each_group(&[
            ("cgroup.controllers", "cpu"),
            ("cpu.max", "100000 100000"),
            ("cpu.cfs_quota_us", "100000"),
            ("cpu.cfs_period_us", "100000"),
        ]);
        assert!(has_one());
    });
}

#[test]
#[ignore = "needs the right to mount"]
fn the_room_that_is_left_caps_a_runtime_with_no_limit() {
    isolated(concat!(module_path!(), "::the_room_that_is_left_caps_a_runtime_with_no_limit"), Device::Cpu, |setup| {
        let use_of_100_mib = |used: usize| {
            let [limit, used] = [100 * MIB, used * MIB].map(|bytes| bytes.to_string());
            write_to_each_group(&[("memory.max", &limit), ("memory.current", &used)]);
            write_to_each_group(&[("memory.limit_in_bytes", &limit), ("memory.usage_in_bytes", &used)]);
        };
        let folder = tempfile::tempdir().unwrap();
        let wide = Wide::write(folder.path(), 1, 4096);
        hide_the_real_cgroups();
        use_of_100_mib(60);
        let runtime = Runtime::new(&setup.options()).unwrap();
        let small = runtime.load(fixture("segmenter.pt"), &setup.exact()).unwrap();
        let refusals =
            [runtime.load(&wide.path, &setup.exact()).map(drop), small.run_one(&picture(900, 900)).map(drop)];
        for error in refusals.map(Result::unwrap_err) {
            let numbers = error.shortfall().unwrap();
            assert!(error.kind() == ErrorKind::MemoryLimit && error.message().contains("cgroup"), "{error}");
            assert_eq!((numbers.available_bytes, numbers.limit_bytes), (32 * MIB, 100 * MIB));
            assert!(numbers.needed_bytes > numbers.available_bytes);
        }
        assert_works(&small);
        lowtide::load(&wide.path, &setup.options().with_memory_limit(80 * MIB), &ModelOptions::default()).unwrap();
        use_of_100_mib(10);
        wide.run(&runtime.load(&wide.path, &setup.exact()).unwrap(), 1).unwrap();
    });
}
