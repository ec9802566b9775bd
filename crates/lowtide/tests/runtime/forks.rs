//! Load, warm up and fork, as a pre-forking server does.

use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use lowtide::{ErrorKind, Runtime};

use crate::returned::wait_until_asleep;
use crate::setup::{MIB, Setup, assert_fails, assert_grew_at_most, assert_works, fixture, picture};
use crate::wide::Wide;

scenarios!(cpu: workers_share_the_weights, a_child_sleeps_and_wakes);
scenarios!(gpu: a_child_cannot_use_the_gpu);

pub fn fork(work: impl FnOnce()) -> i32 {
    // SAFETY: the child runs `work` and leaves without returning to the test harness. The alarm ends one that hangs.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(120);
            libc::_exit(i32::from(catch_unwind(AssertUnwindSafe(work)).is_err()));
        }
        child
    }
}

#[track_caller]
pub fn assert_succeeds(child: i32) {
    let mut status = -1;
    // SAFETY: `status` is valid to write.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
}

/// A process's share of the memory that it maps.
fn proportional_bytes(process: i32) -> usize {
    let rollup = std::fs::read_to_string(format!("/proc/{process}/smaps_rollup")).unwrap();
    let line = rollup.lines().find_map(|line| line.strip_prefix("Pss:")).unwrap();
    line.split_whitespace().next().unwrap().parse::<usize>().unwrap() * 1024
}

fn workers_share_the_weights(setup: &Setup) {
    let folder = tempfile::tempdir().unwrap();
    let (wide, stop) = (Wide::write(folder.path(), 4, 2048), AtomicBool::new(false));
    let model = lowtide::load(&wide.path, &setup.options(), &setup.exact()).unwrap();
    wide.run(&model, 1).unwrap();
    let ((mut answers, answer), (release, mut releases)) = (std::io::pipe().unwrap(), std::io::pipe().unwrap());
    let workers = std::thread::scope(|scope| {
        // Every fork meets a call in progress.
        scope.spawn(|| {
            while !stop.load(Ordering::SeqCst) {
                wide.run(&model, 8).unwrap();
            }
        });
        let workers = [(); 4].map(|()| {
            std::thread::sleep(Duration::from_millis(15));
            fork(|| {
                [1, 8, 3].into_iter().for_each(|batch| wide.run(&model, batch).unwrap());
                (&answer).write_all(b".").unwrap();
                (&release).read_exact(&mut [0]).unwrap();
                model.close();
            })
        });
        stop.store(true, Ordering::SeqCst);
        workers
    });
    drop(answer);
    answers.read_exact(&mut [0; 4]).unwrap();
    let together = workers.into_iter().chain([std::process::id() as i32]).map(proportional_bytes).sum();
    releases.write_all(b"....").unwrap();
    workers.into_iter().for_each(assert_succeeds);
    assert_grew_at_most("five processes, beyond one copy of the weights", wide.weights_bytes, together, 24 * MIB);
    wide.run(&model, 1).unwrap();
}

fn a_child_sleeps_and_wakes(setup: &Setup) {
    let runtime = Runtime::new(&setup.options().with_idle_timeout(Duration::from_millis(200))).unwrap();
    let model = runtime.load(fixture("segmenter.pt"), &setup.exact()).unwrap();
    model.run_one(&picture(200, 200)).unwrap();
    assert_succeeds(fork(|| {
        assert_works(&model);
        wait_until_asleep(&runtime);
        assert_works(&model);
        runtime.close();
    }));
    assert_works(&model);
}

fn a_child_cannot_use_the_gpu(setup: &Setup) {
    let model = setup.load("segmenter.pt");
    assert_works(&model);
    assert_succeeds(fork(|| {
        assert_fails(model.run_one(&picture(20, 26)), ErrorKind::Device, &["fork"]);
        assert_fails(model.run_one(&picture(40, 40)), ErrorKind::Device, &["fork"]);
        model.close();
    }));
    assert_works(&model);
}
