//! Turns a watcher's samples into a report: the trend of each figure, the kinds and processes that account for any
//! growth, and the likely causes.

use lowtide_os::supervisor::Ending;

use crate::finding::{Finding, KindFinding, ProcessFinding};
use crate::gpu::GpuScope;
use crate::kind::Kind;
use crate::leads::{Lead, leads};
use crate::measure::Measure;
use crate::series::Series;
use crate::trend::{Pattern, Trend};
use crate::watcher::Watcher;

const MAX_PROCESSES: usize = 12;

/// In a run of fewer seconds than this, a slow start and a leak look alike.
const SHORT_RUN: f64 = 10.0;

/// Everything that was learned from watching a program.
pub struct Report<'a> {
    pub seconds: f64,
    pub samples: usize,
    /// One finding for each measure that could be read. Resident memory is always among them.
    pub findings: Vec<Finding<'a>>,
    pub kinds: Vec<KindFinding<'a>>,
    /// The large libraries by path, the largest first. They are part of [`Kind::Libraries`].
    pub libraries: Vec<(&'a str, &'a Series)>,
    /// The processes that grow, followed by the largest of the others.
    pub processes: Vec<ProcessFinding<'a>>,
    pub processes_seen: usize,
    pub gpu: GpuScope,
    pub leads: Vec<Lead>,
    pub notes: Vec<&'static str>,
}

impl<'a> Report<'a> {
    /// Analyses the samples so far. `ending` says how the program ended, if it was the watcher's child.
    pub fn of(watcher: &'a Watcher, ending: Option<Ending>) -> Self {
        let has_ended = matches!(ending, Some(Ending::Exited(_) | Ending::Killed(_))) || !watcher.tree.is_alive();
        let finding = |measure| {
            let series = watcher.series(measure)?;
            Some(Finding { measure, series, trend: Trend::of(series, measure, has_ended) })
        };
        let mut libraries: Vec<_> = watcher.libraries.iter().map(|(path, series)| (path.as_str(), series)).collect();
        libraries.sort_by(|a, b| b.1.peak().total_cmp(&a.1.peak()));
        let mut report = Self {
            seconds: watcher.elapsed().as_secs_f64(),
            samples: watcher.samples,
            findings: Measure::ALL.into_iter().filter_map(finding).collect(),
            kinds: Vec::new(),
            libraries,
            processes: Vec::new(),
            processes_seen: watcher.tree.seen,
            gpu: watcher.gpu_scope(),
            leads: Vec::new(),
            notes: Vec::new(),
        };
        report.processes = processes(watcher, report.resident().trend.until, has_ended);
        // Children that come and go can hide one process's leak in the total, so a long-lived process that grows
        // decides the verdict. A flat total is the exception: memory is then only moving between processes.
        let leaking = report.processes.iter().find(|process| process.is_lasting && process.growth().is_some());
        if let Some(pattern) = leaking.filter(|_| report.processes_seen > 1).map(|process| process.trend.pattern) {
            let resident = report.findings.iter_mut().filter(|finding| finding.measure == Measure::Resident);
            resident
                .filter(|finding| finding.growth().is_none() && finding.trend.pattern != Pattern::Flat)
                .for_each(|finding| finding.trend.pattern = pattern);
        }
        report.kinds = kinds(watcher, report.resident().trend, has_ended);
        let uses_torch = report.libraries.iter().any(|(path, _)| path.contains("libtorch"));
        report.leads = leads(&report.findings, report.main(), &report.kinds, uses_torch);
        report.notes = report.notes(watcher.tree.was_unreadable, ending);
        report
    }

