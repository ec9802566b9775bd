//! Trimming, idleness and closing give the memory back.

use std::time::{Duration, Instant};

use lowtide::{Device, ModelOptions, Purpose, Runtime};

use crate::setup::{MIB, Setup, assert_grew_at_most, assert_works, fixture, handles, picture, process, tokens};
use crate::wide::Wide;

scenarios!(trim_returns_arenas_and_plans, an_idle_runtime_returns_everything, closing_one_model_leaves_the_others);
scenarios!(reloading_leaves_nothing);
scenarios!(cpu: closing_one_model_leaves_what_another_reserved);

fn trim_returns_arenas_and_plans(setup: &Setup) {
    let model = setup.load("segmenter.pt");
    assert_works(&model);
    let small = setup.used();
    drop(model.run_one(&picture(500, 500)).unwrap());
    assert!(setup.used() > small + 30 * MIB);
    model.runtime().trim().unwrap();
    assert_grew_at_most("left after trim", small, setup.used(), 4 * MIB);
    assert!(
        model
            .memory()
            .entries
            .iter()
            .all(|entry| matches!(entry.purpose, Purpose::Device | Purpose::Weights | Purpose::Program))
    );
    assert_works(&model);
}

pub fn wait_until_asleep(runtime: &Runtime) {
    let start = Instant::now();
    while runtime.memory().total_bytes > 0 {
        assert!(start.elapsed() < Duration::from_secs(60), "the runtime never went to sleep");
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn an_idle_runtime_returns_everything(setup: &Setup) {
    let folder = tempfile::tempdir().unwrap();
    let (wide, start, threads) = (Wide::write(folder.path(), 2, 2048), setup.baseline(), process().threads);
    let runtime = Runtime::new(&setup.options().with_idle_timeout(Duration::from_millis(400))).unwrap();
    let large = runtime.load(&wide.path, &setup.exact()).unwrap();
    let (model, input) =
        (runtime.load(setup.model("resnet50", "segmenter.pt"), &ModelOptions::default()).unwrap(), picture(224, 224));
    let first = model.run_one(&input).unwrap().to_array().unwrap();
    for _ in 0..3 {
        wide.run(&large, 1).unwrap();
        wait_until_asleep(&runtime);
        std::thread::sleep(Duration::from_millis(300));
        assert_grew_at_most("held while asleep", start, setup.used(), 5 * MIB);
        let woken = Instant::now();
        assert_eq!(model.run_one(&input).unwrap().to_array().unwrap(), first);
        eprintln!("the first call after sleep: {:.0?}", woken.elapsed());
    }
    runtime.close();
    assert!(setup.device != Device::Cpu || process().threads == threads);
}

fn closing_one_model_leaves_the_others(setup: &Setup) {
    let runtime = Runtime::new(&setup.options()).unwrap();
    let load = || runtime.load(fixture("segmenter.pt"), &setup.exact()).unwrap();
    let kept = load();
    assert_works(&kept);
    let (before, used) = (runtime.memory(), setup.used());
    let closed = load();
    drop(closed.run_one(&picture(500, 500)).unwrap());
    closed.close();
    assert_grew_at_most("left by the closed model", used, setup.used(), 4 * MIB);
    assert_eq!(runtime.memory().entries, before.entries);
    assert_works(&kept);
}

fn closing_one_model_leaves_what_another_reserved(setup: &Setup) {
    let runtime = Runtime::new(&setup.options()).unwrap();
    let [_kept, closed] = [400, 420].map(|side| {
        let model = runtime.load(fixture("segmenter.pt"), &setup.exact()).unwrap();
        model.reserve(&[picture(side, side).into()]).map(|()| model).unwrap()
    });
    let (reserved, used) = (runtime.memory().total_bytes, setup.used());
    closed.close();
    let freed = reserved - runtime.memory().total_bytes;
    assert!(reserved - freed > 16 * MIB && setup.used() + freed + 6 * MIB > used);
}

fn reloading_leaves_nothing(setup: &Setup) {
    let folder = tempfile::tempdir().unwrap();
    let whole = std::fs::read(fixture("segmenter.pt")).unwrap();
    let broken = [&whole[..whole.len() / 2], b"<html></html>", b""].map(|bytes| {
        let path = folder.path().join(format!("broken-{}", bytes.len()));
        std::fs::write(&path, bytes).map(|()| path).unwrap()
    });
    let sizes = (1..=15).map(|size| (tempfile::tempdir_in(&folder).unwrap().keep(), size));
    let wides: Vec<_> = sizes.map(|(folder, size)| Wide::write(&folder, 1 + size % 3, size * size * 3)).collect();
    let round = || {
        let runtime = Runtime::new(&setup.options()).unwrap();
        let load = |path: &_| runtime.load(path, &setup.exact());
        assert!(broken.iter().all(|path| load(path).is_err()));
        let segmenter = load(&fixture("segmenter.pt")).unwrap();
        wides.iter().for_each(|wide| wide.run(&load(&wide.path).unwrap(), 2).unwrap());
        load(&fixture("encoder.pt")).unwrap().run(&[tokens(40).into()]).unwrap();
        assert_works(&segmenter);
    };
    // The first round brings in code, and the C library's cached thread stack and heap.
    let (start, resident) = (setup.used(), process().resident_bytes);
    round();
    let (before, warm) = (handles(), process().resident_bytes);
    // A GPU takes a fifth of a second to open.
    let rounds = if setup.device == Device::Cpu { setup.count(20, 1000) } else { setup.count(3, 30) };
    (1..rounds).for_each(|_| round());
    assert_grew_at_most(&format!("left after {rounds} rounds"), start, setup.used(), 10 * MIB);
    assert_grew_at_most("resident since the first round", warm, process().resident_bytes, 4 * MIB);
    eprintln!("resident since the start: {:.1} MiB", (process().resident_bytes - resident) as f64 / MIB as f64);
    assert_eq!(handles()[..2], before[..2]);
    assert!(setup.device != Device::Cpu || handles()[2] <= before[2]);
}
