//! `lowtide run` on videos and cameras. Each result is printed as it comes, so a run may last for ever.

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use lowtide::{Argument, Array, Batch, BatchRow, Device, Error, ErrorKind, Feed, FeedGroup, FeedState, Model, Result};
use lowtide::{Tensor, TensorType};
use lowtide_ir::error;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::flags::FeedFlags;
use super::log::Log;
use super::{Outputs, outputs_of};
use crate::inputs::Job;
use crate::outputs::{Output, OutputFile};
use crate::summary::Ranking;
use crate::terminal::Terminal;

/// How long Ctrl-C and the news of a camera may go unnoticed.
const GLANCE: Duration = Duration::from_millis(50);
const INTERRUPTED: u8 = 130;

pub struct Run<'a> {
    pub job: &'a Job,
    /// The name of the model's input that takes the frames.
    pub input: &'a str,
    pub sources: &'a [OsString],
    pub flags: &'a FeedFlags,
}

impl Run<'_> {
    /// Gives the exit status. Whatever ends the run, the results so far are saved and the report is printed.
    pub fn play(&self, ranking: Option<Ranking>, file: Option<OutputFile>, terminal: Terminal) -> Result<u8> {
        let others = self.job.arguments(0, |ty| Tensor::zeros(ty.dtype, &ty.shape))?;
        let model = self.job.load(terminal)?;
        let feeds = self.open(&model)?;
        let mut player = Player {
            run: self,
            model: &model,
            others,
            group: FeedGroup::new(&feeds)?,
            log: Log::begin(terminal, &model, ranking)?,
            is_batching: !self.flags.no_batch && feeds.len() > 1,
            kept: file.is_some().then(Vec::new),
            told: vec![None; feeds.len()],
        };
        let outcome = player.play();
        let (stats, memory): (Vec<_>, _) = (feeds.iter().map(Feed::stats).collect(), model.memory());
        let failed = stats.iter().filter(|stats| stats.state == FeedState::Failed || stats.size.is_none());
        let failure = outcome.as_ref().err().or(failed.flat_map(|stats| &stats.last_error).next()).cloned();
        let saved = file.zip(player.kept).map_or(Ok(()), |(file, kept)| save(file, kept));
        let failure = failure.or(saved.err());
        player.log.end(&feeds, &stats, &memory, failure.as_ref())?;
        if failure.is_some() { Ok(1) } else { outcome }
    }

    /// A file, or a lone camera, must open. One camera of several may be down without holding up the others.
    fn open(&self, model: &Model) -> Result<Vec<Feed>> {
        let options = self.flags.options(self.job.model.image.as_ref());
        let open = |source: &OsString| match self.sources.len() > 1 && lowtide_video::is_camera(source) {
            true => model.runtime().start_feed(source, &options),
            false => model.runtime().open_feed(source, &options),
        };
        self.sources.iter().map(open).collect()
    }
}

fn save(mut file: OutputFile, mut kept: Vec<(usize, Outputs)>) -> Result<()> {
    if kept.is_empty() {
        return Err(error!(Feed, "no frame came, so there are no results to save"));
    }
    kept.sort_by_key(|(feed, _)| *feed);
    kept.into_iter().for_each(|(_, outputs)| file.add(outputs));
    file.save()
}

struct Player<'a> {
    run: &'a Run<'a>,
    model: &'a Model,
    /// The arguments that are the same in every call.
    others: Vec<Argument<'a>>,
    group: FeedGroup,
    log: Log,
    is_batching: bool,
    /// For the output file, with their feeds.
    kept: Option<Vec<(usize, Outputs)>>,
    /// The last trouble of each feed that the user has been told of.
    told: Vec<Option<Error>>,
}

