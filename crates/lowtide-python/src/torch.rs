//! Exchanges tensors with PyTorch, if the program has imported it. lowtide never imports it.
//!
//! This uses `to_dlpack` and not the standard `__dlpack__`. That method is slow, and refuses tensors that require
//! gradients or are not on the current GPU.

use lowtide::{Device, TensorType};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};

use crate::ndarray::long_name;

/// The parts of the `torch` module that a call needs, looked up once.
pub struct Torch {
    module: Py<PyAny>,
    tensor: Py<PyAny>,
    to_dlpack: Py<PyAny>,
    empty: Py<PyAny>,
    cpu: Py<PyAny>,
}

impl Torch {
    /// Returns the module if `value` is one of its tensors.
    pub fn of(value: &Bound<PyAny>) -> PyResult<Option<&'static Self>> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        let py = value.py();
        // The lookup fails while PyTorch is absent or half imported, and in either case `value` cannot be one of its
        // tensors.
        let Ok(torch) = TORCH.get_or_try_init(py, || Self::find(py)) else { return Ok(None) };
        Ok(value.is_instance(torch.tensor.bind(py))?.then_some(torch))
    }

    fn find(py: Python) -> PyResult<Self> {
        let module = py.import(intern!(py, "sys"))?.getattr(intern!(py, "modules"))?.get_item(intern!(py, "torch"))?;
        Ok(Self {
            tensor: module.getattr("Tensor")?.unbind(),
            to_dlpack: module.getattr("utils")?.getattr("dlpack")?.getattr("to_dlpack")?.unbind(),
            empty: module.getattr("empty")?.unbind(),
            cpu: module.call_method1("device", ("cpu",))?.unbind(),
            module: module.unbind(),
        })
    }

    /// Returns a capsule of the tensor's stored elements. Unlike `__dlpack__`, it synchronises no streams.
    pub fn export<'py>(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.to_dlpack.bind(tensor.py()).call1((tensor,))
    }

    /// Returns the stream in which PyTorch queues this thread's work on a GPU.
    pub fn current_stream(&self, py: Python, ordinal: usize) -> PyResult<usize> {
        let cuda = self.module.bind(py).getattr(intern!(py, "cuda"))?;
        cuda.call_method1(intern!(py, "current_stream"), (ordinal,))?.getattr(intern!(py, "cuda_stream"))?.extract()
    }

    /// Makes a tensor with PyTorch's own allocator, so that a result is an ordinary tensor that does not depend on
    /// lowtide.
    pub fn empty<'py>(&self, py: Python<'py>, ty: &TensorType, device: Device) -> PyResult<Bound<'py, PyAny>> {
        let options = PyDict::new(py);
        options.set_item(intern!(py, "dtype"), self.module.getattr(py, long_name(ty.dtype))?)?;
        match device {
            Device::Cpu => options.set_item(intern!(py, "device"), &self.cpu)?,
            _ => options.set_item(intern!(py, "device"), device.to_string())?,
        }
        self.empty.bind(py).call((PyTuple::new(py, &ty.shape)?,), Some(&options))
    }
}

/// Tells whether the tensor is a lazily negated view of its stored elements, which DLPack cannot express.
pub fn is_negated(tensor: &Bound<PyAny>) -> PyResult<bool> {
    tensor.call_method0(intern!(tensor.py(), "is_neg"))?.is_truthy()
}
