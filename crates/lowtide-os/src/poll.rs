//! Waits until one of several descriptors is ready, with `poll`.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Instant;

/// A descriptor, and the event to wait for on it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct PollEntry<'a>(libc::pollfd, PhantomData<BorrowedFd<'a>>);

impl<'a> PollEntry<'a> {
    /// Waits for `file` to have something to read.
    pub fn readable(file: BorrowedFd<'a>) -> Self {
        Self::new(file, libc::POLLIN)
    }

    /// Waits for `file` to accept a write.
    pub fn writable(file: BorrowedFd<'a>) -> Self {
        Self::new(file, libc::POLLOUT)
    }

    fn new(file: BorrowedFd<'a>, events: libc::c_short) -> Self {
        Self(libc::pollfd { fd: file.as_raw_fd(), events, revents: 0 }, PhantomData)
    }
}

/// Waits until an entry is ready, or its descriptor has an error or has hung up. Returns `false` once the deadline has
/// passed, whatever the descriptors' state. A signal does not end the wait.
pub fn poll_until(entries: &mut [PollEntry], deadline: Instant) -> io::Result<bool> {
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Ok(false);
        }
        let milliseconds = left.as_micros().div_ceil(1000).try_into().unwrap_or(libc::c_int::MAX);
        // SAFETY: `PollEntry` has the layout of `pollfd`, and the pointer and the count describe one slice that is
        // borrowed exclusively.
        match unsafe { libc::poll(entries.as_mut_ptr().cast(), entries.len() as libc::nfds_t, milliseconds) } {
            1.. => return Ok(true),
            0 => {}
            _ => match io::Error::last_os_error() {
                cause if cause.kind() == io::ErrorKind::Interrupted => {}
                cause => return Err(cause),
            },
        }
    }
}
