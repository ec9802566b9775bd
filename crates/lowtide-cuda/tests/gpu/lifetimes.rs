//! Checks the memory promise against the driver's own count: memory stays within the plan, calls allocate nothing, and
//! everything is returned.

use lowtide_compile::Backend;
use lowtide_cuda::{CudaBackend, CudaOptions};
use lowtide_error::ErrorKind;
use lowtide_ir::Array;

use crate::support::{ALLOCATIONS, MIB, Network, open, used_bytes};

#[test]
#[ignore = "needs a GPU"]
fn memory_is_within_the_plan_and_all_comes_back() {
    let before = used_bytes();
    for lowers_stack_limit in [true, false, true] {
        let options = CudaOptions { lowers_stack_limit, ..CudaOptions::default() };
        let planned = options.planning_targets(None, None).unwrap().targets[0].device_bytes();
        let backend = CudaBackend::open(options).unwrap();
        let mut network = Network::load(&backend, true);
        network.assert_works();
        let (held, reported) = (used_bytes() - before, backend.reported_bytes());
        println!(
            "{} MiB held, {} planned, {:?} reported",
            held / MIB,
            network.planned_bytes / MIB,
            reported.map(|n| n / MIB)
        );
        // The whole card's figure includes a few MiB that the driver attributes to no process, which no plan counts
        // either.
        assert!(reported.unwrap_or(held - 10 * MIB) <= network.planned_bytes);
        assert!(reported.is_none_or(|reported| reported.abs_diff(held) <= 16 * MIB));
        assert_eq!(backend.target(None).unwrap().device_bytes(), planned);
        drop(backend);
        std::thread::spawn(move || network.assert_works()).join().unwrap();
        let left = used_bytes().saturating_sub(before);
        println!("{} MiB left", left / MIB);
        assert!(left <= 5 * MIB);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn calls_allocate_nothing_and_repeat_their_bits() {
    let backend = open();
    let mut network = Network::load(&backend, false);
    let bytes = network.input.bytes().len();
    let mut ports = backend.allocate(4 * bytes).unwrap();
    (0..2).for_each(|slot| ports.write(slot * bytes, network.input.bytes()).unwrap());
    let call = |network: &mut Network, slot: usize, output: &mut Array| {
        let input = ports.address() + slot * bytes;
        // SAFETY: the input and the output are different quarters of `ports`, each of the input's size.
        unsafe { network.run(input, input + 2 * bytes, &[]) }.unwrap();
        ports.read((slot + 2) * bytes, output.bytes_mut()).unwrap();
    };
    let (mut first, mut output) = (network.input.clone(), network.input.clone());
    call(&mut network, 0, &mut first);
    network.assert_right(&first);
    let (used, allocations) = (used_bytes(), ALLOCATIONS.get());
    for round in 0..10_000 {
        call(&mut network, round % 2, &mut output);
        assert!(output == first, "call {round} differs");
    }
    assert_eq!(ALLOCATIONS.get(), allocations);
    assert_eq!(used_bytes(), used);
}

#[test]
#[ignore = "needs a GPU"]
fn the_arena_grows_and_shrinks_in_place() {
    let backend = open();
    let mut network = Network::load(&backend, true);
    network.assert_works();
    let (used, address) = (used_bytes(), network.lane.arena().address());
    let small = network.plan.arena_bytes.next_multiple_of(backend.target(None).unwrap().page_bytes());
    network.lane.resize_arena(small + 512 * MIB).unwrap();
    assert!((used_bytes() - used).abs_diff(512 * MIB) <= 2 * MIB);
    network.lane.resize_arena(small).unwrap();
    assert!(used_bytes() <= used + 2 * MIB);
    assert_eq!(network.lane.resize_arena(1 << 50).unwrap_err().kind(), ErrorKind::MemoryLimit);
    assert_eq!(backend.allocate(1 << 42).err().unwrap().kind(), ErrorKind::MemoryLimit);
    assert_eq!(network.lane.arena().address(), address);
    assert!(network.lane.arena().write(small - 1, &[0; 2]).is_err());
    network.assert_works();
}

#[test]
#[ignore = "needs a GPU"]
fn memory_outlives_the_backend() {
    let before = used_bytes();
    let mut memory = open().allocate(4).unwrap();
    let mut read = [0; 4];
    memory.write(0, b"tide").unwrap();
    memory.read(0, &mut read).unwrap();
    assert_eq!(&read, b"tide");
    drop(memory);
    assert!(used_bytes() <= before + 5 * MIB);
}

#[test]
#[ignore = "needs a GPU"]
fn a_forked_child_gets_an_error() {
    let backend = open();
    let mut network = Network::load(&backend, true);
    network.assert_works();
    // SAFETY: the child only runs this test's code, and leaves through `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let errors =
            [network.run_staged().err(), backend.allocate(1).err(), CudaBackend::open(CudaOptions::default()).err()];
        let is_clear = |error: &Option<lowtide_error::Error>| {
            error.as_ref().is_some_and(|error| error.kind() == ErrorKind::Device && error.message().contains("forked"))
        };
        drop((network, backend));
        // SAFETY: `_exit` has no preconditions, and skips the exit handlers that belong to the parent.
        unsafe { libc::_exit(i32::from(!errors.iter().all(is_clear))) };
    }
    let mut status = -1;
    // SAFETY: it only writes the status.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0);
    network.assert_works();
}

#[test]
#[ignore = "needs a GPU"]
fn objects_may_be_dropped_after_the_driver_has_shut_down() {
    static OPEN: std::sync::Mutex<Option<(Network, CudaBackend)>> = std::sync::Mutex::new(None);
    extern "C" fn close() {
        drop(OPEN.lock().unwrap().take());
    }
    // Exit handlers run in reverse order of registration, so this one runs after the driver's. A crash in it fails the
    // process.
    // SAFETY: the handler is a function of this program, so it is valid until the process exits.
    assert_eq!(unsafe { libc::atexit(close) }, 0);
    let backend = open();
    let mut network = Network::load(&backend, true);
    network.assert_works();
    *OPEN.lock().unwrap() = Some((network, backend));
}
