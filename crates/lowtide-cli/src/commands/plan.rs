//! `lowtide plan`.

use clap::{Args, ValueEnum};
use lowtide::{ArenaBlock, ArenaMap, Bytes, Device, LargestBatch, MemoryPlan, Result, Stage, TensorType};
use lowtide_error::error;
use serde_json::{Value, json};

use crate::document::{Body, Document, Section, Tone, bytes};
use crate::inputs::{JobFlags, ShapeFlags};
use crate::outputs::named;
use crate::page::PageFlag;
use crate::page::arena::{self, layer_name};
use crate::terminal::Terminal;

/// Of the tensors that are alive at the peak. JSON lists them all.
const LISTED_TENSORS: usize = 12;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    shapes: ShapeFlags,
    /// Plan for this GPU, such as T4, A100 or "RTX 4090" [default: the card that is present, or else all known ones]
    #[arg(long, value_name = "NAME")]
    card: Option<String>,
    /// Print the model at this stage of compiling, in place of the report
    #[arg(long, value_name = "STAGE", conflicts_with = "html")]
    print: Option<PrintedStage>,
    #[command(flatten)]
    page: PageFlag,
    #[command(flatten)]
    job: JobFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum PrintedStage {
    Graph,
    Rewritten,
    Narrowed,
    Plan,
}

impl From<PrintedStage> for Stage {
    fn from(stage: PrintedStage) -> Self {
        match stage {
            PrintedStage::Graph => Self::Graph,
            PrintedStage::Rewritten => Self::Rewritten,
            PrintedStage::Narrowed => Self::Narrowed,
            PrintedStage::Plan => Self::Plan,
        }
    }
}

struct Planned {
    plan: MemoryPlan,
    inputs: Vec<(String, TensorType)>,
    outputs: Vec<(String, TensorType)>,
    limit: Option<usize>,
    largest: Option<LargestBatch>,
}

pub fn run(arguments: &Arguments, terminal: Terminal) -> Result<u8> {
    let mut job = arguments.job.job(Some(&arguments.shapes))?;
    // The total is mostly wanted as a limit for a program, where the stack limit stays.
    (job.runtime.card, job.runtime.keep_cuda_stack_limit) = (arguments.card.clone(), true);
    let inputs = job.placeholders(0)?;
    if let Some(stage) = arguments.print {
        let listing = lowtide::listing(&job.path, &job.runtime, &job.model, &inputs, stage.into());
        let listing = listing.map_err(|error| job.explain(error))?;
        terminal.text(&listing)?;
        return terminal.object(&json!({"listing": listing})).map(|()| 0);
    }
    let plan = lowtide::plan(&job.path, &job.runtime, &job.model, &inputs).map_err(|error| job.explain(error))?;
    let outputs = named(&plan.outputs).into_iter().filter_map(|(name, leaf)| Some((name, leaf.tensor()?.clone())));
    let planned = Planned {
        largest: lowtide::largest_batch(&job.path, &job.runtime, &job.model, &inputs)?,
        inputs: inputs.iter().filter_map(|input| Some((input.name?.to_owned(), input.value.tensor()?.ty()))).collect(),
        outputs: outputs.collect(),
        limit: job.runtime.memory_limit,
        plan,
    };

    let document = planned.document(job.path.display().to_string());
    arguments.page.write(&document)?;
    terminal.text(document.text())?;
    let Some(over) = planned.excess() else { return terminal.object(&planned.json()).map(|()| 0) };
    let (needed, over) = (Bytes(planned.plan.total_bytes), Bytes(over));
    let largest = planned.largest.as_ref().map(|largest| format!(": {largest}")).unwrap_or_default();
    let error = error!(
        MemoryLimit,
        "the model needs {needed}, {over} over the limit. Raise the limit, or use a smaller input{largest}"
    );
    Ok(terminal.fail_with(&error, planned.json()))
}

impl Planned {
    fn excess(&self) -> Option<usize> {
        self.plan.total_bytes.checked_sub(self.limit?).filter(|&over| over > 0)
    }

