//! The flags that say how `lowtide run` opens videos and cameras, and when it stops.

use std::num::NonZeroU64;
use std::time::Duration;

use clap::{Args, ValueEnum};
use lowtide::{FeedOptions, Image, Interpolation, Region, Transport};

use crate::flags::parse_seconds;

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Videos and cameras")]
pub struct FeedFlags {
    /// Stop after so many frames of each
    #[arg(long, value_name = "COUNT")]
    pub frames: Option<NonZeroU64>,
    /// Stop after so long [default: at the end of the files, or at Ctrl-C]
    #[arg(long, value_parser = parse_seconds)]
    pub seconds: Option<Duration>,
    /// Keep this part of each frame, in pixels
    #[arg(long, value_name = "LEFT,TOP,WIDTH,HEIGHT", value_parser = parse_crop)]
    crop: Option<Region>,
    /// How cameras send their pictures [default: tcp]
    #[arg(long, ignore_case = true)]
    transport: Option<Protocol>,
    /// A camera that is silent for so long counts as lost [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    timeout: Option<Duration>,
    /// Give up on a lost camera
    #[arg(long)]
    no_reconnect: bool,
    /// Play files as cameras would: at their own rate, dropping what the model is too slow for
    #[arg(long)]
    realtime: bool,
    /// Start files again at their end
    #[arg(long)]
    repeat: bool,
    /// Call the model once for each frame, and not on a frame of every feed at once
    #[arg(long)]
    pub no_batch: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Protocol {
    Tcp,
    Udp,
}

impl FeedFlags {
    pub fn any_given(&self) -> bool {
        *self != Self::default()
    }

    /// Tells whether only the user can end the run.
    pub fn is_endless(&self, has_camera: bool) -> bool {
        (has_camera || self.repeat) && self.frames.is_none() && self.seconds.is_none()
    }

    pub fn options(&self, image: Option<&Image>) -> FeedOptions {
        let mut options = FeedOptions::default();
        // If the feed scales exactly as the model would, let it. Its ring is then small, and feeds of all sizes fit one
        // batch.
        let is_plain = |image: &&Image| {
            image.shorter_side.is_none() && image.antialias && image.interpolation == Interpolation::Linear
        };
        (options.size, options.crop) = (image.filter(is_plain).and_then(|image| image.size), self.crop);
        options.transport = if self.transport == Some(Protocol::Udp) { Transport::Udp } else { Transport::Tcp };
        options.timeout = self.timeout.unwrap_or(options.timeout);
        (options.reconnect, options.realtime, options.repeat) = (!self.no_reconnect, self.realtime, self.repeat);
        options
    }
}

fn parse_crop(text: &str) -> Result<Region, &'static str> {
    match text.split(',').map(|number| number.trim().parse().ok()).collect::<Option<Vec<_>>>().as_deref() {
        Some(&[left, top, width, height]) => Ok(Region { left, top, width, height }),
        _ => Err("write four whole numbers, as in 100,50,640,360"),
    }
}
