//! Receives the decoder's pictures, and converts those that are intact into frames in the ring.

use lowtide_error::Result;

use super::clock::Clock;
use super::pending::{Entry, PendingPictures};
use crate::bitstream::DisplayOrientation;
use crate::context::FeedContext;
use crate::conversion::Conversion;
use crate::decoder::{DecoderSetup, Picture};
use crate::format::Format;
use crate::orientation::Orientation;
use crate::ring::Label;
use crate::source::Track;

pub(super) struct Output<'a> {
    pub context: &'a FeedContext,
    pub track: Track,
    pub pending: PendingPictures,
    pub clock: Clock,
    /// The number of frames so far, including those that were dropped because the ring was full.
    pub frames: u64,
    /// The orientation from the stream's latest persistent SEI message.
    pub orientation: Orientation,
}

impl Output<'_> {
    /// Returns the conversion for a picture. As in FFmpeg, the stream's own orientation applies only if the container
    /// states none.
    pub fn conversion(&self, format: &Format, message: Option<DisplayOrientation>) -> Result<Conversion> {
        let mut presentation = self.track.presentation;
        if presentation.orientation == Orientation::UPRIGHT {
            presentation.orientation = message.and_then(|message| message.orientation).unwrap_or(self.orientation);
        }
        Conversion::new(format, presentation, &self.context.options)
    }

    /// Delivers or skips a picture that the decoder has output.
    pub fn handle_picture(&mut self, picture: &mut dyn Picture, setup: &DecoderSetup) -> Result<()> {
        let Some(entry) = self.pending.take_output(picture.ticket()) else { return Ok(()) };
        if let Some(message) = entry.orientation {
            self.orientation = message.orientation.filter(|_| message.persists).unwrap_or(Orientation::UPRIGHT);
        }
        let frame_rate = self.track.frame_rate.or(setup.format.frame_rate);
        if entry.is_intact && entry.is_shown && !self.pending.is_tainted() {
            if self.deliver(picture, &entry, setup, frame_rate)? {
                return Ok(());
            }
        } else if entry.is_intact {
            self.check(picture)?;
        }
        if entry.is_shown {
            // A skipped picture leaves a gap in time, unless it comes before the first frame.
            if self.frames > 0 {
                self.clock.time(entry.time, frame_rate);
            }
            self.count(0, 1);
        }
        Ok(())
    }

    /// Converts the picture into a frame. Returns `false` if the picture turns out to be damaged.
    fn deliver(
        &mut self,
        picture: &mut dyn Picture,
        entry: &Entry,
        setup: &DecoderSetup,
        frame_rate: Option<f64>,
    ) -> Result<bool> {
        let (FeedContext { ring, options, stop, .. }, conversion) =
            (self.context, self.conversion(&setup.format, entry.orientation)?);
        let mut clock = self.clock.clone();
        let time = clock.time(entry.time, frame_rate);
        if ring.is_live && !setup.is_live {
            stop.sleep_until(clock.due(time))?;
        }
        if let Some(mut slot) = ring.acquire_slot()? {
            // SAFETY: the ring allocates its slots from the decoder's device. `Pipeline::configure` sized them for the
            // setup's conversion, and this conversion differs from that only in its orientation.
            let written = unsafe { picture.write(&conversion, &mut *slot.memory) }.and_then(|()| self.check(picture));
            if written.is_err() || self.pending.is_tainted() {
                ring.abandon(slot);
                return written.map(|()| false);
            }
            let (height, width) = conversion.size();
            ring.publish(slot, |number| Label { number, time, height, width, pixels: options.pixels });
        } else {
            // The ring has counted this frame as dropped. It must still be checked, because later pictures may depend
            // on it.
            self.check(picture)?;
        }
        (self.clock, self.frames) = (clock, self.frames + 1);
        Ok(true)
    }

    /// Asks the decoder whether the picture is damaged, and if so taints those that follow. A run of damaged pictures
    /// counts as one damaged place.
    fn check(&mut self, picture: &mut dyn Picture) -> Result<()> {
        if picture.is_damaged()? {
            self.count((!self.pending.is_tainted()).into(), 0);
            self.pending.taint(picture.ticket());
        }
        Ok(())
    }

    pub fn count_withheld(&mut self) {
        let withheld = self.pending.take_withheld();
        self.count(0, withheld);
    }

    pub fn count(&self, damaged: u64, skipped: u64) {
        if damaged + skipped > 0 {
            let ring = &self.context.ring;
            ring.update(|stats| (stats.damaged, stats.skipped) = (stats.damaged + damaged, stats.skipped + skipped));
        }
    }
}
