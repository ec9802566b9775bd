//! Memory is known beforehand, and depends on the largest shape alone.

use std::time::Instant;

use lowtide::{Argument, DType, Device, ModelOptions, Purpose, Tensor};

use crate::hooks::allocations_in;
use crate::setup::{MIB, Setup, assert_grew_at_most, fixture, picture, process, tokens};
use crate::wide::Wide;

scenarios!(a_warm_call_allocates_nothing, calls_add_nothing, picture_sizes_add_nothing, text_lengths_add_nothing);
scenarios!(new_shapes_reuse_the_weights, reserve_takes_the_memory_at_once);
scenarios!(cpu: weights_cut_to_a_shape_go_with_its_plan, loading_has_no_peak, load_time_follows_the_node_count);
scenarios!(cpu: tables_made_while_tracing_are_not_kept);

fn a_warm_call_allocates_nothing(setup: &Setup) {
    let model = lowtide::load(setup.model("face", "segmenter.pt"), &setup.options(), &ModelOptions::default()).unwrap();
    let host = picture(112, 112);
    for input in [&host, &model.runtime().copy_to_device(&host).unwrap()] {
        let mut outputs = [(); 2].map(|()| model.run_one(input).unwrap());
        let warm = allocations_in(|| {
            for call in 0..10 {
                model.run_into(&[input.into()], &mut [outputs[call % 2].view_mut()]).unwrap();
            }
        });
        assert_eq!(warm, 0);
        assert!(allocations_in(|| drop(model.run_one(input))) > 0, "the counter must see a result being made");
    }
}

fn calls_add_nothing(setup: &Setup) {
    let start = setup.used();
    let (path, input, options) = (setup.model("face", "segmenter.pt"), picture(112, 112), ModelOptions::default());
    let planned = lowtide::plan(&path, &setup.options(), &options, &[(&input).into()]).unwrap();
    let model = lowtide::load(&path, &setup.options(), &options).unwrap();
    let mut output = model.run_one(&input).unwrap();
    let first = output.to_array().unwrap();
    let warm = setup.used();
    // The plan leaves out the pages of lowtide's own code, which the first call brings in, and on a GPU what the driver
    // counts against no process.
    let code = if setup.device == Device::Cpu { 12 * MIB } else { 5 * MIB };
    assert_grew_at_most("held after the first call", start, warm, planned.total_bytes + code);
    let calls = setup.count(100, if setup.device == Device::Cpu { 1000 } else { 10_000 });
    (0..calls).for_each(|_| model.run_into(&[(&input).into()], &mut [output.view_mut()]).unwrap());
    assert_grew_at_most(&format!("added by {calls} calls"), warm, setup.used(), MIB / 4);
    assert_eq!(output.to_array().unwrap(), first);
    eprintln!("{}", model.memory());
    model.close();
    assert_grew_at_most("left after close", start, setup.used(), code);
}

/// Runs or plans `count` sets of arguments, and checks the peak against the plan for the last, which is the largest.
fn sweep(setup: &Setup, model: [&str; 2], count: usize, arguments: impl Fn(usize) -> Vec<Argument<'static>>) {
    let (path, start, options) = (setup.model(model[0], model[1]), setup.baseline(), ModelOptions::default());
    let planned = lowtide::plan(&path, &setup.options(), &options, &arguments(count - 1)).unwrap();
    let model = lowtide::load(&path, &setup.options(), &options).unwrap();
    (0..count).for_each(|index| drop(model.run(&arguments(index)).unwrap()));
    // The arguments and results are the caller's, and on the host.
    let given: usize =
        arguments(count - 1).iter().flat_map(|argument| argument.value.tensors()).map(Tensor::bytes).sum();
    let callers = if setup.device == Device::Cpu { given + planned.output_bytes } else { 0 };
    assert_grew_at_most(
        &format!("peak over {count} shapes, beyond the largest plan"),
        start + planned.total_bytes + callers,
        setup.peak(),
        10 * MIB,
    );
}

fn picture_sizes_add_nothing(setup: &Setup) {
    let count = setup.count(300, 5000);
    let largest = setup.count(200, 512);
    sweep(setup, ["unet", "segmenter.pt"], count, |index| {
        // Mostly small, so that it ends in minutes on a CPU, with a larger one now and then.
        let size = match index {
            _ if index == count - 1 => [largest; 2],
            _ if index % 250 == 249 => [largest - 1 - index / 250, 100 + index * 7 % (largest - 100)],
            _ => [16 + index % 71, 16 + index / 71],
        };
        vec![picture(size[0], size[1]).into()]
    });
}

