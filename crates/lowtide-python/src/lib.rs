//! The extension module `lowtide._native`, which bridges Python and the Rust API.
//!
//! The public classes are written in Python, in `python/lowtide`. A call of a model runs entirely here, for speed.
//!
//! Read the files in this order. Each one uses only those before it.
//!
//! 1. `errors`, `exit` and `interrupt` handle exceptions, the interpreter's exit and Ctrl-C.
//! 2. `dlpack`, `ndarray` and `torch` speak to the array libraries, and `tensor` and `frames` are lowtide's own arrays.
//! 3. `arrays` borrows any of those, and `options`, `arguments`, `results` and `reports` convert everything else.
//! 4. `runtime`, `model` and `feeds` are the objects that the public classes wrap.

mod arguments;
mod arrays;
mod dlpack;
mod errors;
mod exit;
mod feeds;
mod frames;
mod interrupt;
mod model;
mod ndarray;
mod options;
mod reports;
mod results;
mod runtime;
mod tensor;
mod torch;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::feeds::{Feed, FeedGroup};
    #[pymodule_export]
    use crate::frames::{Batch, Frame};
    #[pymodule_export]
    use crate::model::Model;
    #[pymodule_export]
    use crate::options::check_image;
    #[pymodule_export]
    use crate::reports::{inspect, plan};
    #[pymodule_export]
    use crate::runtime::Runtime;
    #[pymodule_export]
    use crate::tensor::Tensor;

    /// Runs the `lowtide` command, and returns its exit status. The first word is the program's name.
    #[pyfunction]
    fn command(py: Python, words: Vec<std::ffi::OsString>, owns_process: bool) -> u8 {
        if owns_process {
            lowtide_cli::own_process();
        }
        py.detach(|| lowtide_cli::main(words))
    }

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        crate::interrupt::register(module.py())?;
        crate::exit::register(module.py())
    }
}
