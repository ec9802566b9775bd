//! Tests that lowtide and other code which uses the driver in the same process leave each other undisturbed.

use std::ffi::c_void;
use std::sync::LazyLock;
use std::time::Duration;

use libloading::Library;
use lowtide_compile::Backend;
use lowtide_cuda::{CudaBackend, CudaOptions, copy_to_host, device_of_pointer};
use lowtide_error::ErrorKind;
use lowtide_ir::Array;

use crate::support::{MIB, Network, open};

// SAFETY: the driver's initialisers have no preconditions.
static DRIVER: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());

/// Calls the driver, with every argument as a word, and expects success.
macro_rules! cuda {
    (@word $argument:expr) => { usize };
    ($name:ident($($argument:expr),*)) => {{
        // SAFETY: each use passes what `cuda.h` asks for, and no argument is wider than a word.
        let status = unsafe {
            type Function = unsafe extern "C" fn($(cuda!(@word $argument)),*) -> i32;
            let function = DRIVER.get::<Function>(stringify!($name).as_bytes());
            function.unwrap()($($argument as usize),*)
        };
        assert_eq!(status, 0, stringify!($name));
    }};
}

/// As `cuda!`, for a function that first takes a place for its result.
macro_rules! cuda_get {
    ($name:ident($($argument:expr),*)) => {{
        let mut result = 0usize;
        cuda!($name(&raw mut result $(, $argument)*));
        result
    }};
}

/// Makes the primary context current as the CUDA runtime does, and writes four bytes to the GPU. Gives the context and
/// their address.
fn join_primary_context() -> (usize, usize) {
    cuda!(cuInit(0));
    let context = cuda_get!(cuDevicePrimaryCtxRetain(0));
    cuda!(cuCtxSetCurrent(context));
    let address = cuda_get!(cuMemAlloc_v2(4));
    cuda!(cuMemcpyHtoD_v2(address, b"mine".as_ptr(), 4));
    (context, address)
}

fn assert_undisturbed((context, address): (usize, usize)) {
    assert_eq!(cuda_get!(cuCtxGetCurrent()), context);
    let mut word = [0; 4];
    copy_to_host(0, address, None, &mut word).unwrap();
    assert_eq!(&word, b"mine");
}

#[test]
#[ignore = "needs a GPU"]
fn a_context_made_before_is_shared_and_left_as_it_was() {
    let other = join_primary_context();
    let stack_limit = cuda_get!(cuCtxGetLimit(0));
    let backend = open();
    assert!(backend.target(None).unwrap().device_bytes() < 64 * MIB);
    Network::load(&backend, true).assert_works();
    drop(backend);
    assert_undisturbed(other);
    assert_eq!(cuda_get!(cuCtxGetLimit(0)), stack_limit);
}

#[test]
#[ignore = "needs a GPU"]
fn a_context_joined_later_survives_our_close() {
    let mut network = Network::load(&open(), true);
    network.assert_works();
    assert_eq!(cuda_get!(cuCtxGetCurrent()), 0);
    let other = join_primary_context();
    network.assert_works();
    drop(network);
    assert_undisturbed(other);
}

#[test]
#[ignore = "needs a GPU"]
fn a_context_can_be_adopted() {
    cuda!(cuInit(0));
    let context = cuda_get!(cuCtxCreate_v2(0, 0));
    let backend = CudaBackend::open(CudaOptions { context: Some(context), ..CudaOptions::default() }).unwrap();
    Network::load(&backend, true).assert_works();
    let mut flags = 0u32;
    let mut primary_is_active = -1i32;
    cuda!(cuDevicePrimaryCtxGetState(0, &raw mut flags, &raw mut primary_is_active));
    assert_eq!((backend.ordinal(), primary_is_active), (0, 0));
    drop(backend);
    assert_eq!(cuda_get!(cuCtxGetCurrent()), context);
    cuda!(cuCtxDestroy_v2(context));
}

#[test]
#[ignore = "needs a GPU"]
fn calls_wait_for_a_busy_producer() {
    extern "C" fn sleep_briefly(_: *mut c_void) {
        std::thread::sleep(Duration::from_millis(200));
    }
    join_primary_context();
    let backend = open();
    let mut network = Network::load(&backend, false);
    let bytes = network.input.bytes().len();
    let mut memory = backend.allocate(3 * bytes).unwrap();
    let [source, input, output] = [0, 1, 2].map(|third| memory.address() + third * bytes);
    for stream in [cuda_get!(cuStreamCreate(1)), 0] {
        memory.write(0, &[network.input.bytes(), &vec![0; 2 * bytes]].concat()).unwrap();
        cuda!(cuLaunchHostFunc(stream, sleep_briefly as extern "C" fn(_), 0));
        cuda!(cuMemcpyDtoDAsync_v2(input, source, bytes, stream));
        // SAFETY: the input and the output are different thirds of `memory`, each of the input's size.
        unsafe { network.run(input, output, &[stream]) }.unwrap();
        let mut result = Array::zeros(network.input.ty().clone());
        copy_to_host(0, output, Some(stream), result.bytes_mut()).unwrap();
        network.assert_right(&result);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn device_pointers_are_told_from_others() {
    let host = [0u8; 16];
    let refusal = |address, bytes| device_of_pointer(address, bytes).unwrap_err().kind();
    assert_eq!(refusal(host.as_ptr() as usize, 16), ErrorKind::Input);
    join_primary_context();
    let address = cuda_get!(cuMemAlloc_v2(4 * MIB));
    // A new thread has no current context, and the query must not need one.
    std::thread::spawn(move || {
        assert_eq!(device_of_pointer(address + MIB, 3 * MIB), Ok(0));
        assert_eq!(refusal(address + MIB, 3 * MIB + 1), ErrorKind::Input);
        assert_eq!(refusal(0, 1), ErrorKind::Input);
    })
    .join()
    .unwrap();
    let missing = CudaBackend::open(CudaOptions { ordinal: 999, ..CudaOptions::default() }).err().unwrap();
    assert!(missing.message().contains("no GPU number 999"), "{missing}");
}
