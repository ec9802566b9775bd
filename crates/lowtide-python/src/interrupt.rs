//! Lets Ctrl-C stop the main thread while it is inside lowtide.
//!
//! Python's C-level handler only records a signal, and the program's own handler runs later on the main thread. So long
//! work checks now and then whether SIGINT has been recorded, and returns early if it has. The program's handler runs
//! only after that, when no lock is held, so it may close or call the model. If it raises nothing, the work starts
//! again.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use lowtide_os::{fork, thread_id};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::errors::raise;

/// Python's `ident` of the main thread, which is the only thread that handles signals.
static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);
/// Whether the main thread is in [`take_sigint`], where it may be waiting for the GIL.
static IS_ASKING: AtomicBool = AtomicBool::new(false);
/// The number of threads that are preparing a fork.
static FORKS_WAITING: AtomicUsize = AtomicUsize::new(0);

/// Runs `work` without the GIL, and raises its error. `work` must be safe to run again after an interrupt.
pub fn detached<T: Send>(py: Python, mut work: impl FnMut() -> lowtide::Result<T> + Send) -> PyResult<T> {
    if thread_id() != MAIN_THREAD.load(SeqCst) {
        return py.detach(work).map_err(raise);
    }
    loop {
        let (outcome, was_interrupted) = py.detach(|| {
            let was_interrupted = Cell::new(false);
            let should_stop = || {
                was_interrupted.set(take_sigint());
                was_interrupted.get()
            };
            (lowtide::interruptible(&should_stop, &mut work), was_interrupted.get())
        });
        if was_interrupted {
            py.import("lowtide._signals")?.call_method0("run_sigint_handler")?;
        }
        if outcome.is_ok() || !was_interrupted {
            return outcome.map_err(raise);
        }
    }
}

/// Tells whether SIGINT has arrived, and clears Python's record of it.
///
/// This needs the GIL. A thread that forks holds the GIL while it waits for the calls in progress, which would be a
/// deadlock. So the check is skipped while Python prepares a fork. Forks that run no Python hooks, such as those of
/// `subprocess`, are let through while we wait for the GIL, since their children only start another program.
fn take_sigint() -> bool {
    IS_ASKING.store(true, SeqCst);
    // SAFETY: `PyOS_InterruptOccurred` needs only a thread that holds the GIL, which `try_attach` provides.
    let ask = || Python::try_attach(|_| unsafe { pyo3::ffi::PyOS_InterruptOccurred() } != 0);
    let has_come = FORKS_WAITING.load(SeqCst) == 0 && fork::step_outside(ask) == Some(true);
    IS_ASKING.store(false, SeqCst);
    has_come
}

/// Stops further checks for SIGINT, and releases the GIL until one that is in progress has finished.
#[pyfunction]
fn before_fork(py: Python) {
    FORKS_WAITING.fetch_add(1, SeqCst);
    while IS_ASKING.load(SeqCst) {
        py.detach(|| std::thread::sleep(Duration::from_micros(200)));
    }
}

#[pyfunction]
fn after_fork_in_parent() {
    FORKS_WAITING.fetch_sub(1, SeqCst);
}

/// The thread that forked is the child's main thread.
#[pyfunction]
fn after_fork_in_child() {
    FORKS_WAITING.store(0, SeqCst);
    IS_ASKING.store(false, SeqCst);
    MAIN_THREAD.store(thread_id(), SeqCst);
}

/// Records the main thread and installs the fork hooks, when the module is imported.
pub fn register(py: Python) -> PyResult<()> {
    MAIN_THREAD.store(py.import("threading")?.call_method0("main_thread")?.getattr("ident")?.extract()?, SeqCst);
    let handlers = [
        ("before", wrap_pyfunction!(before_fork, py)?),
        ("after_in_parent", wrap_pyfunction!(after_fork_in_parent, py)?),
        ("after_in_child", wrap_pyfunction!(after_fork_in_child, py)?),
    ];
    py.import("os")?.call_method("register_at_fork", (), Some(&handlers.into_py_dict(py)?)).map(drop)
}
