//! Turns Python values into a call's arguments.
//!
//! Tuples, lists and dicts are walked by recursion, and arrays are borrowed in place through [`Loans`]. Anything rarer,
//! such as a PIL image, goes to `lowtide._convert` first. The walk also notes which library's arrays came in, since the
//! results will be of the same kind.

use lowtide::{Argument, Device, Parameter, Tensor, Tree, Value};
use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple, PyType};
use smallvec::SmallVec;

use crate::arrays::{Access, Library, Loans};
use crate::errors::{bad_input, raise, refused};
use crate::{ndarray, options};

/// The deepest nesting that is accepted. The limit also stops a list that contains itself.
const MAX_DEPTH: usize = 32;

/// A call's keyword arguments, each with its name.
pub type Named<'py> = SmallVec<[(PyBackedStr, Bound<'py, PyAny>); 4]>;

pub fn named<'py>(keywords: Option<&Bound<'py, PyDict>>) -> PyResult<Named<'py>> {
    keywords.into_iter().flatten().map(|(name, value)| Ok((name.extract()?, value))).collect()
}

/// A call's arguments, together with the Python objects that keep their elements alive.
#[derive(Default)]
pub struct Arguments<'a, 'py> {
    list: SmallVec<[Argument<'a>; 4]>,
    loans: Loans<'py>,
    /// The library and device for the results. They are those of the first array on a GPU, or else of the first array.
    result_kind: Option<(Library<'py>, Device)>,
    /// Whether the model was loaded with image options.
    takes_pictures: bool,
}

impl<'a, 'py> Arguments<'a, 'py> {
    pub fn new(takes_pictures: bool) -> Self {
        Self { takes_pictures, ..Self::default() }
    }

    /// Converts and adds a call's arguments. The declared `parameters` say which plain numbers must become tensors.
    pub fn extend(
        &mut self,
        parameters: &[Parameter],
        positional: &Bound<'py, PyTuple>,
        named: &'a Named<'py>,
    ) -> PyResult<()> {
        for (position, value) in positional.iter().enumerate() {
            self.push(None, &value, parameters.get(position))?;
        }
        for (name, value) in named {
            let parameter = parameters.iter().find(|parameter| parameter.name.strip_suffix(":0") == Some(name));
            self.push(Some(name), value, parameters.iter().find(|exact| exact.name == **name).or(parameter))?;
        }
        Ok(())
    }

    pub fn as_slice(&self) -> &[Argument<'_>] {
        &self.list
    }

    /// Returns the library whose arrays the results must be, and their device.
    pub fn result_kind(&self) -> (Library<'py>, Device) {
        self.result_kind.clone().unwrap_or_default()
    }

    fn push(
        &mut self,
        name: Option<&'a str>,
        value: &Bound<'py, PyAny>,
        parameter: Option<&Parameter>,
    ) -> PyResult<()> {
        let annotation = parameter.and_then(|parameter| parameter.annotation.as_deref());
        let mut converted = self.convert(value, annotation.is_none_or(|text| text.contains("Tensor")), 0)?;
        let is_numbers = !matches!(converted, Tree::Tensor(_) | Tree::None | Tree::Str(_) | Tree::Dict(_));
        if let Some(dtype) = parameter.and_then(|parameter| parameter.dtype)
            && annotation.is_none()
            && is_numbers
        {
            let array = helper(value.py(), "from_numbers")?.call1((value, ndarray::descr_of(value.py(), dtype)?))?;
            converted = self.constant(&array)?;
        }
        self.list.push(Argument { name, value: converted });
        Ok(())
    }

    /// Converts one value. `wants_tensors` decides whether a NumPy scalar becomes a tensor or a number.
    fn convert(&mut self, value: &Bound<'py, PyAny>, wants_tensors: bool, depth: usize) -> PyResult<Value<'a>> {
        static NUMPY_SCALAR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        static TENSOR_TYPE: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = value.py();
        if depth >= MAX_DEPTH {
            return Err(bad_input(format_args!("an argument is nested more than {MAX_DEPTH} deep")));
        }
        let mut nested = |item: Bound<'py, PyAny>| self.convert(&item, wants_tensors, depth + 1);
        if value.is_instance_of::<PyUntypedArray>() {
            // A NumPy array is the usual case, so it skips the other checks.
        } else if value.is_none() {
            return Ok(Tree::None);
        } else if let Ok(text) = value.cast::<PyString>() {
            return Ok(Tree::Str(text.to_str()?.to_owned()));
        } else if let Ok(items) = value.cast::<PyTuple>() {
            return items.iter().map(nested).collect::<PyResult<_>>().map(Tree::Tuple);
        } else if let Ok(items) = value.cast::<PyList>() {
            return items.iter().map(nested).collect::<PyResult<_>>().map(Tree::List);
        } else if value.is_instance_of::<PyDict>() {
            // `items()` respects the order of an `OrderedDict`. It is copied, because converting a value may run code
            // that changes the dict.
            let entries: Vec<_> = value.call_method0("items")?.try_iter()?.collect::<PyResult<_>>()?;
            let convert_entry = |entry: Bound<'py, PyAny>| {
                let key = self.convert(&entry.get_item(0)?, false, depth + 1)?;
                Ok((key, self.convert(&entry.get_item(1)?, wants_tensors, depth + 1)?))
            };
            return entries.into_iter().map(convert_entry).collect::<PyResult<_>>().map(Tree::Dict);
        } else if value.get_type().is_subclass(NUMPY_SCALAR.import(py, "numpy", "generic")?)? {
            return match wants_tensors {
                true => self.constant(&value.call_method0("__array__")?),
                false => nested(value.call_method0("item")?),
            };
        } else if let Ok(truth) = value.cast::<PyBool>() {
            return Ok(Tree::Bool(truth.is_true()));
        } else if value.is_instance_of::<PyInt>() {
            return value.extract().map(Tree::Int).map_err(|cause| refused(py, "an integer needs over 64 bits", cause));
        } else if let Ok(number) = value.cast::<PyFloat>() {
            return Ok(Tree::Float(number.value()));
        }

        if let Some((tensor, library)) = self.borrow(value)? {
            let goes_first = |(_, device): &(_, Device)| *device == Device::Cpu && tensor.device() != Device::Cpu;
            if self.result_kind.as_ref().is_none_or(goes_first) {
                self.result_kind = Some((library, tensor.device()));
            }
            Ok(Tree::Tensor(tensor))
        } else if value.is_instance(TENSOR_TYPE.import(py, "lowtide._types", "TensorType")?)? {
            let dtype = options::dtype(&value.getattr("dtype")?)?;
            let shape: Vec<usize> = value.getattr("shape")?.extract()?;
            Tensor::placeholder(dtype, &shape).map(Tree::Tensor).map_err(raise)
        } else {
            let simpler = helper(py, "simplify")?.call1((value, self.takes_pictures))?;
            self.convert(&simpler, wants_tensors, depth + 1)
        }
    }

    /// Borrows an array that was made from plain numbers, and so does not decide the library of the results.
    fn constant(&mut self, array: &Bound<'py, PyAny>) -> PyResult<Value<'a>> {
        Ok(self.borrow(array)?.map_or(Tree::None, |(tensor, _)| Tree::Tensor(tensor)))
    }

    fn borrow(&mut self, value: &Bound<'py, PyAny>) -> PyResult<Option<(Tensor<'a>, Library<'py>)>> {
        // SAFETY: the tensor is stored in `self.list`, and `as_slice` lends it for no longer than `self`, which owns
        // the loans.
        unsafe { self.loans.borrow(value, Access::Read) }
    }
}

/// Looks up a function of `lowtide._convert`, where the rare conversions are written in Python.
pub fn helper<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    MODULE.get_or_try_init(py, || py.import("lowtide._convert").map(Bound::unbind))?.bind(py).getattr(name)
}
