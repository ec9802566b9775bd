//! `lowtide run` on videos and cameras.
//!
//! All the feeds form one group, which is read in short waits so that signals and lost cameras are noticed. The model
//! is first tried on a whole batch. If it does not give a row for each frame, it is called once for each frame from
//! then on.

use std::cell::Cell;
use std::ffi::OsString;
use std::time::{Duration, Instant};

use lowtide::{Argument, Batch, BatchRow, Device, Error, ErrorKind, Feed, FeedGroup, FeedState, Model, Result};
use lowtide::{Tensor, TensorType, Tree, Value};
use lowtide_error::ensure;

use super::flags::FeedFlags;
use super::log::{Log, Reporting};
use super::signals::Signals;
use super::zeros;
use crate::inputs::{Job, views};
use crate::outputs::{Outputs, named, outputs_of, row_of};

/// The longest wait for frames, which is how long Ctrl-C or a change in a camera's state may go unnoticed.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Run<'a> {
    pub job: &'a Job,
    /// The name of the model's input that takes the frames.
    pub input: &'a str,
    pub sources: &'a [OsString],
    pub flags: &'a FeedFlags,
}

impl Run<'_> {
    /// Plays the feeds, and returns the exit status. However the run ends, the results so far are saved and the report
    /// is printed.
    pub fn play(&self, reporting: Reporting) -> Result<u8> {
        let others = self.job.arguments(0, zeros)?;
        let model = self.job.load(reporting.terminal)?;
        let feeds = self.open(&model)?;
        let mut player = Player {
            run: self,
            model: &model,
            others,
            group: FeedGroup::new(&feeds)?,
            log: Log::new(reporting, &model, false),
            is_batching: !self.flags.no_batch && feeds.len() > 1,
            has_compared: Cell::new(false),
            reported_errors: vec![None; feeds.len()],
        };
        let outcome = player.play();
        let stats: Vec<_> = feeds.iter().map(|feed| (feed, feed.stats())).collect();
        let outcome = outcome.and_then(|status| {
            let mut failed = stats.iter().filter(|(_, stats)| stats.state == FeedState::Failed || stats.size.is_none());
            if let Some(error) = failed.find_map(|(_, stats)| stats.last_error.clone()) {
                return Err(error);
            }
            let has_nothing = player.log.is_saving() && player.log.is_empty();
            ensure!(!has_nothing, Feed, "no frame came, so there are no results to save");
            Ok(status)
        });
        player.log.end(&model, &stats, outcome)
    }

    /// Opens the feeds. A file or a single camera must open, but one camera of several may be down without holding up
    /// the others.
    fn open(&self, model: &Model) -> Result<Vec<Feed>> {
        let options = self.flags.options(self.job.model.image.as_ref());
        let open = |source: &OsString| match self.sources.len() > 1 && lowtide_video::is_camera(source) {
            true => model.runtime().start_feed(source, &options),
            false => model.runtime().open_feed(source, &options),
        };
        self.sources.iter().map(open).collect()
    }
}

struct Player<'a> {
    run: &'a Run<'a>,
    model: &'a Model,
    /// The arguments that are the same in every call.
    others: Vec<Argument<'a>>,
    group: FeedGroup,
    log: Log,
    is_batching: bool,
    /// Whether the shapes of a batch's results have been compared with those for a single frame.
    has_compared: Cell<bool>,
    /// For each feed, the last error that the user has been told about.
    reported_errors: Vec<Option<Error>>,
}

