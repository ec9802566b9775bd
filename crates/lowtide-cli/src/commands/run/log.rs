//! Saves and prints each result as it comes and keeps none, so that a run may last for ever.
//!
//! The run's one JSON object is printed in pieces, with a line for each result. For a single call it is one line.

use std::fmt::Display;
use std::time::Instant;

use lowtide::{BatchRow, Error, Feed, FeedStats, MemoryReport, Model, Result};
use serde_json::{Value, json};

use crate::outputs::Outputs;
use crate::saving::OutputFile;
use crate::summary::{self, Ranking};
use crate::terminal::{Terminal, escape};

/// What the user wants done with the results.
pub struct Reporting {
    pub terminal: Terminal,
    pub ranking: Option<Ranking>,
    pub file: Option<OutputFile>,
}

pub struct Log {
    reporting: Reporting,
    /// The JSON that is not printed yet.
    pending: String,
    is_single_call: bool,
    results: u64,
    start: Instant,
    is_pipe_closed: bool,
}

impl Log {
    pub fn new(reporting: Reporting, model: &Model, is_single_call: bool) -> Self {
        let about = crate::json::about(model, json!({})).to_string();
        let pending = format!("{},\"results\":[{}", &about[..about.len() - 1], if is_single_call { "" } else { "\n" });
        Self { reporting, pending, is_single_call, results: 0, start: Instant::now(), is_pipe_closed: false }
    }

    /// Tells whether the reader of the output has gone, as `head` does.
    pub fn is_pipe_closed(&self) -> bool {
        self.is_pipe_closed
    }

    pub fn is_saving(&self) -> bool {
        self.reporting.file.is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.results == 0
    }

    pub fn note(&self, text: impl Display) {
        self.reporting.terminal.note(text);
    }

    pub fn call(&mut self, picture: Option<&str>, outputs: &Outputs) -> Result<()> {
        let heading = picture.map_or(String::new(), |path| format!("\n{}", escape(path)));
        self.result(0, heading, json!({"picture": picture}), outputs)
    }

    pub fn frame(&mut self, feed: &Feed, row: &BatchRow, outputs: &Outputs) -> Result<()> {
        let time = row.time.as_secs_f64();
        let heading = format!("\n{}, frame {} at {time:.3} s", escape(feed.name()), row.number);
        self.result(row.feed, heading, json!({"feed": feed.name(), "frame": row.number, "time": time}), outputs)
    }

    /// A result is saved before it is printed, so that whatever the user has seen is in the file.
    fn result(&mut self, feed: usize, heading: String, mut object: Value, outputs: &Outputs) -> Result<()> {
        let (terminal, ranking) = (self.reporting.terminal, self.reporting.ranking.as_ref());
        ranking.iter().try_for_each(|ranking| ranking.check(outputs))?;
        self.reporting.file.iter_mut().try_for_each(|file| file.add(feed, outputs))?;
        self.results += 1;
        let text = if terminal.json {
            object["outputs"] = outputs.iter().map(|(name, output)| summary::json(name, output, ranking)).collect();
            self.pending += &format!("{}{object}", if self.results == 1 { "" } else { "," });
            if self.is_single_call {
                return Ok(());
            }
            std::mem::take(&mut self.pending)
        } else {
            outputs.iter().fold(heading, |text, (name, output)| text + "\n" + &summary::text(name, output, ranking))
        };
        self.is_pipe_closed = !terminal.stream(&text)?;
        Ok(())
    }

    /// Completes the file and then prints the report, so that the report's peak covers the saving too. `outcome` is the
    /// run's exit status or its error. The result is the command's exit status.
    pub fn end(mut self, model: &Model, feeds: &[(&Feed, FeedStats)], outcome: Result<u8>) -> Result<u8> {
        let seconds = self.start.elapsed().as_secs_f64();
        let saved = self.reporting.file.take().map_or(Ok(()), OutputFile::finish);
        let outcome = match (outcome, saved) {
            (Err(first), Err(second)) => Err(first.with_remedy(format_args!("Also, {second}"))),
            (outcome, saved) => saved.and(outcome),
        };
        if self.is_empty() && feeds.is_empty() {
            return outcome;
        }
        let printed = match self.reporting.terminal.json {
            true => self.print_json(feeds, seconds, &model.memory(), outcome.as_ref().err()),
            false => self.print_text(feeds, seconds, &model.memory()),
        };
        // The JSON object already contains the error, so print it only as text.
        let outcome = outcome.and_then(|status| printed.map(|()| status));
        Ok(outcome.unwrap_or_else(|error| Terminal { json: false }.fail(&error)))
    }

    fn print_json(
        &self,
        feeds: &[(&Feed, FeedStats)],
        seconds: f64,
        memory: &MemoryReport,
        failure: Option<&Error>,
    ) -> Result<()> {
        let describe = |(feed, stats): &(&Feed, FeedStats)| {
            let mut object = json!({"name": feed.name(), "state": stats.state.name()});
            COUNTS.iter().zip(counts(stats)).for_each(|(name, count)| object[name] = count.into());
            object["last_error"] = stats.last_error.as_ref().map(Error::message).into();
            object
        };
        let mut rest = match feeds {
            [] => json!({}),
            _ => json!({"feeds": feeds.iter().map(describe).collect::<Value>(), "seconds": seconds}),
        };
        rest["memory"] = crate::json::memory(memory);
        failure.iter().for_each(|error| rest["error"] = crate::json::error(error));
        self.reporting.terminal.stream(&format!("{}],{}", self.pending, &rest.to_string()[1..])).map(drop)
    }

    fn print_text(&self, feeds: &[(&Feed, FeedStats)], seconds: f64, memory: &MemoryReport) -> Result<()> {
        let terminal = self.reporting.terminal;
        if !feeds.is_empty() {
            let mut rows = vec![["feed"].iter().chain(&COUNTS).map(ToString::to_string).collect()];
            for (feed, stats) in feeds {
                let figures = counts(stats).map(|count| count.to_string());
                rows.push([feed.name().to_owned()].into_iter().chain(figures).collect());
            }
            let rate = self.results as f64 / seconds;
            terminal.text(format_args!("\n{} frames in {seconds:.1} s, {rate:.1} a second", self.results))?;
            terminal.table(&rows, &[1, 2, 3, 4, 5])?;
        }
        terminal.text(format_args!("\n{memory}"))
    }
}

const COUNTS: [&str; 5] = ["frames", "dropped", "damaged", "skipped", "reconnects"];

fn counts(stats: &FeedStats) -> [u64; COUNTS.len()] {
    [stats.delivered, stats.dropped, stats.damaged, stats.skipped, stats.reconnects]
}
