//! Reads and makes NumPy arrays through NumPy's C interface, which is much faster than DLPack for small arrays.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use lowtide::{Blob, DType, MAX_RANK, Tensor, TensorType};
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use smallvec::SmallVec;

use crate::errors::{UnsupportedError, bad_input, raise};

/// Returns the name that both NumPy and PyTorch use for an element type.
pub fn long_name(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::U8 => "uint8",
        DType::I8 => "int8",
        DType::U16 => "uint16",
        DType::I16 => "int16",
        DType::U32 => "uint32",
        DType::I32 => "int32",
        DType::I64 => "int64",
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        DType::F32 => "float32",
        DType::F64 => "float64",
    }
}

fn dtype_of(descr: &Bound<PyArrayDescr>) -> PyResult<DType> {
    Ok(match (descr.kind(), descr.itemsize()) {
        (b'b', 1) => DType::Bool,
        (b'u', 1) => DType::U8,
        (b'u', 2) => DType::U16,
        (b'u', 4) => DType::U32,
        (b'i', 1) => DType::I8,
        (b'i', 2) => DType::I16,
        (b'i', 4) => DType::I32,
        (b'i', 8) => DType::I64,
        (_, 2) if descr.char() == b'e' => DType::F16,
        (b'f', 4) => DType::F32,
        (b'f', 8) => DType::F64,
        (_, 2) if descr.typeobj().name()? == long_name(DType::BF16) => DType::BF16,
        _ => return Err(bad_input(format_args!("lowtide has no {descr} tensors. Convert the array with astype()"))),
    })
}

/// Returns NumPy's `dtype` object for an element type.
pub fn descr_of(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    static KNOWN: [PyOnceLock<Py<PyArrayDescr>>; DType::ALL.len()] = [const { PyOnceLock::new() }; _];
    let find = || {
        if dtype == DType::BF16 && py.import("ml_dtypes").is_err() {
            return Err(UnsupportedError::new_err(
                "NumPy needs the ml_dtypes package for bfloat16. Install it, or call the model with PyTorch tensors",
            ));
        }
        PyArrayDescr::new(py, long_name(dtype)).map(Bound::unbind)
    };
    Ok(KNOWN[dtype as usize].get_or_try_init(py, find)?.bind(py).clone())
}

/// Views the array's elements in place, or returns `None` if they are misaligned or in the other byte order.
///
/// # Safety
/// The array must outlive the result.
pub unsafe fn borrow<'a>(array: &Bound<PyUntypedArray>) -> PyResult<Option<Tensor<'a>>> {
    let descr = array.dtype();
    let dtype = dtype_of(&descr)?;
    if descr.is_native_byteorder() == Some(false) || !array.is_aligned() {
        return Ok(None);
    }
    let size = dtype.size() as isize;
    let strides: SmallVec<[isize; MAX_RANK]> = array.strides().iter().map(|stride| stride / size).collect();
    // SAFETY: `array` is a live NumPy array, so its fields describe allocated elements. Our caller makes it outlive the
    // tensor.
    let tensor = unsafe {
        let fields = &*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr());
        let writable = fields.flags & NPY_ARRAY_WRITEABLE != 0;
        let blob = Blob::new(fields.data as usize, dtype, array.shape());
        Tensor::from_blob(Blob { strides: Some(&strides), writable, ..blob })
    };
    tensor.map(Some).map_err(raise)
}

/// Makes an aligned copy in this machine's byte order, which [`borrow`] accepts.
pub fn normalised<'py>(array: &Bound<'py, PyUntypedArray>) -> PyResult<Bound<'py, PyAny>> {
    array.call_method1("astype", (descr_of(array.py(), dtype_of(&array.dtype())?)?, "C"))
}

/// Makes an ordinary array that owns its elements, as `numpy.empty` does.
pub fn empty<'py>(py: Python<'py>, ty: &TensorType) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: `new_array` accepts a null pointer, and NumPy then allocates the elements.
    unsafe { new_array(py, ty.dtype, &ty.shape, null_mut()) }
}

/// Makes an array that shares the elements of a tensor.
///
/// # Safety
/// The tensor must be contiguous, writable and on the host, and `owner` must keep its elements allocated.
pub unsafe fn view<'py>(tensor: &Tensor, owner: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = owner.py();
    // SAFETY: our caller guarantees that `owner` keeps the elements allocated. `SetBaseObject` takes over our reference
    // to `owner`, so the array cannot outlive them.
    unsafe {
        let array = new_array(py, tensor.dtype(), tensor.shape(), tensor.address() as *mut c_void)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), owner.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

/// Makes an array over `data`, or over new memory if that is null.
///
/// # Safety
/// Unless it is null, `data` must hold row-major elements of this type and shape for as long as the array lives.
unsafe fn new_array<'py>(
    py: Python<'py>,
    dtype: DType,
    shape: &[usize],
    data: *mut c_void,
) -> PyResult<Bound<'py, PyAny>> {
    let descr = descr_of(py, dtype)?.into_dtype_ptr();
    let (rank, sizes) = (shape.len() as c_int, shape.as_ptr().cast_mut().cast());
    let flags = if data.is_null() { 0 } else { NPY_ARRAY_WRITEABLE };
    // SAFETY: NumPy takes over our reference to `descr`. It only reads `sizes`, which are valid as `isize` because a
    // tensor's sizes are far below `isize::MAX`. Our caller vouches for `data`.
    unsafe {
        let class = npyffi::get_type_object(py, NpyTypes::PyArray_Type);
        let array =
            PY_ARRAY_API.PyArray_NewFromDescr(py, class, descr, rank, sizes, null_mut(), data, flags, null_mut());
        Bound::from_owned_ptr_or_err(py, array)
    }
}
