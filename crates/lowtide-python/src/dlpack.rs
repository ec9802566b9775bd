//! Reads and writes DLPack capsules, in both the versioned and the legacy format.
//!
//! DLPack is how Python's array libraries share memory. A capsule points to a C struct that describes a tensor and has
//! a deleter. A consumer that takes ownership renames the capsule and calls the deleter later. lowtide only borrows its
//! inputs, so it leaves their capsules unconsumed.

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use lowtide::{Blob, DType, Device, MAX_RANK, Tensor};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::errors::{bad_input, raise};

pub const VERSION: (u32, u32) = (1, 0);

const LEGACY_NAME: &CStr = c"dltensor";
const VERSIONED_NAME: &CStr = c"dltensor_versioned";

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_PINNED: i32 = 3;
const CUDA_MANAGED: i32 = 13;

/// DLPack's `DLTensor`, with its nested device and type structs flattened.
#[repr(C)]
struct Description {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// DLPack's `DLManagedTensor`.
#[repr(C)]
struct Legacy {
    tensor: Description,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
}

/// DLPack's `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Description,
}

pub fn device_code(device: Device) -> (i32, i32) {
    if let Device::Cuda(ordinal) = device { (CUDA, ordinal as i32) } else { (CPU, 0) }
}

pub fn device_of((kind, id): (i32, i32)) -> PyResult<Device> {
    match (kind, usize::try_from(id)) {
        (CPU | CUDA_PINNED, _) => Ok(Device::Cpu),
        (CUDA | CUDA_MANAGED, Ok(ordinal)) => Ok(Device::Cuda(ordinal)),
        _ => Err(bad_input(format_args!("an array is on DLPack device ({kind}, {id}). Move it to the CPU or to CUDA"))),
    }
}

fn type_code(dtype: DType) -> (u8, u8) {
    let code = match dtype {
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => 0,
        DType::U8 | DType::U16 | DType::U32 => 1,
        DType::F16 | DType::F32 | DType::F64 => 2,
        DType::BF16 => 4,
        DType::Bool => 6,
    };
    (code, 8 * dtype.size() as u8)
}

/// Views the tensor in a capsule. The capsule is left unconsumed, so its own destructor frees the tensor.
///
/// For a tensor on a GPU, `stream` gives the stream to wait for. A legacy capsule cannot say whether its elements may
/// be written, so `legacy_writable` says that for it.
///
/// # Safety
/// The capsule must outlive the result.
pub unsafe fn borrow<'a>(
    capsule: &Bound<PyCapsule>,
    legacy_writable: bool,
    stream: impl FnOnce(usize) -> PyResult<usize>,
) -> PyResult<Tensor<'a>> {
    // SAFETY: `capsule` is a bound object, so it is live and the GIL is held. DLPack guarantees that a capsule's name
    // gives the type of its struct, and that every versioned struct starts with its version.
    let (tensor, writable) = unsafe {
        if let Some(managed) = content::<Versioned>(capsule.as_ptr(), VERSIONED_NAME) {
            let [major, minor] = (*managed).version;
            if major != VERSION.0 {
                return Err(bad_input(format_args!("an array has DLPack {major}.{minor}, and lowtide reads 1.x")));
            }
            (&(*managed).tensor, (*managed).flags & (READ_ONLY | IS_COPIED) == 0)
        } else if let Some(managed) = content::<Legacy>(capsule.as_ptr(), LEGACY_NAME) {
            (&(*managed).tensor, legacy_writable)
        } else {
            return Err(bad_input("a capsule holds no DLPack tensor, or has been used already"));
        }
    };
    let (code, bits) = (tensor.code, tensor.bits);
    let Some(dtype) = DType::ALL.into_iter().find(|&dtype| type_code(dtype) == (code, bits) && tensor.lanes == 1)
    else {
        let class = ["int", "uint", "float", "handle", "bfloat", "complex"].get(code as usize).unwrap_or(&"float");
        return Err(bad_input(format_args!("lowtide has no {class}{bits} tensors. Convert the array to another type")));
    };
    let rank = tensor.rank as usize;
    if rank > MAX_RANK {
        return Err(bad_input(format_args!("a tensor has {} axes; the limit is {MAX_RANK}", tensor.rank)));
    }
    let (mut shape, mut strides, size) = ([0; MAX_RANK], [0; MAX_RANK], dtype.size() as isize);
    for axis in 0..rank {
        // SAFETY: DLPack guarantees `rank` entries in the shape, and in the strides unless they are null, and `axis <
        // rank`.
        unsafe {
            shape[axis] = *tensor.shape.add(axis) as usize;
            if !tensor.strides.is_null() {
                // Some libraries divide a negative stride in bytes as an unsigned number. Multiplying it back restores
                // its sign.
                strides[axis] = (*tensor.strides.add(axis) as isize).wrapping_mul(size) / size;
            }
        }
    }
    let device = device_of((tensor.device_type, tensor.device_id))?;
    let blob = Blob {
        strides: (!tensor.strides.is_null()).then_some(&strides[..rank]),
        device,
        stream: if let Device::Cuda(ordinal) = device { Some(stream(ordinal)?) } else { None },
        writable,
        ..Blob::new((tensor.data as usize).wrapping_add(tensor.byte_offset as usize), dtype, &shape[..rank])
    };
    // SAFETY: DLPack keeps the elements allocated while the capsule lives, and our caller makes it outlive the tensor.
    unsafe { Tensor::from_blob(blob) }.map_err(raise)
}

