//! Tensors
//!
//! A tensor is one kind of value, so it has no handle type of its own. This module makes tensors, wraps the caller's
//! memory as one, and reads their properties.

use std::ffi::c_void;

use lowtide::{Blob, DType, Device, MAX_RANK, Tensor, Tree};
use lowtide_error::{Result, bail, ensure, error};

use crate::device::{lowtide_device, lowtide_device_kind};
use crate::error::{Status, attempt, or_default};
use crate::handle::{Handle, Lent};
use crate::pointer::{Buffer, Extensible, Items, Out, Versioned, size};
use crate::value::{lowtide_value, return_value};

/// A strided array on some device. It is a value of the kind `LOWTIDE_KIND_TENSOR`, and `lowtide_value_free` frees it.
pub type lowtide_tensor = lowtide_value;

/// The most axes that a tensor may have.
pub const LOWTIDE_MAX_RANK: usize = 12;
const _: () = assert!(LOWTIDE_MAX_RANK == MAX_RANK);

/// The type of a tensor's elements.
pub type lowtide_dtype = i32;
pub const LOWTIDE_DTYPE_UNKNOWN: lowtide_dtype = 0;
/// Each bool takes one byte.
pub const LOWTIDE_DTYPE_BOOL: lowtide_dtype = 1;
pub const LOWTIDE_DTYPE_U8: lowtide_dtype = 2;
pub const LOWTIDE_DTYPE_I8: lowtide_dtype = 3;
pub const LOWTIDE_DTYPE_U16: lowtide_dtype = 4;
pub const LOWTIDE_DTYPE_I16: lowtide_dtype = 5;
pub const LOWTIDE_DTYPE_U32: lowtide_dtype = 6;
pub const LOWTIDE_DTYPE_I32: lowtide_dtype = 7;
pub const LOWTIDE_DTYPE_I64: lowtide_dtype = 8;
pub const LOWTIDE_DTYPE_F16: lowtide_dtype = 9;
pub const LOWTIDE_DTYPE_BF16: lowtide_dtype = 10;
pub const LOWTIDE_DTYPE_F32: lowtide_dtype = 11;
pub const LOWTIDE_DTYPE_F64: lowtide_dtype = 12;

/// Describes memory that the caller owns, for `lowtide_tensor_from_blob`.
#[repr(C)]
pub struct lowtide_blob {
    pub struct_size: usize,
    /// The address of the element whose indices are all 0.
    pub data: *const c_void,
    pub dtype: lowtide_dtype,
    /// For CUDA, the driver is asked which GPU holds `data`, and whether the elements lie within its allocation.
    pub device_kind: lowtide_device_kind,
    pub rank: usize,
    pub shape: Items<i64>,
    /// The strides in elements, which may be zero or negative. NULL means row-major with no gaps. A frame of H x W x 3
    /// bytes whose rows are `pitch` bytes apart has {pitch, 3, 1}.
    pub strides: Items<i64>,
    /// For CUDA, a `CUstream` or `cudaStream_t`, where NULL is the default stream. Each use of the tensor waits for the
    /// work that is in the stream at that time.
    pub stream: *mut c_void,
    /// If nonzero, the tensor may serve as an output.
    pub writable: i32,
    reserved: i32,
}

/// Wraps host or GPU memory without copying it. The memory and the stream must last for as long as the tensor is used.
/// The elements may change between calls, so a buffer that is refilled needs wrapping only once.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_tensor_from_blob(
    blob: Versioned<lowtide_blob>,
    tensor: Out<Handle<lowtide_tensor>>,
) -> Status {
    return_value(tensor, || {
        ensure!(!blob.is_null(), Input, "the blob is a null pointer");
        wrap(&blob.read("lowtide_blob")?).map(Tree::Tensor)
    })
}

