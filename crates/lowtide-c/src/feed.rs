//! Feeds: cameras and videos

use std::ffi::c_char;
use std::ptr::null;
use std::time::Duration;

use lowtide::{Feed, FeedState, Frame, Tensor, Tree};
use lowtide_error::{Result, ensure};

use crate::error::{Status, attempt, freeing, give, quietly};
use crate::feed_options::{lowtide_feed_options, read_feed_options};
use crate::handle::{Handle, Lent, Parts, Record, terminated};
use crate::pointer::{Out, Text, Versioned};
use crate::runtime::lowtide_runtime;
use crate::tensor::lowtide_tensor;
use crate::value::lowtide_value;

/// A source that a thread of its own decodes into a fixed ring of frames. A live feed drops its oldest frames when
/// they are not read in time, and a file drops none.
pub struct lowtide_feed {
    pub(crate) feed: Feed,
    name: Vec<u8>,
}

/// Opens an rtsp:// camera, or an MP4, Matroska or raw file, of H.264 or H.265. It is decoded on the runtime's device,
/// within its limit.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_open_feed(
    runtime: Handle<lowtide_runtime>,
    source: Text,
    options: Versioned<lowtide_feed_options>,
    feed: Out<Handle<lowtide_feed>>,
) -> Status {
    give(feed, || {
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

#[repr(C)]
pub struct lowtide_frame {
    pub struct_size: usize,
    /// Bytes on the runtime's device, complete and contiguous. They keep their place in the ring, even after the feed
    /// closes, until the frame and every reference from `lowtide_value_retain` are freed. GPU work that you have
    /// queued by then, in any stream of the runtime's context, ends before they are overwritten.
    pub tensor: *const lowtide_tensor,
    /// Its position in the feed, from 0. A gap means that frames were dropped.
    pub number: i64,
    /// In seconds from the start of the feed.
    pub time: f64,
    /// In a batch, its feed's position in the group.
    pub feed: usize,
}

/// The next frame, or NULL at the end of a file. It waits `timeout` seconds at most, or without limit if that is
/// negative. It fails with `LOWTIDE_ERROR_TIMEOUT` then, and with `LOWTIDE_ERROR_CLOSED` once any thread closes it.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_read(
    feed: Handle<lowtide_feed>,
    timeout: f64,
    frame: Out<Record<lowtide_frame>>,
) -> Status {
    give(frame, || {
        let read = feed.get("the feed")?.feed.read(read_timeout(timeout)?)?;
        Ok(read.map_or_else(Record::default, |frame| Record::new(|parts| lowtide_frame::of(frame, 0, parts))))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_frame_free(frame: Record<lowtide_frame>) {
    freeing(|| frame.free());
}

/// As in messages and memory reports. It never holds a password, and lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_name(feed: Lent<lowtide_feed>) -> *const c_char {
    quietly(|| Ok(feed.get("the feed")?.name.as_ptr().cast()))
}

/// Whether it drops the frames that are not read in time.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_is_live(feed: Lent<lowtide_feed>) -> bool {
    quietly(|| Ok(feed.get("the feed")?.feed.is_live()))
}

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
    /// The pictures that came out of the decoder, and the frames that were read.
    pub decoded: i64,
    pub delivered: i64,
    /// The frames of a live feed that were not read in time.
    pub dropped: i64,
    /// The packets and pictures that were faulty, and those passed over until a key frame.
    pub damaged: i64,
    pub skipped: i64,
    pub reconnects: i64,
    /// "H.264" or "H.265". It and the next three are NULL or 0 while they are unknown.
    pub codec: *const c_char,
    /// Of its frames.
    pub height: i32,
    pub width: i32,
    pub frame_rate: f64,
    /// Why it failed, or why it last lost its camera, or NULL.
    pub last_error: *const c_char,
    pub state: lowtide_feed_state,
    reserved: i32,
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_stats(feed: Lent<lowtide_feed>, report: Out<Record<lowtide_feed_report>>) -> Status {
    give(report, || {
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

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_report_free(report: Record<lowtide_feed_report>) {
    report.free();
}

/// Ends its reads, joins its thread and gives back its memory. Frames stay valid. Closing twice does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_close(feed: Handle<lowtide_feed>) -> Status {
    attempt(|| feed.get("the feed").map(|handle| handle.feed.close()))
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_is_closed(feed: Lent<lowtide_feed>) -> bool {
    quietly(|| Ok(feed.get("the feed")?.feed.is_closed()))
}

/// The feed closes once its handle and its groups have all been freed.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_free(feed: Handle<lowtide_feed>) {
    freeing(|| feed.free());
}

impl lowtide_frame {
    pub(crate) fn of(frame: Frame, feed: usize, parts: &mut Parts) -> Self {
        let stamp = Self::stamp(feed, frame.number(), frame.time());
        Self { tensor: keep(frame.into_tensor(), parts), ..stamp }
    }

    /// With no tensor.
    pub(crate) fn stamp(feed: usize, number: u64, time: Duration) -> Self {
        Self { struct_size: size_of::<Self>(), tensor: null(), number: number as i64, time: time.as_secs_f64(), feed }
    }
}

pub(crate) fn keep(tensor: Tensor<'static>, parts: &mut Parts) -> *const lowtide_tensor {
    parts.shared(lowtide_value::new(Tree::Tensor(tensor)))
}

/// One that is too long to count is no limit either.
pub(crate) fn read_timeout(seconds: f64) -> Result<Option<Duration>> {
    ensure!(!seconds.is_nan(), Input, "a timeout must be a number of seconds, or negative for no limit");
    Ok(Duration::try_from_secs_f64(seconds).ok().filter(|time| time.as_secs() <= u32::MAX.into()))
}
