//! The driver's types and constants, laid out as `cuda.h` declares them.
//!
//! Each structure's comment gives its name in that header. Only the fields that lowtide sets are spelled out.

use std::ffi::{c_int, c_uint, c_void};

/// An opaque handle of the driver's: a context, stream, event, module, function, graph or graph node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Handle {
    /// No object. As a stream it means the default stream.
    pub const NULL: Self = Self(0);
}

/// `CUresult`.
pub type Status = c_int;
/// `CUDA_SUCCESS`.
pub const SUCCESS: Status = 0;
/// `CUDA_ERROR_OUT_OF_MEMORY`.
pub const OUT_OF_MEMORY: Status = 2;

/// `CU_LIMIT_STACK_SIZE`.
pub const LIMIT_STACK_SIZE: c_int = 0;
/// `CU_STREAM_NON_BLOCKING`.
pub const STREAM_NON_BLOCKING: c_uint = 1;
/// `CU_EVENT_BLOCKING_SYNC`.
pub const EVENT_BLOCKING_SYNC: c_uint = 1;
/// `CU_EVENT_DISABLE_TIMING`.
pub const EVENT_DISABLE_TIMING: c_uint = 2;
/// `CU_DEV_RESOURCE_TYPE_SM`.
pub const RESOURCE_MULTIPROCESSORS: c_int = 1;
/// `CU_GREEN_CTX_DEFAULT_STREAM`.
pub const GREEN_CONTEXT_DEFAULT_STREAM: c_uint = 1;
/// `CU_MEMHOSTALLOC_DEVICEMAP`.
pub const HOST_ALLOC_DEVICE_MAP: c_uint = 2;
/// `CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES`.
pub const FUNCTION_MAX_DYNAMIC_SHARED_BYTES: c_int = 8;
/// `CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT`.
pub const FUNCTION_SHARED_PERCENT: c_int = 9;

// Values of `CUdevice_attribute`.
pub const DEVICE_MULTIPROCESSORS: c_int = 16;
pub const DEVICE_THREADS_PER_MULTIPROCESSOR: c_int = 39;
pub const DEVICE_CAPABILITY_MAJOR: c_int = 75;
pub const DEVICE_CAPABILITY_MINOR: c_int = 76;
pub const DEVICE_SHARED_BYTES_PER_BLOCK: c_int = 97;
pub const DEVICE_HAS_VIRTUAL_MEMORY: c_int = 102;

// Values of `CUpointer_attribute`, and the `CUmemorytype` of GPU memory.
pub const POINTER_CONTEXT: c_int = 1;
pub const POINTER_MEMORY_TYPE: c_int = 2;
pub const POINTER_BUFFER_ID: c_int = 7;
pub const POINTER_DEVICE_ORDINAL: c_int = 9;
pub const POINTER_RANGE_START: c_int = 11;
pub const POINTER_RANGE_BYTES: c_int = 12;
pub const MEMORY_TYPE_DEVICE: usize = 2;

/// `CUdevResource`. The driver fills it and reads it back, so its fields are not spelled out.
#[derive(Default)]
#[repr(C)]
pub struct DeviceResource([u64; 18]);

/// `CUmemLocation`.
#[repr(C)]
struct Location {
    kind: c_int,
    ordinal: c_int,
}

impl Location {
    fn device(ordinal: c_int) -> Self {
        Self { kind: 1, ordinal }
    }
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub struct PageProperties {
    kind: c_int,
    handle_kinds: c_int,
    location: Location,
    windows_metadata: usize,
    flags: [u8; 8],
}

impl PageProperties {
    /// Describes ordinary pinned memory on one device, not shared with other processes.
    pub fn on(device: c_int) -> Self {
        Self { kind: 1, handle_kinds: 0, location: Location::device(device), windows_metadata: 0, flags: [0; 8] }
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct PageAccess {
    location: Location,
    flags: c_int,
}

impl PageAccess {
    /// Lets `device` read and write the pages.
    pub fn read_write(device: c_int) -> Self {
        Self { location: Location::device(device), flags: 3 }
    }
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct RowCopy {
    ends: [Rows; 2],
    row_bytes: usize,
    rows: usize,
}

/// The fields of `CUDA_MEMCPY2D` that describe the source or the destination.
#[repr(C)]
struct Rows {
    start: [usize; 2],
    kind: c_int,
    host: usize,
    device: usize,
    array: Handle,
    pitch: usize,
}

impl RowCopy {
    /// Describes a copy within a device. `from` and `to` are each an address and a pitch, which is the number of bytes
    /// from one row to the next.
    pub fn on_device(from: (usize, usize), to: (usize, usize), row_bytes: usize, rows: usize) -> Self {
        let kind = MEMORY_TYPE_DEVICE as c_int;
        let end = |(device, pitch)| Rows { start: [0; 2], kind, host: 0, device, array: Handle::NULL, pitch };
        Self { ends: [from, to].map(end), row_bytes, rows }
    }
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub struct KernelNode {
    pub function: Handle,
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub parameters: *const *const c_void,
    /// The fields `extra`, `kern` and `ctx`, which must be null.
    pub unused: [Handle; 3],
}

/// `CUtensorMap`.
#[repr(C, align(128))]
pub struct EncodedTensorMap(pub [u8; 128]);

/// `CUgraphEdgeData`.
#[repr(C)]
pub struct Edge {
    from_port: u8,
    to_port: u8,
    kind: u8,
    reserved: [u8; 5],
}

impl Edge {
    /// A programmatic dependency. The later kernel starts when the earlier one signals that it may, and must itself
    /// wait before it reads the earlier one's results.
    pub const PROGRAMMATIC: Self = Self { from_port: 1, to_port: 0, kind: 1, reserved: [0; 5] };
}

/// `CUlaunchAttribute`.
#[repr(C)]
pub struct LaunchAttribute {
    pub name: c_int,
    pub value: AttributeValue,
}

/// `CUlaunchAttributeValue`, a union of 64 bytes.
#[repr(C, align(8))]
pub struct AttributeValue([c_uint; 16]);

impl LaunchAttribute {
    /// Groups the grid into thread block clusters of `blocks` blocks along its second axis.
    pub fn cluster(blocks: c_uint) -> Self {
        let mut value = [0; 16];
        value[..3].copy_from_slice(&[1, blocks, 1]);
        Self { name: 4, value: AttributeValue(value) }
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig<'a> {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: Option<&'a LaunchAttribute>,
    pub attribute_count: c_uint,
}
