//! The building blocks of a report's HTML and SVG. Text from users and from model files enters only through [`Text`],
//! which escapes it.

use std::fmt::{self, Display};

use crate::terminal::escape;

/// A fragment of HTML or SVG.
#[derive(Default)]
pub struct Markup(String);

impl Markup {
    /// Appends markup as it is, so any text in it must be wrapped in [`Text`].
    pub fn add(&mut self, markup: impl Display) {
        self.0 += &markup.to_string();
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Displays a value with escapes, so that it stays text inside an element or a quoted attribute.
pub struct Text<T>(pub T);

impl<T: Display> Display for Text<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        escape(&self.0).chars().try_for_each(|character| match character {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", character as u32),
            _ => write!(f, "{character}"),
        })
    }
}

/// Returns the attribute for a tooltip. Each row has a label, a value, and the CSS class of a colour or "".
pub fn tip<'a>(heading: &str, rows: impl IntoIterator<Item = (&'a str, String, &'a str)>) -> String {
    let rows =
        rows.into_iter().map(|(label, value, colour)| format!("&#10;{}&#9;{}&#9;{colour}", Text(label), Text(value)));
    format!(r#"data-tip="{}{}""#, Text(heading), rows.collect::<String>())
}

/// Returns a chart's legend, from labels and the CSS classes of their colours.
pub fn legend<'a>(entries: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let entries =
        entries.into_iter().map(|(label, colour)| format!(r#"<li><i class="{colour}"></i>{}</li>"#, Text(label)));
    format!(r#"<ul class="legend">{}</ul>"#, entries.collect::<String>())
}
