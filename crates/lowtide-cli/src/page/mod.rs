//! Renders a [`Document`] as one self-contained HTML page. The charts are drawn here as SVG, and the page's script only
//! shows tooltips.

pub mod arena;
mod axes;
pub mod chart;

use std::io::Write;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use clap::Args;
use lowtide::Result;
use lowtide_error::error;

use crate::document::{Body, Document, Section, Tone};
use crate::markup::Text;

#[derive(Args)]
pub struct PageFlag {
    /// Also write the report as one page with charts, which needs no network
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl PageFlag {
    pub fn check(&self) -> Result<()> {
        self.html.as_deref().map_or(Ok(()), check_writable)
    }

    pub fn write(&self, document: &Document) -> Result<()> {
        self.html.as_deref().map_or(Ok(()), |path| write_file(path, &render(document)))
    }
}

/// Checks that a file can be written, so that a long run does not fail at its end. It leaves the file as it was.
pub fn check_writable(path: &Path) -> Result<()> {
    // Opening and closing a pipe would give its reader an end of file.
    if path.metadata().is_ok_and(|file| file.file_type().is_fifo()) {
        return Ok(());
    }
    let is_new = path.symlink_metadata().is_err();
    std::fs::OpenOptions::new().append(true).create(true).open(path).map_err(|cause| unwritable(path, &cause))?;
    if is_new {
        std::fs::remove_file(path).ok();
    }
    Ok(())
}

pub fn write_file(path: &Path, text: &str) -> Result<()> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    // If the path is our own output, append to it, so that what the watched program printed there survives.
    let is_output = ["/dev/stdout", "/dev/stderr"].iter().any(|own| identity(own.as_ref()) == identity(path));
    let file = std::fs::File::options().create(true).write(true).append(is_output).truncate(!is_output).open(path);
    file.and_then(|mut file| writeln!(file, "{text}")).map_err(|cause| unwritable(path, &cause))
}

fn unwritable(path: &Path, cause: &std::io::Error) -> lowtide::Error {
    error!(Input, "cannot write {}: {cause}. Name a file in a folder that you may write to", path.display())
}

fn render(document: &Document) -> String {
    let (command, subject, headline) = (document.command, Text(&document.subject), Text(&document.headline));
    let (badge, tone) = document.badge;
    let tone = match tone {
        Tone::Good => "good",
        Tone::Bad => "bad",
        Tone::Neutral => "neutral",
    };
    let tile = |tile: &[String; 3]| {
        let [label, figure, remark] = tile.each_ref().map(Text);
        format!("<div><dt>{label}</dt><dd><b>{figure}</b>{remark}</dd></div>")
    };
    let tiles: String = document.tiles.iter().map(tile).collect();
    let notes: String = document.notes.iter().map(|note| format!(r#"<p class="note">{}</p>"#, Text(note))).collect();
    let sections: String = document.sections.iter().map(section).collect();
    let (style, script) = (include_str!("page.css"), include_str!("page.js"));
    format!(
        r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>lowtide {command}: {subject}</title>
<style>{style}</style></head>
<body><header><p class="brand"><b>lowtide</b> {command} <span class="badge {tone}">{badge}</span></p>
<h1>{headline}</h1><code id="subject">{subject}</code></header>
<dl class="tiles">{tiles}</dl>{notes}
<main>{sections}</main>
<div id="tip" role="tooltip" hidden></div><script>{script}</script></body></html>"#
    )
}

fn section(Section { title, body }: &Section) -> String {
    let (class, body) = match body {
        Body::Figure(markup) => ("wide", markup.as_str().to_owned()),
        Body::NarrowFigure(markup) => ("narrow", markup.as_str().to_owned()),
        Body::List(items) => {
            let item =
                |(item, explanation): &(String, String)| format!("<li><b>{}</b>{}</li>", Text(item), Text(explanation));
            ("wide", format!(r#"<ol class="leads">{}</ol>"#, items.iter().map(item).collect::<String>()))
        }
        Body::Table(rows, numeric) => {
            let row = |(index, cells): (usize, &Vec<String>)| {
                let tag = if index == 0 { "th" } else { "td" };
                let part =
                    if cells.first().is_some_and(|label| label.starts_with("  ")) { r#" class="part""# } else { "" };
                let cell = |(column, cell)| {
                    let class = if numeric.contains(&column) { r#" class="figure""# } else { "" };
                    format!("<{tag}{class}>{}</{tag}>", Text(cell))
                };
                format!("<tr{part}>{}</tr>", cells.iter().enumerate().map(cell).collect::<String>())
            };
            ("table", format!("<table>{}</table>", rows.iter().enumerate().map(row).collect::<String>()))
        }
    };
    format!("<section class=\"{class}\"><h2>{}</h2>{body}</section>\n", Text(title))
}
