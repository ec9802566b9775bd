//! Presents what a soak found, as a document with charts and as JSON.

use lowtide::Model;
use lowtide_watch::{GpuScope, Kind, Measure};
use serde_json::{Map, Value, json};

use super::readings::{Growth, Reading, Record, Stage, Summary};
use crate::document::{Document, Section, Tone, Unit, bytes};
use crate::page::chart::{Band, Chart};

pub struct Outcome<'a> {
    pub record: Record,
    pub planned_bytes: usize,
    pub model: &'a Model,
    pub calls: usize,
    pub reloads: usize,
    pub shapes: usize,
}

impl Outcome<'_> {
    pub fn passed(&self) -> bool {
        self.failures().is_empty()
    }

    fn failures(&self) -> Vec<String> {
        let mut failures = Vec::new();
        for Summary { measure, calls, reloads, .. } in self.record.summaries() {
            for (growth, round) in [(calls, "call"), (reloads, "reload")] {
                if let Some(Growth { each, exceeds_tolerance: true, .. }) = growth {
                    failures.push(format!(
                        "{} grew by {} for each {round}",
                        measure.label(),
                        Unit::of(measure).format(each)
                    ));
                }
            }
        }
        let kept = self.record.left_after_close().filter(|_| failures.is_empty());
        failures.extend(
            kept.map(|(measure, kept)| {
                format!("{} of {} stayed after close", Unit::Bytes.format(kept), measure.label())
            }),
        );
        failures
    }

    fn headline(&self) -> String {
        let shapes = if self.shapes > 1 { format!(" at {} shapes", self.shapes) } else { String::new() };
        match &self.failures()[..] {
            [] => format!(
                "Passed: no growth in {}{shapes} and {}",
                counted(self.calls, "call"),
                counted(self.reloads, "reload")
            ),
            failures => format!("Failed: {}", failures.join("; ")),
        }
    }

    pub fn document(&self) -> Document {
        let (summaries, model) = (self.record.summaries(), self.model);
        let row = |label: &str, cell: &dyn Fn(&Summary, Unit) -> Option<String>| {
            let cells = summaries.iter().map(|summary| cell(summary, Unit::of(summary.measure)));
            [Some(label.to_owned())].into_iter().chain(cells).collect::<Option<Vec<_>>>()
        };
        let rows = [
            row("before loading", &|summary, unit| Some(unit.format(summary.start))),
            row("after the first call", &|summary, unit| Some(unit.change(summary.loaded))),
            row("growth over the calls", &|summary, unit| Some(unit.change(summary.calls?.total))),
            row("  for each call", &|summary, unit| Some(unit.change(summary.calls?.each))),
            row("growth over the reloads", &|summary, unit| Some(unit.change(summary.reloads?.total))),
            row("  for each reload", &|summary, unit| Some(unit.change(summary.reloads?.each))),
            row("peak", &|summary, unit| Some(unit.format(summary.peak))),
            row("remained after the last close", &|summary, unit| Some(unit.change(summary.remained))),
        ];
        let header: Vec<&str> =
            [""].into_iter().chain(summaries.iter().map(|summary| self.label(summary.measure))).collect();
        let title = format!(
            "measured, with {} planned and {} of growth allowed",
            bytes(self.planned_bytes),
            bytes(self.record.tolerance_bytes)
        );
        let mut sections = self.charts();
        sections.push(Section::table(title, &header, &[1, 2, 3, 4], rows.into_iter().flatten()));

        let (device, change) = (&summaries[0], |size| Unit::Bytes.change(size));
        let each = |label: &str, growth: Option<Growth>, count| {
            Some([label.to_owned(), change(growth?.each), format!("over {count}")])
        };
        let tiles = [
            Some([
                "held".to_owned(),
                Unit::Bytes.format(device.loaded),
                format!("{} planned", bytes(self.planned_bytes)),
            ]),
            each("for each call", device.calls, counted(self.calls, "call")),
            each("for each reload", device.reloads, counted(self.reloads, "reload")),
            Some(["peak".to_owned(), Unit::Bytes.format(device.peak), self.label(device.measure).to_owned()]),
            Some(["remained".to_owned(), change(device.remained), "after the last close".to_owned()]),
        ];
        Document {
            command: "soak",
            subject: format!("{} on {} in {}", model.name(), model.runtime().device_description(), model.precision()),
            headline: self.headline(),
            badge: if self.passed() { ("flat", Tone::Good) } else { ("grows", Tone::Bad) },
            tiles: tiles.into_iter().flatten().collect(),
            notes: self.record.gpu.caveat().map(str::to_owned).into_iter().collect(),
            sections,
        }
    }

    fn label(&self, measure: Measure) -> &'static str {
        match (measure, self.record.gpu) {
            (Measure::Gpu, GpuScope::WholeCard) => "whole GPU (driver)",
            (Measure::Gpu, _) => "GPU (driver)",
            (Measure::Resident, _) => "resident (OS)",
            _ => measure.label(),
        }
    }

    fn column<T>(&self, value: impl Fn(&Reading) -> T) -> Vec<T> {
        self.record.readings.iter().map(value).collect()
    }

    fn charts(&self) -> Vec<Section> {
        let times = self.column(|reading| reading.seconds);
        let starts = self.record.readings.iter().filter_map(|reading| match reading.stage {
            Stage::Called(0) if self.calls > 0 => Some((reading.seconds, "calls".to_owned())),
            Stage::Closed if self.reloads > 0 => Some((reading.seconds, "reloads".to_owned())),
            _ => None,
        });
        let marks: Vec<_> = starts.collect();
        let chart = |title, bands| Chart { title, unit: Unit::Bytes, times: &times, bands, marks: &marks }.section();
        let kind = |kind: Kind| {
            let values = self.column(|reading| reading.resident[kind] as f64);
            Band { label: kind.label().to_owned(), colour: kind.key(), values }
        };
        let gpu = (self.record.gpu != GpuScope::Unused).then(|| {
            let (label, values) =
                (self.label(Measure::Gpu), self.column(|reading| self.record.value(reading, Measure::Gpu)));
            chart(label, vec![Band { label: label.to_owned(), colour: "gpu", values }])
        });
        gpu.into_iter().chain([chart("resident memory", Kind::ALL.map(kind).into())]).collect()
    }

    pub fn json(&self) -> Value {
        let summaries = self.record.summaries();
        let find = |measure| summaries.iter().find(|summary| summary.measure == measure);
        let figures = |measure| {
            find(measure).map(|summary| {
                let [calls, reloads] = [summary.calls, summary.reloads];
                json!({
                    "start": summary.start as i64,
                    "loaded": summary.loaded as i64,
                    "over_calls": calls.map(|growth| growth.total as i64),
                    "per_call": calls.map(|growth| growth.each),
                    "over_reloads": reloads.map(|growth| growth.total as i64),
                    "per_reload": reloads.map(|growth| growth.each),
                    "peak": summary.peak as i64,
                    "remained": summary.remained as i64,
                })
            })
        };
        let values = |measure| find(measure).map(|_| self.column(|reading| self.record.value(reading, measure) as u64));
        let kinds = Kind::ALL.map(|kind| (kind.key().to_owned(), self.column(|reading| reading.resident[kind]).into()));
        let object = json!({
            "passed": self.passed(),
            "verdict": if self.passed() { "flat" } else { "grows" },
            "summary": self.headline(),
            "calls": self.calls,
            "reloads": self.reloads,
            "shapes": self.shapes,
            "tolerance_bytes": self.record.tolerance_bytes,
            "planned_bytes": self.planned_bytes,
            "resident_bytes": figures(Measure::Resident),
            "gpu_bytes": figures(Measure::Gpu),
            "gpu_scope": self.record.gpu.key(),
            "threads": figures(Measure::Threads),
            "descriptors": figures(Measure::Descriptors),
            "timeline": {
                "seconds": self.column(|reading| reading.seconds),
                "resident_bytes": values(Measure::Resident),
                "gpu_bytes": values(Measure::Gpu),
                "kinds": Map::from_iter(kinds),
            },
        });
        crate::json::about(self.model, object)
    }
}

fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}
