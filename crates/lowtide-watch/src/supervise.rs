//! Stands between a program and whoever started it, so that signals and the exit status pass through.
//!
//! It takes over the process's signal handlers and children, and so is for commands, not for libraries.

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

/// All but those that tell of this process's own faults and limits, and those that suspend it.
fn passed_on() -> impl Iterator<Item = c_int> {
    use libc::{
        SIGABRT, SIGALRM, SIGCONT, SIGIO, SIGPROF, SIGPWR, SIGQUIT, SIGURG, SIGUSR1, SIGUSR2, SIGVTALRM, SIGWINCH,
    };
    let others =
        [SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGCONT, SIGABRT, SIGPWR, SIGURG, SIGIO, SIGVTALRM, SIGPROF];
    STOPPING.into_iter().chain(others).chain(libc::SIGRTMIN()..=libc::SIGRTMAX())
}

/// The program's id, or 0 while there is none.
static CHILD: AtomicI32 = AtomicI32::new(0);
/// A bit for each signal that came while there was no program.
static PENDING: AtomicU64 = AtomicU64::new(0);
/// The socket through which the handler ends a wait.
static WAKE: AtomicI32 = AtomicI32::new(-1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Exited(u8),
    Killed(c_int),
    /// There is no program, and a signal asked this process to stop.
    Interrupted,
}

pub struct Supervisor {
    woken: UnixStream,
    child: Option<u32>,
    ending: Option<Ending>,
}

impl Supervisor {
    /// With no program: Ctrl-C and its like end the wait, not the process.
    pub fn alone() -> io::Result<Self> {
        Self::catching(STOPPING)
    }

    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let mut supervisor = Self::catching(passed_on().chain([SIGCHLD]))?;
        // SAFETY: both calls only set a flag of the calling process, which is allowed between fork and exec.
        unsafe {
            // Orphans then stay in sight.
            libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1);
            // SIGKILL cannot be caught, so this is how it is passed on.
            command.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            });
        }
        let id = command.spawn()?.id();
        supervisor.child = Some(id);
        CHILD.store(id as i32, SeqCst);
        let pending = PENDING.swap(0, SeqCst);
        for signal in passed_on().filter(|signal| pending >> (signal - 1) & 1 == 1) {
            // SAFETY: the id is that of a child that has not been waited for.
            unsafe { libc::kill(id as i32, signal) };
        }
        Ok(supervisor)
    }

    fn catching(signals: impl IntoIterator<Item = c_int>) -> io::Result<Self> {
        let (woken, wake) = UnixStream::pair()?;
        woken.set_nonblocking(true)?;
        // It stays open, since the handlers stay.
        WAKE.store(wake.into_raw_fd(), SeqCst);
        for signal in signals {
            // SAFETY: zeros are a valid `sigaction`, and the handler makes only calls that are safe in one.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(signal, std::ptr::null(), &mut action);
                // What is ignored, as under nohup, must stay so for the program to inherit.
                if action.sa_sigaction != libc::SIG_IGN || signal == SIGCHLD {
                    (action.sa_sigaction, action.sa_flags) =
                        (on_signal as *const () as usize, libc::SA_SIGINFO | libc::SA_RESTART);
                    libc::sigaction(signal, &action, std::ptr::null_mut());
                }
            }
        }
        Ok(Self { woken, child: None, ending: None })
    }

    pub fn child(&self) -> Option<u32> {
        self.child
    }

    /// Sleeps for `time`, unless the end comes first.
    pub fn wait(&mut self, time: Duration) -> Option<Ending> {
        let start = std::time::Instant::now();
        loop {
            self.collect();
            let left = time.saturating_sub(start.elapsed());
            if self.ending.is_some() || left.is_zero() {
                return self.ending;
            }
            let mut socket = libc::pollfd { fd: self.woken.as_raw_fd(), events: libc::POLLIN, revents: 0 };
            // SAFETY: it is given one entry. The wait is bounded in case SIGCHLD is blocked.
            if unsafe { libc::poll(&mut socket, 1, left.as_millis().min(999) as c_int + 1) } > 0 {
                self.woken.read_exact(&mut [0]).ok();
            }
        }
    }

    fn collect(&mut self) {
        let Some(child) = self.child else {
            self.ending = (PENDING.load(SeqCst) != 0).then_some(Ending::Interrupted);
            return;
        };
        let mut status = 0;
        // SAFETY: it only writes the status. Adopted orphans are collected here too.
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

    /// Waits for the program, and gives its exit status. If a signal killed it, the same signal ends this process.
    pub fn finish(mut self) -> u8 {
        match self.child.and_then(|_| self.wait(Duration::MAX)) {
            Some(Ending::Exited(status)) => status,
            Some(Ending::Killed(signal)) => {
                // SAFETY: these only change how this process ends. The program has left the core dump that matters.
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

/// A failure of the watcher must not take the program with it.
impl Drop for Supervisor {
    fn drop(&mut self) {
        self.child.and_then(|_| self.wait(Duration::MAX));
    }
}

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel gives a valid `info`, all of these calls are async-signal-safe, and `errno` is put back.
    unsafe {
        let (errno, child) = (*libc::__errno_location(), CHILD.load(SeqCst));
        // A terminal signals the whole foreground group, except that its hang-up goes to the session's leader alone.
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

/// The seconds for which this thread has used a processor.
pub(crate) fn thread_time() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it only writes the result.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
