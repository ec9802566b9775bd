//! NVML, NVIDIA's management library, which gives the figures that `nvidia-smi` shows.
//!
//! Unlike the CUDA driver it needs no context, takes no GPU memory and leaves the process free to fork. Any query may
//! be refused, as happens in containers and on MIG slices, so the answers are options and not errors.

use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::sync::OnceLock;

use libloading::Library;

use crate::driver::{Handle, symbol};

/// The room in the list of a GPU's processes. With more than this, NVML fails the query.
const MAX_PROCESSES: usize = 512;

/// `nvmlProcessInfo_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct ProcessInfo {
    id: c_uint,
    bytes: u64,
    instances: [c_uint; 2],
}

/// `nvmlMemory_v2_t`. Unlike the first version's, its `used` leaves out what the driver reserves for itself.
#[derive(Default)]
#[repr(C)]
struct MemoryInfo {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

/// An initialised NVML. The library counts its users, so this does not disturb other code that uses it.
pub struct Nvml {
    library: &'static Library,
}

/// One GPU, as NVML sees it.
#[derive(Clone, Copy)]
pub struct Gpu<'a> {
    nvml: &'a Nvml,
    handle: Handle,
}

/// A process that uses a GPU.
#[derive(Clone, Copy, Debug)]
pub struct GpuProcess {
    /// The process id. In a container it may be the id in the host's namespace.
    pub id: u32,
    /// The GPU memory that the process uses, or `None` if the driver hides it.
    pub bytes: Option<usize>,
}

impl Nvml {
    /// Initialises NVML. Gives `None` if the library or the driver is missing.
    pub fn start() -> Option<Self> {
        // The library stays loaded for good, because NVML does not unload cleanly.
        static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
        // SAFETY: NVML's initialisers have no preconditions.
        let library = LIBRARY.get_or_init(|| unsafe { Library::new("libnvidia-ml.so.1") }.ok()).as_ref()?;
        // SAFETY: the type is that of `nvmlInit_v2` in `nvml.h`, and the function has no preconditions.
        let status = unsafe { symbol::<unsafe extern "C" fn() -> c_int>(library, "nvmlInit_v2")?() };
        (status == 0).then(|| Self { library })
    }

    /// Lists the GPUs that this process may query. Gives `None` if NVML does not say how many there are.
    pub fn gpus(&self) -> Option<Vec<Gpu<'_>>> {
        type Query = unsafe extern "C" fn(&mut c_uint) -> c_int;
        let mut count = 0;
        // SAFETY: `Query` is the function's type in `nvml.h`, and the call only writes `count`.
        let status = unsafe { symbol::<Query>(self.library, "nvmlDeviceGetCount_v2")?(&mut count) };
        // SAFETY: the named function takes an unsigned index and writes a device's handle.
        let find = |index| unsafe { self.find::<c_uint>("nvmlDeviceGetHandleByIndex_v2", index) };
        (status == 0).then(|| (0..count).filter_map(find).collect())
    }

    /// Finds the GPU with this PCI address.
    pub fn gpu_at(&self, bus_id: &str) -> Option<Gpu<'_>> {
        let bus_id = CString::new(bus_id).ok()?;
        // SAFETY: the named function takes a C string, which `bus_id` keeps alive, and writes a device's handle.
        unsafe { self.find::<*const c_char>("nvmlDeviceGetHandleByPciBusId_v2", bus_id.as_ptr()) }
    }

    /// Looks up a GPU by calling `function` with `key`.
    ///
    /// # Safety
    /// `function` must take a `Key` and a place for a device's handle, and `key` must be valid for it.
    unsafe fn find<Key>(&self, function: &str, key: Key) -> Option<Gpu<'_>> {
        let mut handle = Handle::NULL;
        // SAFETY: this function's caller guarantees the signature.
        let status = unsafe {
            symbol::<unsafe extern "C" fn(Key, &mut Handle) -> c_int>(self.library, function)?(key, &mut handle)
        };
        (status == 0).then_some(Gpu { nvml: self, handle })
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        // SAFETY: this pairs with the `nvmlInit_v2` in `start`, and every `Gpu` borrows `self`, so none is left.
        unsafe { symbol::<unsafe extern "C" fn() -> c_int>(self.library, "nvmlShutdown").map(|stop| stop()) };
    }
}

