//! From access units to frames in the ring. It follows changes of format, and keeps damage away from the caller.

mod clock;
mod screen;

use lowtide_ir::{ErrorKind, Result};

use self::clock::Clock;
use self::screen::{Screen, Verdict};
use crate::address::Place;
use crate::bitstream::{Parser, Unit};
use crate::ring::Label;
use crate::source::{Event, Track};
use crate::worker::Worker;
use crate::{Codec, Conversion, Decoder, DecoderSetup, FeedState, Format, Picture, Sink};

/// The touched part of the thread's stack, and the buffers of a file or socket.
const THREAD_BYTES: usize = 512 << 10;
/// An access unit is held by its source, by the parser and by the decoder.
const UNIT_COPIES: usize = 3;

pub(crate) struct Pipeline<'a> {
    parser: Parser,
    decoder: Option<Opened>,
    output: Output<'a>,
    awaits_key: bool,
    /// Joining a camera between key frames is no fault, so what is passed over then is not counted.
    counts_skips: bool,
    /// Stands in for the times that a raw stream lacks.
    units: i64,
    is_playing: bool,
}

struct Opened {
    decoder: Box<dyn Decoder>,
    setup: DecoderSetup,
    decoder_bytes: usize,
    /// What is claimed for one access unit.
    unit_bytes: usize,
}

struct Output<'a> {
    worker: &'a Worker,
    track: Track,
    screen: Screen,
    clock: Clock,
    frames: u64,
}

impl<'a> Pipeline<'a> {
    pub fn new(worker: &'a Worker) -> Self {
        let track = Track::bare(Codec::H264);
        let output = Output { worker, track, screen: Screen::default(), clock: Clock::default(), frames: 0 };
        let parser = Parser::new(track.codec);
        Self { parser, decoder: None, output, awaits_key: true, counts_skips: false, units: 0, is_playing: false }
    }

    pub fn frames(&self) -> u64 {
        self.output.frames
    }

    /// Starts on a new connection, or a new pass over a file.
    pub fn begin(&mut self, track: Track) {
        let is_camera = matches!(self.output.worker.place, Place::Camera(_));
        (self.parser, self.output.track) = (Parser::new(track.codec), track);
        (self.awaits_key, self.counts_skips, self.is_playing) = (true, !is_camera, false);
        self.output.clock.begin(is_camera);
    }

    pub fn accept(&mut self, event: Event) -> Result<()> {
        match event {
            // They let a camera open, or be refused, without waiting for its next key frame.
            Event::Parameters(bytes) => match (self.parser.parse(&bytes), self.parser.only_format()) {
                (Ok(_), Some(format)) if self.decoder.is_none() => self.configure(&format),
                _ => Ok(()),
            },
            Event::Unit { bytes, time, is_shown } => match self.parser.parse(&bytes) {
                Ok(Unit::Picture { format, is_key }) => self.decode(&format, is_key, time, is_shown),
                Ok(Unit::NoPicture) => Ok(()),
                Ok(Unit::Orphan) | Err(_) if self.awaits_key => {
                    self.count(0, self.counts_skips.into());
                    Ok(())
                }
                Ok(Unit::Orphan) | Err(_) => self.recover(1),
            },
            Event::Damage => self.recover(0),
            Event::Cut => self.drain(),
        }
    }

