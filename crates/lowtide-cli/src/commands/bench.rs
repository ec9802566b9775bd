//! `lowtide bench`, which measures latency, memory and the time of each layer.
//!
//! It times the first result, warms up, and then times calls that write into fixed outputs. Layers are timed afterwards
//! in separate calls, so that profiling does not disturb the latency.

use std::time::{Duration, Instant};

use clap::Args;
use lowtide::{Argument, Model, Result, ShapeText, StepTime, Tensor};
use serde_json::{Value, json};

use crate::flags::parse_seconds;
use crate::inputs::{JobFlags, ShapeFlags};
use crate::synthetic::synthetic_tensor;
use crate::terminal::Terminal;

const MIN_CALLS: usize = 5;

/// The most calls that are timed. A longer list of times would show up in the peak memory of a tiny model.
const MAX_CALLS: usize = 100_000;

/// The warm-up of caches and clocks lasts for this fraction of the measuring time.
const WARM_UP_SHARE: f64 = 0.1;

const PROFILED_CALLS: usize = 5;
const SLOWEST_LAYERS: usize = 10;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    shapes: ShapeFlags,
    /// How long to measure
    #[arg(long, default_value = "2", value_parser = parse_seconds)]
    seconds: Duration,
    /// Show every layer in order, not only the slowest
    #[arg(long)]
    layers: bool,
    #[command(flatten)]
    job: JobFlags,
}

pub fn run(arguments: &Arguments, terminal: Terminal) -> Result<()> {
    let job = arguments.job.job(Some(&arguments.shapes))?;
    let start = Instant::now();
    let model = job.load(terminal)?;
    job.check_pictures_fit(&model, 0, synthetic_tensor)?;
    // Decoding or generating the inputs does not count towards the time to the first result.
    let (loading, inputs, start) = (start.elapsed(), job.arguments(0, synthetic_tensor)?, Instant::now());
    model.run(&inputs).map_err(|error| job.explain(error))?;
    let first_result = milliseconds(loading + start.elapsed());

    let types = model.output_types(&inputs)?;
    let outputs = types.tensors().into_iter().map(|ty| Tensor::zeros(ty.dtype, &ty.shape));
    let mut outputs = outputs.collect::<Result<Vec<_>>>()?;
    let mut call = || model.run_into(&inputs, &mut outputs);
    time_calls(&mut call, arguments.seconds.mul_f64(WARM_UP_SHARE), 1)?;
    let times = time_calls(&mut call, arguments.seconds, MIN_CALLS)?;
    let [min, p10, median, p90, max] =
        [0, 10, 50, 90, 100].map(|share| milliseconds(times[(times.len() - 1) * share / 100]));
    // Profiling allocates its own results, so free these first to keep the peak down.
    drop(outputs);
    let (memory, layers) = (model.memory(), profile(&model, &inputs)?);
    let flops = layers.iter().map(|layer| layer.flops).sum::<u64>();

    let rows = [
        (
            "median latency",
            format!("{median:.3} ms"),
            format!("{} calls, {:.1} GFLOP/s", times.len(), flops as f64 / median / 1e6),
        ),
        ("10th percentile", format!("{p10:.3} ms"), format!("fastest {min:.3} ms")),
        ("90th percentile", format!("{p90:.3} ms"), format!("slowest {max:.3} ms")),
        ("first result", format!("{first_result:.3} ms"), "with loading".to_owned()),
    ];
    terminal.text("\ntime")?;
    terminal.table(&rows.map(|(label, time, remark)| vec![label.to_owned(), time, remark]), &[1])?;
    print_layers(&layers, arguments.layers, terminal)?;
    terminal.text(format_args!("\n{memory}"))?;

    let layer = |step: &StepTime| json!({"layer": *step.layer, "kernel": step.kernel, "shape": step.shape, "flops": step.flops, "ms": milliseconds(step.time)});
    let figures = json!({
        "calls": times.len(),
        "latency_ms": {"median": median, "min": min, "p10": p10, "p90": p90, "max": max},
        "first_result_ms": first_result,
        "peak_resident_bytes": memory.process.map(|process| process.peak_resident_bytes),
        "flops": flops,
        "layers": layers.iter().map(layer).collect::<Value>(),
        "memory": crate::json::memory(&memory),
    });
    terminal.object(&crate::json::about(&model, figures))
}

/// Calls repeatedly, and returns the time of each call in ascending order.
fn time_calls(call: &mut impl FnMut() -> Result<()>, duration: Duration, min_calls: usize) -> Result<Vec<Duration>> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < min_calls || (start.elapsed() < duration && times.len() < MAX_CALLS) {
        let before = Instant::now();
        call()?;
        times.push(before.elapsed());
    }
    times.sort_unstable();
    Ok(times)
}

/// Profiles several calls, and returns each step with its shortest time.
fn profile(model: &Model, inputs: &[Argument]) -> Result<Vec<StepTime>> {
    let mut best = model.profile(inputs)?;
    for _ in 1..PROFILED_CALLS {
        best.iter_mut().zip(model.profile(inputs)?).for_each(|(best, step)| best.time = best.time.min(step.time));
    }
    Ok(best)
}

fn print_layers(layers: &[StepTime], every_layer: bool, terminal: Terminal) -> Result<()> {
    let total = milliseconds(layers.iter().map(|layer| layer.time).sum());
    let figures = |time: Duration, flops: u64| {
        let time = milliseconds(time);
        let rate = if flops == 0 { String::new() } else { format!("{:.0}", flops as f64 / time / 1e6) };
        vec![format!("{time:.3}"), format!("{:.1}%", 100.0 * time / total), rate]
    };
    let header = |last: &[&str]| {
        ["ms", "share", "GFLOP/s", "kernel"].iter().chain(last).map(|&title| title.to_owned()).collect()
    };

    let mut sorted: Vec<&StepTime> = layers.iter().collect();
    sorted.sort_by_key(|layer| layer.kernel);
    let mut rows = vec![header(&["steps"])];
    for kind in sorted.chunk_by(|a, b| a.kernel == b.kernel) {
        let (time, flops) = (kind.iter().map(|layer| layer.time).sum(), kind.iter().map(|layer| layer.flops).sum());
        rows.push([figures(time, flops), vec![kind[0].kernel.to_owned(), kind.len().to_string()]].concat());
    }
    terminal.text("\nkernels")?;
    terminal.table(&rows, &[0, 1, 2, 4])?;

    let mut shown: Vec<&StepTime> = layers.iter().collect();
    if !every_layer {
        shown.sort_by_key(|layer| std::cmp::Reverse(layer.time));
        shown.truncate(SLOWEST_LAYERS);
    }
    let mut rows = vec![header(&["result", "layer"])];
    for layer in shown {
        let names = vec![layer.kernel.to_owned(), ShapeText(&layer.shape).to_string(), layer.layer.to_string()];
        rows.push([figures(layer.time, layer.flops), names].concat());
    }
    terminal.text(if every_layer { "\nlayers" } else { "\nslowest layers" })?;
    terminal.table(&rows, &[0, 1, 2])
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
