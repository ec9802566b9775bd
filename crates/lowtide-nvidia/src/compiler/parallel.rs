//! Work on short-lived threads. The caller only waits, so that NVRTC leaves nothing on its thread.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use lowtide_error::{Result, error};
use lowtide_os::Thread;

/// Each compilation takes tens of MiB while it lasts.
const MAX_THREADS: usize = 8;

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
