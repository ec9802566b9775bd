//! The public handles of cameras and videos in a runtime. The work is done in `lowtide-video`.
//!
//! A feed's thread pauses while the process forks, and a fork waits for every thread that is in [`guarded`] code. So
//! nothing here may wait for a feed from such code, or the three would wait for each other.

mod frame;
mod group;

use std::ffi::OsStr;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use lowtide_error::{Result, ensure, redact};
use lowtide_video::{Address, Cpu, FeedOptions, FeedStats, Hardware, Host};

use crate::guard::guarded;
use crate::loaded::Host as _;
use crate::resources::lanes::LaneGuard;
use crate::runtime::Runtime;
pub use frame::Frame;
pub use group::{Batch, FeedGroup};

/// A camera or a video, whose frames come from a fixed ring on the runtime's device.
///
/// Clones are handles to the same feed, and any thread may use one. It closes when [`Feed::close`] is called, when its
/// runtime closes, or when the last handle is dropped.
///
/// ```no_run
/// # use lowtide::{FeedOptions, Image, ModelOptions, Runtime, RuntimeOptions};
/// # fn main() -> lowtide::Result<()> {
/// let runtime = Runtime::new(&RuntimeOptions::default())?;
/// let model = runtime.load("face.pt", &ModelOptions::default().with_image(Image::default()))?;
/// let feed = runtime.open_feed("rtsp://camera/stream", &FeedOptions::default().with_size(112, 112))?;
/// for frame in &feed {
///     let features = model.run_one(frame?.tensor())?;
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Feed(Arc<Owner>);

struct Owner {
    feed: Arc<lowtide_video::Feed>,
    runtime: Runtime,
}

/// What decodes on the lane's device: NVDEC on a GPU, and otherwise libavcodec.
fn hardware(lane: &LaneGuard, options: &FeedOptions) -> Result<Arc<dyn Hardware>> {
    #[cfg(feature = "cuda")]
    if let Some(gpu) = lane.nvdec()? {
        return Ok(Arc::new(gpu));
    }
    // Without the `cuda` feature, the lane's device is the CPU.
    let _ = lane;
    Ok(Arc::new(Cpu::new(&options.libavcodec_folders)?))
}

impl Runtime {
    /// Opens an `rtsp://` address, or an MP4, Matroska, H.264 or H.265 file. It returns once the stream's format is
    /// known and its memory is claimed.
    pub fn open_feed(&self, source: impl AsRef<OsStr>, options: &FeedOptions) -> Result<Feed> {
        let feed = self.start_feed(source, options)?;
        feed.wait_until_open(None).map(|()| feed)
    }

    /// [`Runtime::open_feed`] without the wait, so that many cameras can connect at once. One that is down is tried
    /// again, as if it had been lost.
    pub fn start_feed(&self, source: impl AsRef<OsStr>, options: &FeedOptions) -> Result<Feed> {
        guarded(|| {
            let address = Address::parse(source.as_ref())?;
            let name = options.name.as_deref().map_or_else(|| address.to_string(), redact);
            // Held, so that the runtime cannot fall asleep without seeing this feed.
            let (lane, engine) = (self.acquire_lane()?, self.engine());
            let hardware = hardware(&lane, options)?;
            engine.feeds.with(|open| {
                ensure!(!open.is_closed, Closed, "the runtime is closed. Make a new one");
                let host = Host { hardware, ledger: engine.ledgers.device.clone(), name: open.unused_name(&name) };
                let feed = Arc::new(lowtide_video::Feed::start(address, options, host)?);
                open.feeds.push(feed.clone());
                Ok(Feed(Arc::new(Owner { feed, runtime: self.clone() })))
            })
        })
    }
}

impl Feed {
    /// Waits until a feed from [`Runtime::start_feed`] is open, or gives the reason why its last attempt failed.
    pub fn wait_until_open(&self, timeout: Option<Duration>) -> Result<()> {
        self.0.feed.wait_until_open(timeout)
    }

    /// The oldest frame in the ring, or `None` at the end of a file. It waits for a lost camera to come back.
    ///
    /// It fails with `Timeout` when the time is up, with `Closed` as soon as any thread closes the feed, and with
    /// `Feed` if the caller holds every frame of the ring. A file that is cut short gives the frames that it has first.
    pub fn read(&self, timeout: Option<Duration>) -> Result<Option<Frame>> {
        self.0.feed.read(timeout)?.map(|frame| Frame::new(frame, self.0.runtime.device())).transpose()
    }

    /// Iterates over the frames until the end, or up to and including the first error.
    pub fn iter(&self) -> Frames<'_> {
        Frames(Some(self))
    }

    /// The feed's name in reports and messages. It never holds a password.
    pub fn name(&self) -> &str {
        self.0.feed.name()
    }

    /// Whether it drops the frames that are not read in time.
    pub fn is_live(&self) -> bool {
        self.0.feed.is_live()
    }

    /// The feed's state, and its counts of frames and faults.
    pub fn stats(&self) -> FeedStats {
        self.0.feed.stats()
    }

    /// The runtime that the feed is in.
    pub fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }

    /// Ends reads in progress, joins the feed's thread, and gives back its decoder, ring and descriptors. Frames that
    /// are held stay valid. Closing twice does nothing.
    pub fn close(&self) {
        self.0.close();
    }

    /// Whether the feed, or its runtime, has been closed.
    pub fn is_closed(&self) -> bool {
        self.0.feed.is_closed()
    }
}

impl Owner {
    fn close(&self) {
        self.feed.close();
        self.runtime.engine().feeds.with(|open| open.feeds.retain(|other| !Arc::ptr_eq(other, &self.feed)));
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Feed({:?} on {})", self.name(), self.runtime().device())
    }
}

/// The iterator that [`Feed::iter`] gives.
#[derive(Debug)]
pub struct Frames<'a>(Option<&'a Feed>);

impl Iterator for Frames<'_> {
    type Item = Result<Frame>;

    fn next(&mut self) -> Option<Result<Frame>> {
        let read = self.0?.read(None);
        self.0.take_if(|_| read.is_err());
        read.transpose()
    }
}

impl<'a> IntoIterator for &'a Feed {
    type Item = Result<Frame>;
    type IntoIter = Frames<'a>;

    fn into_iter(self) -> Frames<'a> {
        self.iter()
    }
}
