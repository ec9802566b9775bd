//! Records what the operating system and the driver report for this process during a soak, and decides whether it grew.
//! lowtide's own ledger is not used, since that would hide any memory that it fails to count.

use std::time::Instant;

use lowtide::{Device, ProcessMemory, Result};
use lowtide_error::error;
use lowtide_os::procfs::Process;
use lowtide_watch::{ByKind, Census, GpuGauge, GpuReading, GpuScope, Kind, Measure};

/// The driver counts in pages of this size, so one page more or less may be rounding.
const GPU_PAGE_BYTES: f64 = (2 << 20) as f64;

/// The most that the heap, or a GPU's driver, may retain after a close.
const LEFTOVER_BYTES: f64 = (10 << 20) as f64;

/// The point of the soak at which a reading was taken.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Start,
    /// After the first call.
    Loaded,
    /// After this many calls, not counting the warm-up.
    Called(usize),
    Closed,
    Reloaded,
    /// After closing this many reloads, not counting the first.
    ClosedAgain(usize),
}

pub struct Reading {
    pub stage: Stage,
    pub seconds: f64,
    pub resident: ByKind<usize>,
    gpu: GpuReading,
    threads: usize,
    descriptors: usize,
}

pub struct Recorder {
    readings: Vec<Reading>,
    gauge: Option<GpuGauge>,
    start: Instant,
}

pub struct Record {
    pub readings: Vec<Reading>,
    pub gpu: GpuScope,
    pub tolerance_bytes: usize,
    peak_resident_bytes: usize,
}

/// One measure over the whole soak. `start` and `peak` are levels, and the other fields are changes.
pub struct Summary {
    pub measure: Measure,
    pub start: f64,
    pub loaded: f64,
    pub calls: Option<Growth>,
    pub reloads: Option<Growth>,
    pub peak: f64,
    pub remained: f64,
}

#[derive(Clone, Copy)]
pub struct Growth {
    pub total: f64,
    pub each: f64,
    pub exceeds_tolerance: bool,
}

impl Recorder {
    /// Allocates space for `room` readings now, so that storing them does not count as growth.
    pub fn new(device: Device, room: usize) -> Result<Self> {
        let gauge = if let Device::Cuda(ordinal) = device { Some(GpuGauge::open_one(ordinal)?) } else { None };
        // Free heap that is left from inspecting the model would hide some of what loading takes.
        lowtide_os::trim_heap();
        Ok(Self { readings: Vec::with_capacity(room), gauge, start: Instant::now() })
    }

    pub fn read(&mut self, stage: Stage) -> Result<()> {
        let (id, mut census) = (std::process::id(), Census::default());
        let process =
            Process::read(id).ok_or_else(|| error!(Device, "cannot read this process's memory. Mount /proc"))?;
        census.add(&process);
        self.readings.push(Reading {
            stage,
            seconds: self.start.elapsed().as_secs_f64(),
            resident: census.by_kind(),
            gpu: self.gauge.as_ref().map(|gauge| gauge.read(|other| other == id)).unwrap_or_default(),
            threads: process.threads,
            descriptors: process.descriptors().unwrap_or(0),
        });
        // Before the model is loaded, the driver has no reason to list this process.
        if stage == Stage::Start { Ok(()) } else { self.gpu_scope().map(drop) }
    }

    /// Chooses the GPU figure that every reading so far has. A verdict that skipped some readings could miss a leak.
    fn gpu_scope(&self) -> Result<GpuScope> {
        let gpu = || self.readings.iter().map(|reading| reading.gpu);
        match self.gauge {
            None => Ok(GpuScope::Unused),
            _ if gpu().any(|gpu| gpu.is_listed) && gpu().all(|gpu| gpu.own_bytes.is_some()) => Ok(GpuScope::Process),
            _ if gpu().all(|gpu| gpu.card_bytes.is_some()) => Ok(GpuScope::WholeCard),
            _ => Err(error!(
                Device,
                "NVML refused to tell the GPU's memory, so there is nothing to judge. Check that `nvidia-smi` shows it: \
                 on a MIG slice a container needs the monitoring capability"
            )),
        }
    }

