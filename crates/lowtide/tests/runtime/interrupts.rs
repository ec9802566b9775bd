//! Work can be stopped part of the way through, and work that is held up holds up no other.

use std::sync::Barrier;
use std::time::Duration;

use lowtide::ErrorKind::{Closed, Interrupted};
use lowtide::{DType, Model, Result, Runtime, Tensor, interruptible};

use crate::setup::{Setup, assert_fails, assert_works, fixture, picture};
use crate::wide::Wide;

scenarios!(cpu: an_interrupted_call_leaves_the_model_usable, a_wait_for_a_lane_can_be_interrupted);
scenarios!(cpu: closing_or_reserving_one_model_stops_no_other);
scenarios!(interrupted_loading_and_planning_hold_nothing, planning_holds_up_no_warm_call);

/// Repeats `work` until the first time that it asks whether to stop, and answers yes after running `meanwhile`.
fn interrupt(meanwhile: impl Fn(), mut work: impl FnMut() -> Result<()>) {
    let should_stop = || {
        meanwhile();
        true
    };
    let outcome = interruptible(&should_stop, || std::iter::repeat_with(&mut work).collect::<Result<()>>());
    assert_fails(outcome, Interrupted, &["interrupted"]);
}

/// Runs `check` while another thread is stuck in the middle of `work`.
fn while_stuck_in(work: impl FnMut() -> Result<()> + Send, check: impl FnOnce()) {
    let barrier = Barrier::new(2);
    std::thread::scope(|scope| {
        scope.spawn(|| interrupt(|| (0..2).for_each(|_| _ = barrier.wait()), work));
        barrier.wait();
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check));
        barrier.wait();
        outcome.unwrap();
    });
}

/// A call at a planned shape, which asks whether to stop only while it holds its lane.
fn warm_call(model: &Model) -> impl FnMut() -> Result<()> + Send {
    let input = picture(64, 64);
    model.run_one(&input).unwrap();
    move || model.run_one(&input).map(drop)
}

/// Plans a new shape each time.
fn planning(model: &Model) -> impl FnMut() -> Result<()> + Send {
    let mut side = 30;
    move || {
        side += 1;
        model.output_types(&[Tensor::placeholder(DType::F32, &[1, 3, 30, side])?.into()]).map(drop)
    }
}

fn an_interrupted_call_leaves_the_model_usable(setup: &Setup) {
    let model = setup.load("segmenter.pt");
    for _ in 0..5 {
        interrupt(|| (), warm_call(&model));
        assert_works(&model);
    }
}

fn a_wait_for_a_lane_can_be_interrupted(setup: &Setup) {
    let model = setup.load("segmenter.pt");
    let waiting = warm_call(&model);
    while_stuck_in(warm_call(&model), || interrupt(|| (), waiting));
    assert_works(&model);
}

fn interrupted_loading_and_planning_hold_nothing(setup: &Setup) {
    let folder = tempfile::tempdir().unwrap();
    let (wide, runtime) = (Wide::write(folder.path(), 300, 64), Runtime::new(&setup.options()).unwrap());
    let empty = runtime.memory().entries;
    for _ in 0..5 {
        interrupt(|| (), || runtime.load(&wide.path, &setup.exact()).map(drop));
        assert_eq!(runtime.memory().entries, empty);
        let (model, mut batch) = (runtime.load(&wide.path, &setup.exact()).unwrap(), 0);
        interrupt(
            || (),
            || {
                batch += 1;
                model.output_types(&[wide.input(batch).into()]).map(drop)
            },
        );
        wide.run(&model, batch).unwrap();
    }
}

fn planning_holds_up_no_warm_call(setup: &Setup) {
    let model = setup.load("segmenter.pt");
    assert_works(&model);
    let mut plan = planning(&model);
    // It also keeps the shape of `assert_works` among the recently used.
    let work = || plan().and_then(|()| model.output_types(&[picture(20, 26).into()]).map(drop));
    let runtime = model.runtime();
    while_stuck_in(work, || {
        assert_works(&model);
        assert_works(&runtime.load(fixture("segmenter.pt"), &setup.exact()).unwrap());
    });
}

fn closing_or_reserving_one_model_stops_no_other(setup: &Setup) {
    let runtime = Runtime::new(&setup.options().with_concurrency(2)).unwrap();
    let [busy, reserved, other] = [(); 3].map(|()| runtime.load(fixture("segmenter.pt"), &setup.exact()).unwrap());
    std::thread::scope(|scope| {
        while_stuck_in(warm_call(&busy), || {
            let closer = scope.spawn(|| busy.close());
            let reserver = scope.spawn(|| reserved.reserve(&[picture(32, 32).into()]).unwrap());
            for _ in 0..20 {
                std::thread::sleep(Duration::from_millis(5));
                assert_works(&other);
            }
            assert!(!closer.is_finished() && !reserver.is_finished());
        });
    });
    assert_fails(busy.run_one(&picture(20, 26)), Closed, &["segmenter.pt is closed"]);
}
