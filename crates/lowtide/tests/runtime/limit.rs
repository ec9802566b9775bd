//! What does not fit is refused with the numbers, and what worked before still works.

use lowtide::ErrorKind::MemoryLimit;
use lowtide::{DType, ModelOptions, Runtime, Tensor};

use crate::setup::{MIB, Setup, assert_fails, assert_grew_at_most, assert_works, fixture, picture};
use crate::wide::Wide;

scenarios!(the_planned_total_is_enough, a_model_that_cannot_fit_is_refused_at_load, an_oversized_input_changes_nothing);
scenarios!(models_share_one_arena);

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
