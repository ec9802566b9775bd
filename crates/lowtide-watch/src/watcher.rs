//! Takes the samples, within a budget of processor time.
//!
//! Each sample reads the kernel's cheap counters and NVML. A costly census is added whenever the time spent so far
//! leaves room for one. The interval between samples grows with the length of the run and with their cost.

use std::time::{Duration, Instant};

use lowtide_os::procfs::{Process, is_in_container};
use lowtide_os::thread_time;

use crate::census::Census;
use crate::gpu::{GpuGauge, GpuReading, GpuScope};
use crate::kind::{ByKind, Kind};
use crate::measure::Measure;
use crate::process_tree::ProcessTree;
use crate::series::Series;

/// The fraction of one core that watching may take. The watched program loses no more than this, even if it needs the
/// same core or is blocked on the lock of its mappings for all that time.
const SHARE: f64 = 0.015;

/// The fraction of one core that samples may take. Censuses get the rest of [`SHARE`].
const SAMPLE_SHARE: f64 = 0.009;

/// The seconds that censuses may take ahead of their budget, so that a short run has some.
const CENSUS_ADVANCE: f64 = 0.005;

/// The seconds between samples at the start of a run, and after a long time.
const INTERVALS: (f64, f64) = (0.04, 1.0);

/// A reading that was delayed by more seconds than this is taken again, since its time would be wrong.
const MAX_DELAY: f64 = 0.03;

const LARGE_LIBRARY_BYTES: usize = 2 << 20;
const MAX_LIBRARIES: usize = 24;

/// The least that a GPU context takes. A card whose use rose by less has gained no context.
const CONTEXT_BYTES: f64 = (32 << 20) as f64;

/// Samples a process and its descendants, and stores the history of each figure.
pub struct Watcher {
    pub(crate) tree: ProcessTree,
    pub(crate) kinds: ByKind<Series>,
    /// The history of each large library, by path.
    pub(crate) libraries: Vec<(String, Series)>,
    pub(crate) samples: usize,
    measures: [Series; Measure::ALL.len()],
    gpu: GpuWatch,
    start: Instant,
    interval: Option<Duration>,
    /// The recent average cost of a sample, in seconds of processor time.
    sample_cost: f64,
    /// The processor time that has been spent so far, in seconds.
    spent: f64,
}

/// The evidence from which [`Watcher::gpu_scope`] decides whose GPU memory can be reported.
#[derive(Default)]
struct GpuWatch {
    gauge: Option<GpuGauge>,
    card: Series,
    was_listed: bool,
    was_withheld: bool,
    /// Whether the driver ever failed to say what the program holds.
    was_refused: bool,
    opened_device: bool,
    loaded_driver: bool,
}

impl Watcher {
    /// Starts watching `root`. `adopts` says that its orphaned descendants become children of this process. Without an
    /// `interval`, one is chosen from the cost of a sample.
    pub fn new(root: Process, adopts: bool, interval: Option<Duration>) -> Self {
        Self {
            start: Instant::now(),
            tree: ProcessTree::new(root, adopts.then(std::process::id)),
            kinds: ByKind::default(),
            libraries: Vec::new(),
            samples: 0,
            measures: Default::default(),
            gpu: GpuWatch { gauge: GpuGauge::open(), ..GpuWatch::default() },
            interval,
            sample_cost: 0.0,
            spent: 0.0,
        }
    }

    /// Returns the time since watching began.
    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// Takes a sample, and returns the time to wait before the next. It returns `None` once the root process has ended.
    pub fn sample(&mut self) -> Option<Duration> {
        let (before, mut census_cost) = (thread_time(), 0.0);
        let is_due = self.spent <= CENSUS_ADVANCE + SHARE * self.elapsed().as_secs_f64();
        let census = is_due.then(|| self.tree.take_census()).inspect(|_| census_cost = thread_time() - before);
        let (time, gpu) = self.read_counters();
        if !self.tree.is_alive() {
            return None;
        }
        census.iter().for_each(|census| self.record_census(time, census));
        self.record_sample(time, gpu);
        // The first sample reads every process on the machine, which the later ones need not.
        let cost = if self.samples == 0 { 0.0 } else { thread_time() - before - census_cost };
        self.sample_cost += (cost - self.sample_cost) / 4.0;
        // Samples at an interval of the user's choice must not crowd out the censuses.
        self.spent +=
            census_cost + cost.min(self.interval.map_or(cost, |interval| SAMPLE_SHARE * interval.as_secs_f64()));
        self.samples += 1;

        let chosen = (time / 300.0).clamp(INTERVALS.0, INTERVALS.1).max(self.sample_cost / SAMPLE_SHARE);
        // Even intervals could alias with the program's own period, and show a slow rise that is not there.
        let unevenness = 0.75 + 0.5 * (self.samples as f64 * std::f64::consts::GOLDEN_RATIO).fract();
        Some(self.interval.unwrap_or(Duration::from_secs_f64(chosen)).mul_f64(unevenness))
    }

