//! A report's structure, which is built once and then rendered as text here, or as HTML by `page`. This also has the
//! formatting of sizes, rates and durations.

use lowtide::Bytes;
use lowtide_watch::Measure;

use crate::markup::Markup;
use crate::terminal::{columns, escape};

const TEXT_WIDTH: usize = 100;

/// The report of `plan`, `soak` or `watch`.
pub struct Document {
    /// The name of the command that made it.
    pub command: &'static str,
    /// The model or command line that it is about.
    pub subject: String,
    pub headline: String,
    pub badge: (&'static str, Tone),
    /// The key figures, each as a label, a value and a remark. Only the page shows them.
    pub tiles: Vec<[String; 3]>,
    pub notes: Vec<String>,
    pub sections: Vec<Section>,
}

#[derive(Clone, Copy)]
pub enum Tone {
    Good,
    Bad,
    Neutral,
}

pub struct Section {
    pub title: String,
    pub body: Body,
}

pub enum Body {
    /// Rows of cells, and the indices of the columns that hold numbers. The first row is the header, and an indented
    /// row is part of the row before it.
    Table(Vec<Vec<String>>, &'static [usize]),
    /// Items, each with an explanation.
    List(Vec<(String, String)>),
    /// A chart, which only the page shows.
    Figure(Markup),
    /// A small chart, which may stand beside another.
    NarrowFigure(Markup),
}

impl Section {
    pub fn new(title: impl Into<String>, body: Body) -> Self {
        Self { title: title.into(), body }
    }

    pub fn table(
        title: impl Into<String>,
        header: &[&str],
        numeric: &'static [usize],
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> Self {
        let header = header.iter().map(|&cell| cell.to_owned()).collect();
        Self::new(title, Body::Table(std::iter::once(header).chain(rows).collect(), numeric))
    }
}

impl Document {
    pub fn text(&self) -> String {
        let mut lines = vec![format!("lowtide {}: {}", self.command, escape(&self.subject)), escape(&self.headline)];
        for Section { title, body } in &self.sections {
            let body = match body {
                Body::Table(rows, numeric) => columns(rows, numeric),
                Body::List(items) => (items.iter())
                    .flat_map(|(item, explanation)| [wrapped("  - ", item), wrapped("    ", explanation)].concat())
                    .collect(),
                Body::Figure(_) | Body::NarrowFigure(_) => continue,
            };
            lines.extend([String::new(), escape(title)].into_iter().chain(body));
        }
        for note in &self.notes {
            lines.extend([String::new()].into_iter().chain(wrapped("note: ", note)));
        }
        lines.join("\n")
    }
}

/// Wraps text into lines. The first starts with `lead`, and the rest are indented to match.
fn wrapped(lead: &str, text: &str) -> Vec<String> {
    let (mut lines, mut line) = (Vec::new(), lead.to_owned());
    for word in escape(text).split_inclusive(' ') {
        if line.len() + word.len() > TEXT_WIDTH && line.len() > lead.len() {
            lines.push(std::mem::replace(&mut line, " ".repeat(lead.len())).trim_end().to_owned());
        }
        line.push_str(word);
    }
    lines.push(line);
    lines
}

/// What a figure counts.
#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Bytes,
    Count,
}

impl Unit {
    pub fn of(measure: Measure) -> Self {
        if measure.is_bytes() { Self::Bytes } else { Self::Count }
    }

    pub fn format(self, value: f64) -> String {
        let (sign, size) = (if value < 0.0 { "-" } else { "" }, value.abs());
        match self {
            Self::Bytes => format!("{sign}{}", Bytes(size.round() as usize)),
            Self::Count if size.fract() == 0.0 || size >= 100.0 => format!("{sign}{size:.0}"),
            Self::Count if size >= 1.0 => format!("{sign}{size:.1}"),
            Self::Count => format!("{sign}{size:.3}"),
        }
    }

    pub fn change(self, value: f64) -> String {
        format!("{}{}", if value > 0.0 { "+" } else { "" }, self.format(value))
    }

    /// Formats a rate per second, minute or hour, whichever is the first to give at least a KiB or a count of one.
    pub fn rate(self, per_second: f64) -> String {
        let least = if self == Self::Bytes { 1024.0 } else { 1.0 };
        let fitting = [("s", 1.0), ("min", 60.0)].into_iter().find(|(_, seconds)| per_second * seconds >= least);
        let (name, seconds) = fitting.unwrap_or(("h", 3600.0));
        format!("{}/{name}", self.format(per_second * seconds))
    }
}

pub fn bytes(count: usize) -> String {
    Bytes(count).to_string()
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{seconds:.2} s"),
        ..120.0 => format!("{seconds:.1} s"),
        ..7200.0 => format!("{:.1} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}
