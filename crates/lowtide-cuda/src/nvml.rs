//! The driver's own count of this process's GPU memory, as `nvidia-smi` shows it.

use std::ffi::{CString, c_char, c_int, c_uint};
use std::sync::OnceLock;

use libloading::Library;

use crate::driver::{Handle, symbol};

const MAX_PROCESSES: usize = 512;

/// `nvmlProcessInfo_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Process {
    id: c_uint,
    bytes: u64,
    instances: [c_uint; 2],
}

/// `None` without NVML, and where a container hides the process's id from it.
pub fn process_bytes(bus_id: &str) -> Option<usize> {
    // Loaded once: NVML does not survive being unloaded cleanly.
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: NVML's initialisers have no preconditions.
    let library = LIBRARY.get_or_init(|| unsafe { Library::new("libnvidia-ml.so.1") }.ok()).as_ref()?;
    let bus_id = CString::new(bus_id).ok()?;
    let mut processes = vec![Process::default(); MAX_PROCESSES];
    let (mut device, mut count) = (Handle::NULL, MAX_PROCESSES as c_uint);
    // SAFETY: the types are those of `nvml.h`, the list has room for `count` entries, and NVML counts its users.
    let is_listed = unsafe {
        let start: unsafe extern "C" fn() -> c_int = symbol(library, "nvmlInit_v2")?;
        let stop: unsafe extern "C" fn() -> c_int = symbol(library, "nvmlShutdown")?;
        let find: unsafe extern "C" fn(*const c_char, &mut Handle) -> c_int =
            symbol(library, "nvmlDeviceGetHandleByPciBusId_v2")?;
        let list: unsafe extern "C" fn(Handle, &mut c_uint, *mut Process) -> c_int =
            symbol(library, "nvmlDeviceGetComputeRunningProcesses_v3")?;
        if start() != 0 {
            return None;
        }
        let is_listed =
            find(bus_id.as_ptr(), &mut device) == 0 && list(device, &mut count, processes.as_mut_ptr()) == 0;
        stop();
        is_listed
    };
    let own = processes.iter().take(count as usize).find(|process| process.id == std::process::id())?;
    (is_listed && own.bytes != u64::MAX).then_some(own.bytes as usize)
}
