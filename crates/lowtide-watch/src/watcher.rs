//! Takes the samples, no more often than the watched program can afford.

use std::time::{Duration, Instant};

use crate::family::Family;
use crate::procfs::is_in_container;
use crate::supervise::thread_time;
use crate::{ByKind, Census, GpuGauge, GpuReading, GpuScope, Kind, Measure, Process, Series};

/// The share of one core that watching may take. A program loses no more than that even if it needs the very same core,
/// or waits all the while for the lock on its mappings.
const SHARE: f64 = 0.015;

/// The most of it that goes to samples. Censuses get the rest.
const SAMPLE_SHARE: f64 = 0.009;

/// Seconds of censuses that may be taken ahead of their share, so that a short run has some.
const CENSUS_ADVANCE: f64 = 0.005;

/// Seconds between samples, at the start and after a long time.
const INTERVALS: (f64, f64) = (0.04, 1.0);

/// Seconds by which a reading may lag behind its time.
const MAX_DELAY: f64 = 0.03;

const LARGE_LIBRARY_BYTES: usize = 2 << 20;
const MAX_LIBRARIES: usize = 24;

/// The least that a GPU context takes.
const CONTEXT_BYTES: f64 = (32 << 20) as f64;

pub struct Watcher {
    pub(crate) family: Family,
    pub(crate) kinds: ByKind<Series>,
    /// By path.
    pub(crate) libraries: Vec<(String, Series)>,
    pub(crate) samples: usize,
    measures: [Series; Measure::ALL.len()],
    gpu: GpuWatch,
    start: Instant,
    interval: Option<Duration>,
    /// Seconds of processor time: for a recent sample, and for all so far.
    sample_cost: f64,
    spent: f64,
}

#[derive(Default)]
struct GpuWatch {
    gauge: Option<GpuGauge>,
    card: Series,
    was_listed: bool,
    was_withheld: bool,
    /// At some time the driver did not tell what the program holds.
    was_refused: bool,
    opened_device: bool,
    loaded_driver: bool,
}

impl Watcher {
    /// `adopts` says that the root's orphans pass to this process. Without an `interval` it is chosen by cost.
    pub fn new(root: Process, adopts: bool, interval: Option<Duration>) -> Self {
        Self {
            start: Instant::now(),
            family: Family::new(root, adopts.then(std::process::id)),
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

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// Takes a sample, and gives the time to wait for the next. `None` once the first process has ended.
    pub fn sample(&mut self) -> Option<Duration> {
        let (before, mut census_cost) = (thread_time(), 0.0);
        let is_due = self.spent <= CENSUS_ADVANCE + SHARE * self.elapsed().as_secs_f64();
        let census = is_due.then(|| self.family.take_census()).inspect(|_| census_cost = thread_time() - before);
        let (time, gpu) = self.read_counters();
        if !self.family.is_alive() {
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
        // Even steps could beat against a program's own rhythm, and show a slow rise that is not there.
        let unevenness = 0.75 + 0.5 * (self.samples as f64 * std::f64::consts::GOLDEN_RATIO).fract();
        Some(self.interval.unwrap_or(Duration::from_secs_f64(chosen)).mul_f64(unevenness))
    }

    /// With the time of the reading. On a busy machine it may be held up halfway, and is then taken again.
    fn read_counters(&mut self) -> (f64, Option<GpuReading>) {
        let mut read = || {
            let (start, used) = (self.start.elapsed().as_secs_f64(), thread_time());
            self.family.refresh(start);
            let gpu = self.gpu.gauge.as_ref().map(|gauge| gauge.read(|id| self.family.members.contains_key(&id)));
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
        let by_kind = self.family.by_kind();
        Kind::ALL.into_iter().for_each(|kind| self.kinds[kind].push(time, by_kind[kind] as f64));
        let members = &self.family.members;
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

    pub(crate) fn gpu_scope(&self) -> GpuScope {
        let gpu = &self.gpu;
        let card_rose = gpu.card.points().first().is_some_and(|first| gpu.card.peak() >= first.low + CONTEXT_BYTES);
        let may_use_it = gpu.opened_device || (card_rose && (gpu.loaded_driver || self.family.was_unreadable));
        let is_hidden = gpu.was_withheld || (may_use_it && (card_rose || gpu.was_refused || is_in_container()));
        match gpu.gauge {
            None => GpuScope::Unavailable,
            _ if gpu.was_listed => GpuScope::Process,
            _ if gpu.card.points().is_empty() && (is_hidden || gpu.was_refused) => GpuScope::Unreadable,
            _ if is_hidden => GpuScope::WholeCard,
            _ => GpuScope::Unused,
        }
    }

    /// `None` for a GPU that is absent, unused or unreadable.
    pub(crate) fn series(&self, measure: Measure) -> Option<&Series> {
        match (measure, self.gpu_scope()) {
            (Measure::Gpu, GpuScope::Unavailable | GpuScope::Unused | GpuScope::Unreadable) => None,
            (Measure::Gpu, GpuScope::WholeCard) => Some(&self.gpu.card),
            _ => Some(&self.measures[measure as usize]),
        }
    }
}