impl Player<'_> {
    /// Reads and runs batches until the run should stop, and returns the exit status.
    fn play(&mut self) -> Result<u8> {
        let (signals, start) = (Signals::catch()?, Instant::now());
        let is_endless =
            self.run.flags.is_endless(self.run.sources.iter().any(|source| lowtide_video::is_camera(source)));
        while self.run.flags.seconds.is_none_or(|seconds| start.elapsed() < seconds) {
            if let Some(status) = signals.status() {
                // A signal is the normal way to end a run on cameras, but it leaves a video file's results incomplete.
                return Ok(if self.group.feeds().iter().all(Feed::is_live) { 0 } else { status });
            }
            // If nobody reads the output any more, go on only to complete the file of `-o`, and only if the run will
            // end by itself.
            if self.is_done() || (self.log.is_pipe_closed() && (is_endless || !self.log.is_saving())) {
                break;
            }
            match self.group.read(Some(POLL_INTERVAL)) {
                Ok(Some(batch)) => self.run_batch(&batch)?,
                Ok(None) => break,
                Err(error) if error.kind() == ErrorKind::Timeout || self.is_of_one_feed(&error) => {}
                Err(error) => return Err(error),
            }
            self.report_changes();
        }
        Ok(0)
    }

    /// Tells whether an error is one feed's own. The other feeds then go on, and the error is reported at the end.
    fn is_of_one_feed(&self, error: &Error) -> bool {
        self.group.feeds().iter().any(|feed| feed.stats().last_error.as_ref() == Some(error))
    }

    /// Tells whether every feed has finished. A camera that has never answered is retried only while others still play.
    fn is_done(&self) -> bool {
        self.group.feeds().iter().map(Feed::stats).all(|stats| {
            let is_empty = stats.delivered + stats.dropped == stats.decoded;
            let has_stopped = is_empty && matches!(stats.state, FeedState::Ended | FeedState::Failed);
            let never_opened = stats.size.is_none() && stats.last_error.is_some();
            has_stopped || never_opened || self.run.flags.frames.is_some_and(|frames| stats.delivered >= frames.get())
        })
    }

    /// Prints a note for each feed that has failed, lost its camera or recovered since the last look.
    fn report_changes(&mut self) {
        for (feed, reported) in
            self.group.feeds().iter().zip(&mut self.reported_errors).filter(|(feed, _)| !feed.is_closed())
        {
            let stats = feed.stats();
            let trouble = stats.last_error.filter(|_| stats.state != FeedState::Playing);
            match (&trouble, stats.state) {
                _ if trouble == *reported => {}
                (Some(error), FeedState::Connecting) => self.log.note(error.clone().with_remedy("Trying again")),
                (Some(error), _) if self.group.feeds().len() > 1 => self.log.note(error),
                (Some(_), _) => {}
                (None, _) => self.log.note(format_args!("{} is playing", feed.name())),
            }
            *reported = trouble;
        }
    }

    fn run_batch(&mut self, batch: &Batch) -> Result<()> {
        let together = self.is_batching.then(|| self.call_on_batch(batch)).flatten();
        self.is_batching = together.is_some();
        let together = together.as_ref().map(outputs_of).transpose()?;
        for (index, row) in batch.rows().iter().enumerate() {
            match &together {
                Some(outputs) => self.record(row, &row_of(outputs, index)),
                None => self.record(row, &outputs_of(&self.call(batch.row(index)?)?)?),
            }?;
        }
        Ok(())
    }

    /// Calls the model on a whole batch. It returns `None` if the model takes no batch, or does not give a row for each
    /// frame.
    fn call_on_batch(&self, batch: &Batch) -> Option<Value<'static>> {
        // On a GPU a padded batch costs little more than a short one, and much less than another plan.
        let frames = if self.model.runtime().device() == Device::Cpu { batch.tensor() } else { batch.padded_tensor() };
        let rows = frames.shape()[0];
        let result = self.call(frames).ok()?;
        let has_rows = |ty: &TensorType, rows| ty.shape.first() == Some(&rows);
        let is_split = |(_, leaf): &(_, &Value)| match leaf {
            Tree::Tensor(tensor) => has_rows(&tensor.ty(), rows),
            other => matches!(other, Tree::None),
        };
        // A first axis may equal the batch size by chance, as with three box fields and three cameras. Such an axis
        // keeps its size when the model is given a single frame.
        if rows > 1 && !self.has_compared.replace(true) {
            let alone = self.model.output_types(&self.arguments(batch.row(0).ok()?));
            if alone.is_ok_and(|types| !types.tensors().into_iter().all(|ty| has_rows(ty, 1))) {
                return None;
            }
        }
        named(&result).iter().all(is_split).then_some(result)
    }

    fn call(&self, frames: Tensor) -> Result<Value<'static>> {
        self.model.run(&self.arguments(frames)).map_err(|error| self.run.job.explain(error))
    }

    fn arguments<'t>(&'t self, frames: Tensor<'t>) -> Vec<Argument<'t>> {
        let others = self.others.iter().map(|other| Argument { name: other.name, value: views(&other.value) });
        [Argument::named(self.run.input, frames)].into_iter().chain(others).collect()
    }

    fn record(&mut self, row: &BatchRow, outputs: &Outputs) -> Result<()> {
        let feed = &self.group.feeds()[row.feed];
        self.log.frame(feed, row, outputs)?;
        // Close a feed that has given enough frames. The last ones stay open, so that the memory report includes them.
        if self.run.flags.frames.is_some_and(|frames| feed.stats().delivered >= frames.get()) && !self.is_done() {
            feed.close();
        }
        Ok(())
    }
}
