//! Work on short-lived threads.
//!
//! They are not the standard library's, which would leave a thread-local destructor on the calling thread and so stop
//! `dlclose` from ever unloading lowtide. The caller only waits, so that NVRTC leaves nothing on its thread either.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use lowtide_ir::{Result, error};

/// Each compilation takes tens of MiB while it lasts.
const MAX_THREADS: usize = 8;
const STACK_BYTES: usize = 8 << 20;

type Body<'a> = &'a (dyn Fn() + Sync);

pub fn in_parallel<T: Sync, R: Send + Sync>(items: &[T], work: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let (next, results) = (AtomicUsize::new(0), items.iter().map(|_| OnceLock::new()).collect::<Vec<_>>());
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS).min(items.len());
    run_on_threads(threads, &|| {
        while let Some((item, result)) = items.iter().zip(&results).nth(next.fetch_add(1, Ordering::Relaxed)) {
            result.get_or_init(|| work(item));
        }
    });
    let lost = || Err(error!(Internal, "a compiler thread panicked"));
    results.into_iter().map(|result| result.into_inner().unwrap_or_else(lost)).collect()
}

/// If no thread can be started, the caller runs `body` itself.
fn run_on_threads(count: usize, body: Body) {
    extern "C" fn start(body: *mut c_void) -> *mut c_void {
        // SAFETY: this is the `Body` below, which outlives the thread.
        let _ = catch_unwind(AssertUnwindSafe(unsafe { *body.cast::<Body>() }));
        std::ptr::null_mut()
    }

    let (mut attributes, mut started) = (MaybeUninit::uninit(), Vec::with_capacity(count));
    // SAFETY: the attributes are used once initialised, and an id once its thread exists. Every thread is joined here.
    unsafe {
        if libc::pthread_attr_init(attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), STACK_BYTES);
            for _ in 0..count {
                let (mut id, argument) = (MaybeUninit::uninit(), (&raw const body).cast_mut().cast());
                if libc::pthread_create(id.as_mut_ptr(), attributes.as_ptr(), start, argument) == 0 {
                    started.push(id.assume_init());
                }
            }
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
        for &id in &started {
            libc::pthread_join(id, std::ptr::null_mut());
        }
    }
    if started.is_empty() {
        body();
    }
}
