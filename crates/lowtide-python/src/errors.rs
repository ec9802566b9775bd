//! Turns lowtide's errors into the package's exceptions. The classes are defined in Python, in `lowtide._errors`.

use std::fmt::Display;

use lowtide::ErrorKind;
use pyo3::exceptions::{PyException, PyMemoryError};
use pyo3::import_exception;
use pyo3::prelude::*;

import_exception!(lowtide._errors, Error);
import_exception!(lowtide._errors, ClosedError);
import_exception!(lowtide._errors, DeviceError);
import_exception!(lowtide._errors, FeedError);
import_exception!(lowtide._errors, FeedTimeoutError);
import_exception!(lowtide._errors, InputError);
import_exception!(lowtide._errors, MemoryLimitError);
import_exception!(lowtide._errors, ModelError);
import_exception!(lowtide._errors, UnsupportedError);

/// Returns the exception that corresponds to the error's kind.
pub fn raise(error: lowtide::Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Model => ModelError::new_err(message),
        ErrorKind::Unsupported => UnsupportedError::new_err(message),
        ErrorKind::Input => InputError::new_err(message),
        ErrorKind::MemoryLimit => match error.shortfall() {
            Some(it) => MemoryLimitError::new_err((message, it.needed_bytes, it.available_bytes, it.limit_bytes)),
            None => MemoryLimitError::new_err(message),
        },
        ErrorKind::Device => DeviceError::new_err(message),
        ErrorKind::Closed => ClosedError::new_err(message),
        ErrorKind::Feed => FeedError::new_err(message),
        ErrorKind::Timeout => FeedTimeoutError::new_err(message),
        _ => Error::new_err(message),
    }
}

pub fn bad_input(message: impl Display) -> PyErr {
    InputError::new_err(message.to_string())
}

/// Wraps another library's exception in an `InputError`. A `KeyboardInterrupt` or a `MemoryError` is passed on
/// unchanged.
pub fn refused(py: Python, what: impl Display, cause: PyErr) -> PyErr {
    if !cause.is_instance_of::<PyException>(py) || cause.is_instance_of::<PyMemoryError>(py) {
        return cause;
    }
    let error = bad_input(format_args!("{what}: {}", cause.value(py)));
    error.set_cause(py, Some(cause));
    error
}

pub fn type_name(value: &Bound<PyAny>) -> String {
    value.get_type().fully_qualified_name().map_or_else(|_| "object".to_owned(), |name| name.to_string())
}
