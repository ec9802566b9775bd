//! Lets `close` interrupt a feed's thread, whether that is sleeping or waiting for a socket.
//!
//! The thread checks a flag between pieces of work. Each of its waits also polls a pipe, to which a stop request
//! writes.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use lowtide_error::{Error, Result, error};
use lowtide_os::{PollEntry, poll_until};

pub(crate) struct StopSignal {
    is_requested: AtomicBool,
    /// Writing a byte to this pipe wakes the thread from `poll`.
    pipe: (PipeReader, PipeWriter),
}

pub(crate) fn closed() -> Error {
    error!(Closed, "the feed is closed. Open it again")
}

impl StopSignal {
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
        self.wait([], deadline).map(drop)
    }

    /// Waits until one of the sockets has something to read. Returns `false` if the deadline comes first.
    pub fn readable(&self, sockets: &[BorrowedFd], deadline: Instant) -> Result<bool> {
        self.wait(sockets.iter().copied().map(PollEntry::readable), deadline)
    }

    pub fn writable(&self, socket: BorrowedFd, deadline: Instant) -> Result<bool> {
        self.wait([PollEntry::writable(socket)], deadline)
    }

    /// Waits for up to two sockets, and for the pipe.
    fn wait<'a>(&'a self, sockets: impl IntoIterator<Item = PollEntry<'a>>, deadline: Instant) -> Result<bool> {
        let (mut entries, mut count) = ([PollEntry::readable(self.pipe.0.as_fd()); 3], 1);
        for socket in sockets {
            entries[count] = socket;
            count += 1;
        }
        let is_ready = poll_until(&mut entries[..count], deadline)
            .map_err(|cause| error!(Feed, "cannot wait for the camera: {cause}"))?;
        self.check().map(|()| is_ready)
    }
}
