//! `lowtide.Frame` and `lowtide.Batch`, the tensors that feeds return, with their numbers and times.

use lowtide::BatchRow;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::tensor::Tensor;

/// A picture from a feed: H x W x 3 bytes on the runtime's device.
///
/// Pass it to a model, to `numpy.asarray` or to any library's `from_dlpack`. Its place in the feed's ring is taken
/// until it, and every array that shares it, is gone.
#[pyclass(frozen, extends = Tensor, module = "lowtide")]
pub struct Frame {
    /// Its position in the feed, from 0. A gap means that frames were dropped.
    #[pyo3(get)]
    number: u64,
    /// Its time in seconds from the start of the feed.
    #[pyo3(get)]
    time: f64,
}

/// Frames of several feeds as one tensor of N x H x W x 3 bytes. It is used as a `Frame` is.
#[pyclass(frozen, extends = Tensor, module = "lowtide")]
pub struct Batch(Vec<BatchRow>);

#[pymethods]
impl Batch {
    /// For each row, its feed's position in the group.
    #[getter]
    fn feeds<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.iter().map(|row| row.feed))
    }

    /// For each row, its frame's number.
    #[getter]
    fn numbers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.iter().map(|row| row.number))
    }

    /// For each row, its frame's time in seconds.
    #[getter]
    fn times<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.iter().map(|row| row.time.as_secs_f64()))
    }
}

impl Frame {
    pub fn wrap(py: Python<'_>, frame: lowtide::Frame) -> PyResult<Bound<'_, Self>> {
        let fields = Self { number: frame.number(), time: frame.time().as_secs_f64() };
        Bound::new(py, PyClassInitializer::from(Tensor::new(frame.into_tensor())).add_subclass(fields))
    }
}

impl Batch {
    /// If `padded`, the tensor has a row for every feed of the group, including those that had no frame.
    pub fn wrap(py: Python<'_>, batch: lowtide::Batch, padded: bool) -> PyResult<Bound<'_, Self>> {
        let rows = Self(batch.rows().to_vec());
        let tensor = if padded { batch.into_padded_tensor() } else { batch.into_tensor() };
        Bound::new(py, PyClassInitializer::from(Tensor::new(tensor)).add_subclass(rows))
    }
}
