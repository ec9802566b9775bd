//! A driver that fails, a GPU that is full and a damaged kernel cache give errors or right answers.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_int};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use lowtide::{Device, ErrorKind, ModelOptions, Result, Runtime, Tensor};

use crate::driver::{Behind, alive, new_cache, step_in, with_failing_call};
use crate::forks::{assert_succeeds, fork};
use crate::returned::wait_until_asleep;
use crate::setup::{MIB, Setup, assert_fails, assert_grew_at_most, assert_works, fixture, isolated, picture};
use crate::wide::Wide;

scenarios!(gpu: any_driver_call_may_fail, another_process_may_fill_the_gpu, the_kernel_cache_may_be_damaged_or_shared);
scenarios!(gpu: new_shapes_seldom_compile);

/// Gives a step a second try, and notes whether it needed one.
fn retrying<T>(failed: &mut bool, step: impl Fn() -> Result<T>) -> T {
    step().unwrap_or_else(|error| {
        assert!(error.kind() == ErrorKind::MemoryLimit && error.message().contains("(in cu"), "{error:?}");
        *failed = true;
        step().unwrap()
    })
}

/// Goes through a runtime's life once for each of its driver calls, with that call failing.
fn fail_each_call(setup: &Setup, same: impl Fn(&Tensor, &Tensor) -> bool) {
    let folder = tempfile::tempdir().unwrap();
    let wide = Wide::write(folder.path(), 3, 64);
    // The large one takes several pages of arena.
    let (small, large) = (wide.input(1), wide.input(10_000));
    let life = |failed: &mut bool| {
        let runtime = retrying(failed, || Runtime::new(&setup.options()));
        let model = retrying(failed, || runtime.load(&wide.path, &setup.exact()));
        let first = retrying(failed, || model.run_one(&small));
        let second = retrying(failed, || model.run_one(&runtime.copy_to_device(&large)?)?.to_host());
        retrying(failed, || runtime.trim());
        let third = retrying(failed, || model.run_one(&small));
        runtime.close();
        assert_eq!(runtime.memory().total_bytes, 0);
        [first, second, third]
    };
    let (before, expected) = (alive(), life(&mut false));
    let (mut calls, mut errors, mut functions) = (0, 0, BTreeSet::new());
    loop {
        let (mut failed, mut results) = (false, None);
        let Some(function) = with_failing_call(calls, || results = Some(life(&mut failed))) else { break };
        let is_right = results.unwrap().iter().zip(&expected).all(|(result, expected)| same(result, expected));
        assert!(is_right, "a result changed after {function} failed in call {calls}");
        assert_eq!(alive(), before, "left after {function} failed in call {calls}");
        (calls, errors) = (calls + 1, errors + usize::from(failed));
        functions.insert(function);
    }
    eprintln!("{calls} calls of {} functions failed in turn, and {errors} gave an error", functions.len());
    assert!(functions.len() >= 35 && errors > calls / 3);
}

fn any_driver_call_may_fail(setup: &Setup) {
    step_in(Behind::Gpu);
    let start = setup.used();
    // This keeps the context, which is slow to make.
    let kept = setup.load("segmenter.pt");
    assert_works(&kept);
    let held = setup.used();
    fail_each_call(setup, |result, expected| result.as_bytes() == expected.as_bytes());
    assert_grew_at_most("left by failed driver calls", held, setup.used(), 4 * MIB);
    drop(kept);
    assert_grew_at_most("left after close", start, setup.used(), 5 * MIB);
}

#[test]
#[ignore = "needs NVRTC"]
fn any_call_of_a_pretended_driver_may_fail() {
    isolated(concat!(module_path!(), "::any_call_of_a_pretended_driver_may_fail"), Device::Cuda(0), |setup| {
        step_in(Behind::Nothing);
        let _cache = new_cache();
        fail_each_call(setup, |result, expected| result.shape() == expected.shape());
    });
}

