//! What does not fit is refused with the numbers, and what worked before still works.

use std::time::Duration;

use lowtide::ErrorKind::MemoryLimit;
use lowtide::{DType, Model, ModelOptions, Purpose, Runtime, RuntimeOptions, Tensor};

use crate::returned::wait_until_asleep;
use crate::setup::{MIB, Setup, assert_fails, assert_grew_at_most, assert_works, fixture, floats, picture, tokens};
use crate::wide::Wide;

scenarios!(the_planned_total_is_enough, a_model_that_cannot_fit_is_refused_at_load, an_oversized_input_changes_nothing);
scenarios!(models_share_one_arena, a_sleeping_model_keeps_its_room);
scenarios!(cpu: lanes_at_different_shapes_share_the_limit);
scenarios!(cpu: smaller_shapes_fit_where_the_largest_did, other_models_plans_make_way);
scenarios!(cpu: parsed_programs_make_way_and_come_back_from_the_open_files);

fn the_planned_total_is_enough(setup: &Setup) {
    let (path, input, options) = (setup.model("face", "segmenter.pt"), picture(112, 112), ModelOptions::default());
    let planned = lowtide::plan(&path, &setup.options(), &options, &[(&input).into()]).unwrap();
    let load = |limit| lowtide::load(&path, &setup.options().with_memory_limit(limit), &options);
    let model = load(planned.total_bytes).unwrap();
    let first = model.run_one(&input).unwrap().to_array().unwrap();
    (1..setup.count(50, 1000)).for_each(|_| assert_eq!(model.run_one(&input).unwrap().to_array().unwrap(), first));
    let held = model.memory();
    assert!(held.peak_bytes <= planned.total_bytes);
    drop(model);
    let refused = load(held.total_bytes - planned.arena_bytes / 2).and_then(|model| model.run_one(&input));
    assert_fails(refused, MemoryLimit, &["is needed", "is available", "largest owners", "Raise the memory limit"]);
}

fn a_model_that_cannot_fit_is_refused_at_load(setup: &Setup) {
    let folder = tempfile::tempdir().unwrap();
    let wide = Wide::write(folder.path(), 1, 4096);
    let fixed = Runtime::new(&setup.options()).unwrap().memory().total_bytes;
    assert_fails(Runtime::new(&setup.options().with_memory_limit(fixed / 2)), MemoryLimit, &["opening"]);
    let runtime = Runtime::new(&setup.options().with_memory_limit(fixed + 32 * MIB)).unwrap();
    let small = runtime.load(fixture("segmenter.pt"), &setup.exact()).unwrap();
    assert_works(&small);
    let before = setup.peak();
    assert_fails(
        runtime.load(&wide.path, &setup.exact()),
        MemoryLimit,
        &["wide.onnx", "64.0 MiB is needed", "runtime"],
    );
    assert_grew_at_most("peak of a refused load", before, setup.peak(), 4 * MIB);
    assert_works(&small);
}

fn an_oversized_input_changes_nothing(setup: &Setup) {
    let fixed = Runtime::new(&setup.options()).unwrap().memory().total_bytes;
    let huge = [Tensor::placeholder(DType::F32, &[4000, 3, 2000, 2000]).unwrap().into()];
    let model =
        lowtide::load(fixture("segmenter.pt"), &setup.options().with_memory_limit(fixed + 16 * MIB), &setup.exact())
            .unwrap();
    for _ in 0..2 {
        let before = model.memory().entries;
        assert_fails(model.run_one(&picture(600, 600)), MemoryLimit, &["segmenter.pt on 1x3x600x600"]);
        assert_fails(model.reserve(&huge), MemoryLimit, &["is needed"]);
        assert_eq!(model.memory().entries, before);
        assert_works(&model);
    }
}

fn models_share_one_arena(setup: &Setup) {
    let (start, input, path) = (setup.baseline(), picture(300, 300), fixture("segmenter.pt"));
    let one = lowtide::plan(&path, &setup.options(), &setup.exact(), &[(&input).into()]).unwrap();
    let twenty = one.total_bytes + 19 * (one.weights_bytes + one.plan_bytes);
    let runtime = Runtime::new(&setup.options().with_memory_limit(twenty)).unwrap();
    let models: Vec<_> = (0..20).map(|_| runtime.load(&path, &setup.exact()).unwrap()).collect();
    models.iter().for_each(|model| drop(model.run_one(&input).unwrap()));
    assert!(one.arena_bytes > 12 * MIB);
    assert_grew_at_most("twenty models, beyond their weights and one arena", start + twenty, setup.used(), 12 * MIB);
}

/// For the tables with which the segmenter resizes at another shape. It is too little for a second plan.
const SPARE_BYTES: usize = 12 << 10;

