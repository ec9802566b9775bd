//! The CUDA driver (libcuda) as a table of fallible functions.
//!
//! The library is found by the dynamic loader, and every call goes through `Driver::invoke`, which turns a status into
//! an error and refuses calls in a forked child. Tests put a stand-in `libcuda.so.1` in the loader's way to make any
//! call fail on demand.

mod capture;
mod types;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libloading::Library;
use lowtide_error::{Error, Result, ensure, error};

pub use capture::{Capture, Relaxed};
pub use types::*;

const LIBRARY: &str = "libcuda.so.1";
const OLDEST_VERSION: c_int = 12_000;
const INSTALL: &str = "Install NVIDIA's driver, release 525 or later (in a container, pass the GPU in, as with \
                       `docker run --gpus all`), or use the CPU";

/// Looks up a function. The pointer is valid for as long as the library stays loaded.
///
/// # Safety
/// `F` must be the function's true type.
pub(crate) unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Option<F> {
    // SAFETY: this function's caller guarantees that `F` is the symbol's type.
    unsafe { library.get::<F>(name.as_bytes()) }.ok().map(|symbol| *symbol)
}

/// Declares `Driver` with one method for each line of the form `method = cuFunction(arguments);`.
macro_rules! functions {
    ($($method:ident = $symbol:ident($($argument:ident: $ty:ty),*);)*) => {
        /// The loaded driver. A function that an older driver lacks gives an error only when it is called.
        pub struct Driver {
            /// The id of the process that loaded the driver. A forked child has another.
            process: u32,
            describe: Option<unsafe extern "C" fn(Status, &mut *const c_char) -> Status>,
            /// One of this function's error codes is a meaningful answer, so it bypasses `invoke`.
            is_capturing: Option<unsafe extern "C" fn(Handle, &mut c_int) -> Status>,
            $($method: Option<unsafe extern "C" fn($($ty),*) -> Status>,)*
            _library: Library,
        }

        #[allow(clippy::too_many_arguments)]
        impl Driver {
            fn bind(library: Library) -> Self {
                // SAFETY: the types are those of `cuda.h`, and the table keeps the library loaded.
                unsafe {
                    Self {
                        process: std::process::id(),
                        describe: symbol(&library, "cuGetErrorString"),
                        is_capturing: symbol(&library, "cuStreamIsCapturing"),
                        $($method: symbol(&library, stringify!($symbol)),)*
                        _library: library,
                    }
                }
            }

            $(
                /// Calls the driver's function that the table maps this name to.
                ///
                /// # Safety
                /// The arguments must meet that function's contract in the CUDA Driver API reference.
                pub unsafe fn $method(&self, $($argument: $ty),*) -> Result<()> {
                    // SAFETY: the symbol has this signature, and the library is never unloaded. The caller vouches for
                    // the handles and pointers.
                    let call = || self.$method.map(|function| unsafe { function($($argument),*) });
                    self.invoke(stringify!($symbol), call)
                }
            )*
        }
    };
}

