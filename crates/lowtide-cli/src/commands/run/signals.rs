//! Catches the signals that ask a run to stop, so that it can complete its file and print its report first.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use lowtide::Result;
use lowtide_error::error;
use lowtide_os::procfs::ignores_signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

/// A further signal after this long ends the process at once. One request often arrives twice in quick succession:
/// `timeout` signals the process and then its group, and a closing terminal and its shell each send a hang-up.
const GRACE: Duration = Duration::from_secs(1);

/// The first signal that asked the process to stop, and when it came.
pub struct Signals(Arc<OnceLock<(i32, Instant)>>);

impl Signals {
    /// Starts listening. It also catches `SIGXFSZ`, so that a file over the size limit causes a failed write, as a full
    /// disk does.
    pub fn catch() -> Result<Self> {
        let failed = |cause| error!(Internal, "cannot listen for Ctrl-C: {cause}");
        // Under `nohup` the user wants the run to outlive the terminal, so SIGHUP must stay ignored.
        let wanted = [SIGINT, SIGTERM, SIGXFSZ].into_iter().chain((!ignores_signal(SIGHUP)).then_some(SIGHUP));
        let mut incoming = signal_hook::iterator::Signals::new(wanted).map_err(failed)?;
        let signals = Self(Arc::default());
        let first = signals.0.clone();
        let listen = move || {
            for signal in incoming.forever().filter(|&signal| signal != SIGXFSZ) {
                if first.get_or_init(|| (signal, Instant::now())).1.elapsed() > GRACE {
                    signal_hook::low_level::emulate_default_handler(signal).ok();
                }
            }
        };
        std::thread::Builder::new().name("signals".into()).spawn(listen).map_err(failed)?;
        Ok(signals)
    }

    /// Once a signal has come, returns the exit status that a shell would show for it.
    pub fn status(&self) -> Option<u8> {
        self.0.get().map(|&(signal, _)| 128 + signal as u8)
    }
}
