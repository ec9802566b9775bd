//! Feeds: cameras and videos
//!
//! A frame's tensor is a counted value like any other, so it keeps its slot in the feed's ring for as long as C holds a
//! reference to it.

use std::ffi::c_char;
use std::ptr::null;
use std::time::Duration;

use lowtide::{Feed, FeedState, Frame, Tensor, Tree};
use lowtide_error::{Result, ensure};

use crate::error::{Status, attempt, ignoring_panics, or_default, with_result};
use crate::feed_options::{lowtide_feed_options, read_feed_options};
use crate::handle::{Handle, Lent, Parts, Record, terminated};
use crate::pointer::{Out, Text, Versioned};
use crate::runtime::lowtide_runtime;
use crate::tensor::lowtide_tensor;
use crate::value::lowtide_value;

/// A camera or video, which its own thread decodes into a fixed ring of frames. A live feed drops its oldest frames
/// when they are not read in time, and a file drops none.
pub struct lowtide_feed {
    pub(crate) feed: Feed,
    name: Vec<u8>,
}

/// Opens an rtsp:// camera, or an MP4, Matroska or raw file, with H.264 or H.265 video. It is decoded on the runtime's
/// device, within the runtime's limit.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_open_feed(
    runtime: Handle<lowtide_runtime>,
    source: Text,
    options: Versioned<lowtide_feed_options>,
    feed: Out<Handle<lowtide_feed>>,
) -> Status {
    with_result(feed, || {
        let (runtime, source) = (&runtime.get("the runtime")?.runtime, source.path("the source")?);
        let given = options.read("lowtide_feed_options")?;
        let options = read_feed_options(&given)?;
        let feed = if given.no_wait == 0 {
            runtime.open_feed(source, &options)
        } else {
            runtime.start_feed(source, &options)
        }?;
        Ok(Handle::new(lowtide_feed { name: terminated(feed.name()), feed }))
    })
}

/// One decoded picture of a feed.
#[repr(C)]
pub struct lowtide_frame {
    pub struct_size: usize,
    /// The pixels, as contiguous bytes on the runtime's device. They keep their place in the ring, even after the feed
    /// closes, until the frame and every reference from `lowtide_value_retain` are freed. GPU work that you have queued
    /// by then, in any stream of the runtime's context, ends before they are overwritten.
    pub tensor: *const lowtide_tensor,
    /// Its position in the feed, from 0. A gap means that frames were dropped.
    pub number: i64,
    /// Its time in seconds from the start of the feed.
    pub time: f64,
    /// For a frame of a batch, the position of its feed in the group.
    pub feed: usize,
}

/// Reads the next frame, which is NULL at the end of a file. It fails with `LOWTIDE_ERROR_TIMEOUT` after `timeout`
/// seconds, and a negative timeout waits without limit. It fails with `LOWTIDE_ERROR_CLOSED` once any thread closes the
/// feed.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_read(
    feed: Handle<lowtide_feed>,
    timeout: f64,
    frame: Out<Record<lowtide_frame>>,
) -> Status {
    with_result(frame, || {
        let read = feed.get("the feed")?.feed.read(read_timeout(timeout)?)?;
        Ok(read.map_or_else(Record::default, |frame| Record::new(|parts| lowtide_frame::of(frame, 0, parts))))
    })
}

/// Frees a frame, and with it the frame's reference to its tensor.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_frame_free(frame: Record<lowtide_frame>) {
    ignoring_panics(|| frame.free());
}

/// Returns the name that messages and memory reports use. It never contains a password, and lasts as long as the
/// handle.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_name(feed: Lent<lowtide_feed>) -> *const c_char {
    or_default(|| Ok(feed.get("the feed")?.name.as_ptr().cast()))
}

/// Tells whether the feed drops the frames that are not read in time.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_is_live(feed: Lent<lowtide_feed>) -> bool {
    or_default(|| Ok(feed.get("the feed")?.feed.is_live()))
}

/// What a feed is doing.
pub type lowtide_feed_state = i32;
pub const LOWTIDE_FEED_CONNECTING: lowtide_feed_state = 0;
pub const LOWTIDE_FEED_PLAYING: lowtide_feed_state = 1;
pub const LOWTIDE_FEED_ENDED: lowtide_feed_state = 2;
pub const LOWTIDE_FEED_FAILED: lowtide_feed_state = 3;
pub const LOWTIDE_FEED_CLOSED: lowtide_feed_state = 4;

