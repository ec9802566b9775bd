//! lowtide beside other runtimes and other code on one GPU. The driver is pretended, so this shows only what lowtide
//! asks of it. `python/tests/test_gpu.py` has real neighbours.

use std::time::Duration;

use lowtide::{Blob, DType, Device, ErrorKind, ModelOptions, Runtime, RuntimeOptions, Tensor};

use super::pretended::{CAPTURE_MODE, Card, H100, gpu};
use super::{Behind, new_cache, step_in};
use crate::returned::wait_until_asleep;
use crate::setup::{MIB, Setup, assert_fails, isolated};
use crate::wide::Wide;

macro_rules! pretending {
    ($($(#[$attribute:meta])* $test:ident: $scenario:ident,)+) => {$(
        #[test]
        $(#[$attribute])*
        fn $test() {
            isolated(concat!(module_path!(), "::", stringify!($test)), Device::Cuda(0), |setup| {
                step_in(Behind::Nothing);
                let _cache = new_cache();
                $scenario(setup);
            });
        }
    )+};
}

pretending! {
    the_stack_limit_is_lowered_only_on_request_and_is_restored: stack_limit,
    the_context_passes_to_the_next_runtime_outside_its_limit: inheritance,
    a_limit_that_was_enough_stays_enough_after_sleep: sleep,
    a_failed_free_is_tried_again_before_more_is_allocated: failed_free,
    plan_is_for_the_card_that_is_present_or_for_all: planned_cards,
    #[ignore = "needs NVRTC"] nothing_spoils_a_neighbours_capture: capture,
    #[ignore = "needs NVRTC"] clusters_shrink_to_what_the_driver_allows: clusters,
}

const CONTEXT_BYTES: usize = 254 * MIB;
const STACKS_BYTES: usize = 264 * MIB;
const BRIEF: Duration = Duration::from_millis(50);

fn lowering(mut options: RuntimeOptions) -> RuntimeOptions {
    options.keep_cuda_stack_limit = false;
    options
}

fn open(options: RuntimeOptions) -> Runtime {
    Runtime::new(&options).unwrap()
}

fn inherited(runtime: &Runtime) -> usize {
    runtime.memory().entries.iter().filter(|entry| &*entry.owner == "inherited context").map(|entry| entry.bytes).sum()
}

/// Wakes the runtime, and gives a result that holds the context.
fn copy(runtime: &Runtime) -> lowtide::Result<Tensor<'static>> {
    runtime.copy_to_device(&Tensor::zeros(DType::F32, &[4])?)
}

fn stack_limit(setup: &Setup) {
    let usual = open(setup.options());
    let latecomer = open(lowering(setup.options()));
    assert_eq!(gpu().stack_limit, 1024);
    drop((usual, latecomer));

    let ([first, second], usual) = ([(); 2].map(|()| open(lowering(setup.options()))), open(setup.options()));
    drop(first);
    assert_eq!((gpu().stack_limit, inherited(&second)), (0, CONTEXT_BYTES));
    drop(second);
    assert_eq!((gpu().stack_limit, inherited(&usual)), (1024, CONTEXT_BYTES + STACKS_BYTES));
    drop(usual);

    // Stacks are not allocated just to be freed with the context.
    drop(open(lowering(setup.options())));
    assert_eq!(gpu().stack_limit, 0);

    for (set_by_neighbour, afterwards) in [(96, 1024), (4096, 4096)] {
        let runtime = open(lowering(setup.options()));
        gpu().users += 1;
        gpu().stack_limit = set_by_neighbour;
        drop(runtime);
        assert_eq!(gpu().stack_limit, afterwards);
        gpu().users -= 1;
    }

    let sleeper = open(lowering(setup.options()).with_idle_timeout(BRIEF));
    let _result = copy(&sleeper).unwrap();
    wait_until_asleep(&sleeper);
    assert_eq!(gpu().stack_limit, 1024);
}

fn inheritance(setup: &Setup) {
    let small = || setup.options().with_memory_limit(32 * MIB);
    assert_fails(Runtime::new(&small()), ErrorKind::MemoryLimit, &["opening"]);
    assert_eq!(gpu().contexts_made, 0);

    let (maker, heirs) = (open(setup.options()), [open(small()), open(small())]);
    let whole = maker.memory().total_bytes;
    assert_eq!(heirs.each_ref().map(inherited), [0, 0]);
    maker.close();
    assert_eq!((heirs[0].memory().total_bytes, inherited(&heirs[1])), (whole, 0));
    let folder = tempfile::tempdir().unwrap();
    let load = |layers| heirs[0].load(Wide::write(folder.path(), layers, 1024).path, &ModelOptions::default());
    load(1).unwrap();
    assert_fails(load(8), ErrorKind::MemoryLimit, &["limit of 32.0 MiB"]);
    heirs[0].close();
    assert_eq!([heirs[0].memory().total_bytes, heirs[1].memory().total_bytes], [0, whole]);

    let result = copy(&heirs[1]).unwrap();
    drop(heirs);
    assert_eq!(open(small()).memory().total_bytes, whole);
    drop(result);
    assert_eq!(gpu().users, 0);

    // A framework's context is the framework's.
    gpu().users += 1;
    assert_eq!(inherited(&open(small())), 0);
}

fn sleep(setup: &Setup) {
    let maker = open(setup.options());
    let whole = maker.memory().total_bytes;
    let heir = open(setup.options().with_memory_limit(32 * MIB).with_idle_timeout(BRIEF));
    drop(maker);
    wait_until_asleep(&heir);
    assert_eq!(gpu().users, 0);
    copy(&heir).unwrap();
    assert_eq!(gpu().contexts_made, 2);
    drop(heir);

    // A maker that wakes in another's context may be its last holder later, so it leaves the context's room alone.
    let maker = open(setup.options().with_memory_limit(whole + 8 * MIB).with_idle_timeout(BRIEF));
    wait_until_asleep(&maker);
    let (_other, folder) = (open(setup.options()), tempfile::tempdir().unwrap());
    let loaded = maker.load(Wide::write(folder.path(), 8, 1024).path, &ModelOptions::default());
    assert_fails(loaded, ErrorKind::MemoryLimit, &["is needed"]);
}

fn failed_free(setup: &Setup) {
    let runtime = open(setup.options());
    gpu().refused_frees = 2;
    drop(copy(&runtime).unwrap());
    assert_fails(copy(&runtime), ErrorKind::Device, &["freeing GPU memory", "cuMemFree"]);
    drop(copy(&runtime).unwrap());
    assert_eq!(gpu().buffers.len(), 0);

    gpu().refused_frees = 1;
    drop(copy(&runtime).unwrap());
    drop(runtime);
    assert_eq!(gpu().buffers.len(), 0);

    // The address belongs to a neighbour by the time of the second try.
    let runtime = open(setup.options());
    gpu().refused_frees = 1;
    let address = copy(&runtime).unwrap().address();
    gpu().buffers.insert(address, usize::MAX);
    drop(runtime);
    assert!(gpu().buffers.contains_key(&address));
}

fn planned_cards(setup: &Setup) {
    let cards: [(&str, Card); 5] = [
        ("T4", [75, 40, 1024, 64 << 10]),
        ("A100", [80, 108, 2048, 163 << 10]),
        ("A10", [86, 72, 1536, 99 << 10]),
        ("RTX 4090", [89, 128, 1536, 99 << 10]),
        ("H100", H100),
    ];
    let folder = tempfile::tempdir().unwrap();
    // Each lane has scratch, which differs from card to card.
    let (wide, mut options) = (Wide::write(folder.path(), 1, 2048), setup.options().with_concurrency(64));
    let input = wide.input(64);
    let plan = |options: &RuntimeOptions| {
        lowtide::plan(&wide.path, options, &ModelOptions::default(), &[(&input).into()]).unwrap()
    };
    let for_any = plan(&options);
    assert!(!gpu().is_started, "a child that is forked after planning could not use the GPU");
    gpu().is_started = true;
    for (name, card) in cards {
        gpu().card = card;
        let (present, named) = (plan(&options), plan(&options.clone().with_card(name)));
        assert_eq!((present.total_bytes, present.precision), (named.total_bytes, named.precision), "{name}");
        // A machine that has a real card plans for that.
        assert!(for_any.card.as_deref() != Some("any known card") || present.total_bytes <= for_any.total_bytes);
    }
    assert_eq!(gpu().contexts_made, 0);
    options.device = Device::Cpu;
    assert_eq!(plan(&options.with_card("T4")).device, Device::Cuda(0));
}

fn capture(setup: &Setup) {
    const CAPTURED: usize = 0x1234;
    gpu().captured_stream = Some(CAPTURED);
    let folder = tempfile::tempdir().unwrap();
    let (wide, runtime) = (Wide::write(folder.path(), 1, 64), open(lowering(setup.options()).with_idle_timeout(BRIEF)));
    let (model, on_gpu) =
        (runtime.load(&wide.path, &setup.exact()).unwrap(), runtime.copy_to_device(&wide.input(1)).unwrap());
    let behind = |stream| {
        let mut blob = Blob::new(on_gpu.address(), DType::F32, on_gpu.shape());
        (blob.device, blob.stream) = (setup.device, Some(stream));
        // SAFETY: `on_gpu` outlives it.
        model.run_one(&unsafe { Tensor::from_blob(blob) }?)
    };
    behind(0).unwrap().to_host().unwrap();
    assert_fails(behind(CAPTURED), ErrorKind::Input, &["being captured", "before or after"]);
    wait_until_asleep(&runtime);
    let result = model.run_one(&on_gpu).unwrap();
    runtime.close();
    drop((result, on_gpu));
    assert_eq!(gpu().spoilers, [""; 0]);
    assert_eq!((gpu().users, CAPTURE_MODE.get()), (0, 0));
}

fn clusters(setup: &Setup) {
    let folder = tempfile::tempdir().unwrap();
    let wide = Wide::write(folder.path(), 1, 1024);
    for precision in [setup.exact(), ModelOptions::default()] {
        let largest_used = |allowed| {
            gpu().allowed_cluster = allowed;
            gpu().largest_cluster_used = 0;
            lowtide::load(&wide.path, &setup.options(), &precision).unwrap().run_one(&wide.input(4)).unwrap();
            gpu().largest_cluster_used
        };
        assert!(largest_used(8) > 2);
        assert_eq!([2, 1].map(largest_used), [2, 0]);
    }
}
