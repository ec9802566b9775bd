//! A parallel map on short-lived threads.
//!
//! The calling thread only waits, so that NVRTC's thread-local state is never attached to a thread of the host program.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use lowtide_error::{Result, error};
use lowtide_os::Thread;

/// Each compilation takes tens of MiB while it lasts, so this bounds the peak.
const MAX_THREADS: usize = 8;

/// Applies `work` to every item, and gives the results in order or the first error.
pub fn in_parallel<T: Sync, R: Send + Sync>(items: &[T], work: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let (next, results) = (AtomicUsize::new(0), items.iter().map(|_| OnceLock::new()).collect::<Vec<_>>());
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS).min(items.len());
    Thread::run_on(threads, c"lowtide-nvrtc", &|| {
        while let Some((item, result)) = items.iter().zip(&results).nth(next.fetch_add(1, Ordering::Relaxed)) {
            result.get_or_init(|| work(item));
        }
    });
    let lost = || Err(error!(Internal, "a compiler thread panicked"));
    results.into_iter().map(|result| result.into_inner().unwrap_or_else(lost)).collect()
}
