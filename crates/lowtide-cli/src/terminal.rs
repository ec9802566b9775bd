//! Everything that is printed goes through here, so that names from files stay text and a closed pipe is no crash.

use std::fmt::Display;
use std::io::{self, Write};

use lowtide::{Error, Result};
use lowtide_error::bail;
use serde_json::{Value, json};

#[derive(Clone, Copy)]
pub struct Terminal {
    pub json: bool,
}

impl Terminal {
    /// Prints lines, unless JSON was asked for.
    pub fn text(self, text: impl Display) -> Result<()> {
        if self.json { Ok(()) } else { print(&escape_lines(text)).map(drop) }
    }

    /// Prints the command's one object, if JSON was asked for.
    pub fn object(self, value: &Value) -> Result<()> {
        if self.json { print(&value.to_string()).map(drop) } else { Ok(()) }
    }

    /// Prints lines that are escaped already, whatever was asked for, and tells whether anyone still reads them.
    pub fn stream(self, text: &str) -> Result<bool> {
        print(text)
    }

    /// Prints indented columns. Those that `numeric` lists are aligned to the right.
    pub fn table(self, rows: &[Vec<String>], numeric: &[usize]) -> Result<()> {
        columns(rows, numeric).iter().try_for_each(|line| self.text(line))
    }

    /// Tells the user something without disturbing standard output.
    pub fn note(self, text: impl Display) {
        writeln!(io::stderr(), "note: {}", escape(text)).ok();
    }

    /// Reports the error, and gives the exit status.
    pub fn fail(self, error: &Error) -> u8 {
        self.fail_with(error, json!({}))
    }

    /// Likewise, where JSON has more to tell than the error.
    pub fn fail_with(self, error: &Error, mut object: Value) -> u8 {
        writeln!(io::stderr(), "error: {}", escape_lines(error)).ok();
        object["error"] = crate::json::error(error);
        self.object(&object).ok();
        1
    }
}

/// The lines of [`Terminal::table`].
pub fn columns(rows: &[Vec<String>], numeric: &[usize]) -> Vec<String> {
    let rows: Vec<Vec<String>> = rows.iter().map(|row| row.iter().map(escape).collect()).collect();
    let width = |column: usize| rows.iter().flat_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    // A formatting width above 65,535 panics, and names come from files.
    let widths: Vec<usize> = (0..).map_while(width).map(|width| width.min(100)).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, width))| {
            if numeric.contains(&column) { format!("  {cell:>width$}") } else { format!("  {cell:<width$}") }
        });
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

fn print(text: &str) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match writeln!(stdout, "{text}").and_then(|()| stdout.flush()) {
        // The reader has seen enough, as `head` does. Files that were asked for are still written.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => bail!(Input, "cannot print the result: {error}"),
        written => Ok(written.is_ok()),
    }
}

/// One line, with the characters that would steer a terminal or reorder its text spelled out.
pub fn escape(text: impl Display) -> String {
    let mut shown = String::new();
    for character in text.to_string().chars() {
        if character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

fn escape_lines(text: impl Display) -> String {
    text.to_string().split('\n').map(escape).collect::<Vec<_>>().join("\n")
}
