//! Stream capture, by which other code in the process records CUDA graphs. lowtide captures nothing itself.

use std::ffi::c_int;
use std::marker::PhantomData;

use lowtide_error::Result;

use super::{Driver, Handle, SUCCESS, Status};

const MODE_RELAXED: c_int = 2;
const STATUS_NONE: c_int = 0;
const ERROR_CAPTURE_IMPLICIT: Status = 906;

/// The capture that using a stream would become part of.
pub enum Capture {
    None,
    OfThisStream,
    /// The stream is the default one, which waits for all blocking streams, and one of those is being captured.
    OfBlockingStream,
}

/// Restores the thread's capture mode on drop.
pub struct Relaxed<'a> {
    driver: &'a Driver,
    earlier_mode: c_int,
    stays_on_thread: PhantomData<*const ()>,
}

impl Driver {
    /// In the default mode, a thread that allocates, frees or waits while any thread captures gets an error, and
    /// invalidates that capture too. The relaxed mode allows all three.
    pub fn relax_capture_mode(&self) -> Result<Relaxed<'_>> {
        let mut mode = MODE_RELAXED;
        // SAFETY: it only swaps this thread's mode with `mode`.
        unsafe { self.swap_capture_mode(&mut mode) }?;
        Ok(Relaxed { driver: self, earlier_mode: mode, stays_on_thread: PhantomData })
    }

    /// Any other failure, such as that of a stream that was destroyed, is left for the stream's use to report.
    pub fn capture_of(&self, stream: Handle) -> Capture {
        let mut state = STATUS_NONE;
        // SAFETY: it only writes the result, and this is the process that started the driver.
        match self.is_capturing.filter(|_| !self.is_inherited()).map(|ask| unsafe { ask(stream, &mut state) }) {
            Some(ERROR_CAPTURE_IMPLICIT) => Capture::OfBlockingStream,
            Some(SUCCESS) if state != STATUS_NONE => Capture::OfThisStream,
            _ => Capture::None,
        }
    }
}

impl Drop for Relaxed<'_> {
    fn drop(&mut self) {
        // SAFETY: it only swaps this thread's mode, back to what the driver gave.
        let _ = unsafe { self.driver.swap_capture_mode(&mut self.earlier_mode) };
    }
}
