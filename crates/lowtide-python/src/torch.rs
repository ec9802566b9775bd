//! PyTorch, if the program has imported it. lowtide never does.
//!
//! Its `__dlpack__` is slow, and refuses tensors that require gradients or are on another GPU than the current one.

use lowtide::{Device, TensorType};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};

use crate::ndarray::long_name;

pub struct Torch {
    module: Py<PyAny>,
    tensor: Py<PyAny>,
    to_dlpack: Py<PyAny>,
    empty: Py<PyAny>,
    cpu: Py<PyAny>,
}

impl Torch {
    /// If `value` is one of its tensors.
    pub fn of(value: &Bound<PyAny>) -> PyResult<Option<&'static Self>> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        let py = value.py();
        // Looking fails while PyTorch is absent or half imported, and then there is no tensor of its yet.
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

    /// A capsule of the tensor's stored elements. It orders no streams.
    pub fn export<'py>(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.to_dlpack.bind(tensor.py()).call1((tensor,))
    }

    /// The stream in which this thread's work on a GPU is queued.
    pub fn current_stream(&self, py: Python, ordinal: usize) -> PyResult<usize> {
        let cuda = self.module.bind(py).getattr(intern!(py, "cuda"))?;
        cuda.call_method1(intern!(py, "current_stream"), (ordinal,))?.getattr(intern!(py, "cuda_stream"))?.extract()
    }

    /// From PyTorch's own allocator, so that a result is an ordinary tensor that owes nothing to lowtide.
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

/// Whether the tensor's values are the negatives of its stored elements, which DLPack cannot say.
pub fn is_negated(tensor: &Bound<PyAny>) -> PyResult<bool> {
    tensor.call_method0(intern!(tensor.py(), "is_neg"))?.is_truthy()
}