/// Returns the pointer in a capsule, if the capsule has this name.
///
/// # Safety
/// `capsule` must be a live Python object, and the GIL must be held.
unsafe fn content<T>(capsule: *mut ffi::PyObject, name: &CStr) -> Option<*mut T> {
    // SAFETY: both functions need only a live object and the GIL, which our caller guarantees. `GetPointer` cannot set
    // an exception once `IsValid` has passed.
    unsafe {
        let is_valid = ffi::PyCapsule_IsValid(capsule, name.as_ptr()) != 0;
        is_valid.then(|| ffi::PyCapsule_GetPointer(capsule, name.as_ptr()).cast())
    }
}

/// What an exported capsule points to. The struct that the consumer sees comes first, so both have the same address.
#[repr(C)]
struct Exported<Managed> {
    managed: Managed,
    _sizes: Vec<i64>,
    _owner: Arc<Tensor<'static>>,
}

/// Makes a capsule that shares the tensor's elements and keeps them alive. `is_copied` tells the consumer that they
/// were copied for it, so that it need not copy them again.
pub fn export<'py>(
    py: Python<'py>,
    owner: Arc<Tensor<'static>>,
    versioned: bool,
    is_copied: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let shape = owner.shape().iter().map(|&size| size as i64);
    let sizes: Vec<_> = shape.chain(owner.strides().iter().map(|&stride| stride as i64)).collect();
    let (shape, strides) = sizes.split_at(sizes.len() / 2);
    let ((device_type, device_id), (code, bits)) = (device_code(owner.device()), type_code(owner.dtype()));
    let tensor = Description {
        data: if owner.elements() == 0 { std::ptr::null_mut() } else { owner.address() as *mut c_void },
        device_type,
        device_id,
        rank: shape.len() as i32,
        code,
        bits,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    let context = std::ptr::null_mut();
    if versioned {
        let flags = if is_copied { IS_COPIED } else { 0 };
        let managed = Versioned { version: VERSION.into(), context, deleter: delete, flags, tensor };
        wrap(py, Exported { managed, _sizes: sizes, _owner: owner }, VERSIONED_NAME)
    } else {
        let managed = Legacy { tensor, context, deleter: delete };
        wrap(py, Exported { managed, _sizes: sizes, _owner: owner }, LEGACY_NAME)
    }
}

fn wrap<'py, Managed>(
    py: Python<'py>,
    exported: Exported<Managed>,
    name: &'static CStr,
) -> PyResult<Bound<'py, PyAny>> {
    let managed = Box::into_raw(Box::new(exported)).cast::<Managed>();
    // SAFETY: `py` proves that the GIL is held, and `name` is static as a capsule requires. The box has one owner: the
    // capsule, or `delete` if making the capsule fails.
    unsafe {
        let capsule = ffi::PyCapsule_New(managed.cast(), name.as_ptr(), Some(delete_unless_consumed::<Managed>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete(managed))
    }
}

/// Frees an exported tensor. It needs no GIL, so a consumer may call it on any thread, even after Python has exited.
///
/// # Safety
/// `managed` must come from [`wrap`], and must not be used again.
unsafe extern "C" fn delete<Managed>(managed: *mut Managed) {
    // SAFETY: `wrap` made the pointer from a box of this type, and DLPack lets a consumer call the deleter only once.
    drop(unsafe { Box::from_raw(managed.cast::<Exported<Managed>>()) });
}

/// The destructor of an exported capsule.
///
/// # Safety
/// `capsule` must come from [`wrap`] with the same `Managed`, and the GIL must be held.
unsafe extern "C" fn delete_unless_consumed<Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python calls this once, with the capsule and the GIL. A consumer that takes the tensor renames the
    // capsule, so one that still has its first name still owns the box.
    unsafe {
        if let Some(managed) = content::<Managed>(capsule, VERSIONED_NAME).or_else(|| content(capsule, LEGACY_NAME)) {
            delete(managed);
        }
    }
}
