//! Memory follows `concurrency`, not the callers, and any thread may do anything.

use std::thread::{scope, sleep};
use std::time::Duration;

use lowtide::{ErrorKind, Runtime, RuntimeOptions};

use crate::setup::{MIB, Setup, assert_grew_at_most, assert_matches_pytorch, assert_works, fixture, picture};

scenarios!(
    many_threads_share_the_lanes,
    short_lived_threads_leave_nothing,
    close_races_with_calls,
    an_unused_runtime_uses_no_cpu
);
scenarios!(cpu: default_threads_follow_the_affinity);

fn many_threads_share_the_lanes(setup: &Setup) {
    let (start, options, large) = (setup.baseline(), setup.options().with_concurrency(2), picture(256, 256));
    let planned = lowtide::plan(fixture("segmenter.pt"), &options, &setup.exact(), &[(&large).into()]).unwrap();
    let model = lowtide::load(fixture("segmenter.pt"), &options, &setup.exact()).unwrap();
    let expected = model.run_one(&large).unwrap();
    let call = || {
        (0..setup.count(3, 100)).for_each(|_| assert_works(&model));
        assert_eq!(model.run_one(&large).unwrap().as_bytes(), expected.as_bytes());
    };
    scope(|scope| (0..32).for_each(|_| drop(scope.spawn(call))));
    assert!(planned.arena_bytes > 16 * MIB);
    assert_grew_at_most("32 callers, beyond the plan for two", start + planned.total_bytes, setup.used(), 8 * MIB);
}

fn short_lived_threads_leave_nothing(setup: &Setup) {
    let model = scope(|scope| scope.spawn(|| setup.load("segmenter.pt")).join().unwrap());
    let call = || scope(|scope| scope.spawn(|| assert_works(&model)).join().unwrap());
    call();
    let (before, resident, count) = (setup.used(), crate::setup::process().resident_bytes, setup.count(300, 10_000));
    (0..count).for_each(|_| call());
    assert_grew_at_most(&format!("added by {count} threads"), before, setup.used(), MIB);
    assert_grew_at_most("resident", resident, crate::setup::process().resident_bytes, 2 * MIB);
    std::thread::spawn(move || model.close()).join().unwrap();
}

fn close_races_with_calls(setup: &Setup) {
    // On a GPU, this keeps the context, which is slow to make.
    let _context = Runtime::new(&setup.options()).unwrap();
    for round in 0..setup.count(12, 200) as u64 {
        let options = setup.options().with_concurrency(2).with_idle_timeout(Duration::from_millis(1));
        let runtime = Runtime::new(&options).unwrap();
        let model = runtime.load(fixture("segmenter.pt"), &setup.exact()).unwrap();
        let call_until_closed = || loop {
            match model.run_one(&picture(20, 26)) {
                Ok(result) => assert_matches_pytorch(&result, "segmenter-20x26.f32"),
                Err(error) => break assert_eq!(error.kind(), ErrorKind::Closed, "{error}"),
            }
            sleep(Duration::from_millis(round % 4));
        };
        scope(|scope| {
            (0..4).for_each(|_| drop(scope.spawn(call_until_closed)));
            scope.spawn(|| runtime.trim().ok());
            sleep(Duration::from_millis(round % 12 * 2));
            if round % 2 == 0 { model.close() } else { runtime.close() }
        });
        runtime.close();
        assert_eq!(runtime.memory().total_bytes, 0);
    }
}

fn an_unused_runtime_uses_no_cpu(setup: &Setup) {
    let ticks = || -> usize {
        let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
        stat.rsplit(')')
            .next()
            .unwrap()
            .split_whitespace()
            .skip(11)
            .take(2)
            .map(|ticks| ticks.parse::<usize>().unwrap())
            .sum()
    };
    let model = setup.load("segmenter.pt");
    model.run_one(&picture(200, 200)).unwrap();
    sleep(Duration::from_millis(200));
    let before = ticks();
    sleep(Duration::from_secs(1));
    assert!(ticks() - before <= 1);
}

fn default_threads_follow_the_affinity(_: &Setup) {
    // SAFETY: a zeroed set is valid, and its size is passed with it.
    let pinned = unsafe {
        let mut cores = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut cores);
        libc::sched_setaffinity(0, size_of_val(&cores), &cores)
    };
    assert_eq!(pinned, 0);
    assert!(Runtime::new(&RuntimeOptions::default()).unwrap().device_description().contains("1 thread"));
}
