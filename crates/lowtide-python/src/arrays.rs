//! Borrows the elements of any library's arrays for the length of one call.

use lowtide::{Blob, Device, Tensor};
use numpy::PyUntypedArray;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use smallvec::SmallVec;

use crate::errors::{bad_input, raise, refused, type_name};
use crate::feeds::{Batch, Frame};
use crate::torch::{Torch, is_negated};
use crate::{dlpack, ndarray};

/// CUDA's legacy default stream, as DLPack numbers it and as lowtide does. A producer makes it wait for the array, and
/// the call then waits for it.
const DEFAULT_STREAM: (i32, usize) = (1, 0);

/// Whose array it is.
#[derive(Clone, Default)]
pub enum Library<'py> {
    #[default]
    NumPy,
    Torch(&'static Torch),
    /// Whichever made this array.
    Other(Bound<'py, PyAny>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// A copy will do where the layout needs one.
    Read,
    Write,
}

/// Keeps borrowed elements alive, whatever other threads do to the containers that they came in.
#[derive(Default)]
pub struct Loans<'py>(SmallVec<[Bound<'py, PyAny>; 8]>);

impl<'py> Loans<'py> {
    /// `None` if `value` is not an array.
    ///
    /// # Safety
    /// The tensor is not used after `self` is dropped. As with any library that releases the GIL, it is for the program
    /// not to write an array on one thread while another uses it.
    pub unsafe fn borrow<'a>(
        &mut self,
        value: &Bound<'py, PyAny>,
        access: Access,
    ) -> PyResult<Option<(Tensor<'a>, Library<'py>)>> {
        let py = value.py();
        let unreadable = |cause| refused(py, format_args!("this {} cannot be read", type_name(value)), cause);
        // SAFETY: in every arm, whatever owns the elements joins `self`.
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
                let capsule = self.keep(torch.export(plain).map_err(unreadable)?)?;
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
            let tensor = dlpack::borrow(&self.keep(capsule)?, false, |_| Ok(DEFAULT_STREAM.1))?;
            Ok(Some((tensor, Library::Other(value.clone()))))
        }
    }

    fn keep(&mut self, capsule: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyCapsule>> {
        self.0.push(capsule.clone());
        capsule.cast_into().map_err(|_| bad_input("an array's __dlpack__ gave something other than a capsule"))
    }
}

fn request_capsule<'py>(array: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (array.py(), PyDict::new(array.py()));
    if dlpack::device_of(array.call_method0(intern!(py, "__dlpack_device__"))?.extract()?)? != Device::Cpu {
        options.set_item(intern!(py, "stream"), DEFAULT_STREAM.0)?;
    }
    let (method, max_version) = (array.getattr(intern!(py, "__dlpack__"))?, intern!(py, "max_version"));
    options.set_item(max_version, dlpack::VERSION)?;
    match method.call((), Some(&options)) {
        // A producer from before DLPack 1.0 does not know the keyword.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            options.del_item(max_version)?;
            method.call((), Some(&options))
        }
        result => result,
    }
}