/// Makes a writable tensor of zeros on the host, which owns its elements.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_tensor_zeros(
    dtype: lowtide_dtype,
    shape: Items<i64>,
    rank: usize,
    tensor: Out<Handle<lowtide_tensor>>,
) -> Status {
    return_value(tensor, || Tensor::zeros(read_dtype(dtype)?, &read_shape(&shape, rank)?).map(Tree::Tensor))
}

/// Makes a tensor that has a type and a shape but no elements, for `lowtide_plan`, `lowtide_model_reserve` and
/// `lowtide_model_output_types`.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_tensor_placeholder(
    dtype: lowtide_dtype,
    shape: Items<i64>,
    rank: usize,
    tensor: Out<Handle<lowtide_tensor>>,
) -> Status {
    return_value(tensor, || Tensor::placeholder(read_dtype(dtype)?, &read_shape(&shape, rank)?).map(Tree::Tensor))
}

/// Makes a contiguous copy on the host, from any device and layout.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_tensor_to_host(tensor: Lent<lowtide_tensor>, copy: Out<Handle<lowtide_tensor>>) -> Status {
    return_value(copy, || tensor.get("the tensor")?.tensor()?.to_host().map(Tree::Tensor))
}

/// Copies the elements in row-major order into a host buffer of exactly `lowtide_tensor_bytes` bytes.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_tensor_copy_to_host(tensor: Lent<lowtide_tensor>, buffer: Buffer, bytes: usize) -> Status {
    attempt(|| match tensor.get("the tensor")?.tensor()? {
        tensor if tensor.device() == Device::Cpu && tensor.is_contiguous() => buffer.write(bytes, tensor.as_bytes()?),
        tensor => buffer.write(bytes, tensor.to_host()?.as_bytes()?),
    })
}

/// Returns the address of the element whose indices are all 0, on the tensor's device. A result's elements are
/// contiguous and writable.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_tensor_data(tensor: Lent<lowtide_tensor>) -> *mut c_void {
    or_default(|| tensor.get("the tensor").map(lowtide_value::mark_shared));
    property(&tensor, |tensor| tensor.address() as *mut c_void)
}

/// Returns the type of the elements.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_tensor_dtype(tensor: Lent<lowtide_tensor>) -> lowtide_dtype {
    property(&tensor, |tensor| dtype_code(tensor.dtype()))
}

/// Returns the device that holds the elements.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_tensor_device(tensor: Lent<lowtide_tensor>) -> lowtide_device {
    property(&tensor, |tensor| tensor.device().into())
}

/// Returns the number of axes.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_tensor_rank(tensor: Lent<lowtide_tensor>) -> usize {
    property(&tensor, |tensor| tensor.shape().len())
}

/// Returns the size of each axis. The array lasts as long as the tensor.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_tensor_shape(tensor: Lent<lowtide_tensor>) -> *const i64 {
    property(&tensor, |tensor| tensor.shape().as_ptr().cast())
}

/// Returns the stride of each axis, in elements. The array lasts as long as the tensor.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_tensor_strides(tensor: Lent<lowtide_tensor>) -> *const i64 {
    property(&tensor, |tensor| tensor.strides().as_ptr().cast())
}

/// Returns the number of elements.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_tensor_elements(tensor: Lent<lowtide_tensor>) -> usize {
    property(&tensor, |tensor| tensor.elements())
}

/// Returns the size of the elements in bytes, without any gaps between them.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_tensor_bytes(tensor: Lent<lowtide_tensor>) -> usize {
    property(&tensor, |tensor| tensor.bytes())
}

/// Tells whether the elements are in row-major order with no gaps.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_tensor_is_contiguous(tensor: Lent<lowtide_tensor>) -> bool {
    property(&tensor, |tensor| tensor.is_contiguous())
}

/// Tells whether the elements may be written.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_tensor_is_writable(tensor: Lent<lowtide_tensor>) -> bool {
    property(&tensor, |tensor| tensor.is_writable())
}

