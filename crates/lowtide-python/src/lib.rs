//! `lowtide._native`: the path of a call, and the bridge to the Rust API. The public classes are in `python/lowtide`.

mod arguments;
mod arrays;
mod dlpack;
mod errors;
mod exit;
mod feeds;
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
    use crate::feeds::{Batch, Feed, FeedGroup, Frame};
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

    /// The `lowtide` command. The first word is the program's name.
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
