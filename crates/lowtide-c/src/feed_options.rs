//! Options of feeds
//!
//! This converts the C struct to `FeedOptions`. Zero always stands for the default, which is why some flags are
//! negative, such as `no_reconnect`.

use std::time::Duration;

use lowtide::{FeedOptions, Pixels, Region, Transport};
use lowtide_error::{Result, bail, ensure, error};

use crate::options::{check_reserved, unless_zero};
use crate::pointer::{Extensible, Items, Text, size};

/// How a frame's bytes are arranged.
pub type lowtide_pixels = i32;
/// H x W x 3 bytes, with red first.
pub const LOWTIDE_PIXELS_RGB: lowtide_pixels = 0;
/// H x W x 3 bytes, with blue first, as OpenCV has them.
pub const LOWTIDE_PIXELS_BGR: lowtide_pixels = 1;
/// (H * 3 / 2) x W bytes: the decoder's own samples, for 8-bit 4:2:0 streams. They cannot be cropped or scaled.
pub const LOWTIDE_PIXELS_NV12: lowtide_pixels = 2;

/// How a camera sends its pictures.
pub type lowtide_transport = i32;
pub const LOWTIDE_TRANSPORT_TCP: lowtide_transport = 0;
pub const LOWTIDE_TRANSPORT_UDP: lowtide_transport = 1;

/// How a feed is opened and what its frames look like.
#[repr(C)]
pub struct lowtide_feed_options {
    pub struct_size: usize,
    /// The name for reports and messages. NULL means the file's name, or the camera's address without its password.
    pub name: Text,
    /// The size that frames are stretched to. If both are 0, frames have the stream's size.
    pub height: i32,
    pub width: i32,
    /// The part of the picture to keep, before it is scaled. If all four are 0, the whole picture is kept.
    pub crop_left: i32,
    pub crop_top: i32,
    pub crop_width: i32,
    pub crop_height: i32,
    pub pixels: lowtide_pixels,
    /// The size of the ring, which holds the frames that wait to be read and those that the caller has. 0 means 3.
    pub frames: i32,
    /// A camera that is silent for this many seconds counts as lost. 0 means 10.
    pub timeout: f64,
    /// The seconds before a lost camera is tried again. The delay doubles with each failure. 0 means 0.25.
    pub reconnect_delay: f64,
    /// Folders to search for libavcodec, which decodes on the CPU, before the system's.
    pub libavcodec_folders: Items<Text>,
    pub libavcodec_folder_count: usize,
    pub transport: lowtide_transport,
    /// If nonzero, losing the camera fails the feed.
    pub no_reconnect: i32,
    /// If nonzero, opening returns at once, and a camera that is down is tried again.
    pub no_wait: i32,
    /// If nonzero, a file plays as a camera would: at its own rate, dropping what is not read in time.
    pub realtime: i32,
    /// If nonzero, a file starts again at its end.
    pub repeat: i32,
    reserved: i32,
}

// SAFETY: the struct is `repr(C)`, starts with its size, and holds only numbers and raw pointers, for which any bytes
// are valid.
unsafe impl Extensible for lowtide_feed_options {
    const FIRST_SIZE: usize = 104;
}

pub(crate) fn read_feed_options(given: &lowtide_feed_options) -> Result<FeedOptions> {
    let mut options = FeedOptions::default();
    check_reserved(given.reserved)?;
    options.name = given.name.optional("a feed's name")?.map(str::to_owned);
    let (height, width) = (unless_zero(given.height, "a feed's height")?, unless_zero(given.width, "a feed's width")?);
    ensure!(height.is_some() == width.is_some(), Input, "a feed needs both a height and a width, or neither");
    options.size = height.zip(width);
    let crop = [given.crop_left, given.crop_top, given.crop_width, given.crop_height];
    if crop != [0; 4] {
        let [left, top, width, height] = crop.map(|side| size(side.into(), "a feed's crop"));
        options.crop = Some(Region { left: left?, top: top?, width: width?, height: height? });
    }
    options.pixels = match given.pixels {
        LOWTIDE_PIXELS_RGB => Pixels::Rgb,
        LOWTIDE_PIXELS_BGR => Pixels::Bgr,
        LOWTIDE_PIXELS_NV12 => Pixels::Nv12,
        other => bail!(Input, "{other} is not a lowtide_pixels"),
    };
    options.transport = match given.transport {
        LOWTIDE_TRANSPORT_TCP => Transport::Tcp,
        LOWTIDE_TRANSPORT_UDP => Transport::Udp,
        other => bail!(Input, "{other} is not a lowtide_transport"),
    };
    options.frames = unless_zero(given.frames, "frames")?.unwrap_or(options.frames);
    options.timeout = seconds(given.timeout, "timeout")?.unwrap_or(options.timeout);
    options.reconnect_delay = seconds(given.reconnect_delay, "reconnect_delay")?.unwrap_or(options.reconnect_delay);
    (options.reconnect, options.realtime, options.repeat) =
        (given.no_reconnect == 0, given.realtime != 0, given.repeat != 0);
    for folder in given.libavcodec_folders.get(given.libavcodec_folder_count, "libavcodec_folders")? {
        options.libavcodec_folders.push(folder.path("one of libavcodec_folders")?.to_owned());
    }
    Ok(options)
}

/// Reads a number of seconds. It returns `None` for 0, which stands for the default.
pub(crate) fn seconds(value: f64, what: &str) -> Result<Option<Duration>> {
    let time = Duration::try_from_secs_f64(value)
        .map_err(|_| error!(Input, "{what} must be a number of seconds from 0, not {value}"))?;
    Ok((value != 0.0).then_some(time))
}
