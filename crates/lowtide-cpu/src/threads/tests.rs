//! Tests that the thread pool runs every task once, and that it survives sleep, panics and `fork`.

use std::sync::Barrier;

use super::*;

/// Runs exactly one task on each thread, by making every task wait until all have begun.
fn on_every_thread(pool: &mut ThreadPool, threads: usize, then: impl Fn(usize) + Sync) -> bool {
    let barrier = Barrier::new(threads);
    pool.run(threads as u32, threads, &|_, thread, _| {
        barrier.wait();
        then(thread);
    })
}

#[test]
fn every_task_runs_once_on_an_allowed_thread() {
    let mut pool = ThreadPool::new(4).unwrap();
    for round in 0..3000 {
        let (tasks, threads) = (round % 37, 1 + round % 4);
        let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        assert!(pool.run(tasks as u32, threads, &|task, thread, _| {
            assert!(thread < threads);
            counts[task].fetch_add(1, Relaxed);
        }));
        assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
    }
}

#[test]
fn idle_workers_sleep_and_wake() {
    let mut pool = ThreadPool::new(3).unwrap();
    let deadline = Instant::now() + Duration::from_secs(20);
    while pool.shared.sleepers.load(SeqCst) < 2 {
        assert!(Instant::now() < deadline, "the workers are still awake");
        std::thread::sleep(SPIN_TIME);
    }
    assert!(on_every_thread(&mut pool, 3, |_| ()));
}

#[test]
fn a_panic_in_a_worker_is_reported_and_the_pool_goes_on() {
    let mut pool = ThreadPool::new(2).unwrap();
    assert!(!on_every_thread(&mut pool, 2, |thread| assert_eq!(thread, 0, "this panic is the test's")));
    assert!(on_every_thread(&mut pool, 2, |_| ()));
}

#[test]
fn a_child_forked_in_the_middle_of_a_round_gets_new_workers() {
    let mut pool = ThreadPool::new(3).unwrap();
    assert!(on_every_thread(&mut pool, 3, |_| ()));
    // The child is given the worst state that it could inherit: an open round, a worker in it, and a lock that nobody
    // will release.
    let shared = pool.shared.clone();
    let sleep_lock = shared.sleep_lock.lock().unwrap();
    // SAFETY: the child uses only the pool, and leaves through `_exit` without running the parent's cleanup.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(20);
            shared.state.0.fetch_add(OPEN + 1, SeqCst);
            let works = pool.restart_after_fork().is_ok() && on_every_thread(&mut pool, 3, |_| ());
            drop(pool);
            libc::_exit(i32::from(!works));
        }
        drop(sleep_lock);
        let mut status = -1;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        assert_eq!(status, 0);
    }
    assert!(on_every_thread(&mut pool, 3, |_| ()));
}