impl Player<'_> {
    /// Gives the exit status.
    fn play(&mut self) -> Result<u8> {
        let (is_interrupted, start) = (catch_interrupts()?, Instant::now());
        while self.run.flags.seconds.is_none_or(|seconds| start.elapsed() < seconds) {
            if is_interrupted.load(Ordering::Relaxed) {
                // That is how a camera's run ends, but a file's results are incomplete.
                return Ok(if self.group.feeds().iter().all(Feed::is_live) { 0 } else { INTERRUPTED });
            }
            if self.is_done() || (self.log.is_unread() && self.kept.is_none()) {
                break;
            }
            match self.group.read(Some(GLANCE)) {
                Ok(Some(batch)) => self.run_batch(&batch)?,
                Ok(None) => break,
                Err(error) if error.kind() == ErrorKind::Timeout || self.is_of_one_feed(&error) => {}
                Err(error) => return Err(error),
            }
            self.tell_news();
        }
        Ok(0)
    }

    /// The others then go on, and it is reported at the end.
    fn is_of_one_feed(&self, error: &Error) -> bool {
        self.group.feeds().iter().any(|feed| feed.stats().last_error.as_ref() == Some(error))
    }

    /// A camera that has never answered is tried for as long as the others play, and no longer.
    fn is_done(&self) -> bool {
        self.group.feeds().iter().map(Feed::stats).all(|stats| {
            let is_empty = stats.delivered + stats.dropped == stats.decoded;
            let has_stopped = is_empty && matches!(stats.state, FeedState::Ended | FeedState::Failed);
            let is_hopeless = stats.size.is_none() && stats.last_error.is_some();
            has_stopped || is_hopeless || self.run.flags.frames.is_some_and(|frames| stats.delivered >= frames.get())
        })
    }

    fn tell_news(&mut self) {
        for (feed, told) in self.group.feeds().iter().zip(&mut self.told).filter(|(feed, _)| !feed.is_closed()) {
            let stats = feed.stats();
            let trouble = stats.last_error.filter(|_| stats.state != FeedState::Playing);
            match (&trouble, stats.state) {
                _ if trouble == *told => {}
                (Some(error), FeedState::Connecting) => self.log.note(error.clone().with_remedy("Trying again")),
                (Some(error), _) if self.group.feeds().len() > 1 => self.log.note(error),
                (Some(_), _) => {}
                (None, _) => self.log.note(format_args!("{} is playing", feed.name())),
            }
            *told = trouble;
        }
    }

    fn run_batch(&mut self, batch: &Batch) -> Result<()> {
        let mut together = None;
        if self.is_batching {
            // On a GPU a full batch costs little more than a short one, and much less than a further plan.
            let frames =
                if self.model.runtime().device() == Device::Cpu { batch.tensor() } else { batch.padded_tensor() };
            let rows = frames.shape()[0];
            together = self.call(frames).ok().and_then(|outputs| split(&outputs, rows));
            self.is_batching = together.is_some();
        }
        let mut together = together.into_iter().flatten();
        for (index, row) in batch.rows().iter().enumerate() {
            let outputs = together.next().map_or_else(|| self.call(batch.row(index)?), Ok)?;
            self.record(row, outputs)?;
        }
        Ok(())
    }

    fn call(&self, frames: Tensor) -> Result<Outputs> {
        let mut arguments = vec![Argument::named(self.run.input, frames)];
        for Argument { name, value } in &self.others {
            arguments
                .push(Argument { name: *name, value: value.try_map(&mut |tensor| Result::<_>::Ok(tensor.view()))? });
        }
        outputs_of(&self.model.run(&arguments).map_err(|error| self.run.job.explain(error))?)
    }

    fn record(&mut self, row: &BatchRow, outputs: Outputs) -> Result<()> {
        let feed = &self.group.feeds()[row.feed];
        self.log.frame(feed, row, &outputs)?;
        if let Some(kept) = &mut self.kept {
            kept.push((row.feed, outputs));
        }
        // The last feeds stay open for the memory report.
        if self.run.flags.frames.is_some_and(|frames| feed.stats().delivered >= frames.get()) && !self.is_done() {
            feed.close();
        }
        Ok(())
    }
}

/// The results that each of `rows` frames would have had alone, if every array has a row for each.
fn split(outputs: &Outputs, rows: usize) -> Option<Vec<Outputs>> {
    let part = |output: &Output, row: usize| match output {
        Output::Array(array) if array.shape().first() == Some(&rows) => {
            let ty = TensorType::new(array.dtype(), [&[1], &array.shape()[1..]].concat()).ok()?;
            let bytes = &array.bytes()[row * ty.bytes()..][..ty.bytes()];
            Array::from_bytes(ty, bytes).ok().map(Output::Array)
        }
        Output::None => Some(Output::None),
        _ => None,
    };
    let of_row = |row| outputs.iter().map(|(name, output)| Some((name.clone(), part(output, row)?))).collect();
    (0..rows).map(of_row).collect()
}

/// The first Ctrl-C ends the run in good order, and a second ends the process.
fn catch_interrupts() -> Result<Arc<AtomicBool>> {
    let is_interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, is_interrupted.clone())
            .and_then(|_| signal_hook::flag::register(signal, is_interrupted.clone()))
            .map_err(|cause| error!(Internal, "cannot listen for Ctrl-C: {cause}"))?;
    }
    Ok(is_interrupted)
}
