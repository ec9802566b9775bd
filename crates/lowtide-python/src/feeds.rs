//! The native halves of `lowtide.Feed` and `lowtide.FeedGroup`.
//!
//! A read may wait for ever, so it is cut into short waits. Between them, Python runs its signal handlers and may exit.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lowtide::ErrorKind;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::raise;
use crate::frames::{Batch, Frame};
use crate::runtime::Runtime;
use crate::{exit, options, reports};

/// The length of one wait, which is how long Ctrl-C may go unnoticed.
const SLICE: Duration = Duration::from_millis(50);

#[pyclass(frozen, module = "lowtide._native")]
pub struct Feed(Arc<lowtide::Feed>);

#[pymethods]
impl Feed {
    #[new]
    fn new(
        py: Python,
        runtime: &Runtime,
        source: OsString,
        options: &Bound<PyDict>,
        libavcodec_folders: Vec<PathBuf>,
    ) -> PyResult<Self> {
        let _call = exit::enter(py);
        let mut options = options::feed(options)?;
        options.libavcodec_folders = libavcodec_folders;
        let feed = Arc::new(py.detach(|| runtime.0.start_feed(source, &options)).map_err(raise)?);
        exit::close_at_exit(&feed);
        Ok(Self(feed))
    }

    fn wait_until_open(&self, py: Python) -> PyResult<()> {
        wait(py, None, |slice| self.0.wait_until_open(slice))
    }

    fn read<'py>(&self, timeout: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, Frame>>> {
        let py = timeout.py();
        wait(py, options::timeout(timeout)?, |slice| self.0.read(slice))?.map(|read| Frame::wrap(py, read)).transpose()
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn is_live(&self) -> bool {
        self.0.is_live()
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        reports::feed(py, &self.0.stats())
    }

    fn close(&self, py: Python) {
        let _call = exit::enter(py);
        py.detach(|| self.0.close());
    }

    fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

#[pyclass(frozen, module = "lowtide._native")]
pub struct FeedGroup(lowtide::FeedGroup);

#[pymethods]
impl FeedGroup {
    #[new]
    fn new(feeds: Vec<PyRef<Feed>>, patience: &Bound<PyAny>) -> PyResult<Self> {
        let feeds: Vec<_> = feeds.iter().map(|feed| lowtide::Feed::clone(&feed.0)).collect();
        let group = lowtide::FeedGroup::new(&feeds).map_err(raise)?;
        Ok(Self(group.with_patience(options::seconds("patience", patience)?)))
    }

    fn read<'py>(&self, timeout: &Bound<'py, PyAny>, padded: bool) -> PyResult<Option<Bound<'py, Batch>>> {
        let py = timeout.py();
        let Some(batch) = wait(py, options::timeout(timeout)?, |slice| self.0.read(slice))? else { return Ok(None) };
        Batch::wrap(py, batch, padded).map(Some)
    }

    fn read_frames<'py>(&self, timeout: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyDict>>> {
        let (py, by_feed) = (timeout.py(), PyDict::new(timeout.py()));
        let Some(frames) = wait(py, options::timeout(timeout)?, |slice| self.0.read_frames(slice))? else {
            return Ok(None);
        };
        frames.into_iter().try_for_each(|(feed, read)| by_feed.set_item(feed, Frame::wrap(py, read)?))?;
        Ok(Some(by_feed))
    }

    fn close(&self, py: Python) {
        let _call = exit::enter(py);
        py.detach(|| self.0.close());
    }
}

/// Waits without the GIL, in slices between which signal handlers run and the interpreter may exit.
fn wait<T: Send>(
    py: Python,
    timeout: Option<Duration>,
    attempt: impl Fn(Option<Duration>) -> lowtide::Result<T> + Sync,
) -> PyResult<T> {
    let start = Instant::now();
    loop {
        let _call = exit::enter(py);
        let left = timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(start.elapsed()));
        match py.detach(|| attempt(Some(left.min(SLICE)))) {
            Err(error) if error.kind() == ErrorKind::Timeout && left > SLICE => py.check_signals()?,
            outcome => return outcome.map_err(raise),
        }
    }
}
