//! Keeps daemon threads out of lowtide while the interpreter exits.
//!
//! Python ends such a thread by unwinding its stack when it next wants the GIL, which aborts the process if Rust or
//! PyTorch frames are on it. And CUDA's libraries are torn down under whoever is still in them. So exit waits for the
//! calls in progress, and other threads that come later sleep until the process ends.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

/// A call that never ends must not keep the process alive.
const PATIENCE: Duration = Duration::from_secs(10);

static INSIDE: AtomicUsize = AtomicUsize::new(0);
static EXITING_THREAD: OnceLock<ThreadId> = OnceLock::new();

/// Exit waits while this lives.
pub struct Inside(());

pub fn enter(py: Python) -> Inside {
    if EXITING_THREAD.get().is_some_and(|&exiting| exiting != thread::current().id()) {
        py.detach(|| {
            loop {
                thread::park();
            }
        })
    }
    INSIDE.fetch_add(1, SeqCst);
    Inside(())
}

impl Drop for Inside {
    fn drop(&mut self) {
        INSIDE.fetch_sub(1, SeqCst);
    }
}

/// It acts when `atexit` drops it, which is after all handlers have run: they may still need threads that use models.
#[pyclass(frozen, module = "lowtide._native")]
#[derive(Default)]
struct ExitHandler {
    /// Handlers are also dropped without being called, as in a child of `multiprocessing`.
    called: AtomicBool,
}

#[pymethods]
impl ExitHandler {
    fn __call__(&self) {
        self.called.store(true, SeqCst);
    }
}

impl Drop for ExitHandler {
    fn drop(&mut self) {
        if !self.called.load(SeqCst) {
            return;
        }
        EXITING_THREAD.get_or_init(|| thread::current().id());
        let start = Instant::now();
        Python::try_attach(|py| {
            while INSIDE.load(SeqCst) > 0 && start.elapsed() < PATIENCE {
                py.detach(|| thread::sleep(Duration::from_millis(1)));
            }
            crate::feeds::close_all();
        });
    }
}

/// A forked child has none of the threads that were inside.
#[pyfunction]
fn forget_other_threads() {
    INSIDE.store(0, SeqCst);
}

pub fn register(py: Python) -> PyResult<()> {
    let in_child = [("after_in_child", wrap_pyfunction!(forget_other_threads, py)?)].into_py_dict(py)?;
    py.import("os")?.call_method("register_at_fork", (), Some(&in_child))?;
    py.import("atexit")?.call_method1("register", (ExitHandler::default(),)).map(drop)
}
