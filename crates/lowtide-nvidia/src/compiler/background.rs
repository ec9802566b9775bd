//! Lets a caller stop waiting for work that cannot itself be interrupted, such as a compilation in NVRTC.
//!
//! The work runs on a thread of its own. If the caller is interrupted, that thread is set aside and joined later.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};

use lowtide_error::{Result, error};
use lowtide_os::{Thread, interrupt, lock};

/// The abandoned threads, each with a flag that it sets when it ends. Dropping this joins them.
#[derive(Default)]
pub struct Background(Mutex<Vec<(Thread, Arc<AtomicBool>)>>);

impl Background {
    /// Runs `work` on another thread, and waits for it. If the wait is interrupted, this sets the flag that `work` was
    /// given and returns at once, and the work continues until it checks that flag.
    pub fn run<T: Send + 'static>(&self, work: impl Fn(&AtomicBool) -> Result<T> + Send + Sync + 'static) -> Result<T> {
        lock(&self.0).retain(|(_, has_ended)| !has_ended.load(Ordering::Acquire));
        let (shared, has_ended) =
            (Arc::new((Mutex::new(None), Condvar::new(), AtomicBool::new(false))), Arc::default());
        let (theirs, their_end): (_, Arc<AtomicBool>) = (Arc::clone(&shared), Arc::clone(&has_ended));
        let thread = Thread::spawn(c"lowtide-compile", move || {
            let (outcome, changed, is_abandoned) = &*theirs;
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(is_abandoned)));
            *lock(outcome) = Some(result.unwrap_or_else(|_| Err(error!(Internal, "a compiler thread panicked"))));
            changed.notify_one();
            their_end.store(true, Ordering::Release);
        });
        let thread =
            thread.map_err(|cause| error!(MemoryLimit, "cannot start a thread to compile kernels: {cause}"))?;
        let (outcome, changed, is_abandoned) = &*shared;
        match interrupt::wait_while(outcome, changed, |outcome| outcome.is_none()).map(|mut outcome| outcome.take()) {
            Ok(Some(result)) => result,
            _ => {
                is_abandoned.store(true, Ordering::Relaxed);
                lock(&self.0).push((thread, has_ended));
                Err(interrupt::error())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use lowtide_error::ErrorKind;

    use super::*;

    #[test]
    fn an_interrupted_wait_tells_the_work_and_dropping_joins_it() {
        let (background, was_told) = (Background::default(), Arc::new(AtomicBool::new(false)));
        let told = Arc::clone(&was_told);
        let endless = move |is_abandoned: &AtomicBool| {
            while !is_abandoned.load(Ordering::Relaxed) {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            told.store(true, Ordering::Relaxed);
            Ok(())
        };
        let error = interrupt::interruptible(&|| true, || background.run(endless)).unwrap_err();
        assert_eq!((error.kind(), background.run(|_| Ok(7))), (ErrorKind::Interrupted, Ok(7)));
        drop(background);
        assert!(was_told.load(Ordering::Relaxed));
    }
}