/// The segmenter, under a limit of its plan for pictures of this side.
fn reserved_for(side: usize, options: RuntimeOptions, setup: &Setup) -> Model {
    let (path, largest) = (fixture("segmenter.pt"), [picture(side, side).into()]);
    let planned = lowtide::plan(&path, &options, &setup.exact(), &largest).unwrap();
    let model =
        lowtide::load(&path, &options.with_memory_limit(planned.total_bytes + SPARE_BYTES), &setup.exact()).unwrap();
    model.reserve(&largest).unwrap();
    model
}

fn lanes_at_different_shapes_share_the_limit(setup: &Setup) {
    let model = &reserved_for(128, setup.options().with_concurrency(2), setup);
    std::thread::scope(|scope| {
        for input in [picture(128, 128), picture(64, 64)] {
            scope.spawn(move || (0..30).for_each(|_| drop(model.run_one(&input).unwrap())));
        }
    });
}

fn smaller_shapes_fit_where_the_largest_did(setup: &Setup) {
    let arena = |side| {
        let plan =
            lowtide::plan(fixture("segmenter.pt"), &setup.options(), &setup.exact(), &[picture(side, side).into()]);
        plan.unwrap().arena_bytes
    };
    let sides = (8..96).step_by(2);
    // The hard cases are the pictures that take more scratch than larger ones. Which they are depends on the processor.
    let uneven = sides.filter(|&side| arena(side) > arena(side + 2) + SPARE_BYTES);
    let unlimited = setup.load("segmenter.pt");
    for side in uneven.chain([8, 40, 94]) {
        let [got, expected] = [&reserved_for(side + 2, setup.options(), setup), &unlimited]
            .map(|model| floats(&model.run_one(&picture(side, side)).unwrap()));
        assert!(got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() < 1e-4), "at {side}");
    }
}

fn a_sleeping_model_keeps_its_room(setup: &Setup) {
    let folder = tempfile::tempdir().unwrap();
    let wide = Wide::write(folder.path(), 1, 2048);
    let fixed = Runtime::new(&setup.options()).unwrap().memory().total_bytes;
    let options = setup.options().with_memory_limit(fixed + 28 * MIB).with_idle_timeout(Duration::from_millis(50));
    let runtime = Runtime::new(&options).unwrap();
    let sleeper = runtime.load(&wide.path, &setup.exact()).unwrap();
    wide.run(&sleeper, 1).unwrap();
    wait_until_asleep(&runtime);
    assert_fails(runtime.load(&wide.path, &setup.exact()), MemoryLimit, &["the weights of wide.onnx"]);
    wide.run(&sleeper, 1).unwrap();
    wait_until_asleep(&runtime);
    sleeper.close();
    wide.run(&runtime.load(&wide.path, &setup.exact()).unwrap(), 1).unwrap();
}

fn other_models_plans_make_way(setup: &Setup) {
    let folder = tempfile::tempdir().unwrap();
    let wide = Wide::write(folder.path(), 1, 1024);
    let runtime = Runtime::new(&setup.options().with_memory_limit(6 * MIB)).unwrap();
    let encoder = runtime.load(fixture("encoder.pt"), &setup.exact()).unwrap();
    (1..=400).for_each(|len| drop(encoder.run(&[tokens(len).into()]).unwrap()));
    assert!(runtime.memory().total_bytes > 2 * MIB);
    wide.run(&runtime.load(&wide.path, &setup.exact()).unwrap(), 1).unwrap();
}

fn parsed_programs_make_way_and_come_back_from_the_open_files(setup: &Setup) {
    let folder = tempfile::tempdir().unwrap();
    let (first, path) = (Wide::write(folder.path(), 200, 8), folder.path().join("segmenter.pt"));
    std::fs::copy(fixture("segmenter.pt"), &path).unwrap();
    let held = |runtime: &Runtime, purpose| -> usize {
        runtime.memory().entries.iter().filter(|entry| entry.purpose == purpose).map(|entry| entry.bytes).sum()
    };
    let open = |options: RuntimeOptions| {
        let runtime = Runtime::new(&options).unwrap();
        let wide = runtime.load(&first.path, &setup.exact()).unwrap();
        first.run(&wide, 2).unwrap();
        let segmenters: Vec<_> = (0..10).map(|_| runtime.load(&path, &setup.exact()).unwrap()).collect();
        segmenters.iter().for_each(assert_works);
        (runtime, wide, segmenters)
    };
    let (roomy, _wide, _segmenters) = open(setup.options());
    let (programs, weights) = (held(&roomy, Purpose::Program), held(&roomy, Purpose::Weights));
    let (tight, wide, segmenters) =
        open(setup.options().with_memory_limit(roomy.memory().total_bytes - programs * 3 / 4));
    assert!(held(&tight, Purpose::Program) <= programs / 4);

    drop(folder);
    first.run(&wide, 1).unwrap();
    tight.trim().unwrap();
    segmenters.iter().for_each(assert_works);
    assert_eq!(held(&tight, Purpose::Weights), weights, "a second parse must find the weights of the first");
}
