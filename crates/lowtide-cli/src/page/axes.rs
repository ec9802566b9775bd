//! The frame of a chart: its scales, grid and labels. Ticks fall on multiples of 1, 2 or 5 times a power of ten.

use crate::document::Unit;
use crate::markup::{Markup, Text};

const LEFT: f64 = 62.0;
const RIGHT: f64 = 16.0;
const TOP: f64 = 22.0;
const BOTTOM: f64 = 26.0;

/// An axis from 0 to `end`, with a tick at each multiple of `step`. Labels are divided by `scale`.
pub struct Axis {
    end: f64,
    step: f64,
    scale: f64,
    prefix: &'static str,
    suffix: &'static str,
}

impl Axis {
    fn new(end: f64, ticks: f64, units: &[(f64, &'static str)], least_step: f64) -> Self {
        let end = end.max(least_step);
        let (scale, suffix) = units.iter().copied().rfind(|(scale, _)| end >= 2.0 * scale).unwrap_or(units[0]);
        let rough = end.max(least_step * ticks) / scale / ticks;
        let power = 10f64.powf(rough.log10().floor());
        let step = [1.0, 2.0, 5.0].into_iter().find(|step| step * power >= rough).unwrap_or(10.0) * power * scale;
        Self { end, step, scale, prefix: "", suffix }
    }

    /// Makes a vertical axis that ends at the first tick above `highest`.
    pub fn values(highest: f64, unit: Unit, ticks: f64) -> Self {
        let units: &[_] = match unit {
            Unit::Bytes => &[(1.0, " B"), (1024.0, " KiB"), (1_048_576.0, " MiB"), (1_073_741_824.0, " GiB")],
            Unit::Count => &[(1.0, "")],
        };
        let axis = Self::new(highest, ticks, units, 1.0);
        Self { end: ((axis.end / axis.step).floor() + 1.0) * axis.step, ..axis }
    }

    pub fn seconds(end: f64, ticks: f64) -> Self {
        Self::new(end, ticks, &[(1.0, " s"), (60.0, " min"), (3600.0, " h")], 0.001)
    }

    pub fn steps(count: usize) -> Self {
        Self { prefix: "step ", ..Self::new(count as f64, 10.0, &[(1.0, "")], 1.0) }
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        (0..=(self.end / self.step + 1e-9) as usize).map(|index| {
            let value = index as f64 * self.step;
            (value, format!("{}{}{}", self.prefix, (value / self.scale * 1e3).round() / 1e3, self.suffix))
        })
    }
}

pub struct Frame {
    pub width: f64,
    pub height: f64,
    pub across: Axis,
    pub up: Axis,
}

impl Frame {
    pub fn x(&self, value: f64) -> f64 {
        LEFT + value / self.across.end * (self.width - LEFT - RIGHT)
    }

    pub fn y(&self, value: f64) -> f64 {
        self.height - BOTTOM - value / self.up.end * (self.height - TOP - BOTTOM)
    }

    /// Opens the `svg` element, and draws what lies behind the data.
    pub fn open(&self, description: &str) -> Markup {
        let (Self { width, height, .. }, mut svg) = (self, Markup::default());
        svg.add(format_args!(r#"<svg viewBox="0 0 {width} {height}" role="img" aria-label="{}">"#, Text(description)));
        for (value, label) in self.up.ticks() {
            let (y, right, at) = (self.y(value), width - RIGHT, LEFT - 8.0);
            svg.add(format_args!(r#"<path class="grid" d="M{LEFT} {y:.1}H{right}"/>"#));
            svg.add(format_args!(r#"<text x="{at}" y="{y:.1}" dy="4" text-anchor="end">{label}</text>"#));
        }
        for (value, label) in self.across.ticks() {
            let (x, y) = (self.x(value), height - 6.0);
            let anchor = if x > width - 30.0 { "end" } else { "middle" };
            svg.add(format_args!(r#"<text x="{x:.1}" y="{y}" text-anchor="{anchor}">{label}</text>"#));
        }
        svg
    }

    /// Converts points to the coordinates of an SVG path.
    pub fn path(&self, points: impl IntoIterator<Item = (f64, f64)>) -> String {
        points.into_iter().map(|(across, up)| format!("{:.1} {:.1} ", self.x(across), self.y(up))).collect()
    }

    /// Draws a labelled vertical line.
    pub fn mark(&self, across: f64, label: &str) -> String {
        let (x, bottom) = (self.x(across), self.y(0.0));
        let (anchor, shift) = if x > self.width - 140.0 { ("end", -6) } else { ("start", 6) };
        let text = format!(
            r#"<text class="marked" x="{x:.1}" y="14" dx="{shift}" text-anchor="{anchor}">{}</text>"#,
            Text(label)
        );
        format!(r#"<path class="mark" d="M{x:.1} 4V{bottom:.1}"/>{text}"#)
    }

    /// Draws an invisible column between two values, which shows `tip` when the pointer is over it.
    pub fn column(&self, from: f64, to: f64, tip: &str) -> String {
        let (x, width, height) = (self.x(from), self.x(to) - self.x(from), self.y(0.0) - TOP);
        format!(r#"<rect class="column" x="{x:.2}" y="{TOP}" width="{width:.2}" height="{height:.1}" {tip}/>"#)
    }
}
