//! `lowtide soak`, which checks that a model's memory stays flat.
//!
//! It loads the model, warms up, makes many calls and closes it. Then it reloads it many times. `readings` measures the
//! process from outside lowtide along the way, and `describe` presents the verdict.

mod describe;
mod readings;
mod shapes;

use clap::Args;
use lowtide::{Bytes, Device, Model, Result};
use lowtide_error::ensure;

use self::readings::{Recorder, Stage};
use self::shapes::ShapeRange;
use crate::inputs::{Job, JobFlags, ShapeFlags};
use crate::page::PageFlag;
use crate::progress::Progress;
use crate::synthetic::synthetic_tensor;
use crate::terminal::Terminal;

/// The first calls touch pages that the plan has only reserved, so they are not counted.
const WARM_UP_CALLS: usize = 3;
const MAX_SHAPES: usize = 1024;

/// The number of readings that are taken during the calls, and again during the reloads.
const READINGS: usize = 64;

#[derive(Args)]
pub struct Arguments {
    /// An input by its shape. Sizes may be ranges, as in 1x8..512:i64, or with a step, 1x3x64..512/32x64..512/32
    #[arg(long = "shape", value_name = "[NAME=]SHAPE[:TYPE]")]
    shapes: Vec<ShapeRange>,
    /// How many calls to make, after a warm-up
    #[arg(long, default_value = "1000", value_name = "COUNT")]
    calls: u32,
    /// How many times to load, call and close it afterwards
    #[arg(long, default_value = "10", value_name = "COUNT")]
    reloads: u32,
    /// Fail if memory grows by more than this over the calls, or over the reloads [default: 256K, or 2M on a GPU or
    /// over a range of shapes]
    #[arg(long, value_name = "SIZE")]
    tolerance: Option<Bytes>,
    #[command(flatten)]
    page: PageFlag,
    #[command(flatten)]
    job: JobFlags,
}

pub fn run(arguments: &Arguments, terminal: Terminal) -> Result<u8> {
    let (calls, reloads) = (arguments.calls as usize, arguments.reloads as usize);
    ensure!(calls + reloads > 0, Input, "with no calls and no reloads there is nothing to measure");
    arguments.page.check()?;
    let jobs = jobs(arguments)?;
    let largest = &jobs[0];
    let inputs = largest.arguments(0, synthetic_tensor)?;
    let call = |model: &Model, index: usize| {
        let result = match (index % jobs.len(), index / jobs.len() % largest.calls()) {
            (0, 0) => model.run(&inputs),
            (shape, picture) => model.run(&jobs[shape].arguments(picture, synthetic_tensor)?),
        };
        result.map(drop).map_err(|error| largest.explain(error))
    };
    let load = || lowtide::load(&largest.path, &largest.runtime, &largest.model);

    let mut recorder = Recorder::new(largest.runtime.device, 3 * READINGS + 16)?;
    recorder.read(Stage::Start)?;
    let model = load()?;
    model.description().notes.iter().for_each(|note| terminal.note(note));
    call(&model, 0)?;
    recorder.read(Stage::Loaded)?;
    let warm_up = WARM_UP_CALLS.max(jobs.len() * largest.calls());
    repeat("warming up", warm_up, |index, _| call(&model, index))?;
    recorder.read(Stage::Called(0))?;
    repeat("calls", calls, |index, is_read| {
        call(&model, index)?;
        if is_read { recorder.read(Stage::Called(index + 1)) } else { Ok(()) }
    })?;
    model.close();
    recorder.read(Stage::Closed)?;

    // The first reload is a warm-up too.
    repeat("reloads", reloads + reloads.min(1), |index, is_read| {
        let (model, is_read) = (load()?, is_read || index == 0);
        call(&model, 0)?;
        is_read.then(|| recorder.read(Stage::Reloaded)).transpose()?;
        drop(model);
        if is_read { recorder.read(Stage::ClosedAgain(index)) } else { Ok(()) }
    })?;

    // Planning many shapes makes the heap's size vary, and so does a GPU's driver. Both need a larger tolerance.
    let is_still = jobs.len() * largest.calls() == 1 && largest.runtime.device == Device::Cpu;
    let usual_tolerance = if is_still { 256 << 10 } else { 2 << 20 };
    let outcome = describe::Outcome {
        record: recorder.finish(arguments.tolerance.map_or(usual_tolerance, |tolerance| tolerance.0))?,
        planned_bytes: lowtide::plan(&largest.path, &largest.runtime, &largest.model, &inputs)?.total_bytes,
        model: &model,
        calls,
        reloads,
        shapes: jobs.len(),
    };
    let document = outcome.document();
    arguments.page.write(&document)?;
    terminal.text(document.text())?;
    terminal.object(&outcome.json())?;
    Ok(u8::from(!outcome.passed()))
}

/// Makes a job for each set of shapes, the largest first. The warm-up goes through all of them, so there are at most
/// half as many as there are calls.
fn jobs(arguments: &Arguments) -> Result<Vec<Job>> {
    let sizes = arguments.shapes.iter().map(ShapeRange::count).max().unwrap_or(1);
    let count = sizes.min((arguments.calls as usize / 2).clamp(2, MAX_SHAPES));
    let shapes = |index: usize| {
        let share = 1.0 - index as f64 / (count - 1).max(1) as f64;
        ShapeFlags { shapes: arguments.shapes.iter().map(|range| range.at(share)).collect() }
    };
    let mut jobs = vec![arguments.job.job(Some(&shapes(0)))?];
    for index in 1..count {
        jobs.push(arguments.job.reshaped(&jobs[0], &shapes(index))?);
    }
    Ok(jobs)
}

/// Calls `body` with each index, and with whether memory should be read after it.
fn repeat(label: &'static str, count: usize, mut body: impl FnMut(usize, bool) -> Result<()>) -> Result<()> {
    let mut progress = Progress::new(label, count);
    (0..count).try_for_each(|index| {
        progress.update(index);
        body(index, (index + 1) * READINGS / count > index * READINGS / count)
    })
}
