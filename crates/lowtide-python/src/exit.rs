//! Keeps daemon threads and feeds out of lowtide while the interpreter exits.
//!
//! Python ends a daemon thread by unwinding its stack when it next asks for the GIL, which aborts the process if there
//! are Rust or PyTorch frames on it. CUDA's libraries are also torn down at exit, even if a thread is still in them. So
//! exit waits for the calls in progress and closes every feed, and a thread that arrives later sleeps until the process
//! ends.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

/// The longest that exit waits, since a call that never ends must not keep the process alive.
const MAX_WAIT: Duration = Duration::from_secs(10);

static CALLS_IN_PROGRESS: AtomicUsize = AtomicUsize::new(0);
static EXITING_THREAD: OnceLock<ThreadId> = OnceLock::new();

/// Marks a call in progress. Exit waits until all of these have been dropped.
pub struct CallGuard(());

/// Begins a call. If another thread is exiting the interpreter, this never returns.
pub fn enter(py: Python) -> CallGuard {
    if EXITING_THREAD.get().is_some_and(|&exiting| exiting != thread::current().id()) {
        py.detach(|| {
            loop {
                thread::park();
            }
        })
    }
    CALLS_IN_PROGRESS.fetch_add(1, SeqCst);
    CallGuard(())
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        CALLS_IN_PROGRESS.fetch_sub(1, SeqCst);
    }
}

/// Does the waiting when `atexit` drops it. That happens after all exit handlers have run, which matters because they
/// may still need threads that use models.
#[pyclass(frozen, module = "lowtide._native")]
#[derive(Default)]
struct ExitHandler {
    /// Whether it was called. A child of `multiprocessing` drops its handlers without calling them, and is not exiting
    /// then.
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
            while CALLS_IN_PROGRESS.load(SeqCst) > 0 && start.elapsed() < MAX_WAIT {
                py.detach(|| thread::sleep(Duration::from_millis(1)));
            }
            open_feeds().drain(..).filter_map(|feed| feed.upgrade()).for_each(|feed| feed.close());
        });
    }
}

/// Has a feed closed at exit, so that it is not still decoding when the process unloads its libraries.
pub fn close_at_exit(feed: &Arc<lowtide::Feed>) {
    let mut feeds = open_feeds();
    feeds.retain(|other| other.strong_count() > 0);
    feeds.push(Arc::downgrade(feed));
}

/// This list is only locked while the GIL is held, so a forked child never inherits it locked.
fn open_feeds() -> MutexGuard<'static, Vec<Weak<lowtide::Feed>>> {
    static FEEDS: Mutex<Vec<Weak<lowtide::Feed>>> = Mutex::new(Vec::new());
    FEEDS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Resets the count in a forked child, which has none of the threads that were in a call.
#[pyfunction]
fn forget_other_threads() {
    CALLS_IN_PROGRESS.store(0, SeqCst);
}

/// Installs the exit handler, when the module is imported.
pub fn register(py: Python) -> PyResult<()> {
    let in_child = [("after_in_child", wrap_pyfunction!(forget_other_threads, py)?)].into_py_dict(py)?;
    py.import("os")?.call_method("register_at_fork", (), Some(&in_child))?;
    py.import("atexit")?.call_method1("register", (ExitHandler::default(),)).map(drop)
}
