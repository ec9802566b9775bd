//! Runs a child program so that signals and the exit status pass through this process as if it were not there.
//!
//! A signal handler forwards each signal to the child, and writes a byte to a socket that wakes [`Supervisor::wait`].
//! This takes over the process's signal handlers and reaps all of its children, so only a command may use it.

use std::ffi::{c_int, c_void};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::time::Duration;

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};

const STOPPING: [c_int; 3] = [SIGHUP, SIGINT, SIGTERM];

/// Lists the signals to forward. It leaves out those that report this process's own faults and limits, and those that
/// suspend it.
fn forwarded_signals() -> impl Iterator<Item = c_int> {
    use libc::{
        SIGABRT, SIGALRM, SIGCONT, SIGIO, SIGPROF, SIGPWR, SIGQUIT, SIGURG, SIGUSR1, SIGUSR2, SIGVTALRM, SIGWINCH,
    };
    let others =
        [SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGCONT, SIGABRT, SIGPWR, SIGURG, SIGIO, SIGVTALRM, SIGPROF];
    STOPPING.into_iter().chain(others).chain(libc::SIGRTMIN()..=libc::SIGRTMAX())
}

/// The child's process id, or 0 while there is no child.
static CHILD: AtomicI32 = AtomicI32::new(0);
/// One bit for each signal that arrived while there was no child.
static PENDING: AtomicU64 = AtomicU64::new(0);
/// The socket to which the handler writes, to end a wait.
static WAKE: AtomicI32 = AtomicI32::new(-1);

/// How a supervised run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The child exited with this status.
    Exited(u8),
    /// This signal killed the child.
    Killed(c_int),
    /// There is no child, and a signal asked this process to stop.
    Interrupted,
}

impl Ending {
    /// How a child ends when the kernel kills it for lack of memory.
    pub const SIGKILL: Self = Self::Killed(libc::SIGKILL);
}

/// Waits for a child, or for a request to stop. A process may have only one.
pub struct Supervisor {
    woken: UnixStream,
    child: Option<u32>,
    ending: Option<Ending>,
}

impl Supervisor {
    /// Supervises no child. Ctrl-C, `SIGTERM` and `SIGHUP` then end the wait and not the process.
    pub fn alone() -> io::Result<Self> {
        Self::catching(STOPPING)
    }

