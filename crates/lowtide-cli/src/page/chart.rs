//! Draws one or more series over time as a stacked area chart in SVG.

use super::axes::{Axis, Frame};
use crate::document::{Body, Section, Unit, duration};
use crate::markup::{Markup, legend, tip};

pub struct Band {
    pub label: String,
    /// The class in page.css that gives its colour.
    pub colour: &'static str,
    /// Its value at each of the chart's times.
    pub values: Vec<f64>,
}

pub struct Chart<'a> {
    pub title: &'a str,
    pub unit: Unit,
    /// The times of the values, in seconds.
    pub times: &'a [f64],
    /// The series, from the bottom of the stack upwards.
    pub bands: Vec<Band>,
    /// Times at which to draw a labelled line.
    pub marks: &'a [(f64, String)],
}

impl Chart<'_> {
    /// Draws the chart. One that shows counts is smaller than one that shows bytes.
    pub fn section(mut self) -> Section {
        let is_stack = self.bands.len() > 1;
        self.bands.retain(|band| !is_stack || band.values.iter().any(|&value| value > 0.0));
        let total = |at: usize| self.bands.iter().map(|band| band.values[at]).sum::<f64>();
        let (highest, end) =
            ((0..self.times.len()).map(total).fold(0.0, f64::max), self.times.last().copied().unwrap_or(0.0));
        let (width, height, ticks) = match self.unit {
            Unit::Bytes => (1000.0, if is_stack { 340.0 } else { 240.0 }, [10.0, 6.0]),
            Unit::Count => (480.0, 150.0, [6.0, 3.0]),
        };
        let frame = Frame {
            width,
            height,
            across: Axis::seconds(end, ticks[0]),
            up: Axis::values(highest, self.unit, ticks[1]),
        };
        let mut svg = frame.open(self.title);

        let mut below: Vec<(f64, f64)> = self.times.iter().map(|&time| (time, 0.0)).collect();
        for Band { colour, values, .. } in self.bands.iter().filter(|_| !self.times.is_empty()) {
            let above: Vec<_> = below.iter().zip(values).map(|(&(time, floor), value)| (time, floor + value)).collect();
            let (top, bottom) = (frame.path(above.iter().copied()), frame.path(below.into_iter().rev()));
            let class = if is_stack { "band" } else { "wash" };
            svg.add(format_args!(r#"<path class="{class} {colour}" d="M{top}{bottom}Z"/>"#));
            if !is_stack {
                svg.add(format_args!(r#"<path class="line {colour}" d="M{top}"/>"#));
            }
            below = above;
        }
        self.marks.iter().for_each(|(time, label)| svg.add(frame.mark(*time, label)));
        for (at, &time) in self.times.iter().enumerate() {
            let (before, after) = (self.times[at.saturating_sub(1)], self.times.get(at + 1).copied().unwrap_or(time));
            let rows = self
                .bands
                .iter()
                .rev()
                .map(|band| (band.label.as_str(), self.unit.format(band.values[at]), band.colour));
            let rows = rows.chain(is_stack.then(|| ("total", self.unit.format(total(at)), "")));
            svg.add(frame.column(before.midpoint(time), time.midpoint(after), &tip(&duration(time), rows)));
        }
        svg.add("</svg>");
        if is_stack {
            svg.add(legend(self.bands.iter().rev().map(|band| (band.label.as_str(), band.colour))));
        }
        let body: fn(Markup) -> Body = if self.unit == Unit::Bytes { Body::Figure } else { Body::NarrowFigure };
        Section::new(self.title, body(svg))
    }
}
