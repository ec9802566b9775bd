//! Presents what `watch` found as JSON. The keys are documented, and must not change.

use lowtide_os::supervisor::Ending;
use lowtide_watch::{Finding, Measure, Pattern, Report, Series};
use serde_json::{Map, Value, json};

use super::Subject;
use super::describe::headline;

pub fn object(report: &Report, subject: &Subject) -> Value {
    let (main, until) = (report.main(), report.resident().trend.until);
    let (exit_status, signal) = match subject.ending {
        Some(Ending::Exited(status)) => (Some(status), None),
        Some(Ending::Killed(signal)) => (None, Some(signal)),
        Some(Ending::Interrupted) | None => (None, None),
    };
    let kinds = report.kinds.iter().map(|found| {
        let (bytes, peak) = (found.bytes as u64, found.series.peak() as u64);
        (found.kind.key().to_owned(), json!({"bytes": bytes, "peak_bytes": peak, "bytes_per_second": found.per_second}))
    });
    let libraries = (report.libraries.iter()).map(
        |(path, series)| json!({"path": path, "bytes": series.at(until) as u64, "peak_bytes": series.peak() as u64}),
    );
    let processes = report.processes.iter().map(|process| {
        let (verdict, rate) = (process.trend.pattern.key(), process.growth());
        json!({"pid": process.id, "name": process.name, "peak_bytes": process.peak_bytes, "verdict": verdict, "bytes_per_second": rate})
    });
    let measures = Measure::ALL.map(|measure| (measure.key().to_owned(), report.finding(measure).map(finding).into()));
    json!({
        "command": subject.words,
        "pid": subject.id,
        "exit_status": exit_status,
        "signal": signal,
        "seconds": report.seconds,
        "samples": report.samples,
        "verdict": main.trend.pattern.key(),
        "summary": headline(report),
        "growing": main.growth().map(|_| main.measure.key()),
        "kind": report.growing_kind().map(|kind| kind.key()),
        "bytes_per_second": main.growth().filter(|_| main.measure.is_bytes()),
        "measures": Map::from_iter(measures),
        "gpu_scope": report.gpu.key(),
        "kinds": kinds.collect::<Map<_, _>>(),
        "libraries": libraries.collect::<Value>(),
        "processes": processes.collect::<Value>(),
        "processes_seen": report.processes_seen,
        "leads": report.leads.iter().map(|lead| json!({"cause": lead.cause, "check": lead.check})).collect::<Value>(),
        "notes": report.notes,
        "timeline": timeline(report),
    })
}

fn finding(finding: Finding) -> Value {
    let (since, swing, period) = match finding.trend.pattern {
        Pattern::Grows { since, .. } | Pattern::LevelsOff { at: since } => (Some(since), None, None),
        Pattern::Sawtooth { swing, period } => (None, Some(swing), period),
        Pattern::Flat | Pattern::Surges { .. } | Pattern::TooShort => (None, None, None),
    };
    json!({
        "verdict": finding.trend.pattern.key(),
        "latest": finding.trend.level.round() as u64,
        "peak": finding.series.peak() as u64,
        "per_second": finding.growth(),
        "since_seconds": since,
        "swing": swing,
        "period_seconds": period,
    })
}

fn timeline(report: &Report) -> Value {
    let points = report.resident().series.points();
    let values =
        |series: &Series| points.iter().map(|point| series.nearest(point.time).round() as u64).collect::<Value>();
    let of = |measure| report.finding(measure).map(|finding| values(finding.series));
    let kinds = report.kinds.iter().map(|found| (found.kind.key().to_owned(), values(found.series)));
    json!({
        "seconds": points.iter().map(|point| (point.time * 1e3).round() / 1e3).collect::<Value>(),
        "resident_bytes": of(Measure::Resident),
        "gpu_bytes": of(Measure::Gpu),
        "threads": of(Measure::Threads),
        "descriptors": of(Measure::Descriptors),
        "kinds": kinds.collect::<Map<_, _>>(),
    })
}
