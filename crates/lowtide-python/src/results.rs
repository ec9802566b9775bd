//! Prepares the arrays that a call writes its results into, and nests them as the model nests its results.
//!
//! The arrays are either newly allocated or taken from the caller's `out=`.

use lowtide::{Tensor, TensorType, Tree};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use smallvec::SmallVec;

use crate::arrays::{Access, Loans};
use crate::errors::{bad_input, type_name};

/// The tensors that a call writes into, in the order of the model's results.
#[derive(Default)]
pub struct Outputs<'py> {
    tensors: SmallVec<[Tensor<'py>; 4]>,
    loans: Loans<'py>,
}

impl<'py> Outputs<'py> {
    /// Makes an array for each result with `empty`, and returns them nested as the model nests them.
    pub fn allocate(
        &mut self,
        py: Python<'py>,
        types: &Tree<TensorType>,
        empty: impl Fn(&TensorType) -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, types, &mut |ty| empty(ty).and_then(|array| self.push(&array).map(|()| array)))
    }

    /// Borrows the caller's arrays, and returns what the call will return. That is `out` itself, unless the model also
    /// returns plain values, which cannot be written into it.
    pub fn adopt(&mut self, types: &Tree<TensorType>, out: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let mut arrays = SmallVec::new();
        let only_tensors = find_arrays(types, out, &mut arrays)?;
        arrays.iter().try_for_each(|array| self.push(array))?;
        if only_tensors {
            return Ok(out.clone());
        }
        let mut arrays = arrays.into_iter();
        to_python(out.py(), types, &mut |_| arrays.next().into_bound_py_any(out.py()))
    }

    pub fn write<T>(&mut self, call: impl FnOnce(&mut [Tensor]) -> T) -> T {
        call(&mut self.tensors)
    }

    fn push(&mut self, array: &Bound<'py, PyAny>) -> PyResult<()> {
        // SAFETY: the tensor is stored in `self.tensors`, and `write` lends it for no longer than `self`, which owns
        // the loans.
        let borrowed = unsafe { self.loans.borrow(array, Access::Write) }?;
        let (tensor, _) = borrowed.ok_or_else(|| mismatch("an array", array))?;
        self.tensors.push(tensor);
        Ok(())
    }
}

/// Collects the object that `out` has in the place of each tensor, and tells whether all the results are tensors.
fn find_arrays<'py>(
    types: &Tree<TensorType>,
    out: &Bound<'py, PyAny>,
    arrays: &mut SmallVec<[Bound<'py, PyAny>; 4]>,
) -> PyResult<bool> {
    match types {
        Tree::Tensor(_) => {
            arrays.push(out.clone());
            Ok(true)
        }
        Tree::Tuple(items) | Tree::List(items) => {
            if !(out.is_instance_of::<PyTuple>() || out.is_instance_of::<PyList>()) || out.len()? != items.len() {
                return Err(mismatch(&format!("a tuple or list of {}", items.len()), out));
            }
            let mut items = items.iter().enumerate();
            items.try_fold(true, |all, (index, item)| Ok(all & find_arrays(item, &out.get_item(index)?, arrays)?))
        }
        Tree::Dict(entries) => {
            let given = out.cast::<PyDict>().ok().filter(|given| given.len() == entries.len());
            let given = given.ok_or_else(|| mismatch(&format!("a dict of {}", entries.len()), out))?;
            entries.iter().try_fold(true, |all, (key, item)| {
                let key = to_python(out.py(), key, &mut |_| Err(bad_input("a result has a tensor for a key")))?;
                let value =
                    given.get_item(&key)?.ok_or_else(|| bad_input(format_args!("out= lacks the key {key:?}")))?;
                Ok(all & find_arrays(item, &value, arrays)?)
            })
        }
        _ => Ok(false),
    }
}

fn mismatch(expected: &str, given: &Bound<PyAny>) -> PyErr {
    let length = given.len().map(|length| format!(" of {length}")).unwrap_or_default();
    bad_input(format_args!(
        "out= must be nested like the results: it needs {expected}, not a {}{length}",
        type_name(given)
    ))
}

/// Converts a tree to Python's tuples, lists, dicts and plain values. `leaf` converts each tensor.
pub fn to_python<'py, T>(
    py: Python<'py>,
    tree: &Tree<T>,
    leaf: &mut impl FnMut(&T) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let mut each = |items: &[Tree<T>]| items.iter().map(|item| to_python(py, item, leaf)).collect::<PyResult<Vec<_>>>();
    match tree {
        Tree::Tensor(tensor) => leaf(tensor),
        Tree::None => Ok(py.None().into_bound(py)),
        Tree::Bool(value) => value.into_bound_py_any(py),
        Tree::Int(value) => value.into_bound_py_any(py),
        Tree::Float(value) => value.into_bound_py_any(py),
        Tree::Str(value) => value.into_bound_py_any(py),
        Tree::Tuple(items) => PyTuple::new(py, each(items)?).map(Bound::into_any),
        Tree::List(items) => PyList::new(py, each(items)?).map(Bound::into_any),
        Tree::Dict(entries) => {
            let dict = PyDict::new(py);
            for (key, value) in entries {
                dict.set_item(to_python(py, key, leaf)?, to_python(py, value, leaf)?)?;
            }
            Ok(dict.into_any())
        }
    }
}

/// Moves a tree's tensors into `found`, in the order that [`to_python`] visits them.
pub fn take_tensors<T>(tree: Tree<T>, found: &mut Vec<T>) {
    match tree {
        Tree::Tensor(tensor) => found.push(tensor),
        Tree::Tuple(items) | Tree::List(items) => items.into_iter().for_each(|item| take_tensors(item, found)),
        Tree::Dict(entries) => entries.into_iter().flat_map(<[_; 2]>::from).for_each(|item| take_tensors(item, found)),
        _ => {}
    }
}