// SAFETY: the struct is `repr(C)`, starts with its size, and holds only numbers and raw pointers, for which any bytes
// are valid.
unsafe impl Extensible for lowtide_blob {
    const FIRST_SIZE: usize = 64;
}

/// Wraps the caller's memory. For GPU memory, it asks the driver which card holds the range that the elements span.
fn wrap(given: &lowtide_blob) -> Result<Tensor<'static>> {
    crate::options::check_reserved(given.reserved)?;
    let (dtype, shape) = (read_dtype(given.dtype)?, read_shape(&given.shape, given.rank)?);
    let strides = (!given.strides.is_null()).then(|| given.strides.get(given.rank, "strides")).transpose()?;
    let strides: Option<Vec<_>> = strides.map(|strides| strides.iter().map(|&stride| stride as isize).collect());
    let device = lowtide_device { kind: given.device_kind, index: 0 }.read()?;
    let stream = match (device, given.stream as usize) {
        (Device::Cpu, 0) => None,
        (Device::Cpu, _) => bail!(Input, "a stream was given for host memory. Say that it is on CUDA, or wait first"),
        (_, stream) => Some(stream),
    };
    let mut blob = Blob::new(given.data as usize, dtype, &shape);
    (blob.strides, blob.device, blob.stream, blob.writable) = (strides.as_deref(), device, stream, given.writable != 0);
    // SAFETY: the header requires the caller to keep the memory allocated while the tensor is used, and to leave it
    // alone during a call.
    let make = |blob| unsafe { Tensor::from_blob(blob) };
    // This validates the shape and strides, so the arithmetic below cannot overflow.
    let tensor = make(blob)?;
    if device == Device::Cpu || tensor.elements() == 0 {
        return Ok(tensor);
    }
    let (mut lowest, mut bytes) = (tensor.address(), dtype.size());
    for (size, &stride) in tensor.shape().iter().zip(tensor.strides()) {
        let reach = (size - 1) * stride.unsigned_abs() * dtype.size();
        lowest -= if stride < 0 { reach } else { 0 };
        bytes += reach;
    }
    blob.device = Device::of_cuda_pointer(lowest, bytes)?;
    make(blob)
}

fn property<T: Default>(tensor: &Lent<lowtide_tensor>, read: fn(&Tensor) -> T) -> T {
    or_default(|| tensor.get("the tensor")?.tensor().map(read))
}

fn read_shape(shape: &Items<i64>, rank: usize) -> Result<Vec<usize>> {
    ensure!(rank <= MAX_RANK, Input, "a tensor has {} axes; it may have 0 to {MAX_RANK}", rank as isize);
    shape.get(rank, "the shape")?.iter().map(|&length| size(length, "the size of an axis")).collect()
}

fn read_dtype(code: lowtide_dtype) -> Result<DType> {
    let found = DType::ALL.into_iter().find(|&dtype| dtype_code(dtype) == code);
    found.ok_or_else(|| error!(Input, "{code} is not the lowtide_dtype of an element"))
}

pub(crate) fn dtype_code(dtype: DType) -> lowtide_dtype {
    match dtype {
        DType::Bool => LOWTIDE_DTYPE_BOOL,
        DType::U8 => LOWTIDE_DTYPE_U8,
        DType::I8 => LOWTIDE_DTYPE_I8,
        DType::U16 => LOWTIDE_DTYPE_U16,
        DType::I16 => LOWTIDE_DTYPE_I16,
        DType::U32 => LOWTIDE_DTYPE_U32,
        DType::I32 => LOWTIDE_DTYPE_I32,
        DType::I64 => LOWTIDE_DTYPE_I64,
        DType::F16 => LOWTIDE_DTYPE_F16,
        DType::BF16 => LOWTIDE_DTYPE_BF16,
        DType::F32 => LOWTIDE_DTYPE_F32,
        DType::F64 => LOWTIDE_DTYPE_F64,
    }
}
