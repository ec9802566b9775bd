//! `lowtide.Tensor`, which owns a result or a frame and exports it through DLPack and `__array__`.

use std::sync::Arc;

use lowtide::{Device, Runtime, RuntimeOptions};
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyTuple};

use crate::errors::raise;
use crate::{dlpack, exit, ndarray};

/// A result, when the inputs came from a library that has no `from_dlpack`.
///
/// It owns its elements. Pass it to any library's `from_dlpack`, to `numpy.asarray` or to another model.
#[pyclass(frozen, subclass, module = "lowtide")]
pub struct Tensor(Arc<lowtide::Tensor<'static>>);

impl Tensor {
    /// Wraps a result, which must be contiguous and writable.
    pub fn new(result: lowtide::Tensor<'static>) -> Self {
        Self(Arc::new(result))
    }

    pub fn inner(&self) -> &lowtide::Tensor<'static> {
        &self.0
    }

    fn copy_to_host(&self, py: Python) -> PyResult<Self> {
        py.detach(|| self.0.to_host()).map(Self::new).map_err(raise)
    }

    /// A tensor may outlive the runtime that made it, so the copy is made by a temporary runtime in the same context.
    fn copy_on_gpu(&self, py: Python) -> PyResult<Self> {
        let options = RuntimeOptions::default().with_device(self.0.device());
        py.detach(|| Runtime::new(&options)?.copy_to_device(&self.0)).map(Self::new).map_err(raise)
    }
}

#[pymethods]
impl Tensor {
    /// The size of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// The element type, such as `"f32"`.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    /// `"cpu"` or `"cuda:N"`.
    #[getter]
    fn device(&self) -> String {
        self.0.device().to_string()
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::device_code(self.0.device())
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i128>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let _call = exit::enter(py);
        // A result or a copy is complete before anyone sees it, so the consumer's stream has nothing to wait for.
        match (self.0.device(), stream) {
            (Device::Cpu, Some(_)) => return Err(PyValueError::new_err("a tensor on the CPU takes only stream=None")),
            (_, Some(..-1)) => return Err(PyValueError::new_err("a CUDA stream is an integer of -1 or more")),
            _ => {}
        }
        let (here, host) = (self.__dlpack_device__(), dlpack::device_code(Device::Cpu));
        let exported = match (dl_device.unwrap_or(here), copy) {
            (wanted, None | Some(false)) if wanted == here => self.0.clone(),
            (wanted, None | Some(true)) if wanted == host => self.copy_to_host(py)?.0,
            (wanted, _) if wanted == here => self.copy_on_gpu(py)?.0,
            (wanted, _) if wanted == host => {
                return Err(PyBufferError::new_err("a tensor on the GPU reaches the CPU only as a copy"));
            }
            _ => return Err(PyBufferError::new_err("a lowtide.Tensor is exported on its own device, or to the CPU")),
        };
        exported.mark_shared();
        let is_copied = !Arc::ptr_eq(&exported, &self.0);
        dlpack::export(py, exported, max_version.is_some_and(|(major, _)| major >= dlpack::VERSION.0), is_copied)
    }

    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = this.py();
        let _call = exit::enter(py);
        let host = match (this.get().0.device() == Device::Cpu, copy) {
            (true, None | Some(false)) => this.clone(),
            (false, Some(false)) => return Err(PyValueError::new_err("NumPy needs a copy of a tensor on the GPU")),
            _ => Bound::new(py, this.get().copy_to_host(py)?)?,
        };
        // SAFETY: `host` is on the CPU and owns its elements, and `Tensor::new` takes only contiguous, writable ones.
        let array = unsafe { ndarray::view(&host.get().0, host.clone().into_any()) }?;
        let Some(dtype) = dtype else { return Ok(array) };
        let converted = array.call_method("astype", (dtype,), Some(&[("copy", false)].into_py_dict(py)?))?;
        if copy == Some(false) && !converted.is(&array) {
            return Err(PyValueError::new_err("NumPy needs a copy to change a tensor's type"));
        }
        Ok(converted)
    }

    fn __repr__(this: &Bound<Self>) -> PyResult<String> {
        let tensor = &this.get().0;
        Ok(format!("<lowtide.{} {} on {}>", this.get_type().name()?, tensor.ty(), tensor.device()))
    }
}
