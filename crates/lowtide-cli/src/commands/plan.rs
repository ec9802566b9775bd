//! `lowtide plan`.

use clap::Args;
use lowtide::{Bytes, Result, Tensor};
use lowtide_ir::bail;
use serde_json::{Value, json};

use crate::inputs::{JobFlags, ShapeFlags};
use crate::outputs::named;
use crate::terminal::Terminal;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    shapes: ShapeFlags,
    #[command(flatten)]
    job: JobFlags,
}

pub fn run(arguments: &Arguments, terminal: Terminal) -> Result<()> {
    let job = arguments.job.job(Some(&arguments.shapes))?;
    let inputs = job.arguments(0, |ty| Tensor::placeholder(ty.dtype, &ty.shape))?;
    let plan = lowtide::plan(&job.path, &job.runtime, &job.model, &inputs).map_err(|error| job.explain(error))?;

    let inputs = inputs.iter().filter_map(|input| Some((input.name?.to_owned(), input.value.tensor()?.ty())));
    let outputs = named(&plan.outputs).into_iter().filter_map(|(name, leaf)| Some((name, leaf.tensor()?.clone())));
    let mut listed = Vec::new();
    for (title, tensors) in [("inputs", inputs.collect::<Vec<_>>()), ("outputs", outputs.collect())] {
        terminal.text(title)?;
        terminal
            .table(&tensors.iter().map(|(name, ty)| vec![name.clone(), ty.to_string()]).collect::<Vec<_>>(), &[])?;
        let objects =
            tensors.iter().map(|(name, ty)| json!({"name": name, "shape": ty.shape, "dtype": ty.dtype.name()}));
        listed.push(objects.collect::<Value>());
    }
    terminal.text(&plan)?;
    if let Some(limit) = job.runtime.memory_limit.filter(|&limit| plan.total_bytes > limit) {
        let (needed, over) = (Bytes(plan.total_bytes), Bytes(plan.total_bytes - limit));
        bail!(MemoryLimit, "the model needs {needed}, {over} over the limit. Raise the limit, or use a smaller input");
    }
    terminal.object(&json!({
        "device": plan.device.to_string(),
        "precision": plan.precision.to_string(),
        "inputs": listed[0],
        "outputs": listed[1],
        "steps": plan.steps,
        "weights_bytes": plan.weights_bytes,
        "arena_bytes": plan.arena_bytes,
        "plan_bytes": plan.plan_bytes,
        "device_bytes": plan.device_bytes,
        "total_bytes": plan.total_bytes,
        "output_bytes": plan.output_bytes,
    }))
}