    /// Starts the child, and forwards to it any signal that arrived while it was starting.
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let mut supervisor = Self::catching(forwarded_signals().chain([SIGCHLD]))?;
        // SAFETY: the `pre_exec` closure may make only async-signal-safe calls. Both `prctl` calls just set a flag of
        // the calling process, and take no pointer.
        unsafe {
            // Orphaned descendants then become children of this process, so they can still be found.
            libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1);
            // SIGKILL cannot be caught and forwarded, so ask the kernel to kill the child when this process dies.
            command.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            });
        }
        let id = command.spawn()?.id();
        supervisor.child = Some(id);
        CHILD.store(id as i32, SeqCst);
        let pending = PENDING.swap(0, SeqCst);
        for signal in forwarded_signals().filter(|signal| pending >> (signal - 1) & 1 == 1) {
            // SAFETY: `kill` takes no pointer. The child has not been reaped, so its id cannot have been reused.
            unsafe { libc::kill(id as i32, signal) };
        }
        Ok(supervisor)
    }

    fn catching(signals: impl IntoIterator<Item = c_int>) -> io::Result<Self> {
        let (woken, wake) = UnixStream::pair()?;
        woken.set_nonblocking(true)?;
        // The socket is never closed, because the handlers are never removed.
        WAKE.store(wake.into_raw_fd(), SeqCst);
        for signal in signals {
            // SAFETY: all zeros are a valid `sigaction`, both pointers are to that local, and `on_signal` makes only
            // async-signal-safe calls.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(signal, std::ptr::null(), &mut action);
                // A signal that is ignored, as under `nohup`, must stay ignored so that the child inherits that.
                if action.sa_sigaction != libc::SIG_IGN || signal == SIGCHLD {
                    (action.sa_sigaction, action.sa_flags) =
                        (on_signal as *const () as usize, libc::SA_SIGINFO | libc::SA_RESTART);
                    libc::sigaction(signal, &action, std::ptr::null_mut());
                }
            }
        }
        Ok(Self { woken, child: None, ending: None })
    }

    /// Returns the child's process id, if there is a child.
    pub fn child(&self) -> Option<u32> {
        self.child
    }

    /// Sleeps for `time`, or until the run ends, and returns the ending if there is one.
    pub fn wait(&mut self, time: Duration) -> Option<Ending> {
        let start = std::time::Instant::now();
        loop {
            self.reap();
            let left = time.saturating_sub(start.elapsed());
            if self.ending.is_some() || left.is_zero() {
                return self.ending;
            }
            let mut socket = libc::pollfd { fd: self.woken.as_raw_fd(), events: libc::POLLIN, revents: 0 };
            // The wait is bounded, in case SIGCHLD is blocked and the handler never runs.
            // SAFETY: `poll` is told of one entry, and `socket` is that entry.
            if unsafe { libc::poll(&mut socket, 1, left.as_millis().min(999) as c_int + 1) } > 0 {
                self.woken.read_exact(&mut [0]).ok();
            }
        }
    }

    /// Reaps every child that has ended, including adopted orphans, and records how the run ended.
    fn reap(&mut self) {
        let Some(child) = self.child else {
            self.ending = (PENDING.load(SeqCst) != 0).then_some(Ending::Interrupted);
            return;
        };
        let mut status = 0;
        // SAFETY: `waitpid` writes only to `status`, which is a local.
        while let id @ 1.. = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
            if id as u32 == child {
                CHILD.store(0, SeqCst);
                self.ending = Some(if libc::WIFSIGNALED(status) {
                    Ending::Killed(libc::WTERMSIG(status))
                } else {
                    Ending::Exited(libc::WEXITSTATUS(status) as u8)
                });
            }
        }
    }

    /// Waits for the child, and returns its exit status. If a signal killed it, the same signal ends this process.
    pub fn finish(mut self) -> u8 {
        match self.child.and_then(|_| self.wait(Duration::MAX)) {
            Some(Ending::Exited(status)) => status,
            Some(Ending::Killed(signal)) => {
                // The child has left the core dump that matters, so this process leaves none.
                // SAFETY: these calls take no pointer, and only change how this process ends.
                unsafe {
                    libc::prctl(libc::PR_SET_DUMPABLE, 0);
                    libc::signal(signal, libc::SIG_DFL);
                    libc::raise(signal);
                }
                128 + signal as u8
            }
            Some(Ending::Interrupted) | None => 0,
        }
    }
}

/// Waits for the child, which would otherwise be killed when this process exits after a failure of its own.
impl Drop for Supervisor {
    fn drop(&mut self) {
        self.child.and_then(|_| self.wait(Duration::MAX));
    }
}

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the handler is installed with `SA_SIGINFO`, so the kernel passes a valid `info`. Every call here is
    // async-signal-safe, and `errno` is restored for the code that was interrupted.
    unsafe {
        let (errno, child) = (*libc::__errno_location(), CHILD.load(SeqCst));
        // Do not forward a signal that the child sent, or that it received too. A terminal signals the whole foreground
        // group, except that its hang-up goes only to the session's leader.
        let is_hang_up = signal == SIGHUP && libc::getsid(0) == libc::getpid();
        let is_shared = !is_hang_up && libc::getpgid(child) == libc::getpgrp();
        let has_it_too = if (*info).si_code == libc::SI_KERNEL { is_shared } else { (*info).si_pid() == child };
        if signal != SIGCHLD && child == 0 {
            PENDING.fetch_or(1 << (signal - 1), SeqCst);
        } else if signal != SIGCHLD && !has_it_too {
            libc::kill(child, signal);
        }
        libc::send(WAKE.load(SeqCst), [0u8].as_ptr().cast(), 1, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        *libc::__errno_location() = errno;
    }
}