fn text_lengths_add_nothing(setup: &Setup) {
    sweep(setup, ["minilm", "encoder.pt"], 512, |index| {
        let mask = setup.is_stress().then(|| Tensor::from_vec(vec![1i64; index + 1], &[1, index + 1]).unwrap());
        [tokens(index + 1)].into_iter().chain(mask).map(Argument::from).collect()
    });
}

fn new_shapes_reuse_the_weights(setup: &Setup) {
    let model =
        lowtide::load(setup.model("resnet50", "segmenter.pt"), &setup.options(), &ModelOptions::default()).unwrap();
    let plan = |side| {
        let (arguments, start) =
            ([Tensor::placeholder(DType::F32, &[1, 3, side, side]).unwrap().into()], Instant::now());
        model.output_types(&arguments).unwrap();
        start.elapsed()
    };
    let weights = || model.memory().entries.iter().find(|entry| entry.purpose == Purpose::Weights).unwrap().bytes;
    plan(224);
    let first = weights();
    let mut times: Vec<_> = (200..215).map(plan).collect();
    times.sort();
    eprintln!("planning a new shape: {:.1?}", times[times.len() / 2]);
    model.runtime().trim().unwrap();
    assert_eq!(weights(), first);
}

fn weights_cut_to_a_shape_go_with_its_plan(setup: &Setup) {
    let mut options = setup.exact();
    options.entry = Some("relative".into());
    let model = lowtide::load(fixture("encoder.pt"), &setup.options().with_memory_limit(2 * MIB), &options).unwrap();
    (1..=512).for_each(|len| assert_eq!(model.run_one(&tokens(len)).unwrap().shape(), [1, len, len]));
    model.runtime().trim().unwrap();
    assert!(model.memory().total_bytes < MIB / 4);
}

fn tables_made_while_tracing_are_not_kept(setup: &Setup) {
    let (start, mut options) = (setup.baseline(), setup.exact());
    options.entry = Some("numbered".into());
    let model = lowtide::load(fixture("encoder.pt"), &setup.options(), &options).unwrap();
    (1..=100).for_each(|len| assert_eq!(model.run_one(&tokens(len)).unwrap().shape(), [1, len]));
    assert_grew_at_most("100 lengths", start, setup.used(), 10 * MIB);
}

fn reserve_takes_the_memory_at_once(setup: &Setup) {
    setup.baseline();
    let (path, options) = (setup.model("unet", "segmenter.pt"), setup.options().with_concurrency(2));
    let largest = [Tensor::placeholder(DType::F32, &[1, 3, 320, 320]).unwrap().into()];
    let planned = lowtide::plan(&path, &options, &ModelOptions::default(), &largest).unwrap();
    let model = lowtide::load(&path, &options, &ModelOptions::default()).unwrap();
    let loaded = setup.used();
    model.reserve(&largest).unwrap();
    let reserved = setup.used();
    assert!(reserved + 2 * MIB >= loaded + planned.arena_bytes && planned.arena_bytes > 16 * MIB);
    std::thread::scope(|scope| {
        [320, 200]
            .map(|side| {
                let model = &model;
                scope.spawn(move || drop(model.run_one(&picture(side, side)).unwrap()))
            })
            .into_iter()
            .for_each(|caller| caller.join().unwrap())
    });
    assert_grew_at_most("added by calls after reserve", reserved, setup.used(), 6 * MIB);
}

fn loading_has_no_peak(setup: &Setup) {
    let folder = tempfile::tempdir().unwrap();
    // Under stress it is over 4 GiB, so that no offset fits in 32 bits.
    let wide = Wide::write(folder.path(), setup.count(2, 17), setup.count(4096, 8192));
    wide.run(&lowtide::load(&wide.path, &setup.options(), &setup.exact()).unwrap(), 1).unwrap();
    assert_grew_at_most("peak of the whole process", 0, process().peak_resident_bytes, wide.weights_bytes + 30 * MIB);
}

/// Counts allocations, which follow the work done and do not depend on the machine's load as time does.
fn load_time_follows_the_node_count(setup: &Setup) {
    let folder = tempfile::tempdir().unwrap();
    let [small, large] = [1, 10].map(|factor| {
        let (wide, start) = (Wide::write(folder.path(), factor * setup.count(300, 5000), 8), Instant::now());
        let work = allocations_in(|| {
            wide.run(&lowtide::load(&wide.path, &setup.options(), &setup.exact()).unwrap(), 1).unwrap()
        });
        eprintln!("{factor} x the nodes: {work} allocations, {:.1?}", start.elapsed());
        work
    });
    assert!(large < 12 * small);
}
