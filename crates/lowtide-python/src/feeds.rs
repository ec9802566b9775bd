//! What `lowtide.Feed` and `lowtide.FeedGroup` hold, and the frames and batches that they give.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use lowtide::{BatchRow, ErrorKind};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::errors::raise;
use crate::runtime::Runtime;
use crate::tensor::Tensor;
use crate::{exit, options, reports};

/// How long Ctrl-C may go unnoticed.
const SLICE: Duration = Duration::from_millis(50);

/// A picture from a feed: H x W x 3 bytes on the runtime's device.
///
/// Pass it to a model, to `numpy.asarray` or to any library's `from_dlpack`. Its place in the feed's ring is taken
/// until it, and every array that shares it, is gone.
#[pyclass(frozen, extends = Tensor, module = "lowtide")]
pub struct Frame {
    /// Its position in the feed, from 0. A gap means that frames were dropped.
    #[pyo3(get)]
    number: u64,
    /// In seconds from the start of the feed.
    #[pyo3(get)]
    time: f64,
}

/// Frames of several feeds as one tensor of N x H x W x 3 bytes. It is used as a `Frame` is.
#[pyclass(frozen, extends = Tensor, module = "lowtide")]
pub struct Batch(Vec<BatchRow>);

#[pymethods]
impl Batch {
    /// For each row, its feed's position in the group.
    #[getter]
    fn feeds<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.iter().map(|row| row.feed))
    }

    /// For each row, its frame's number.
    #[getter]
    fn numbers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.iter().map(|row| row.number))
    }

    /// For each row, its frame's time in seconds.
    #[getter]
    fn times<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.iter().map(|row| row.time.as_secs_f64()))
    }
}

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
        let _inside = exit::enter(py);
        let mut options = options::feed(options)?;
        options.libavcodec_folders = libavcodec_folders;
        let feed = Arc::new(py.detach(|| runtime.0.start_feed(source, &options)).map_err(raise)?);
        let mut all = all_feeds();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&feed));
        Ok(Self(feed))
    }

    fn wait_until_open(&self, py: Python) -> PyResult<()> {
        wait(py, None, |slice| self.0.wait_until_open(slice))
    }

    fn read<'py>(&self, timeout: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, Frame>>> {
        let py = timeout.py();
        wait(py, options::timeout(timeout)?, |slice| self.0.read(slice))?.map(|read| frame(py, read)).transpose()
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
        let _inside = exit::enter(py);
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
        let rows = Batch(batch.rows().to_vec());
        let tensor = if padded { batch.into_padded_tensor() } else { batch.into_tensor() };
        Bound::new(py, PyClassInitializer::from(Tensor::new(tensor)).add_subclass(rows)).map(Some)
    }

    fn read_frames<'py>(&self, timeout: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyDict>>> {
        let (py, by_feed) = (timeout.py(), PyDict::new(timeout.py()));
        let Some(frames) = wait(py, options::timeout(timeout)?, |slice| self.0.read_frames(slice))? else {
            return Ok(None);
        };
        frames.into_iter().try_for_each(|(feed, read)| by_feed.set_item(feed, frame(py, read)?))?;
        Ok(Some(by_feed))
    }

    fn close(&self, py: Python) {
        let _inside = exit::enter(py);
        py.detach(|| self.0.close());
    }
}

fn frame(py: Python<'_>, read: lowtide::Frame) -> PyResult<Bound<'_, Frame>> {
    let fields = Frame { number: read.number(), time: read.time().as_secs_f64() };
    Bound::new(py, PyClassInitializer::from(Tensor::new(read.into_tensor())).add_subclass(fields))
}

/// Waits without the GIL, in slices between which signal handlers run and the interpreter may exit.
fn wait<T: Send>(
    py: Python,
    timeout: Option<Duration>,
    attempt: impl Fn(Option<Duration>) -> lowtide::Result<T> + Sync,
) -> PyResult<T> {
    let start = Instant::now();
    loop {
        let _inside = exit::enter(py);
        let left = timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(start.elapsed()));
        match py.detach(|| attempt(Some(left.min(SLICE)))) {
            Err(error) if error.kind() == ErrorKind::Timeout && left > SLICE => py.check_signals()?,
            outcome => return outcome.map_err(raise),
        }
    }
}

/// It is only ever locked with the GIL, so a fork never finds it shut.
fn all_feeds() -> MutexGuard<'static, Vec<Weak<lowtide::Feed>>> {
    static ALL: Mutex<Vec<Weak<lowtide::Feed>>> = Mutex::new(Vec::new());
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// No feed may still be decoding when the process tears its libraries down.
pub fn close_all() {
    all_feeds().drain(..).filter_map(|feed| feed.upgrade()).for_each(|feed| feed.close());
}
