//! Presents what `watch` found, as a document with a headline, tables and charts.

use lowtide_watch::{Finding, GpuScope, Kind, Measure, Pattern, Report, Series};

use super::Subject;
use crate::document::{Body, Document, Section, Tone, Unit, bytes, duration};
use crate::page::chart::{Band, Chart};

/// The libraries that get a band of their own in the chart.
const LIBRARY_COLOURS: [&str; 3] = ["library-1", "library-2", "library-3"];

pub fn document(report: &Report, subject: &Subject) -> Document {
    let mut sections = charts(report);
    if !report.leads.is_empty() {
        let leads = report.leads.iter().map(|lead| (lead.cause.to_owned(), lead.check.to_owned())).collect();
        sections.push(Section::new("usual causes of this pattern: leads, not proof", Body::List(leads)));
    }
    let shown = report.findings.iter().filter(|finding| finding.series.peak() > 0.0).map(|finding| {
        let unit = Unit::of(finding.measure);
        let [level, peak] = [finding.trend.level.round(), finding.series.peak()].map(|value| unit.format(value));
        vec![label(report, finding.measure).to_owned(), level, peak, pattern(finding.trend.pattern, unit)]
    });
    let title = format!("over {}, in {} samples", duration(report.seconds), report.samples);
    sections.push(Section::table(title, &["figure", "latest", "peak", "trend"], &[1, 2], shown));
    sections.push(Section::table(
        "resident memory by kind",
        &["kind", "latest", "peak", "growth"],
        &[1, 2, 3],
        kinds(report),
    ));
    if report.processes_seen > 1 {
        let rows = report.processes.iter().map(|process| {
            let trend = pattern(process.trend.pattern, Unit::Bytes);
            vec![process.id.to_string(), process.name.to_owned(), bytes(process.peak_bytes), trend]
        });
        let title = format!("processes ({} seen)", report.processes_seen);
        sections.push(Section::table(title, &["id", "name", "peak resident", "its anonymous memory"], &[2], rows));
    }

    let tile = |measure| {
        let (Finding { series, trend, .. }, unit) = (report.finding(measure)?, Unit::of(measure));
        Some([
            label(report, measure).to_owned(),
            unit.format(trend.level.round()),
            format!("peak {}", unit.format(series.peak())),
        ])
    };
    let mut tiles: Vec<_> = [Measure::Resident, Measure::Gpu, Measure::Threads, Measure::Descriptors]
        .into_iter()
        .filter_map(tile)
        .collect();
    tiles.push(["watched for".to_owned(), duration(report.seconds), format!("{} samples", report.samples)]);
    Document {
        command: "watch",
        subject: subject.words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" "),
        headline: headline(report),
        badge: match report.main().trend.pattern {
            Pattern::TooShort => ("no verdict", Tone::Neutral),
            Pattern::Flat => ("flat", Tone::Good),
            Pattern::LevelsOff { .. } => ("levels off", Tone::Good),
            Pattern::Sawtooth { .. } => ("sawtooth", Tone::Neutral),
            Pattern::Grows { .. } => ("grows", Tone::Bad),
            Pattern::Surges { .. } => ("surges", Tone::Bad),
        },
        tiles,
        notes: report.notes.iter().map(|&note| note.to_owned()).collect(),
        sections,
    }
}

pub fn headline(report: &Report) -> String {
    let main = report.main();
    let others = || report.findings.iter().filter(|other| other.measure != main.measure);
    // Only these are worth a second clause. The other measures grow as a consequence of them.
    let telling = [Measure::Gpu, Measure::Resident, Measure::Threads, Measure::Stacks, Measure::Descriptors];
    let growing = others().find(|other| other.growth().is_some() && telling.contains(&other.measure));
    let gpu = others().find(|other| other.measure == Measure::Gpu && other.trend.pattern != Pattern::TooShort);
    let clauses: Vec<_> = [&main].into_iter().chain(growing.or(gpu)).map(|finding| clause(report, finding)).collect();
    let mut headline = clauses.join("; ");
    headline[..1].make_ascii_uppercase();
    headline
}

fn clause(report: &Report, &Finding { measure, trend, series }: &Finding) -> String {
    let (unit, name) = (Unit::of(measure), label(report, measure));
    match trend.pattern {
        Pattern::TooShort => format!("too short for a verdict; {name} reached {}", unit.format(series.peak())),
        Pattern::Flat => format!("{name} is flat at {}", unit.format(trend.level)),
        Pattern::LevelsOff { at } => {
            format!("{name} levels off at {}, after {}", unit.format(trend.level), duration(at))
        }
        Pattern::Sawtooth { swing, .. } => {
            format!("{name} rises and falls by {}, but does not grow", unit.format(swing))
        }
        Pattern::Surges { from } => {
            format!("{name} surges at the end, from {} to {}", unit.format(from), unit.format(trend.level))
        }
        Pattern::Grows { per_second, .. } => {
            let verb = if measure.is_bytes() { "grows" } else { "grow" };
            let kind = report.growing_kind().filter(|_| measure == Measure::Resident);
            let place = kind.map(|kind| format!(", mostly in {}", kind.label())).unwrap_or_default();
            format!("{name} {verb} by {}{place}", unit.rate(per_second))
        }
    }
}

