//! Borrows the elements of any library's arrays for the length of one call.
//!
//! NumPy arrays, feeds' frames and PyTorch tensors each have a fast path. Every other array is read through DLPack.

use lowtide::{Blob, Device, Tensor};
use numpy::PyUntypedArray;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use smallvec::SmallVec;

use crate::errors::{bad_input, raise, refused, type_name};
use crate::frames::{Batch, Frame};
use crate::torch::{Torch, is_negated};
use crate::{dlpack, ndarray};

/// CUDA's legacy default stream, first as DLPack numbers it and then as lowtide does. The array's library makes this
/// stream wait until the array is ready, and the call then waits for the stream.
const DEFAULT_STREAM: (i32, usize) = (1, 0);

/// The library that an array belongs to.
#[derive(Clone, Default)]
pub enum Library<'py> {
    #[default]
    NumPy,
    Torch(&'static Torch),
    /// Any other library, represented by one of its arrays.
    Other(Bound<'py, PyAny>),
}

/// What the call does with an array.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// It only reads, so a copy will do if the array cannot be used in place.
    Read,
    Write,
}

/// Holds a reference to every object whose elements are borrowed. Another thread could otherwise free one by changing
/// the list or dict that it came in.
#[derive(Default)]
pub struct Loans<'py>(SmallVec<[Bound<'py, PyAny>; 8]>);

impl<'py> Loans<'py> {
    /// Views the elements of `value` as a tensor, or returns `None` if it is not an array.
    ///
    /// # Safety
    /// The tensor must not be used after `self` is dropped. As with any library that releases the GIL, the Python
    /// program must not write to an array on one thread while a call uses it on another.
    pub unsafe fn borrow<'a>(
        &mut self,
        value: &Bound<'py, PyAny>,
        access: Access,
    ) -> PyResult<Option<(Tensor<'a>, Library<'py>)>> {
        let py = value.py();
        let unreadable = |cause| refused(py, format_args!("this {} cannot be read", type_name(value)), cause);
        // SAFETY: each `borrow` and `from_blob` needs the elements' owner to outlive the tensor. Every branch pushes
        // that owner onto `self`, and our caller does not use the tensor after `self` is dropped.
        unsafe {
            if let Ok(array) = value.cast::<PyUntypedArray>() {
                self.0.push(value.clone());
                return match (ndarray::borrow(array)?, access) {
                    (Some(tensor), _) => Ok(Some((tensor, Library::NumPy))),
                    (None, Access::Read) => self.borrow(&ndarray::normalised(array)?, access),
                    (None, Access::Write) => Err(bad_input("out= must be aligned and in this machine's byte order")),
                };
            }
            if access == Access::Read && (value.is_instance_of::<Frame>() || value.is_instance_of::<Batch>()) {
                self.0.push(value.clone());
                let frame = value.cast::<crate::tensor::Tensor>()?.get().inner();
                let blob = Blob { device: frame.device(), ..Blob::new(frame.address(), frame.dtype(), frame.shape()) };
                return Ok(Some((Tensor::from_blob(blob).map_err(raise)?.with_pixels(frame.pixels()), Library::NumPy)));
            }
            if let Some(torch) = Torch::of(value)? {
                let negated = is_negated(value)?;
                if access == Access::Write && (negated || value.getattr(intern!(py, "requires_grad"))?.is_truthy()?) {
                    return Err(bad_input("out= must not require gradients or be a negated view. Give a plain tensor"));
                }
                let plain = if negated { &value.call_method0("resolve_neg")? } else { value };
                let capsule = self.hold_capsule(torch.export(plain).map_err(unreadable)?)?;
                let tensor = dlpack::borrow(&capsule, true, |ordinal| torch.current_stream(py, ordinal))?;
                return Ok(Some((tensor, Library::Torch(torch))));
            }
            let capsule = if value.is_instance_of::<PyCapsule>() {
                value.clone()
            } else if value.hasattr(intern!(py, "__dlpack__"))? {
                request_capsule(value).map_err(unreadable)?
            } else {
                return Ok(None);
            };
            let tensor = dlpack::borrow(&self.hold_capsule(capsule)?, false, |_| Ok(DEFAULT_STREAM.1))?;
            Ok(Some((tensor, Library::Other(value.clone()))))
        }
    }

    fn hold_capsule(&mut self, capsule: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyCapsule>> {
        self.0.push(capsule.clone());
        capsule.cast_into().map_err(|_| bad_input("an array's __dlpack__ gave something other than a capsule"))
    }
}

/// Calls the array's `__dlpack__`, asking for the versioned format.
fn request_capsule<'py>(array: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (array.py(), PyDict::new(array.py()));
    if dlpack::device_of(array.call_method0(intern!(py, "__dlpack_device__"))?.extract()?)? != Device::Cpu {
        options.set_item(intern!(py, "stream"), DEFAULT_STREAM.0)?;
    }
    let (method, max_version) = (array.getattr(intern!(py, "__dlpack__"))?, intern!(py, "max_version"));
    options.set_item(max_version, dlpack::VERSION)?;
    match method.call((), Some(&options)) {
        // A library from before DLPack 1.0 does not know the `max_version` keyword.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            options.del_item(max_version)?;
            method.call((), Some(&options))
        }
        result => result,
    }
}