impl Gpu<'_> {
    /// The memory that all programs together use on this GPU.
    pub fn used_bytes(self) -> Option<usize> {
        type Query = unsafe extern "C" fn(Handle, &mut MemoryInfo) -> c_int;
        let mut memory = MemoryInfo { version: size_of::<MemoryInfo>() as c_uint | 2 << 24, ..MemoryInfo::default() };
        // SAFETY: `Query` is the function's type in `nvml.h`, and `memory.version` tells it the structure's size.
        let status =
            unsafe { symbol::<Query>(self.nvml.library, "nvmlDeviceGetMemoryInfo_v2")?(self.handle, &mut memory) };
        (status == 0).then_some(memory.used as usize)
    }

    /// Lists the compute and graphics processes on this GPU, each once. Gives `None` if NVML refuses to list the
    /// compute processes.
    pub fn processes(self) -> Option<Vec<GpuProcess>> {
        let computing = self.list("nvmlDeviceGetComputeRunningProcesses_v3")?;
        // Cards without a display engine may refuse this question.
        let drawing = self.list("nvmlDeviceGetGraphicsRunningProcesses_v3").unwrap_or_default();
        let mut processes = Vec::<GpuProcess>::new();
        for ProcessInfo { id, bytes, .. } in computing.into_iter().chain(drawing) {
            if processes.iter().all(|known| known.id != id) {
                processes.push(GpuProcess { id, bytes: (bytes != u64::MAX).then_some(bytes as usize) });
            }
        }
        Some(processes)
    }

    fn list(self, function: &str) -> Option<Vec<ProcessInfo>> {
        type Query = unsafe extern "C" fn(Handle, &mut c_uint, *mut ProcessInfo) -> c_int;
        let (mut listed, mut count) = (vec![ProcessInfo::default(); MAX_PROCESSES], MAX_PROCESSES as c_uint);
        // SAFETY: both listing functions have the type `Query`, and `listed` has room for `count` entries.
        let status =
            unsafe { symbol::<Query>(self.nvml.library, function)?(self.handle, &mut count, listed.as_mut_ptr()) };
        listed.truncate(count as usize);
        (status == 0).then_some(listed)
    }

    /// The product name, such as `NVIDIA H100`.
    pub fn name(self) -> Option<String> {
        type Query = unsafe extern "C" fn(Handle, *mut u8, c_uint) -> c_int;
        let mut name = [0; 96];
        // SAFETY: `Query` is the function's type in `nvml.h`, and it writes no more than `name.len()` bytes.
        let status = unsafe {
            symbol::<Query>(self.nvml.library, "nvmlDeviceGetName")?(
                self.handle,
                name.as_mut_ptr(),
                name.len() as c_uint,
            )
        };
        Some(CStr::from_bytes_until_nul(&name).ok().filter(|_| status == 0)?.to_string_lossy().into_owned())
    }

    /// The compute capability, such as 90 for sm_90, and the number of multiprocessors.
    ///
    /// Gives `None` for a card that MIG has partitioned, since CUDA sees only a slice of it.
    pub fn architecture_and_multiprocessors(self) -> Option<(usize, usize)> {
        let [major, minor] = self.numbers("nvmlDeviceGetCudaComputeCapability")?;
        let ([cores, _], architecture) = (self.numbers("nvmlDeviceGetNumGpuCores")?, 10 * major + minor);
        let is_whole = self.numbers("nvmlDeviceGetMigMode").is_none_or(|[mode, _]| mode == 0);
        // NVML counts cores. A multiprocessor has 64 of them up to sm_80, and 128 after that.
        let multiprocessors = cores / if architecture <= 80 { 64 } else { 128 };
        (is_whole && multiprocessors > 0).then_some((architecture, multiprocessors))
    }

    /// Calls a function that writes one or two unsigned numbers about the GPU.
    fn numbers(self, function: &str) -> Option<[usize; 2]> {
        type Query = unsafe extern "C" fn(Handle, &mut c_uint, &mut c_uint) -> c_int;
        let (mut first, mut second) = (0, 0);
        // SAFETY: each of these functions only writes its results, and one with a single result ignores the register
        // that holds the second.
        let status = unsafe { symbol::<Query>(self.nvml.library, function)?(self.handle, &mut first, &mut second) };
        (status == 0).then_some([first as usize, second as usize])
    }
}
