//! `lowtide run`.

mod feeds;
mod flags;
mod log;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::Args;
use lowtide::{Result, Tensor};
use lowtide_ir::{bail, ensure};
use serde_json::{Value, json};

use self::flags::FeedFlags;
use crate::files::unreadable;
use crate::inputs::JobFlags;
use crate::outputs::{Output, OutputFile, named};
use crate::summary::{self, Ranking};
use crate::terminal::{Terminal, escape};

const DEFAULT_TOP: usize = 5;

/// Those of one call, by name.
type Outputs = Vec<(String, Output)>;

#[derive(Args)]
pub struct Arguments {
    /// Save the results, as .npy (one array) or .npz
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Name the best classes from this file, which has a line for each class
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// Show so many of the best classes [default: 5 with --labels]
    #[arg(long, value_name = "COUNT")]
    top: Option<NonZeroUsize>,
    #[command(flatten)]
    job: JobFlags,
    #[command(flatten)]
    feeds: FeedFlags,
}

/// Gives the exit status.
pub fn run(arguments: &Arguments, terminal: Terminal) -> Result<u8> {
    let mut file = arguments.output.as_deref().map(OutputFile::new).transpose()?;
    let labels = arguments.labels.as_deref().map(read_labels).transpose()?;
    let top = arguments.top.map(usize::from).or(labels.as_ref().map(|_| DEFAULT_TOP));
    let ranking = top.map(|top| Ranking { top, labels });
    let job = arguments.job.job(None)?;
    if let Some((input, sources)) = job.videos() {
        ensure!(job.calls() == 1, Input, "beside a video, an input can take one picture only");
        return feeds::Run { job: &job, input, sources, flags: &arguments.feeds }.play(ranking, file, terminal);
    }
    ensure!(!arguments.feeds.any_given(), Input, "a flag for videos was given, but no video or camera");
    let inputs_of = |call| job.arguments(call, |ty| Tensor::zeros(ty.dtype, &ty.shape));
    // Before loading, so that a bad picture fails at once, and decoding adds nothing to the peak.
    let mut first = Some(inputs_of(0)?);
    let model = job.load(terminal)?;

    let mut results = Vec::new();
    for call in 0..job.calls() {
        let inputs = first.take().map_or_else(|| inputs_of(call), Ok)?;
        let result = model.run(&inputs).map_err(|error| job.explain(error))?;
        let outputs = outputs_of(&result)?;
        ranking.iter().try_for_each(|ranking| check_ranking(ranking, &outputs))?;
        let picture = job.picture(call).map(Path::to_string_lossy);
        if terminal.json {
            let described = outputs.iter().map(|(name, output)| summary::json(name, output, ranking.as_ref()));
            results.push(json!({"picture": picture, "outputs": described.collect::<Value>()}));
        } else {
            terminal.text(picture.map_or(String::new(), |path| format!("\n{}", escape(path))))?;
            outputs
                .iter()
                .try_for_each(|(name, output)| terminal.text(summary::text(name, output, ranking.as_ref())))?;
        }
        if let Some(file) = &mut file {
            file.add(outputs);
        }
    }
    file.map(OutputFile::save).transpose()?;

    let memory = model.memory();
    terminal.text(format_args!("\n{memory}"))?;
    terminal
        .object(&crate::json::about(&model, json!({"results": results, "memory": crate::json::memory(&memory)})))?;
    Ok(0)
}

fn outputs_of(result: &lowtide::Value) -> Result<Outputs> {
    named(result).into_iter().map(|(name, leaf)| Ok((name, Output::from_leaf(leaf)?))).collect()
}

fn read_labels(path: &Path) -> Result<Vec<String>> {
    let bytes = std::fs::read(path).map_err(|cause| unreadable(cause).at(path.display()))?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(text.trim_start_matches('\u{feff}').trim_end().lines().map(|line| line.trim().to_owned()).collect())
}

/// Labels that are one too few or too many would give every class its neighbour's name.
fn check_ranking(ranking: &Ranking, outputs: &[(String, Output)]) -> Result<()> {
    let arrays =
        || outputs.iter().filter_map(|(_, output)| if let Output::Array(array) = output { Some(array) } else { None });
    if arrays().any(|array| ranking.classes(array).is_some()) {
        return Ok(());
    }
    let types = arrays().map(|array| array.ty().to_string()).collect::<Vec<_>>().join(", ");
    match &ranking.labels {
        Some(labels) => {
            bail!(Input, "there are {} labels, but the model gives {types}. Give a line for each class", labels.len())
        }
        None => bail!(Input, "--top needs a score for each class, but the model gives {types}. Leave it out"),
    }
}