    pub fn finish(self, tolerance_bytes: usize) -> Result<Record> {
        let gpu = self.gpu_scope()?;
        let peak_resident_bytes = ProcessMemory::read().map_or(0, |process| process.peak_resident_bytes);
        Ok(Record { readings: self.readings, gpu, tolerance_bytes, peak_resident_bytes })
    }
}

impl Record {
    pub fn value(&self, reading: &Reading, measure: Measure) -> f64 {
        (match measure {
            Measure::Gpu => {
                let GpuReading { own_bytes, card_bytes, .. } = reading.gpu;
                let bytes = if self.gpu == GpuScope::WholeCard { card_bytes } else { own_bytes };
                bytes.expect("the scope was chosen so that every reading has its figure")
            }
            Measure::Threads => reading.threads,
            Measure::Descriptors => reading.descriptors,
            _ => reading.resident.total(),
        }) as f64
    }

    /// Summarises each measure, starting with the memory of the model's device.
    pub fn summaries(&self) -> Vec<Summary> {
        let measures = [Measure::Gpu, Measure::Resident, Measure::Threads, Measure::Descriptors];
        let present = measures.into_iter().filter(|&measure| measure != Measure::Gpu || self.gpu != GpuScope::Unused);
        present.map(|measure| self.summary(measure)).collect()
    }

    fn summary(&self, measure: Measure) -> Summary {
        let values: Vec<f64> = self.readings.iter().map(|reading| self.value(reading, measure)).collect();
        let unseen_peak = if measure == Measure::Resident { self.peak_resident_bytes as f64 } else { 0.0 };
        Summary {
            measure,
            start: values[0],
            loaded: values[1] - values[0],
            calls: self.growth(measure, |stage| if let Stage::Called(count) = stage { Some(count) } else { None }),
            reloads: self
                .growth(measure, |stage| if let Stage::ClosedAgain(count) = stage { Some(count) } else { None }),
            peak: values.iter().copied().fold(unseen_peak, f64::max),
            remained: values[values.len() - 1] - values[0],
        }
    }

    /// Returns what the first close left on the device, if that is more than is allowed. This catches memory that
    /// leaked during the warm-up, such as something for each shape.
    pub fn left_after_close(&self) -> Option<(Measure, f64)> {
        let measure = if self.gpu == GpuScope::Unused { Measure::Resident } else { Measure::Gpu };
        let closed = self.readings.iter().find(|reading| reading.stage == Stage::Closed)?;
        let kept = self.without_code(closed, measure) - self.without_code(&self.readings[0], measure);
        (kept > LEFTOVER_BYTES + 2.0 * self.tolerance_bytes as f64).then_some((measure, kept))
    }

    /// Returns a figure without the pages of code, which the kernel loads and evicts as it likes.
    fn without_code(&self, reading: &Reading, measure: Measure) -> f64 {
        let code = if measure == Measure::Resident { reading.resident[Kind::Libraries] } else { 0 };
        self.value(reading, measure) - code as f64
    }

    /// Measures growth from the lowest reading of the first quarter to the lowest of the last, so that a temporary rise
    /// does not count.
    fn growth(&self, measure: Measure, count: fn(Stage) -> Option<usize>) -> Option<Growth> {
        let counted = self
            .readings
            .iter()
            .filter_map(|reading| Some((count(reading.stage)?, self.without_code(reading, measure))));
        let counted: Vec<(usize, f64)> = counted.collect();
        let quarter = counted.len().div_ceil(4);
        let (first, last) = (&counted[..quarter], &counted[counted.len() - quarter..]);
        let distance = Some(last.first()?.0 - first[0].0).filter(|&distance| distance > 0)?;
        let lowest = |part: &[(usize, f64)]| part.iter().map(|&(_, value)| value).fold(f64::INFINITY, f64::min);
        let total = lowest(last) - lowest(first);
        let allowed = match measure {
            Measure::Gpu => GPU_PAGE_BYTES.max(self.tolerance_bytes as f64),
            Measure::Resident => self.tolerance_bytes as f64,
            _ => 0.0,
        };
        Some(Growth { total, each: total / distance as f64, exceeds_tolerance: total > allowed })
    }
}
