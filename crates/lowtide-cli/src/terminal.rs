//! All printing goes through here. It escapes control characters, since names come from untrusted files, and treats a
//! closed pipe as the end of the output and not as an error.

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

    /// Prints text that is already escaped, in either mode. It returns false once the reader has closed the pipe.
    pub fn stream(self, text: &str) -> Result<bool> {
        print(text)
    }

    /// Prints indented columns. Those that `numeric` lists are aligned to the right.
    pub fn table(self, rows: &[Vec<String>], numeric: &[usize]) -> Result<()> {
        columns(rows, numeric).iter().try_for_each(|line| self.text(line))
    }

    /// Prints a note on standard error, so that it does not mix with the results.
    pub fn note(self, text: impl Display) {
        writeln!(io::stderr(), "note: {}", escape(text)).ok();
    }

    /// Reports the error, and returns the exit status.
    pub fn fail(self, error: &Error) -> u8 {
        self.fail_with(error, json!({}))
    }

    /// Works like [`Terminal::fail`], and prints the keys of `object` beside the JSON error.
    pub fn fail_with(self, error: &Error, mut object: Value) -> u8 {
        writeln!(io::stderr(), "error: {}", escape_lines(error)).ok();
        object["error"] = crate::json::error(error);
        self.object(&object).ok();
        1
    }
}

/// Lays out the lines of [`Terminal::table`].
pub fn columns(rows: &[Vec<String>], numeric: &[usize]) -> Vec<String> {
    let rows: Vec<Vec<String>> = rows.iter().map(|row| row.iter().map(escape).collect()).collect();
    let width = |column: usize| rows.iter().flat_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    // Cap the width, because names come from files and a formatting width above 65,535 panics.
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
        // A broken pipe means that the reader has seen enough, as with `head`. Files that were asked for are still
        // written.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => bail!(Input, "cannot print the result: {error}"),
        written => Ok(written.is_ok()),
    }
}

/// Returns the text as one line, with escapes for the characters that would control a terminal or reorder its text.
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
