//! Lets `close` interrupt a feed's thread, whether that is sleeping or waiting for a socket.
//!
//! The thread checks a flag between pieces of work. Each of its waits also polls a pipe, to which a stop request
//! writes.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use lowtide_error::{Error, Result, bail, error};

pub(crate) struct Stop {
    is_requested: AtomicBool,
    /// Writing a byte to this pipe wakes the thread from `poll`.
    pipe: (PipeReader, PipeWriter),
}

pub(crate) fn closed() -> Error {
    error!(Closed, "the feed is closed. Open it again")
}

impl Stop {
    pub fn new() -> Result<Self> {
        let pipe = io::pipe().map_err(|cause| error!(Feed, "cannot make a pipe: {cause}. Close a feed or a file"))?;
        Ok(Self { is_requested: AtomicBool::new(false), pipe })
    }

    pub fn request(&self) {
        if !self.is_requested.swap(true, Ordering::SeqCst) {
            // The write cannot fail or block, because the pipe is empty and its reading end is open.
            (&self.pipe.1).write_all(&[0]).ok();
        }
    }

    /// Fails with a `Closed` error once a stop has been requested.
    pub fn check(&self) -> Result<()> {
        if self.is_requested.load(Ordering::SeqCst) { Err(closed()) } else { Ok(()) }
    }

    pub fn sleep_until(&self, deadline: Instant) -> Result<()> {
        self.wait(&[], 0, deadline).map(drop)
    }

    /// Waits until one of the sockets has something to read. Returns `false` if the deadline comes first.
    pub fn readable(&self, sockets: &[BorrowedFd], deadline: Instant) -> Result<bool> {
        self.wait(sockets, libc::POLLIN, deadline)
    }

    pub fn writable(&self, socket: BorrowedFd, deadline: Instant) -> Result<bool> {
        self.wait(&[socket], libc::POLLOUT, deadline)
    }

    fn wait(&self, sockets: &[BorrowedFd], events: libc::c_short, deadline: Instant) -> Result<bool> {
        let entry = |file: BorrowedFd, events| libc::pollfd { fd: file.as_raw_fd(), events, revents: 0 };
        let mut entries = [entry(self.pipe.0.as_fd(), libc::POLLIN); 3];
        let entries = &mut entries[..=sockets.len()];
        entries[1..].iter_mut().zip(sockets).for_each(|(place, socket)| *place = entry(*socket, events));
        loop {
            self.check()?;
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Ok(false);
            }
            let milliseconds = left.as_micros().div_ceil(1000).try_into().unwrap_or(libc::c_int::MAX);
            // SAFETY: the pointer and the count are those of one slice.
            match unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as libc::nfds_t, milliseconds) } {
                1.. => return self.check().map(|()| true),
                0 => {}
                _ => match io::Error::last_os_error() {
                    cause if cause.kind() == io::ErrorKind::Interrupted => {}
                    cause => bail!(Feed, "cannot wait for the camera: {cause}"),
                },
            }
        }
    }
}
