//! The parts of a report: what was found about one measure, one kind of memory or one process.

use crate::kind::Kind;
use crate::measure::Measure;
use crate::series::Series;
use crate::trend::Trend;

/// The history and the trend of one measure.
#[derive(Clone, Copy)]
pub struct Finding<'a> {
    pub measure: Measure,
    pub series: &'a Series,
    pub trend: Trend,
}

impl Finding<'_> {
    /// Returns the growth per second, if the measure grows.
    pub fn growth(&self) -> Option<f64> {
        self.trend.pattern.growth()
    }
}

/// The history of one kind of resident memory.
pub struct KindFinding<'a> {
    pub kind: Kind,
    pub series: &'a Series,
    /// Its size just before the program began to exit.
    pub bytes: f64,
    /// Its part in the growth of resident memory, if that is at least a tenth.
    pub per_second: Option<f64>,
}

/// The peak and the trend of one process.
pub struct ProcessFinding<'a> {
    pub id: u32,
    pub name: &'a str,
    pub peak_bytes: usize,
    /// The trend of its anonymous memory.
    pub trend: Trend,
    /// Whether it lived for most of the run and to its end, so that its growth is more than its start-up.
    pub(crate) is_lasting: bool,
}

impl ProcessFinding<'_> {
    /// Returns the growth of its anonymous memory in bytes per second, if that grows.
    pub fn growth(&self) -> Option<f64> {
        self.trend.pattern.growth()
    }
}
