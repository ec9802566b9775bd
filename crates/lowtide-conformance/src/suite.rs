//! Runs many cases, and reports every failure.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};

use lowtide_compile::{Backend, Lane, Precision};
use lowtide_error::{Result, error};

use crate::harness::Harness;
use crate::{Case, cases};

#[derive(Clone, Debug)]
pub struct Settings {
    /// `None` is the back end's default.
    pub precision: Option<Precision>,
    /// Also run with ports on the host, as a back end with memory of its own must.
    pub staged: bool,
    /// Cases run at once, each on a lane of its own.
    pub threads: usize,
    /// Words between commas: a case runs if its name has one of them, and none of those that start with `-`.
    pub filter: String,
}

/// One thread, and the cases that `LOWTIDE_CASES` selects.
impl Default for Settings {
    fn default() -> Self {
        Self { precision: None, staged: false, threads: 1, filter: std::env::var("LOWTIDE_CASES").unwrap_or_default() }
    }
}

impl Settings {
    fn selects(&self, name: &str) -> bool {
        let words = self.filter.split(',').map(str::trim).filter(|word| !word.is_empty());
        let (excluded, included): (Vec<_>, Vec<_>) = words.partition(|word| word.starts_with('-'));
        (included.is_empty() || included.iter().any(|word| name.contains(word)))
            && !excluded.iter().any(|word| name.contains(&word[1..]))
    }
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub case: String,
    pub message: String,
}

#[derive(Clone, Debug)]
pub struct Report {
    pub backend: String,
    pub passed: usize,
    /// Left out by the filter.
    pub skipped: usize,
    pub failures: Vec<Failure>,
}

impl Report {
    pub fn is_success(&self) -> bool {
        self.failures.is_empty() && self.passed > 0
    }

    /// # Panics
    /// With the whole report, if a case failed or none ran.
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.is_success(), "{self}");
        println!("{self}");
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.failures.iter().try_for_each(|Failure { case, message }| writeln!(f, "FAILED {case}: {message}"))?;
        let Self { backend, passed, skipped, failures } = self;
        write!(f, "{backend}: {passed} passed, {} failed, {skipped} skipped", failures.len())
    }
}

/// Runs the whole suite. It goes on after a failure or a panic.
pub fn run_suite(backend: &dyn Backend, settings: &Settings) -> Report {
    run_cases(backend, settings, cases())
}

/// As [`run_suite`], on other cases. With `LOWTIDE_TRACE_CASES` set it names each first, to find one that crashes.
pub fn run_cases(backend: &dyn Backend, settings: &Settings, cases: &[Case]) -> Report {
    let selected: Vec<&Case> = cases.iter().filter(|case| settings.selects(case.name())).collect();
    let (next, trace) = (AtomicUsize::new(0), std::env::var_os("LOWTIDE_TRACE_CASES").is_some());
    let work = || {
        let (mut lane, mut failures) = (None, Vec::new());
        while let Some(case) = selected.get(next.fetch_add(1, Ordering::Relaxed)) {
            if trace {
                eprintln!("{}", case.name());
            }
            let outcome = catch_unwind(AssertUnwindSafe(|| run_case(backend, settings, case, &mut lane)));
            let outcome = outcome.unwrap_or_else(|panic| {
                let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                Err(error!(Internal, "panicked: {}", text.unwrap_or("with no message")))
            });
            if let Err(error) = outcome {
                failures.push(Failure { case: case.name().to_owned(), message: error.to_string() });
            }
        }
        failures
    };
    let mut failures: Vec<Failure> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..settings.threads.max(1)).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a case's panic is caught")).collect()
    });
    failures.sort_by(|a, b| a.case.cmp(&b.case));
    let precision = settings.precision.map_or(String::new(), |precision| format!(" in {precision}"));
    Report {
        backend: backend.name() + &precision,
        passed: selected.len() - failures.len(),
        skipped: cases.len() - selected.len(),
        failures,
    }
}

/// A lane is kept for the next case only if this one passes, since a failure may have left it broken.
fn run_case(backend: &dyn Backend, settings: &Settings, case: &Case, kept: &mut Option<Box<dyn Lane>>) -> Result<()> {
    let fixture = case.fixture().map_err(|error| error.at("building the case"))?;
    let target = backend.target(settings.precision)?;
    let mut lane = kept.take().map_or_else(|| backend.open_lane(), Ok)?;
    Harness { backend, target: target.as_ref(), lane: lane.as_mut(), fixture }.run(settings.staged)?;
    *kept = Some(lane);
    Ok(())
}