functions! {
    init = cuInit(flags: c_uint);
    get_version = cuDriverGetVersion(version: &mut c_int);
    device_count = cuDeviceGetCount(count: &mut c_int);
    device = cuDeviceGet(device: &mut c_int, ordinal: c_int);
    device_name = cuDeviceGetName(name: *mut u8, capacity: c_int, device: c_int);
    device_bus_id = cuDeviceGetPCIBusId(id: *mut u8, capacity: c_int, device: c_int);
    device_attribute = cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, device: c_int);
    device_memory = cuDeviceTotalMem_v2(bytes: &mut usize, device: c_int);

    primary_state = cuDevicePrimaryCtxGetState(device: c_int, flags: &mut c_uint, active: &mut c_int);
    retain_primary = cuDevicePrimaryCtxRetain(context: &mut Handle, device: c_int);
    release_primary = cuDevicePrimaryCtxRelease_v2(device: c_int);
    push_context = cuCtxPushCurrent_v2(context: Handle);
    pop_context = cuCtxPopCurrent_v2(context: &mut Handle);
    context_device = cuCtxGetDevice(device: &mut c_int);
    limit = cuCtxGetLimit(value: &mut usize, limit: c_int);
    set_limit = cuCtxSetLimit(limit: c_int, value: usize);

    device_resource = cuDeviceGetDevResource(device: c_int, resource: &mut DeviceResource, kind: c_int);
    describe_resources = cuDevResourceGenerateDesc(set: &mut Handle, resources: &mut DeviceResource, count: c_uint);
    create_green_context = cuGreenCtxCreate(green: &mut Handle, resources: Handle, device: c_int, flags: c_uint);
    destroy_green_context = cuGreenCtxDestroy(green: Handle);
    context_of_green = cuCtxFromGreenCtx(context: &mut Handle, green: Handle);

    allocate = cuMemAlloc_v2(address: &mut usize, bytes: usize);
    free = cuMemFree_v2(address: usize);
    allocate_host = cuMemHostAlloc(address: &mut usize, bytes: usize, flags: c_uint);
    host_on_device = cuMemHostGetDevicePointer_v2(device: &mut usize, host: usize, flags: c_uint);
    free_host = cuMemFreeHost(address: usize);
    copy_to_device = cuMemcpyHtoDAsync_v2(to: usize, from: *const u8, bytes: usize, stream: Handle);
    copy_to_host = cuMemcpyDtoHAsync_v2(to: *mut u8, from: usize, bytes: usize, stream: Handle);
    copy_on_device = cuMemcpyDtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: Handle);
    copy_rows = cuMemcpy2DAsync_v2(copy: &RowCopy, stream: Handle);
    pointer_attributes = cuPointerGetAttributes(
        count: c_uint, names: *const c_int, values: *const *mut usize, address: usize
    );

    page_bytes = cuMemGetAllocationGranularity(bytes: &mut usize, properties: &PageProperties, option: c_int);
    reserve_addresses = cuMemAddressReserve(
        address: &mut usize, bytes: usize, alignment: usize, hint: usize, flags: u64
    );
    free_addresses = cuMemAddressFree(address: usize, bytes: usize);
    create_pages = cuMemCreate(pages: &mut u64, bytes: usize, properties: &PageProperties, flags: u64);
    release_pages = cuMemRelease(pages: u64);
    map_pages = cuMemMap(address: usize, bytes: usize, offset: usize, pages: u64, flags: u64);
    unmap_pages = cuMemUnmap(address: usize, bytes: usize);
    set_access = cuMemSetAccess(address: usize, bytes: usize, access: &PageAccess, count: usize);

    create_stream = cuStreamCreate(stream: &mut Handle, flags: c_uint);
    destroy_stream = cuStreamDestroy_v2(stream: Handle);
    synchronize_stream = cuStreamSynchronize(stream: Handle);
    swap_capture_mode = cuThreadExchangeStreamCaptureMode(mode: &mut c_int);
    wait_for_event = cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    create_event = cuEventCreate(event: &mut Handle, flags: c_uint);
    destroy_event = cuEventDestroy_v2(event: Handle);
    record_event = cuEventRecord(event: Handle, stream: Handle);
    synchronize_event = cuEventSynchronize(event: Handle);
    elapsed_time = cuEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle);

    load_module = cuModuleLoadData(module: &mut Handle, image: *const u8);
    unload_module = cuModuleUnload(module: Handle);
    module_function = cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char);
    set_function_attribute = cuFuncSetAttribute(function: Handle, attribute: c_int, value: c_int);
    largest_cluster = cuOccupancyMaxPotentialClusterSize(blocks: &mut c_int, function: Handle, config: &LaunchConfig);
    launch = cuLaunchKernelEx(config: &LaunchConfig, function: Handle, parameters: *const *const c_void, extra: Handle);
    encode_tiled = cuTensorMapEncodeTiled(
        map: &mut EncodedTensorMap, element: c_int, rank: c_uint, address: usize, sizes: *const u64,
        strides: *const u64, block: *const c_uint, steps: *const c_uint,
        interleave: c_int, swizzle: c_int, fetch: c_int, fill: c_int
    );
    encode_im2col = cuTensorMapEncodeIm2col(
        map: &mut EncodedTensorMap, element: c_int, rank: c_uint, address: usize, sizes: *const u64,
        strides: *const u64, first: &[c_int; 2], last: &[c_int; 2], channels: c_uint, pixels: c_uint,
        steps: &[c_uint; 4], interleave: c_int, swizzle: c_int, fetch: c_int, fill: c_int
    );

    create_graph = cuGraphCreate(graph: &mut Handle, flags: c_uint);
    destroy_graph = cuGraphDestroy(graph: Handle);
    add_kernel_node = cuGraphAddKernelNode_v2(
        node: &mut Handle, graph: Handle, after: *const Handle, count: usize, kernel: &KernelNode
    );
    set_node_attribute = cuGraphKernelNodeSetAttribute(node: Handle, name: c_int, value: &AttributeValue);
    add_edges = cuGraphAddDependencies_v2(graph: Handle, from: &Handle, to: &Handle, edge: &Edge, count: usize);
    instantiate_graph = cuGraphInstantiateWithFlags(instance: &mut Handle, graph: Handle, flags: u64);
    destroy_instance = cuGraphExecDestroy(instance: Handle);
    update_kernel_node = cuGraphExecKernelNodeSetParams_v2(instance: Handle, node: Handle, kernel: &KernelNode);
    launch_graph = cuGraphLaunch(instance: Handle, stream: Handle);
}

