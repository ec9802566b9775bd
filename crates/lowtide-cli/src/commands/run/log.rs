//! What a run on feeds prints. Its one JSON object goes out in pieces, with a line for each frame.

use std::fmt::Display;
use std::time::Instant;

use lowtide::{BatchRow, Error, Feed, FeedStats, MemoryReport, Model, Result};
use serde_json::{Value, json};

use super::{Outputs, check_ranking};
use crate::summary::{self, Ranking};
use crate::terminal::{Terminal, escape};

pub struct Log {
    terminal: Terminal,
    ranking: Option<Ranking>,
    frames: u64,
    start: Instant,
    is_unread: bool,
}

impl Log {
    pub fn begin(terminal: Terminal, model: &Model, ranking: Option<Ranking>) -> Result<Self> {
        if terminal.json {
            let about = crate::json::about(model, json!({})).to_string();
            terminal.stream(&format!("{},\"results\":[", &about[..about.len() - 1]))?;
        }
        Ok(Self { terminal, ranking, frames: 0, start: Instant::now(), is_unread: false })
    }

    /// Whoever read the output has gone, as `head` does.
    pub fn is_unread(&self) -> bool {
        self.is_unread
    }

    pub fn note(&self, text: impl Display) {
        self.terminal.note(text);
    }

    pub fn frame(&mut self, feed: &Feed, row: &BatchRow, outputs: &Outputs) -> Result<()> {
        let (ranking, time) = (self.ranking.as_ref(), row.time.as_secs_f64());
        ranking.iter().try_for_each(|ranking| check_ranking(ranking, outputs))?;
        let text = if self.terminal.json {
            let outputs: Value = outputs.iter().map(|(name, output)| summary::json(name, output, ranking)).collect();
            let result = json!({"feed": feed.name(), "frame": row.number, "time": time, "outputs": outputs});
            format!("{}{result}", if self.frames == 0 { "" } else { "," })
        } else {
            let heading = format!("\n{}, frame {} at {time:.3} s", escape(feed.name()), row.number);
            outputs.iter().fold(heading, |text, (name, output)| text + "\n" + &summary::text(name, output, ranking))
        };
        self.frames += 1;
        self.is_unread = !self.terminal.stream(&text)?;
        Ok(())
    }

    pub fn end(
        self,
        feeds: &[Feed],
        stats: &[FeedStats],
        memory: &MemoryReport,
        failure: Option<&Error>,
    ) -> Result<()> {
        const COUNTS: [&str; 5] = ["frames", "dropped", "damaged", "skipped", "reconnects"];
        let counts =
            |stats: &FeedStats| [stats.delivered, stats.dropped, stats.damaged, stats.skipped, stats.reconnects];
        let (terminal, seconds) = (self.terminal, self.start.elapsed().as_secs_f64());
        if terminal.json {
            let describe = |(feed, stats): (&Feed, &FeedStats)| {
                let mut object = json!({"name": feed.name(), "state": stats.state.name()});
                COUNTS.iter().zip(counts(stats)).for_each(|(name, count)| object[name] = count.into());
                object["last_error"] = stats.last_error.as_ref().map(Error::message).into();
                object
            };
            let feeds: Value = feeds.iter().zip(stats).map(describe).collect();
            let mut rest = json!({"feeds": feeds, "seconds": seconds, "memory": crate::json::memory(memory)});
            failure.iter().for_each(|error| rest["error"] = crate::json::error(error));
            terminal.stream(&format!("],{}", &rest.to_string()[1..]))?;
        } else {
            let mut rows = vec![["feed"].iter().chain(&COUNTS).map(ToString::to_string).collect()];
            for (feed, stats) in feeds.iter().zip(stats) {
                rows.push(
                    [feed.name().to_owned()].into_iter().chain(counts(stats).map(|count| count.to_string())).collect(),
                );
            }
            let rate = self.frames as f64 / seconds;
            terminal.text(format_args!("\n{} frames in {seconds:.1} s, {rate:.1} a second", self.frames))?;
            terminal.table(&rows, &[1, 2, 3, 4, 5])?;
            terminal.text(format_args!("\n{memory}"))?;
        }
        // JSON has the error already.
        failure.iter().for_each(|error| _ = Terminal { json: false }.fail(error));
        Ok(())
    }
}
