//! The native half of `lowtide.Runtime`. Each method that may wait releases the GIL while it does.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::raise;
use crate::interrupt::detached;
use crate::{exit, options, reports};

#[pyclass(frozen, module = "lowtide._native")]
pub struct Runtime(pub lowtide::Runtime);

#[pymethods]
impl Runtime {
    #[new]
    fn new(py: Python, options: &Bound<PyDict>, nvrtc_folders: Vec<PathBuf>) -> PyResult<Self> {
        let _call = exit::enter(py);
        let mut options = options::runtime(options)?;
        options.nvrtc_folders = nvrtc_folders;
        py.detach(|| lowtide::Runtime::new(&options)).map(Self).map_err(raise)
    }

    fn device(&self) -> String {
        self.0.device().to_string()
    }

    fn device_description(&self) -> &str {
        self.0.device_description()
    }

    fn memory<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let _call = exit::enter(py);
        reports::memory(py, &py.detach(|| self.0.memory()))
    }

    fn trim(&self, py: Python) -> PyResult<()> {
        let _call = exit::enter(py);
        detached(py, || self.0.trim())
    }

    fn close(&self, py: Python) {
        let _call = exit::enter(py);
        py.detach(|| self.0.close());
    }

    fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}