/// Takes all of the GPU's memory, until the process ends.
fn fill_the_gpu() {
    // SAFETY: each function takes two words at most, and writes only through those that are pointers.
    unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        let call = |name: &CStr, first: usize, second: usize| {
            let function: unsafe extern "C" fn(usize, usize) -> c_int =
                std::mem::transmute(libc::dlsym(driver, name.as_ptr()));
            function(first, second) == 0
        };
        let mut handle = 0usize;
        assert!(call(c"cuInit", 0, 0) && call(c"cuDevicePrimaryCtxRetain", &raw mut handle as usize, 0));
        assert!(call(c"cuCtxSetCurrent", handle, 0));
        for bytes in [4096 * MIB, 128 * MIB, 2 * MIB] {
            while call(c"cuMemAlloc_v2", &raw mut handle as usize, bytes) {}
        }
    }
}

/// Starts a process, before this one opens the GPU, that will keep the GPU full during some work.
fn rival() -> impl FnOnce(&dyn Fn()) {
    let ((orders, mut order), (mut answers, answer)) = (std::io::pipe().unwrap(), std::io::pipe().unwrap());
    let child = fork(|| {
        (&orders).read_exact(&mut [0]).unwrap();
        fill_the_gpu();
        (&answer).write_all(b".").unwrap();
        (&orders).read_exact(&mut [0]).unwrap();
    });
    move |work| {
        order.write_all(b".").unwrap();
        answers.read_exact(&mut [0]).unwrap();
        work();
        order.write_all(b".").unwrap();
        assert_succeeds(child);
    }
}

fn another_process_may_fill_the_gpu(setup: &Setup) {
    let ([before_opening, while_running, while_asleep], start) = ([(); 3].map(|()| rival()), setup.used());
    let full = ["the GPU is out of memory", "nvidia-smi"];
    before_opening(&|| assert_fails(Runtime::new(&setup.options()), ErrorKind::MemoryLimit, &full));

    let (model, large) = (setup.load("segmenter.pt"), picture(1000, 1000));
    assert_works(&model);
    while_running(&|| {
        assert_fails(model.run_one(&large), ErrorKind::MemoryLimit, &full);
        assert_works(&model);
    });
    model.run_one(&large).unwrap();
    drop(model);

    let options = setup.options().with_idle_timeout(Duration::from_millis(100));
    let model = lowtide::load(fixture("segmenter.pt"), &options, &setup.exact()).unwrap();
    wait_until_asleep(model.runtime());
    while_asleep(&|| assert_fails(model.run_one(&picture(20, 26)), ErrorKind::MemoryLimit, &full));
    assert_works(&model);
    drop(model);
    assert_grew_at_most("left after close", start, setup.used(), 5 * MIB);
}

fn kernels(cache: &Path) -> Vec<PathBuf> {
    std::fs::read_dir(cache.join("kernels")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn the_kernel_cache_may_be_damaged_or_shared(setup: &Setup) {
    let (cache, run) = (new_cache(), || assert_works(&setup.load("segmenter.pt")));
    [fork(run), fork(run)].into_iter().for_each(assert_succeeds);
    let files = kernels(cache.path());
    assert!(files.len() > 2 && files.iter().all(|file| file.extension().unwrap() == "kernel"));
    for (index, file) in files.iter().enumerate() {
        let mut bytes = std::fs::read(file).unwrap();
        let middle = bytes.len() / 2;
        if index % 2 == 0 {
            bytes.truncate(middle)
        } else {
            bytes[middle] ^= 0x10
        }
        std::fs::write(file, bytes).unwrap();
    }
    run();
    // Permissions would not stop root from writing, but a file in the folder's place does.
    std::fs::remove_dir_all(cache.path().join("kernels")).unwrap();
    std::fs::write(cache.path().join("kernels"), "").unwrap();
    run();
}

fn new_shapes_seldom_compile(setup: &Setup) {
    let cache = new_cache();
    let model =
        lowtide::load(setup.model("resnet50", "segmenter.pt"), &setup.options(), &ModelOptions::default()).unwrap();
    let compiled = (160..=260).rev().map(|side| {
        model.run_one(&picture(side, side + side % 7)).unwrap();
        kernels(cache.path()).len()
    });
    let counts = compiled.collect::<BTreeSet<_>>();
    eprintln!("{} of 100 new shapes compiled a kernel; the cache held {counts:?}", counts.len() - 1);
    assert!(counts.len() - 1 <= 10);
}