fn label(report: &Report, measure: Measure) -> &'static str {
    if (measure, report.gpu) == (Measure::Gpu, GpuScope::WholeCard) {
        "the whole GPU's memory"
    } else {
        measure.label()
    }
}

fn pattern(pattern: Pattern, unit: Unit) -> String {
    match pattern {
        Pattern::TooShort => "too few samples".to_owned(),
        Pattern::Flat => "flat".to_owned(),
        Pattern::Surges { .. } => "surges at the end".to_owned(),
        Pattern::LevelsOff { at } => format!("levels off after {}", duration(at)),
        Pattern::Sawtooth { swing, period } => {
            let period = period.map(|period| format!(" every {}", duration(period))).unwrap_or_default();
            format!("swings by {}{period}", unit.format(swing))
        }
        Pattern::Grows { per_second, .. } => format!("grows by {}", unit.rate(per_second)),
    }
}

fn kinds(report: &Report) -> Vec<Vec<String>> {
    let row = |label: String, series: &Series, rate: Option<f64>| {
        let [latest, peak] =
            [series.at(report.resident().trend.until), series.peak()].map(|size| Unit::Bytes.format(size));
        vec![label, latest, peak, rate.map(|rate| Unit::Bytes.rate(rate)).unwrap_or_default()]
    };
    let mut rows = Vec::new();
    for found in report.kinds.iter().rev().filter(|found| found.series.peak() > 0.0) {
        rows.push(row(found.kind.label().to_owned(), found.series, found.per_second));
        let parts = report.libraries.iter().filter(|_| found.kind == Kind::Libraries);
        rows.extend(parts.map(|(path, series)| row(format!("  {}", file_name(path)), series, None)));
    }
    rows
}

fn charts(report: &Report) -> Vec<Section> {
    let times: Vec<f64> = report.resident().series.points().iter().map(|point| point.time).collect();
    let band = |label: &str, colour, series: &Series| Band {
        label: label.to_owned(),
        colour,
        values: times.iter().map(|&time| series.at(time)).collect(),
    };
    let mut stack: Vec<Band> =
        report.kinds.iter().map(|found| band(found.kind.label(), found.kind.key(), found.series)).collect();
    for ((path, series), colour) in report.libraries.iter().zip(LIBRARY_COLOURS) {
        // Subtract each library from the band of all libraries, which is the first.
        let mut library = band(file_name(path), colour, series);
        for (own, all) in library.values.iter_mut().zip(&mut stack[0].values) {
            *own = own.min(*all);
            *all -= *own;
        }
        "other code".clone_into(&mut stack[0].label);
        stack.insert(1, library);
    }

    let chart = |measure| {
        let Finding { series, trend, .. } = report.finding(measure)?;
        let (title, unit) = (label(report, measure), Unit::of(measure));
        let mark = match trend.pattern {
            Pattern::Grows { since, .. } => Some((since, pattern(trend.pattern, unit))),
            Pattern::LevelsOff { at } if measure.is_bytes() => Some((at, "levels off".to_owned())),
            _ => None,
        };
        let bands = match measure {
            Measure::Resident => std::mem::take(&mut stack),
            Measure::Gpu => {
                let values = times.iter().map(|&time| series.nearest(time)).collect();
                vec![Band { values, ..band(title, "gpu", series) }]
            }
            Measure::Threads | Measure::Descriptors => vec![band(title, measure.key(), series)],
            _ => vec![band(title, "stacks", series)],
        };
        Some(Chart { title, unit, times: &times, bands, marks: mark.as_slice() }.section())
    };
    let mut measures = vec![Measure::Resident, Measure::Gpu, Measure::Threads, Measure::Descriptors];
    measures.retain(|&measure| measure != report.main().measure);
    measures.insert(0, report.main().measure);
    measures.into_iter().filter(|_| times.len() > 1).filter_map(chart).collect()
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Quotes a word as a shell would need it.
fn quoted(word: &str) -> String {
    let is_plain =
        !word.is_empty() && word.chars().all(|letter| letter.is_alphanumeric() || "_-+=.,:/@%".contains(letter));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