    /// Reads the counters, and returns the time of the reading with the GPU's part of it. On a busy machine this thread
    /// may be descheduled halfway, and then it reads again.
    fn read_counters(&mut self) -> (f64, Option<GpuReading>) {
        let mut read = || {
            let (start, used) = (self.start.elapsed().as_secs_f64(), thread_time());
            self.tree.refresh(start);
            let gpu = self.gpu.gauge.as_ref().map(|gauge| gauge.read(|id| self.tree.members.contains_key(&id)));
            (start, gpu, self.start.elapsed().as_secs_f64() - start - (thread_time() - used))
        };
        let (time, gpu, _) = Some(read()).filter(|(_, _, delay)| *delay < MAX_DELAY).unwrap_or_else(read);
        (time, gpu)
    }

    fn record_census(&mut self, time: f64, census: &Census) {
        self.push(Measure::Swapped, time, census.swapped_bytes);
        self.push(Measure::Stacks, time, census.thread_stacks);
        self.push(Measure::Mappings, time, census.mappings);
        self.gpu.opened_device |= census.maps("/dev/nvidia");
        self.gpu.loaded_driver |= census.maps("/libcuda.so");

        let libraries = census.libraries();
        for &(path, _) in libraries.iter().take_while(|(_, bytes)| *bytes >= LARGE_LIBRARY_BYTES) {
            if self.libraries.len() < MAX_LIBRARIES && self.libraries.iter().all(|(known, _)| known != path) {
                self.libraries.push((path.to_owned(), Series::default()));
            }
        }
        for (known, series) in &mut self.libraries {
            series.push(time, libraries.iter().find(|(path, _)| path == known).map_or(0.0, |&(_, bytes)| bytes as f64));
        }
    }

    fn record_sample(&mut self, time: f64, gpu: Option<GpuReading>) {
        let by_kind = self.tree.by_kind();
        Kind::ALL.into_iter().for_each(|kind| self.kinds[kind].push(time, by_kind[kind] as f64));
        let members = &self.tree.members;
        let sum = |figure: fn(&Process) -> usize| members.values().map(|member| figure(&member.process)).sum();
        let mut figures = vec![
            (Measure::Resident, by_kind.total()),
            (Measure::Threads, sum(|process| process.threads)),
            (Measure::Descriptors, sum(|process| process.descriptors().unwrap_or(0))),
            (Measure::AddressSpace, sum(|process| process.address_bytes)),
        ];
        if let Some(reading) = gpu {
            self.gpu.was_listed |= reading.is_listed && reading.own_bytes.is_some();
            self.gpu.was_withheld |= reading.is_listed && reading.own_bytes.is_none();
            self.gpu.was_refused |= reading.own_bytes.is_none();
            // A failed reading leaves a gap.
            reading.card_bytes.into_iter().for_each(|bytes| self.gpu.card.push(time, bytes as f64));
            figures.extend(reading.own_bytes.map(|bytes| (Measure::Gpu, bytes)));
        }
        figures.into_iter().for_each(|(measure, value)| self.push(measure, time, value));
    }

    fn push(&mut self, measure: Measure, time: f64, value: usize) {
        self.measures[measure as usize].push(time, value as f64);
    }

    /// Decides whose GPU memory to report. A container may hide the program from the driver's list, so its use of the
    /// GPU is also inferred from the files that it maps and from a rise on the card.
    pub(crate) fn gpu_scope(&self) -> GpuScope {
        let gpu = &self.gpu;
        let card_rose = gpu.card.points().first().is_some_and(|first| gpu.card.peak() >= first.low + CONTEXT_BYTES);
        let may_use_it = gpu.opened_device || (card_rose && (gpu.loaded_driver || self.tree.was_unreadable));
        let is_hidden = gpu.was_withheld || (may_use_it && (card_rose || gpu.was_refused || is_in_container()));
        match gpu.gauge {
            None => GpuScope::Unavailable,
            _ if gpu.was_listed => GpuScope::Process,
            _ if gpu.card.points().is_empty() && (is_hidden || gpu.was_refused) => GpuScope::Unreadable,
            _ if is_hidden => GpuScope::WholeCard,
            _ => GpuScope::Unused,
        }
    }

    /// Returns the history of a measure, or `None` for a GPU that is absent, unused or unreadable.
    pub(crate) fn series(&self, measure: Measure) -> Option<&Series> {
        match (measure, self.gpu_scope()) {
            (Measure::Gpu, GpuScope::Unavailable | GpuScope::Unused | GpuScope::Unreadable) => None,
            (Measure::Gpu, GpuScope::WholeCard) => Some(&self.gpu.card),
            _ => Some(&self.measures[measure as usize]),
        }
    }
}