    /// Returns the finding for a measure, unless that could not be read.
    pub fn finding(&self, measure: Measure) -> Option<Finding<'a>> {
        self.findings.iter().copied().find(|finding| finding.measure == measure)
    }

    /// Returns the finding for resident memory.
    pub fn resident(&self) -> Finding<'a> {
        self.finding(Measure::Resident).expect("resident memory is always sampled")
    }

    /// Returns the finding that decides the verdict. That is the first measure that grows, or else resident memory. If
    /// memory grows both on the GPU and on the host, it is the faster of the two.
    pub fn main(&self) -> Finding<'a> {
        let resident = self.resident();
        match self.findings.iter().find(|finding| finding.growth().is_some()) {
            Some(gpu) if gpu.measure == Measure::Gpu && gpu.growth() < resident.growth() => resident,
            first => first.copied().unwrap_or(resident),
        }
    }

    /// Returns the kind of resident memory that grows fastest.
    pub fn growing_kind(&self) -> Option<Kind> {
        let growing = self.kinds.iter().filter_map(|finding| Some((finding.kind, finding.per_second?)));
        growing.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(kind, _)| kind)
    }

    fn notes(&self, was_unreadable: bool, ending: Option<Ending>) -> Vec<&'static str> {
        let Trend { pattern, until, .. } = self.main().trend;
        let doubt = match pattern {
            Pattern::TooShort => Some("A verdict needs about a second of samples. Give the program more to do."),
            Pattern::Grows { .. } if until < SHORT_RUN => {
                Some("In so short a run, a slow start looks like growth too. A longer run tells them apart.")
            }
            Pattern::LevelsOff { at } if at > 0.75 * until => {
                Some("It levelled off only near the end. A longer run shows whether it stays there.")
            }
            Pattern::Surges { .. } => Some("The rise came too late for a rate. Look at what the program did last."),
            _ => None,
        };
        let killed = (ending == Some(Ending::SIGKILL))
            .then_some("The program was killed by SIGKILL, as one that runs out of memory is. `dmesg` tells.");
        let unreadable = was_unreadable.then_some(
            "Some processes' mappings may not be read, so their memory is not split by kind. Watch as the user who owns \
             them, or as root with CAP_SYS_PTRACE.",
        );
        [doubt, killed, self.gpu.caveat(), unreadable].into_iter().flatten().collect()
    }
}

/// Splits the growth of resident memory among the kinds.
fn kinds(watcher: &Watcher, resident: Trend, has_ended: bool) -> Vec<KindFinding<'_>> {
    let mut rates = [None; Kind::ALL.len()];
    if let Pattern::Grows { since, per_second: total } = resident.pattern {
        rates = Kind::ALL.map(|kind| Trend::of(&watcher.kinds[kind], Measure::Resident, has_ended).pattern.growth());
        if rates.iter().flatten().sum::<f64>() < total / 2.0 {
            // The kinds' own trends explain too little, because the growth is spread thin or is uneven in each. Compare
            // their low points instead, leaving out the first fifth, which may overlap the program's start.
            let since = since + (resident.until - since) / 5.0;
            rates = Kind::ALL.map(|kind| Some(watcher.kinds[kind].floor_rate(since, resident.until)));
        }
        rates = rates.map(|rate| rate.filter(|&rate| rate >= total / 10.0));
    }
    let findings = Kind::ALL.into_iter().zip(rates).map(|(kind, per_second)| {
        let series = &watcher.kinds[kind];
        KindFinding { kind, series, bytes: series.at(resident.until), per_second }
    });
    findings.filter(|found| found.kind != Kind::Unreadable || found.series.peak() > 0.0).collect()
}

/// Finds the trend of each process, and keeps those that are most worth showing.
fn processes(watcher: &Watcher, until: f64, has_ended: bool) -> Vec<ProcessFinding<'_>> {
    let present = watcher.tree.members.values().map(|member| (member, has_ended));
    let findings = present.chain(watcher.tree.ended.iter().map(|member| (member, true))).map(|(member, has_ended)| {
        let trend = Trend::of(&member.anonymous, Measure::Resident, has_ended);
        let first = member.anonymous.points().first();
        let is_lasting = first.is_some_and(|first| first.time <= 0.3 * until) && trend.until >= 0.9 * until;
        ProcessFinding {
            id: member.process.id,
            name: &member.process.name,
            peak_bytes: member.peak_bytes,
            trend,
            is_lasting,
        }
    });
    let mut findings: Vec<_> = findings.collect();
    let rank = |process: &ProcessFinding| {
        (process.growth().filter(|_| process.is_lasting).map(|rate| rate as u64), process.peak_bytes)
    };
    findings.sort_by_key(|process| std::cmp::Reverse(rank(process)));
    findings.truncate(MAX_PROCESSES);
    findings
}
