//! Draws a progress bar on standard error, if that is a terminal. It starts no thread, because `soak` would count one
//! as growth.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use crate::document::duration;

const WIDTH: usize = 30;
const REDRAW: Duration = Duration::from_millis(100);

/// The escape sequence that goes to the start of the line and clears it.
const CLEAR: &str = "\r\x1b[K";

pub struct Progress {
    label: &'static str,
    total: usize,
    start: Instant,
    /// When to draw next, or `None` if standard error is not a terminal.
    due: Option<Instant>,
}

impl Progress {
    pub fn new(label: &'static str, total: usize) -> Self {
        let start = Instant::now();
        Self { label, total, start, due: stderr().is_terminal().then_some(start) }
    }

    pub fn update(&mut self, done: usize) {
        if self.due.is_none_or(|due| Instant::now() < due) {
            return;
        }
        let (label, total, filled) = (self.label, self.total, done * WIDTH / self.total.max(1));
        let left = (done > 0).then(|| self.start.elapsed().as_secs_f64() / done as f64 * (total - done) as f64);
        let left = left.map(|seconds| format!(", {} left", duration(seconds))).unwrap_or_default();
        let bar = "█".repeat(filled) + &"░".repeat(WIDTH - filled);
        stderr().write_all(format!("{CLEAR}{label:<11}{bar} {done}/{total}{left}").as_bytes()).ok();
        self.due = Some(Instant::now() + REDRAW);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.due.is_some() {
            stderr().write_all(CLEAR.as_bytes()).ok();
        }
    }
}