    fn document(&self, subject: String) -> Document {
        let (plan, arena) = (&self.plan, &self.plan.arena);
        let is_estimate = plan.device != Device::Cpu;
        let about = if is_estimate { "about " } else { "" };
        let mut headline = format!("Needs {about}{} on {} in {}", bytes(plan.total_bytes), plan.device, plan.precision);
        headline.extend(plan.card.iter().map(|card| format!(", for {card}")));
        headline.extend(self.largest.iter().map(|largest| format!("; {largest}")));
        let ratio = format!("{:.2} × its lower bound", arena.ratio_to_lower_bound());
        let fixed = if is_estimate { "context and code, estimated" } else { "threads and compiled steps" };
        let tiles = [
            ["weights".to_owned(), bytes(plan.weights_bytes), "one packed copy".to_owned()],
            ["arena".to_owned(), bytes(plan.arena_bytes), ratio.clone()],
            ["scratch".to_owned(), bytes(plan.scratch_bytes), "at most, within the arena".to_owned()],
            ["fixed cost".to_owned(), bytes(plan.device_bytes + plan.plan_bytes), fixed.to_owned()],
        ];

        let mut sections = Vec::new();
        if !arena.blocks.is_empty() && !arena.steps.is_empty() {
            sections.push(Section::new("the arena: offset against step", Body::Figure(arena::map(arena))));
            sections.push(Section::new("alive at each step", Body::Figure(arena::profile(arena))));
        }
        let needs = plan.rows().into_iter().map(|(label, size)| vec![label, bytes(size)]);
        sections.push(Section::table("memory needed", &["part", "size"], &[1], needs));
        let ports = [("input", &self.inputs), ("output", &self.outputs)].into_iter().flat_map(|(role, ports)| {
            ports.iter().map(move |(name, ty)| vec![role.to_owned(), name.clone(), ty.to_string()])
        });
        sections.push(Section::table("inputs and outputs", &["role", "name", "type"], &[], ports));
        sections.extend(peak_section(arena, &ratio));

        let estimate = "What is marked as estimated is an allowance, which a runtime charges too. It includes the \
                        context's stacks, which this command does without when it runs a model.";
        let no_batch = "There is no largest batch, since the model does not treat its inputs' first axis as one.";
        let notes = [(is_estimate, estimate), (self.limit.is_some() && self.largest.is_none(), no_batch)];
        Document {
            command: "plan",
            subject,
            headline,
            badge: match (self.limit, self.excess()) {
                (None, _) => (if is_estimate { "estimate" } else { "exact" }, Tone::Neutral),
                (_, None) => ("fits the limit", Tone::Good),
                _ => ("over the limit", Tone::Bad),
            },
            tiles: tiles.into(),
            notes: notes.iter().filter(|(applies, _)| *applies).map(|(_, note)| (*note).to_owned()).collect(),
            sections,
        }
    }

    fn json(&self) -> Value {
        let (plan, arena) = (&self.plan, &self.plan.arena);
        let ports = |ports: &[(String, TensorType)]| -> Value {
            ports.iter().map(|(name, ty)| json!({"name": name, "shape": ty.shape, "dtype": ty.dtype.name()})).collect()
        };
        let tensor = |block: &ArenaBlock| {
            let (shape, dtype) = block.ty.as_ref().map(|ty| (&ty.shape, ty.dtype.name())).unzip();
            json!({"layer": *block.layer, "role": block.role.name(), "bytes": block.bytes, "shape": shape, "dtype": dtype})
        };
        let peak = arena.peak_step.map(|index| {
            let (step, tensors) = (&arena.steps[index], arena.alive_at_peak().into_iter().map(tensor).collect::<Value>());
            json!({"step": index, "layer": *step.layer, "kernel": step.kernel, "bytes": step.alive_bytes, "tensors": tensors})
        });
        json!({
            "device": plan.device.to_string(),
            "card": plan.card,
            "precision": plan.precision.to_string(),
            "inputs": ports(&self.inputs),
            "outputs": ports(&self.outputs),
            "steps": plan.steps,
            "weights_bytes": plan.weights_bytes,
            "arena_bytes": plan.arena_bytes,
            "scratch_bytes": plan.scratch_bytes,
            "program_bytes": plan.program_bytes,
            "plan_bytes": plan.plan_bytes,
            "device_bytes": plan.device_bytes,
            "total_bytes": plan.total_bytes,
            "host_bytes": plan.host_bytes,
            "output_bytes": plan.output_bytes,
            "estimates": plan.estimates(),
            "packed_bytes": arena.packed_bytes,
            "lower_bound_bytes": arena.lower_bound_bytes,
            "peak": peak,
            "largest_batch": self.largest.as_ref().map(|largest| largest.batch),
        })
    }
}

fn peak_section(arena: &ArenaMap, ratio: &str) -> Option<Section> {
    let (index, alive) = (arena.peak_step?, Some(arena.alive_at_peak()).filter(|alive| !alive.is_empty())?);
    let (listed, rest) = alive.split_at(alive.len().min(LISTED_TENSORS));
    let row = |block: &&ArenaBlock| {
        let ty = block.ty.as_ref().map(ToString::to_string).unwrap_or_default();
        vec![block.role.name().to_owned(), bytes(block.bytes), ty, layer_name(&block.layer).to_owned()]
    };
    let mut rows: Vec<_> = listed.iter().map(row).collect();
    let mut add =
        |label: String, size, remark: &str| rows.push(vec![label, bytes(size), remark.to_owned(), String::new()]);
    if !rest.is_empty() {
        add(format!("{} more", rest.len()), rest.iter().map(|block| block.bytes).sum(), "");
    }
    add("alive at once".to_owned(), arena.lower_bound_bytes, "the lower bound");
    add("arena as packed".to_owned(), arena.packed_bytes, ratio);
    let layer = layer_name(&arena.steps[index].layer);
    let title = format!("memory peaks at step {index} of {}, in {layer}", arena.steps.len());
    Some(Section::table(title, &["alive", "size", "type", "layer"], &[1], rows))
}
