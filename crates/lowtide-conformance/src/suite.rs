//! Runs the selected cases on a back end, and collects every failure in a report.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};

use lowtide_compile::{Backend, Lane, Precision};
use lowtide_error::{Result, error};

use crate::case::Case;
use crate::cases::cases;
use crate::harness::Harness;

/// Which cases to run, and how.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The precision to run at. `None` selects the back end's default.
    pub precision: Option<Precision>,
    /// Whether to also run each case with its ports in host memory, which a back end with memory of its own must
    /// support.
    pub staged: bool,
    /// The number of cases that run concurrently, each on a lane of its own.
    pub threads: usize,
    /// A comma-separated list of words. A case runs if its name contains one of them, and none of those that start with
    /// `-`. An empty list selects every case.
    pub filter: String,
}

/// The default runs the cases that `LOWTIDE_CASES` selects, on one thread.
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

/// A case that failed, and why.
#[derive(Clone, Debug)]
pub struct Failure {
    pub case: String,
    pub message: String,
}

/// The outcome of running cases on one back end.
#[derive(Clone, Debug)]
pub struct Report {
    pub backend: String,
    pub passed: usize,
    /// The number of cases that the filter left out.
    pub skipped: usize,
    pub failures: Vec<Failure>,
}

impl Report {
    /// Returns whether at least one case ran, and none failed.
    pub fn is_success(&self) -> bool {
        self.failures.is_empty() && self.passed > 0
    }

    /// Prints the report.
    ///
    /// # Panics
    /// Panics with the whole report if a case failed or none ran.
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

/// Runs the whole suite, continuing after a case fails or panics.
pub fn run_suite(backend: &dyn Backend, settings: &Settings) -> Report {
    run_cases(backend, settings, cases())
}

/// Like [`run_suite`], but runs the given cases. If `LOWTIDE_TRACE_CASES` is set, it prints each name before running
/// the case, which identifies one that crashes the process.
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

/// Runs one case. Its lane is reused for the next case only if this one passes, because a failure may have left the
/// lane broken.
fn run_case(
    backend: &dyn Backend,
    settings: &Settings,
    case: &Case,
    reusable: &mut Option<Box<dyn Lane>>,
) -> Result<()> {
    let fixture = case.fixture().map_err(|error| error.at("building the case"))?;
    let target = backend.target(settings.precision)?;
    let mut lane = reusable.take().map_or_else(|| backend.open_lane(), Ok)?;
    Harness { backend, target: target.as_ref(), lane: lane.as_mut(), fixture }.run(settings.staged)?;
    *reusable = Some(lane);
    Ok(())
}