/// A feed's state and counts at one moment.
#[repr(C)]
pub struct lowtide_feed_report {
    pub struct_size: usize,
    /// The pictures that came out of the decoder.
    pub decoded: i64,
    /// The frames that were read.
    pub delivered: i64,
    /// The frames of a live feed that were not read in time.
    pub dropped: i64,
    /// The packets and pictures that were faulty.
    pub damaged: i64,
    /// The pictures that were passed over while waiting for a key frame.
    pub skipped: i64,
    pub reconnects: i64,
    /// Either "H.264" or "H.265". This field and the next three are NULL or 0 until they are known.
    pub codec: *const c_char,
    /// The size of its frames, in pixels.
    pub height: i32,
    pub width: i32,
    pub frame_rate: f64,
    /// Why the feed failed or last lost its camera. It is NULL if neither has happened.
    pub last_error: *const c_char,
    pub state: lowtide_feed_state,
    reserved: i32,
}

/// Reports a feed's state and counts.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_stats(feed: Lent<lowtide_feed>, report: Out<Record<lowtide_feed_report>>) -> Status {
    with_result(report, || {
        let stats = feed.get("the feed")?.feed.stats();
        let (height, width) = stats.size.unwrap_or_default();
        Ok(Record::new(|parts| lowtide_feed_report {
            struct_size: size_of::<lowtide_feed_report>(),
            decoded: stats.decoded as i64,
            delivered: stats.delivered as i64,
            dropped: stats.dropped as i64,
            damaged: stats.damaged as i64,
            skipped: stats.skipped as i64,
            reconnects: stats.reconnects as i64,
            codec: stats.codec.map_or(null(), |codec| parts.text(&codec.to_string())),
            height: height as i32,
            width: width as i32,
            frame_rate: stats.frame_rate.unwrap_or_default(),
            last_error: stats.last_error.map_or(null(), |error| parts.text(error.message())),
            state: match stats.state {
                FeedState::Connecting => LOWTIDE_FEED_CONNECTING,
                FeedState::Playing => LOWTIDE_FEED_PLAYING,
                FeedState::Ended => LOWTIDE_FEED_ENDED,
                FeedState::Failed => LOWTIDE_FEED_FAILED,
                _ => LOWTIDE_FEED_CLOSED,
            },
            reserved: 0,
        }))
    })
}

/// Frees a feed's report.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_report_free(report: Record<lowtide_feed_report>) {
    report.free();
}

/// Ends any reads in progress, joins the feed's thread and frees its memory. Frames stay valid. Closing twice does
/// nothing.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_close(feed: Handle<lowtide_feed>) -> Status {
    attempt(|| feed.get("the feed").map(|handle| handle.feed.close()))
}

/// Tells whether the feed or its runtime has been closed.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_is_closed(feed: Lent<lowtide_feed>) -> bool {
    or_default(|| Ok(feed.get("the feed")?.feed.is_closed()))
}

/// Frees the handle. The feed closes once its handle and its groups have all been freed.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_free(feed: Handle<lowtide_feed>) {
    ignoring_panics(|| feed.free());
}

impl lowtide_frame {
    pub(crate) fn of(frame: Frame, feed: usize, parts: &mut Parts) -> Self {
        let stamp = Self::without_tensor(feed, frame.number(), frame.time());
        Self { tensor: store_tensor(frame.into_tensor(), parts), ..stamp }
    }

    /// Makes a frame that has no tensor, to describe one row of a batch.
    pub(crate) fn without_tensor(feed: usize, number: u64, time: Duration) -> Self {
        Self { struct_size: size_of::<Self>(), tensor: null(), number: number as i64, time: time.as_secs_f64(), feed }
    }
}

/// Moves a tensor into a record, which then holds one reference to it.
pub(crate) fn store_tensor(tensor: Tensor<'static>, parts: &mut Parts) -> *const lowtide_tensor {
    parts.shared(lowtide_value::new(Tree::Tensor(tensor)))
}

/// Returns `None` for no limit, which is what a negative or an enormous number of seconds means.
pub(crate) fn read_timeout(seconds: f64) -> Result<Option<Duration>> {
    ensure!(!seconds.is_nan(), Input, "a timeout must be a number of seconds, or negative for no limit");
    Ok(Duration::try_from_secs_f64(seconds).ok().filter(|time| time.as_secs() <= u32::MAX.into()))
}
