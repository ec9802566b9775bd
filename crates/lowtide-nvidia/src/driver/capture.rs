//! Keeps lowtide from disturbing stream capture, by which other code in the process records CUDA graphs.
//!
//! lowtide captures nothing itself. But while any thread captures, many ordinary calls on other threads are errors that
//! also invalidate the capture, so lowtide has to relax its own threads' mode and check the streams that it is given.

use std::ffi::c_int;
use std::marker::PhantomData;

use lowtide_error::Result;

use super::{Driver, Handle, SUCCESS, Status};

const MODE_RELAXED: c_int = 2;
const STATUS_NONE: c_int = 0;
const ERROR_CAPTURE_IMPLICIT: Status = 906;

/// The capture, if any, that using a stream would interfere with.
pub enum Capture {
    /// The stream can be used freely.
    None,
    /// The stream itself is being captured.
    OfThisStream,
    /// The stream is the default one, which waits for all blocking streams, and one of those is being captured.
    OfBlockingStream,
}

/// A guard that restores the thread's earlier capture mode when it is dropped.
pub struct Relaxed<'a> {
    driver: &'a Driver,
    earlier_mode: c_int,
    /// The mode belongs to a thread, so the guard must not be `Send`.
    stays_on_thread: PhantomData<*const ()>,
}

impl Driver {
    /// Puts this thread in the relaxed capture mode until the guard is dropped.
    ///
    /// In the default mode, a thread that allocates, frees or waits while any thread captures gets an error, and
    /// invalidates that capture too. The relaxed mode allows all three.
    pub fn relax_capture_mode(&self) -> Result<Relaxed<'_>> {
        let mut mode = MODE_RELAXED;
        // SAFETY: the call only exchanges this thread's mode with `mode`, which holds a valid one.
        unsafe { self.swap_capture_mode(&mut mode) }?;
        Ok(Relaxed { driver: self, earlier_mode: mode, stays_on_thread: PhantomData })
    }

    /// Tells whether using `stream` would interfere with a capture. Any other failure, such as a destroyed stream, is
    /// left for the stream's next use to report.
    pub fn capture_of(&self, stream: Handle) -> Capture {
        let mut state = STATUS_NONE;
        // SAFETY: the call only writes `state`, and the filter keeps it from being made in a forked child.
        match self.is_capturing.filter(|_| !self.is_inherited()).map(|ask| unsafe { ask(stream, &mut state) }) {
            Some(ERROR_CAPTURE_IMPLICIT) => Capture::OfBlockingStream,
            Some(SUCCESS) if state != STATUS_NONE => Capture::OfThisStream,
            _ => Capture::None,
        }
    }
}

impl Drop for Relaxed<'_> {
    fn drop(&mut self) {
        // SAFETY: `earlier_mode` came from the driver on this same thread, since the guard is not `Send`.
        let _ = unsafe { self.driver.swap_capture_mode(&mut self.earlier_mode) };
    }
}