impl Driver {
    /// Loads and starts the driver on first use. It is never unloaded, since it runs threads of its own.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Driver> = OnceLock::new();
        match DRIVER.get() {
            Some(driver) => Ok(driver),
            None => Self::load(LIBRARY).map(|driver| DRIVER.get_or_init(|| driver)),
        }
    }

    /// Gives the driver only if lowtide or other code has already initialised it.
    ///
    /// After `cuInit`, no child that the process forks can use a GPU. A mere query, such as planning, must not have
    /// that side effect.
    pub fn if_started() -> Option<&'static Self> {
        // SAFETY: the library's initialisers have no preconditions. `cuDeviceGetCount` only writes the count, and fails
        // harmlessly if the driver has not been initialised.
        let is_started = unsafe {
            let driver = Self::bind(Library::new(LIBRARY).ok()?);
            driver.device_count(&mut 0).is_ok()
        };
        is_started.then(Self::get)?.ok()
    }

    fn load(name: &str) -> Result<Self> {
        // SAFETY: the driver's initialisers have no preconditions.
        let library = unsafe { Library::new(name) }
            .map_err(|cause| error!(Device, "no NVIDIA driver was found ({cause})").with_remedy(INSTALL))?;
        let driver = Self::bind(library);
        // SAFETY: `cuInit` has no preconditions, and may be called more than once.
        if let Err(failure) = unsafe { driver.init(0) } {
            // Even a failed `cuInit` may leave threads and exit handlers in the library, so it must stay loaded.
            std::mem::forget(driver);
            return Err(error!(Device, "the NVIDIA driver did not start: {failure}").with_remedy(
                "Check that `nvidia-smi` lists a GPU, that CUDA_VISIBLE_DEVICES does not hide it, and that this \
                 process was not forked from one that used CUDA",
            ));
        }
        Ok(driver)
    }

    /// The newest CUDA version that the driver supports, such as 12040 for 12.4. Fails if that is older than 12.0.
    pub fn version(&self) -> Result<c_int> {
        let mut version = 0;
        // SAFETY: the call only writes `version`.
        unsafe { self.get_version(&mut version) }?;
        let (major, minor) = (version / 1000, version % 1000 / 10);
        ensure!(
            version >= OLDEST_VERSION,
            Device,
            "the NVIDIA driver is for CUDA {major}.{minor}, not 12 or later. {INSTALL}"
        );
        Ok(version)
    }

    /// Whether graphs support programmatic dependent launch, in which a kernel may start before the previous one has
    /// ended. Drivers for CUDA 12.3 and later do.
    pub fn has_programmatic_edges(&self) -> bool {
        self.add_edges.is_some()
    }

    /// The driver's unique id of the allocation at `address`, or 0 if nothing is allocated there. `None` means that the
    /// query failed.
    pub fn buffer_id(&self, address: usize) -> Option<usize> {
        let mut id = 0;
        // SAFETY: a buffer id is 64 bits wide, as `id` is, and the driver never dereferences the address.
        unsafe { self.pointer_attributes(1, &POINTER_BUFFER_ID, &(&raw mut id), address) }.ok().map(|()| id)
    }

    /// Whether this process was forked from the one that started the driver.
    pub fn is_inherited(&self) -> bool {
        std::process::id() != self.process
    }

    /// Makes one call and turns its status into an error. `call` gives `None` if the driver lacks the function.
    ///
    /// A forked child has the driver's memory but not its threads, so a call there could hang. It gets an error
    /// instead.
    pub(crate) fn invoke(&self, name: &str, call: impl FnOnce() -> Option<Status>) -> Result<()> {
        ensure!(
            !self.is_inherited(),
            Device,
            "this process was forked from one that had opened the GPU, and CUDA does not survive a fork. Open the GPU \
             after forking, or start workers with `spawn`"
        );
        match call() {
            Some(SUCCESS) => Ok(()),
            Some(status) => Err(self.failure(name, status)),
            None => Err(error!(Device, "the NVIDIA driver lacks {name}").with_remedy(INSTALL)),
        }
    }

    fn failure(&self, name: &str, status: Status) -> Error {
        if status == OUT_OF_MEMORY {
            return error!(MemoryLimit, "the GPU is out of memory (in {name})")
                .with_remedy("Close models, use a smaller batch, or see with `nvidia-smi` what else holds it");
        }
        let mut text = c"unknown error".as_ptr();
        // SAFETY: on success the driver points `text` at a static string.
        let text = unsafe {
            let is_known = self.describe.is_some_and(|describe| describe(status, &mut text) == SUCCESS);
            if is_known { CStr::from_ptr(text) } else { c"unknown error" }
        };
        error!(Device, "{name} failed with CUDA error {status}: {}", text.to_string_lossy())
    }
}

#[cfg(test)]
mod tests {
    use lowtide_error::ErrorKind;

    use super::Driver;

    #[test]
    fn a_missing_driver_says_what_to_install() {
        let error = Driver::load("libcuda-absent.so.1").err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Device);
        assert!(error.message().starts_with("no NVIDIA driver was found (libcuda-absent.so.1"), "{error}");
        assert!(error.message().contains("Install NVIDIA's driver, release 525 or later"), "{error}");
    }

    #[test]
    fn a_library_without_the_functions_is_an_error() {
        let error = Driver::load("libm.so.6").err().unwrap();
        assert!(error.message().contains("lacks cuInit"), "{error}");
    }
}
