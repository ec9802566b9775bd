//! A GPU that computes nothing, but keeps the driver's rules for contexts, stream capture, buffers and clusters.
//!
//! The rules of capture are those that release 580 showed on an H100.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::{LazyLock, Mutex, MutexGuard};

const INVALID_VALUE: c_int = 1;
const NOT_INITIALIZED: c_int = 3;
const NOT_PERMITTED: c_int = 800;
const CAPTURE_UNSUPPORTED: c_int = 900;
const CAPTURE_IMPLICIT: c_int = 906;
const INVALID_CLUSTER_SIZE: c_int = 912;
const RELAXED: c_int = 2;
const BUFFER_ID: c_int = 7;
const DEVICE_MEMORY: usize = 2;

/// These invalidate a capture unless the thread's mode is relaxed, and the others whatever it is.
const UNSAFE_IN_CAPTURE: [&str; 8] = [
    "cuMemAlloc",
    "cuMemFree",
    "cuMemHostAlloc",
    "cuModuleUnload",
    "cuStreamSynchronize",
    "cuEventSynchronize",
    "cuGraphInstantiate",
    "cuCtxSetLimit",
];
const NEVER_IN_CAPTURE: [&str; 2] = ["cuCtxSynchronize", "cuCtxRecordEvent"];

thread_local! {
    pub static CAPTURE_MODE: Cell<c_int> = const { Cell::new(0) };
}

/// The architecture, the multiprocessors, the threads of each, and a block's shared memory.
pub type Card = [c_int; 4];
pub const H100: Card = [90, 132, 2048, 227 << 10];

#[derive(Default)]
pub struct Gpu {
    pub card: Card,
    pub is_started: bool,
    /// Of the primary context. A test adds to it to play a framework.
    pub users: usize,
    pub contexts_made: usize,
    pub stack_limit: usize,
    /// A blocking stream that other code is capturing.
    pub captured_stream: Option<usize>,
    /// The calls that invalidated that capture.
    pub spoilers: Vec<&'static str>,
    /// The id of each allocation, by its address.
    pub buffers: BTreeMap<usize, usize>,
    /// So many more frees fail and free nothing.
    pub refused_frees: usize,
    pub allowed_cluster: c_int,
    pub largest_cluster_used: c_int,
    places: usize,
}

pub fn gpu() -> MutexGuard<'static, Gpu> {
    static GPU: LazyLock<Mutex<Gpu>> =
        LazyLock::new(|| Mutex::new(Gpu { card: H100, allowed_cluster: 8, ..Gpu::default() }));
    GPU.lock().unwrap()
}

impl Gpu {
    /// # Safety
    /// These are valid arguments for the driver's function of this name.
    pub unsafe fn answer(&mut self, name: &'static str, arguments: [usize; 8]) -> c_int {
        let is_among = |names: &[&str]| names.iter().any(|start| name.starts_with(start));
        let stream = match name {
            "cuEventRecord" => Some(arguments[1]),
            "cuMemcpyDtoHAsync_v2" => Some(arguments[3]),
            _ => None,
        };
        if self.captured_stream.is_some()
            && (is_among(&NEVER_IN_CAPTURE)
                || (is_among(&UNSAFE_IN_CAPTURE) && CAPTURE_MODE.get() != RELAXED)
                || [Some(0), self.captured_stream].contains(&stream))
        {
            self.spoilers.push(name);
            return CAPTURE_UNSUPPORTED;
        }
        // SAFETY: the contract is the same.
        unsafe { self.carry_out(name, arguments) }
    }

    /// # Safety
    /// As for [`Gpu::answer`].
    unsafe fn carry_out(&mut self, name: &str, [first, second, third, fourth, ..]: [usize; 8]) -> c_int {
        static HOST_WORD: AtomicUsize = AtomicUsize::new(0);
        let ([architecture, multiprocessors, threads, shared_bytes], int) = (self.card, first as *mut c_int);
        let word = first as *mut usize;
        self.places += usize::from(["cuStreamCreate", "cuMemAddressReserve", "cuMemAlloc_v2"].contains(&name));
        // SAFETY: each of these functions reads or writes a value of this type through this argument.
        unsafe {
            match (name, second as c_int) {
                ("cuInit", _) => self.is_started = true,
                _ if !self.is_started => return NOT_INITIALIZED,
                ("cuDriverGetVersion", _) => *int = 13_000,
                ("cuDeviceGetCount", _) | ("cuDeviceGetAttribute", 102) => *int = 1,
                ("cuDeviceGetAttribute", 16) => *int = multiprocessors,
                ("cuDeviceGetAttribute", 39) => *int = threads,
                ("cuDeviceGetAttribute", 75) => *int = architecture / 10,
                ("cuDeviceGetAttribute", 76) => *int = architecture % 10,
                ("cuDeviceGetAttribute", 97) => *int = shared_bytes,
                ("cuDeviceTotalMem_v2", _) => *word = 80 << 30,
                ("cuMemGetAllocationGranularity", _) => *word = 2 << 20,

                ("cuDevicePrimaryCtxGetState", _) => *(third as *mut c_int) = c_int::from(self.users > 0),
                ("cuDevicePrimaryCtxRetain", _) if self.users > 0 => self.users += 1,
                ("cuDevicePrimaryCtxRetain", _) => {
                    (self.users, self.stack_limit, self.contexts_made) = (1, 1024, self.contexts_made + 1)
                }
                ("cuDevicePrimaryCtxRelease_v2", _) => self.users -= 1,
                ("cuCtxGetLimit", _) => *word = self.stack_limit,
                ("cuCtxSetLimit", _) => self.stack_limit = second,

                ("cuThreadExchangeStreamCaptureMode", _) => *int = CAPTURE_MODE.replace(*int),
                ("cuStreamIsCapturing", _) if first == 0 && self.captured_stream.is_some() => return CAPTURE_IMPLICIT,
                ("cuStreamIsCapturing", _) => *(second as *mut c_int) = (self.captured_stream == Some(first)).into(),

                ("cuMemHostAlloc", _) => *word = HOST_WORD.as_ptr() as usize,
                ("cuStreamCreate" | "cuMemAddressReserve", _) => *word = self.places << 37,
                ("cuMemAlloc_v2", _) => {
                    *word = self.places << 37;
                    self.buffers.insert(*word, self.places);
                }
                ("cuMemFree_v2", _) if self.refused_frees > 0 => {
                    self.refused_frees -= 1;
                    return NOT_PERMITTED;
                }
                ("cuMemFree_v2", _) if self.buffers.remove(&first).is_none() => return INVALID_VALUE,
                ("cuPointerGetAttributes", _) => {
                    let id = self.buffers.get(&fourth).copied().unwrap_or(0);
                    **(third as *const *mut usize) =
                        if *(second as *const c_int) == BUFFER_ID { id } else { DEVICE_MEMORY };
                }

                ("cuOccupancyMaxPotentialClusterSize", _) => *int = self.allowed_cluster,
                ("cuGraphKernelNodeSetAttribute", _) => {
                    let blocks = *(third as *const c_int).add(1);
                    self.largest_cluster_used = self.largest_cluster_used.max(blocks);
                    return if blocks > self.allowed_cluster { INVALID_CLUSTER_SIZE } else { 0 };
                }
                _ => {}
            }
        }
        0
    }
}
