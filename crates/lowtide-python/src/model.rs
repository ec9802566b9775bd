//! The base class of `lowtide.Model`. A call runs here from start to end, with no Python code in between.
//!
//! For NumPy and PyTorch, the results are allocated by that library and the model writes into them. For any other
//! library, lowtide allocates them and exports them through DLPack.

use std::ffi::OsStr;
use std::path::PathBuf;

use lowtide::{Argument, Value};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::arguments::{self, Arguments, helper};
use crate::arrays::Library;
use crate::interrupt::detached;
use crate::results::{Outputs, take_tensors, to_python};
use crate::runtime::Runtime;
use crate::tensor::Tensor;
use crate::{exit, ndarray, options, reports};

#[pyclass(frozen, subclass, module = "lowtide._native")]
pub struct Model {
    model: lowtide::Model,
    takes_pictures: bool,
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python, runtime: &Runtime, path: PathBuf, options: &Bound<PyDict>) -> PyResult<Self> {
        let _call = exit::enter(py);
        let options = options::model(options)?;
        let model = detached(py, || runtime.0.load(&path, &options))?;
        Ok(Self { model, takes_pictures: options.image.is_some() })
    }

    #[pyo3(signature = (*positional, **keywords))]
    fn __call__<'py>(
        &self,
        positional: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, model) = (positional.py(), &self.model);
        let _call = exit::enter(py);
        let mut named = arguments::named(keywords)?;
        let out = named.iter().position(|(name, _)| &**name == "out").map(|index| named.remove(index).1);
        let mut arguments = Arguments::new(self.takes_pictures);
        arguments.extend(&model.description().inputs, positional, &named)?;
        let ((library, device), arguments) = (arguments.result_kind(), arguments.as_slice());

        // Taking the GIL back can cost a busy program milliseconds, so a call at a planned shape releases it only once.
        let types = || match model.planned_output_types(arguments) {
            Some(types) => Ok(types),
            None => detached(py, || model.output_types(arguments)),
        };
        let mut outputs = Outputs::default();
        let results = match (out.filter(|out| !out.is_none()), library) {
            (Some(out), _) => outputs.adopt(&*types()?, &out),
            (None, Library::NumPy) => outputs.allocate(py, &*types()?, |ty| ndarray::empty(py, ty)),
            (None, Library::Torch(torch)) => outputs.allocate(py, &*types()?, |ty| torch.empty(py, ty, device)),
            (None, Library::Other(example)) => return self.run_and_export(arguments, &example),
        }?;
        outputs.write(|tensors| detached(py, || model.run_into(arguments, tensors)))?;
        Ok(results)
    }

    fn _reserve<'py>(&self, positional: &Bound<'py, PyTuple>, keywords: &Bound<'py, PyDict>) -> PyResult<()> {
        let py = positional.py();
        let _call = exit::enter(py);
        let named = arguments::named(Some(keywords))?;
        let mut arguments = Arguments::new(self.takes_pictures);
        arguments.extend(&self.model.description().inputs, positional, &named)?;
        let arguments = arguments.as_slice();
        detached(py, || self.model.reserve(arguments))
    }

    fn _close(&self, py: Python) {
        let _call = exit::enter(py);
        py.detach(|| self.model.close());
    }

    fn _is_closed(&self, py: Python) -> bool {
        py.detach(|| self.model.is_closed())
    }

    /// Returns the path and the digest of each of the model's files.
    fn _files(&self) -> Vec<(&OsStr, u128)> {
        self.model.files().iter().map(|file| (file.path.as_os_str(), file.digest)).collect()
    }

    fn _precision(&self) -> String {
        self.model.precision().to_string()
    }

    fn _description<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        reports::description(py, self.model.description())
    }
}

impl Model {
    /// Calls the model for a library whose arrays may be immutable. lowtide allocates the results, and hands them over
    /// through DLPack.
    fn run_and_export<'py>(&self, arguments: &[Argument], example: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = example.py();
        let from_dlpack = helper(py, "importer_of")?.call1((example,))?;
        let results: Value = detached(py, || self.model.run(arguments))?;
        let (nesting, mut tensors) = (results.map(|_| ()), Vec::new());
        take_tensors(results, &mut tensors);
        let mut tensors = tensors.into_iter().map(Tensor::new);
        to_python(py, &nesting, &mut |()| match from_dlpack.is_none() {
            true => tensors.next().into_bound_py_any(py),
            false => from_dlpack.call1((tensors.next(),)),
        })
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        // Closing may have to wait for the calls of the runtime's other models, so let Python run meanwhile.
        Python::try_attach(|py| py.detach(|| self.model.close()));
    }
}
