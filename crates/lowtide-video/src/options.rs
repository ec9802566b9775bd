//! The options of a feed, their defaults and their limits.

use std::path::PathBuf;
use std::time::Duration;

use lowtide_error::{Result, ensure};

use crate::format::{Pixels, Region};

/// The most pixels on either side of a picture or frame.
pub(crate) const MAX_SIDE: usize = 16384;
const MAX_FRAMES: usize = 1024;

/// How a camera sends its pictures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Packets are interleaved in the RTSP connection, which loses none and passes through firewalls.
    #[default]
    Tcp,
    /// Packets are sent as datagrams, which may be lost or reordered.
    Udp,
}

/// The choices for a feed. Start from `default()`, and set the fields that you need.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FeedOptions {
    /// The feed's name in reports and messages. The default is the file's name, or the camera's address without its
    /// password.
    pub name: Option<String>,
    /// The height and width that frames are stretched to. With `None`, frames have the stream's size.
    pub size: Option<(usize, usize)>,
    /// The part of the picture to keep, before it is scaled.
    pub crop: Option<Region>,
    /// The layout of a frame's bytes.
    pub pixels: Pixels,
    /// The size of the ring. It counts both the frames that wait to be read and those that the caller holds.
    pub frames: usize,
    /// How a camera sends its packets.
    pub transport: Transport,
    /// A camera that is silent for this long counts as lost.
    pub timeout: Duration,
    /// Whether a lost camera is tried again, for as long as the feed is open.
    pub reconnect: bool,
    /// The wait before the first new attempt. It doubles with each failure, up to 32 times this.
    pub reconnect_delay: Duration,
    /// Plays a file as a camera would: at its own rate, dropping the frames that are not read in time.
    pub realtime: bool,
    /// Starts a file again at its end. The frames' numbers and times keep rising.
    pub repeat: bool,
    /// Folders in which to look for libavcodec before the system's.
    pub libavcodec_folders: Vec<PathBuf>,
}

impl Default for FeedOptions {
    fn default() -> Self {
        Self {
            name: None,
            size: None,
            crop: None,
            pixels: Pixels::Rgb,
            frames: 3,
            transport: Transport::Tcp,
            timeout: Duration::from_secs(10),
            reconnect: true,
            reconnect_delay: Duration::from_millis(250),
            realtime: false,
            repeat: false,
            libavcodec_folders: Vec::new(),
        }
    }
}

impl FeedOptions {
    /// Sets [`size`](Self::size).
    pub fn with_size(self, height: usize, width: usize) -> Self {
        Self { size: Some((height, width)), ..self }
    }

    /// Sets [`crop`](Self::crop).
    pub fn with_crop(self, crop: Region) -> Self {
        Self { crop: Some(crop), ..self }
    }

    /// Sets [`pixels`](Self::pixels).
    pub fn with_pixels(self, pixels: Pixels) -> Self {
        Self { pixels, ..self }
    }

    /// Sets [`frames`](Self::frames).
    pub fn with_frames(self, frames: usize) -> Self {
        Self { frames, ..self }
    }

    /// Sets [`transport`](Self::transport).
    pub fn with_transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// Sets [`timeout`](Self::timeout).
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let frames = self.frames;
        ensure!((1..=MAX_FRAMES).contains(&frames), Input, "frames must be from 1 to {MAX_FRAMES}, not {frames}");
        for (height, width) in self.size.into_iter().chain(self.crop.map(|crop| (crop.height, crop.width))) {
            ensure!(
                [height, width].iter().all(|side| (1..=MAX_SIDE).contains(side)),
                Input,
                "the sides of a feed's size and crop must be from 1 to {MAX_SIDE}, not {height} by {width}"
            );
        }
        ensure!(
            self.pixels != Pixels::Nv12 || (self.size.is_none() && self.crop.is_none()),
            Input,
            "NV12 frames cannot be cropped or scaled. Ask for RGB or BGR"
        );
        let times = Duration::from_millis(1)..=Duration::from_secs(24 * 60 * 60);
        ensure!(
            times.contains(&self.timeout) && times.contains(&self.reconnect_delay),
            Input,
            "a feed's timeout and reconnect delay must be from a millisecond to a day"
        );
        Ok(())
    }
}