    /// Empties the decoder, which then needs a key frame.
    pub fn drain(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.awaits_key, true) {
            return Ok(());
        }
        let drained = self.with_decoder(|decoder, _, sink| decoder.drain(sink));
        self.output.screen = Screen::default();
        match drained {
            Err(error) if error.kind() == ErrorKind::Feed => self.count(1, 0),
            other => other?,
        }
        Ok(())
    }

    fn recover(&mut self, skipped: u64) -> Result<()> {
        self.count(1, skipped);
        self.drain()
    }

    fn count(&self, damaged: u64, skipped: u64) {
        self.output.count(damaged, skipped);
    }

    fn decode(&mut self, format: &Format, is_key: bool, time: Option<i64>, is_shown: bool) -> Result<()> {
        if self.awaits_key || self.decoder.as_ref().is_none_or(|opened| opened.setup.format != *format) {
            self.drain()?;
            if !is_key {
                self.count(0, (self.counts_skips && is_shown).into());
                return Ok(());
            }
            self.configure(format)?;
            (self.awaits_key, self.counts_skips) = (false, true);
        }
        self.claim_unit()?;
        self.units += 1;
        self.output.clock.has_stamps = time.is_some();
        let time = time.unwrap_or(self.units);
        self.output.screen.expect(time, is_key, is_shown);
        match self.with_decoder(|decoder, unit, sink| decoder.decode(unit, time, sink)) {
            Err(error) if error.kind() == ErrorKind::Feed => {
                self.output.screen.expect(time, false, false);
                self.recover(1)
            }
            other => other,
        }
    }

    fn with_decoder(&mut self, work: impl FnOnce(&mut dyn Decoder, &[u8], &mut Sink) -> Result<()>) -> Result<()> {
        let Some(Opened { decoder, setup, .. }) = &mut self.decoder else { return Ok(()) };
        work(&mut **decoder, self.parser.unit(), &mut |picture| self.output.show(picture, setup))
    }

    /// Has a decoder and a ring for `format`. The old decoder goes first, so the two are never held together.
    fn configure(&mut self, format: &Format) -> Result<()> {
        let Worker { options, host, ring, .. } = self.output.worker;
        let conversion = Conversion::new(format, self.output.track.presentation, options)?;
        let setup = DecoderSetup { format: *format, conversion, is_live: ring.is_live && !options.realtime };
        if self.decoder.as_ref().is_none_or(|opened| opened.setup != setup) {
            self.decoder = None;
            let decoder_bytes = host.hardware.decoder_bytes(&setup)?;
            // Few key frames take more than a bit for each pixel.
            let unit_bytes = format.coded_width * format.coded_height / 8;
            let (codec, width, height) = (format.codec, format.visible.width, format.visible.height);
            let what = format!("a decoder of {width}x{height} {codec} and {} frames", options.frames);
            ring.reserve(conversion.bytes(), decoder_bytes + self.host_bytes(unit_bytes), &what)?;
            let decoder = host.hardware.open_decoder(&setup)?;
            self.decoder = Some(Opened { decoder, setup, decoder_bytes, unit_bytes });
        }
        let is_new_connection = !std::mem::replace(&mut self.is_playing, true);
        ring.update(|stats| {
            let has_returned = is_new_connection && stats.state == FeedState::Connecting && stats.size.is_some();
            stats.reconnects += u64::from(has_returned);
            (stats.state, stats.codec, stats.size) = (FeedState::Playing, Some(format.codec), Some(conversion.size()));
            stats.frame_rate = self.output.track.frame_rate.or(format.frame_rate);
        });
        Ok(())
    }

    fn claim_unit(&mut self) -> Result<()> {
        let unit_bytes = self.parser.unit().len();
        let host_bytes = self.host_bytes(unit_bytes);
        if let Some(opened) = self.decoder.as_mut().filter(|opened| opened.unit_bytes < unit_bytes) {
            self.output.worker.ring.claim_beside_slots(opened.decoder_bytes + host_bytes)?;
            opened.unit_bytes = unit_bytes;
        }
        Ok(())
    }

    fn host_bytes(&self, unit_bytes: usize) -> usize {
        if self.output.worker.host.hardware.is_host() { THREAD_BYTES + UNIT_COPIES * unit_bytes } else { 0 }
    }
}

impl Output<'_> {
    fn show(&mut self, picture: &mut dyn Picture, setup: &DecoderSetup) -> Result<()> {
        let verdict = self.screen.judge(picture.time(), picture.is_damaged());
        if verdict == Verdict::Hidden {
            return Ok(());
        }
        let Worker { ring, options, stop, .. } = self.worker;
        let time = self.clock.time(picture.time(), self.track.frame_rate.or(setup.format.frame_rate));
        if verdict != Verdict::Sound {
            self.count((verdict == Verdict::Damaged).into(), 1);
            return Ok(());
        }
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
        if self.screen.judge(picture.time(), picture.is_damaged()) == Verdict::Damaged {
            ring.abandon(slot);
            self.count(1, 1);
            return Ok(());
        }
        self.frames += 1;
        let (height, width) = setup.conversion.size();
        ring.publish(slot, |number| Label { number, time, height, width, pixels: options.pixels });
        Ok(())
    }

    fn count(&self, damaged: u64, skipped: u64) {
        self.worker
            .ring
            .update(|stats| (stats.damaged, stats.skipped) = (stats.damaged + damaged, stats.skipped + skipped));
    }
}
