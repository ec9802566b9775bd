//! The driver's own count of GPU memory, as `nvidia-smi` shows it. It needs no context, and takes no GPU memory.

use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::sync::OnceLock;

use libloading::Library;

use crate::driver::{Handle, symbol};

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

/// One use of the management library, which counts its users.
pub struct Nvml {
    library: &'static Library,
}

#[derive(Clone, Copy)]
pub struct Gpu<'a> {
    nvml: &'a Nvml,
    handle: Handle,
}

#[derive(Clone, Copy, Debug)]
pub struct GpuProcess {
    /// In a container this may be the id that the host knows it by.
    pub id: u32,
    /// `None` where the driver does not tell.
    pub bytes: Option<usize>,
}

impl Nvml {
    /// `None` without the library or a driver.
    pub fn start() -> Option<Self> {
        // Loaded once: NVML does not survive being unloaded cleanly.
        static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
        // SAFETY: NVML's initialisers have no preconditions.
        let library = LIBRARY.get_or_init(|| unsafe { Library::new("libnvidia-ml.so.1") }.ok()).as_ref()?;
        // SAFETY: here and below, the types are those of `nvml.h`.
        let status = unsafe { symbol::<unsafe extern "C" fn() -> c_int>(library, "nvmlInit_v2")?() };
        (status == 0).then(|| Self { library })
    }

    /// Every GPU that may be asked about. `None` if NVML does not say how many there are.
    pub fn gpus(&self) -> Option<Vec<Gpu<'_>>> {
        type Query = unsafe extern "C" fn(&mut c_uint) -> c_int;
        let mut count = 0;
        // SAFETY: it only writes the result.
        let status = unsafe { symbol::<Query>(self.library, "nvmlDeviceGetCount_v2")?(&mut count) };
        // SAFETY: that function takes an index.
        let find = |index| unsafe { self.find::<c_uint>("nvmlDeviceGetHandleByIndex_v2", index) };
        (status == 0).then(|| (0..count).filter_map(find).collect())
    }

    pub fn gpu_at(&self, bus_id: &str) -> Option<Gpu<'_>> {
        let bus_id = CString::new(bus_id).ok()?;
        // SAFETY: that function takes a C string.
        unsafe { self.find::<*const c_char>("nvmlDeviceGetHandleByPciBusId_v2", bus_id.as_ptr()) }
    }

    /// # Safety
    /// `function` takes this key and writes a device's handle.
    unsafe fn find<Key>(&self, function: &str, key: Key) -> Option<Gpu<'_>> {
        let mut handle = Handle::NULL;
        // SAFETY: the caller vouches for the type.
        let status = unsafe {
            symbol::<unsafe extern "C" fn(Key, &mut Handle) -> c_int>(self.library, function)?(key, &mut handle)
        };
        (status == 0).then_some(Gpu { nvml: self, handle })
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        // SAFETY: this pairs with the start, and no `Gpu` outlives `self`.
        unsafe { symbol::<unsafe extern "C" fn() -> c_int>(self.library, "nvmlShutdown").map(|stop| stop()) };
    }
}

impl Gpu<'_> {
    /// What all programs together hold on it.
    pub fn used_bytes(self) -> Option<usize> {
        type Query = unsafe extern "C" fn(Handle, &mut MemoryInfo) -> c_int;
        let mut memory = MemoryInfo { version: size_of::<MemoryInfo>() as c_uint | 2 << 24, ..MemoryInfo::default() };
        // SAFETY: it only writes the result, whose version and size it is told.
        let status =
            unsafe { symbol::<Query>(self.nvml.library, "nvmlDeviceGetMemoryInfo_v2")?(self.handle, &mut memory) };
        (status == 0).then_some(memory.used as usize)
    }

    /// The processes that compute or draw on it, each once. `None` if NVML does not tell which compute.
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
        // SAFETY: the list has room for `count` entries.
        let status =
            unsafe { symbol::<Query>(self.nvml.library, function)?(self.handle, &mut count, listed.as_mut_ptr()) };
        listed.truncate(count as usize);
        (status == 0).then_some(listed)
    }

    pub fn name(self) -> Option<String> {
        type Query = unsafe extern "C" fn(Handle, *mut u8, c_uint) -> c_int;
        let mut name = [0; 96];
        // SAFETY: it writes no more than the capacity that it is given.
        let status = unsafe {
            symbol::<Query>(self.nvml.library, "nvmlDeviceGetName")?(
                self.handle,
                name.as_mut_ptr(),
                name.len() as c_uint,
            )
        };
        Some(CStr::from_bytes_until_nul(&name).ok().filter(|_| status == 0)?.to_string_lossy().into_owned())
    }

    /// `None` for an unknown architecture, and for a card that MIG has cut up, since CUDA sees only a slice of that.
    pub fn architecture_and_multiprocessors(self) -> Option<(usize, usize)> {
        let [major, minor] = self.numbers("nvmlDeviceGetCudaComputeCapability")?;
        let ([cores, _], architecture) = (self.numbers("nvmlDeviceGetNumGpuCores")?, 10 * major + minor);
        let is_whole = self.numbers("nvmlDeviceGetMigMode").is_none_or(|[mode, _]| mode == 0);
        let multiprocessors = cores / if architecture <= 80 { 64 } else { 128 };
        (is_whole && multiprocessors > 0).then_some((architecture, multiprocessors))
    }

    /// The one or two numbers that a function writes.
    fn numbers(self, function: &str) -> Option<[usize; 2]> {
        type Query = unsafe extern "C" fn(Handle, &mut c_uint, &mut c_uint) -> c_int;
        let (mut first, mut second) = (0, 0);
        // SAFETY: each of these functions only writes its results, and one with a single result ignores the register
        // that holds the second.
        let status = unsafe { symbol::<Query>(self.nvml.library, function)?(self.handle, &mut first, &mut second) };
        (status == 0).then_some([first as usize, second as usize])
    }
}
