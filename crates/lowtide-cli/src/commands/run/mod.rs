//! `lowtide run`, which calls a model on arrays or pictures, or hands over to `feeds` for videos and cameras.

mod feeds;
mod flags;
mod log;
mod signals;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::Args;
use lowtide::{Model, Result, Tensor, TensorType};
use lowtide_error::ensure;

use self::flags::FeedFlags;
use self::log::{Log, Reporting};
use self::signals::Signals;
use crate::files::unreadable;
use crate::inputs::{Job, JobFlags};
use crate::outputs::outputs_of;
use crate::saving::OutputFile;
use crate::summary::Ranking;
use crate::terminal::Terminal;

const DEFAULT_TOP: usize = 5;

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

/// Runs the command, and returns the exit status.
pub fn run(arguments: &Arguments, terminal: Terminal) -> Result<u8> {
    let inputs = || arguments.job.paths().chain(arguments.labels.as_deref());
    let file = arguments.output.as_deref().map(|path| OutputFile::new(path, inputs())).transpose()?;
    let labels = arguments.labels.as_deref().map(read_labels).transpose()?;
    let top = arguments.top.map(usize::from).or(labels.as_ref().map(|_| DEFAULT_TOP));
    let reporting = Reporting { terminal, ranking: top.map(|top| Ranking { top, labels }), file };
    let job = arguments.job.job(None)?;
    // A bad first picture fails here, before the model takes time to load.
    job.placeholders(0)?;
    if let Some((input, sources)) = job.videos() {
        ensure!(job.calls() == 1, Input, "beside a video, an input can take one picture only");
        return feeds::Run { job: &job, input, sources, flags: &arguments.feeds }.play(reporting);
    }
    ensure!(!arguments.feeds.any_given(), Input, "a flag for videos was given, but no video or camera");
    let model = job.load(terminal)?;
    let mut log = Log::new(reporting, &model, job.calls() == 1);
    let outcome = make_calls(&job, &model, &mut log);
    log.end(&model, &[], outcome)
}

/// Makes the calls, and returns the exit status. Only one call's pictures and results are held at a time.
fn make_calls(job: &Job, model: &Model, log: &mut Log) -> Result<u8> {
    let mut signals = None;
    for call in 0..job.calls() {
        if let Some(status) = signals.as_ref().and_then(Signals::status) {
            return Ok(status);
        }
        if log.is_pipe_closed() && !log.is_saving() {
            break;
        }
        job.check_pictures_fit(model, call, zeros)?;
        let result = model.run(&job.arguments(call, zeros)?).map_err(|error| job.explain(error))?;
        // Before the first result there is nothing to save, so until then a signal may end the process at once.
        if signals.is_none() {
            signals = Some(Signals::catch()?);
        }
        log.call(job.picture(call).map(Path::to_string_lossy).as_deref(), &outputs_of(&result)?)?;
    }
    Ok(0)
}

fn zeros(ty: &TensorType) -> Result<Tensor<'static>> {
    Tensor::zeros(ty.dtype, &ty.shape)
}

/// Reads one label from each line. The text is UTF-8, or UTF-16 with a byte order mark, as Windows saves it.
fn read_labels(path: &Path) -> Result<Vec<String>> {
    let bytes = std::fs::read(path).map_err(|cause| unreadable(cause).at(path.display()))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    Ok(text.trim_end().lines().map(|line| line.trim().to_owned()).collect())
}
