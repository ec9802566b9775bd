//! From the decoder's pictures to frames in the ring.

use lowtide_ir::Result;

use super::clock::Clock;
use super::screen::Screen;
use crate::ring::Label;
use crate::source::Track;
use crate::worker::Worker;
use crate::{DecoderSetup, Picture};

pub(super) struct Output<'a> {
    pub worker: &'a Worker,
    pub track: Track,
    pub screen: Screen,
    pub clock: Clock,
    pub frames: u64,
}

impl Output<'_> {
    pub fn show(&mut self, picture: &mut dyn Picture, setup: &DecoderSetup) -> Result<()> {
        let Some(entry) = self.screen.admit(picture.ticket()) else { return Ok(()) };
        self.check(picture);
        if !entry.is_shown {
            return Ok(());
        }
        let frame_rate = self.track.frame_rate.or(setup.format.frame_rate);
        if self.screen.is_tainted() {
            // It leaves a gap in time, but does not start the clock.
            if self.frames > 0 {
                self.clock.time(entry.time, frame_rate);
            }
            self.count(0, 1);
            return Ok(());
        }
        let (Worker { ring, options, stop, .. }, time) = (self.worker, self.clock.time(entry.time, frame_rate));
        if ring.is_live && !setup.is_live {
            stop.sleep_until(self.clock.due(time))?;
        }
        let Some(mut slot) = ring.vacancy()? else {
            self.frames += 1;
            return Ok(());
        };
        // SAFETY: the ring allocates from the decoder's hardware, and was given this conversion's size.
        if let Err(error) = unsafe { picture.write(&mut *slot.memory) } {
            ring.abandon(slot);
            return Err(error);
        }
        self.check(picture);
        if self.screen.is_tainted() {
            ring.abandon(slot);
            self.count(0, 1);
            return Ok(());
        }
        self.frames += 1;
        let (height, width) = setup.conversion.size();
        ring.publish(slot, |number| Label { number, time, height, width, pixels: options.pixels });
        Ok(())
    }

    /// A run of damaged pictures counts as one place.
    fn check(&mut self, picture: &dyn Picture) {
        if picture.is_damaged() {
            self.count((!self.screen.is_tainted()).into(), 0);
            self.screen.taint(picture.ticket());
        }
    }

    pub fn count_withheld(&mut self) {
        let withheld = self.screen.take_withheld();
        self.count(0, withheld);
    }

    pub fn count(&self, damaged: u64, skipped: u64) {
        if damaged + skipped > 0 {
            let ring = &self.worker.ring;
            ring.update(|stats| (stats.damaged, stats.skipped) = (stats.damaged + damaged, stats.skipped + skipped));
        }
    }
}
