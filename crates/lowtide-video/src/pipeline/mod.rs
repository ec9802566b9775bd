//! From access units to frames in the ring. It follows changes of format, and keeps damage away from the caller.

mod chain;
mod clock;
mod output;
mod screen;

use lowtide_ir::{ErrorKind, Result};

use self::chain::Chain;
use self::clock::Clock;
use self::output::Output;
use self::screen::{Entry, Screen};
use crate::address::Place;
use crate::bitstream::{Coded, Damaged, Parser, Unit};
use crate::budget::Budget;
use crate::source::{Event, Track};
use crate::worker::Worker;
use crate::{Codec, Conversion, Decoder, DecoderSetup, FeedState, Format, Sink};

pub(crate) struct Pipeline<'a> {
    parser: Parser,
    budget: &'a Budget<'a>,
    chain: Chain,
    decoder: Option<Opened>,
    output: Output<'a>,
    awaits_key: bool,
    /// Joining a camera between key frames is no fault, so what is passed over then is not counted.
    counts_skips: bool,
    /// That of the last picture that went to the decoder.
    ticket: i64,
    is_playing: bool,
}

struct Opened {
    decoder: Box<dyn Decoder>,
    setup: DecoderSetup,
}

impl<'a> Pipeline<'a> {
    pub fn new(worker: &'a Worker, budget: &'a Budget<'a>) -> Self {
        let track = Track::bare(Codec::H264);
        let output = Output { worker, track, screen: Screen::default(), clock: Clock::default(), frames: 0 };
        let parser = Parser::new(track.codec);
        Self {
            parser,
            budget,
            chain: Chain::default(),
            decoder: None,
            output,
            awaits_key: true,
            counts_skips: false,
            ticket: 0,
            is_playing: false,
        }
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
                (Ok(_), Some(format)) if self.decoder.is_none() => self.configure(&format, 0),
                _ => Ok(()),
            },
            Event::Unit { bytes, time, is_shown } => match self.parse(bytes) {
                Ok(Unit::Picture(picture)) => self.decode(&picture, time, is_shown),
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

    /// Lets go of the source's copy before the decoder makes its own.
    fn parse(&mut self, bytes: Vec<u8>) -> Result<Unit, Damaged> {
        self.parser.parse(&bytes)
    }

    /// Empties the decoder, which then needs a key frame.
    pub fn drain(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.awaits_key, true) {
            return Ok(());
        }
        let drained = self.with_decoder(|decoder, sink| decoder.drain(sink));
        self.chain = Chain::default();
        self.output.screen.clear();
        self.output.count_withheld();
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

    fn decode(&mut self, picture: &Coded, time: Option<i64>, is_shown: bool) -> Result<()> {
        let Coded { bytes, format, is_key, order, .. } = picture;
        if self.chain.is_broken_by(picture) {
            self.recover(0)?;
        }
        if self.awaits_key || self.decoder.as_ref().is_none_or(|opened| opened.setup.format != *format) {
            self.drain()?;
            if !is_key {
                self.count(0, (self.counts_skips && is_shown).into());
                return Ok(());
            }
            self.configure(format, bytes.len())?;
            (self.awaits_key, self.counts_skips) = (false, true);
            if order.is_some_and(|order| !order.is_idr) {
                // What came before it is missing, and the first pictures may need that.
                self.output.screen.taint(self.ticket);
            }
        }
        self.budget.make_room(bytes.len())?;
        let link = self.chain.add(picture, self.ticket + 1);
        if !link.is_second_field {
            self.ticket += 1;
            self.output.screen.expect(Entry { ticket: self.ticket, time, is_shown, sound_since: link.sound_since });
        }
        let (ticket, mut is_damaged) = (self.ticket, false);
        let decoded = self.with_decoder(|decoder, sink| {
            decoder
                .decode(bytes, ticket, sink)
                .map(|()| is_damaged = decoder.has_concealed_damage() && !link.is_leading)
        });
        self.output.count_withheld();
        match decoded {
            Err(error) if error.kind() == ErrorKind::Feed => self.reject_last(),
            Ok(()) if is_damaged => self.reject_last(),
            other => other,
        }
    }

    /// The others that are in the decoder went in before the damaged picture, so they do not depend on it.
    fn reject_last(&mut self) -> Result<()> {
        match self.output.screen.withdraw(self.ticket) {
            Some(entry) => self.recover(entry.is_shown.into()),
            // It has come out already, and was counted then.
            None if self.output.screen.is_tainted() => self.drain(),
            None => self.recover(0),
        }
    }

    fn with_decoder(&mut self, work: impl FnOnce(&mut dyn Decoder, &mut Sink) -> Result<()>) -> Result<()> {
        let Some(Opened { decoder, setup }) = &mut self.decoder else { return Ok(()) };
        work(&mut **decoder, &mut |picture| self.output.show(picture, setup))
    }

    /// Has a decoder and a ring for `format`. The old decoder goes first, so the two are never held together.
    fn configure(&mut self, format: &Format, unit_bytes: usize) -> Result<()> {
        let Worker { options, host, ring, .. } = self.output.worker;
        let conversion = Conversion::new(format, self.output.track.presentation, options)?;
        let setup = DecoderSetup { format: *format, conversion, is_live: ring.is_live && !options.realtime };
        if self.decoder.as_ref().is_none_or(|opened| opened.setup != setup) {
            self.decoder = None;
            let decoder_bytes = host.hardware.decoder_bytes(&setup)?;
            // Few key frames take more than a bit for each pixel.
            let unit_bytes = unit_bytes.max(format.coded_width * format.coded_height / 8);
            let (codec, width, height) = (format.codec, format.visible.width, format.visible.height);
            let what = format!("a decoder of {width}x{height} {codec} and {} frames", options.frames);
            self.budget.reserve(decoder_bytes, conversion.bytes(), unit_bytes, &what)?;
            let decoder = host.hardware.open_decoder(&setup)?;
            self.decoder = Some(Opened { decoder, setup });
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
}
