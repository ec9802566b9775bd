//! Decodes a source's access units into frames in the ring, follows changes of format, and withholds damaged pictures.
//!
//! Each access unit passes through these stages:
//!
//! 1. The [`Parser`] reads its headers.
//! 2. [`layout`], [`cadence`] and [`references`] check that nothing before it or in it was lost.
//! 3. It gets a ticket, which numbers the pictures in decoding order, and is recorded in [`pending`].
//! 4. The decoder outputs its picture some time later, and [`output`] converts that into the ring if it is intact.
//!
//! After any loss the decoder is drained, and access units are skipped until the next key picture.

mod cadence;
mod clock;
mod layout;
mod output;
mod pending;
mod references;

use lowtide_error::{ErrorKind, Result, ensure};

use self::cadence::Cadence;
use self::clock::Clock;
use self::layout::SliceLayout;
use self::output::Output;
use self::pending::{Entry, PendingPictures};
use self::references::{Assessment, Integrity, Loss, Tracker};
use crate::address::Place;
use crate::bitstream::{Coded, Damaged, DisplayOrientation, Parser, Unit};
use crate::context::FeedContext;
use crate::decoder::{Decoder, DecoderSetup, Sink};
use crate::format::{Codec, Format};
use crate::orientation::{Orientation, slanted};
use crate::source::{Event, Track};
use crate::stats::FeedState;
use crate::thread_memory::ThreadMemory;

pub(crate) struct Pipeline<'a> {
    parser: Parser,
    thread_memory: &'a ThreadMemory<'a>,
    references: Tracker,
    layout: SliceLayout,
    cadence: Cadence,
    decoder: Option<Opened>,
    output: Output<'a>,
    /// Whether the decoder is empty, so that it can only start at a key picture.
    awaits_key: bool,
    /// Whether skipped pictures are counted. Joining a camera between key frames is not a fault, so the pictures before
    /// its first key frame are not.
    counts_skips: bool,
    /// The ticket of the last picture that went to the decoder.
    ticket: i64,
    /// Whether the current connection or pass has configured the decoder yet.
    is_playing: bool,
}

struct Opened {
    decoder: Box<dyn Decoder>,
    setup: DecoderSetup,
}

impl<'a> Pipeline<'a> {
    pub fn new(context: &'a FeedContext, thread_memory: &'a ThreadMemory<'a>) -> Self {
        let track = Track::bare(Codec::H264);
        let output = Output {
            context,
            track,
            pending: PendingPictures::default(),
            clock: Clock::default(),
            frames: 0,
            orientation: Orientation::UPRIGHT,
        };
        let parser = Parser::new(track.codec);
        Self {
            parser,
            thread_memory,
            references: Tracker::default(),
            layout: SliceLayout::default(),
            cadence: Cadence::default(),
            decoder: None,
            output,
            awaits_key: true,
            counts_skips: false,
            ticket: 0,
            is_playing: false,
        }
    }

    /// Returns the number of frames that have been produced so far.
    pub fn frames(&self) -> u64 {
        self.output.frames
    }

    fn is_camera(&self) -> bool {
        matches!(self.output.context.place, Place::Camera(_))
    }

    /// Starts on a new connection, or a new pass over a file.
    pub fn begin(&mut self, track: Track) {
        let is_camera = self.is_camera();
        (self.layout, self.output.orientation) = (SliceLayout::default(), Orientation::UPRIGHT);
        (self.parser, self.output.track) = (Parser::new(track.codec), track);
        (self.awaits_key, self.counts_skips, self.is_playing) = (true, !is_camera, false);
        self.cadence = Cadence::default();
        self.output.clock.begin(is_camera);
    }

    /// Handles the source's next event.
    pub fn accept(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Parameters(bytes) => {
                self.parser.parse(&bytes).ok();
                // Parameter sets from the SDP let a camera open without waiting for its next key frame. They may be
                // left over from earlier settings, though, so an error is ignored until that key frame confirms it.
                if let Some(format) = self.parser.only_format().filter(|_| self.is_camera() && self.decoder.is_none()) {
                    self.configure(&format, None, 0).ok();
                }
                Ok(())
            }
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

    /// Takes the bytes by value, so that the source's copy is freed before the decoder makes its own.
    fn parse(&mut self, bytes: Vec<u8>) -> Result<Unit, Damaged> {
        self.parser.parse(&bytes)
    }

    /// Outputs the pictures that are still in the decoder. Decoding then resumes at the next key picture.
    pub fn drain(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.awaits_key, true) {
            return Ok(());
        }
        let drained = self.with_decoder(|decoder, sink| decoder.drain(sink));
        self.references = Tracker::default();
        self.output.pending.clear();
        self.output.count_withheld();
        match drained {
            Err(error) if error.kind() == ErrorKind::Feed => self.count(1, 0),
            other => other?,
        }
        Ok(())
    }

    /// Counts one damaged place and `skipped` frames, and drains the decoder.
    fn recover(&mut self, skipped: u64) -> Result<()> {
        self.count(1, skipped);
        self.drain()
    }

    fn count(&self, damaged: u64, skipped: u64) {
        self.output.count(damaged, skipped);
    }

    fn decode(&mut self, picture: &Coded, time: Option<i64>, is_shown: bool) -> Result<()> {
        let orientation = picture.messages.orientation;
        if orientation.is_some_and(|message| message.orientation.is_none()) {
            return Err(slanted());
        }
        if self.cadence.follows_lost_idr(picture, time) && !self.awaits_key {
            self.recover(0)?;
        }
        if !self.output.context.host.hardware.notices_missing_slices() && self.layout.lacks_slice(picture) {
            return self.recover(is_shown.into());
        }
        let Some(assessment) = self.assess(picture)?.filter(|assessment| assessment.integrity != Integrity::Unused)
        else {
            self.count(0, (self.counts_skips && is_shown).into());
            return Ok(());
        };
        self.thread_memory.charge_unit(picture.bytes.len())?;
        let is_intact = assessment.integrity == Integrity::Intact;
        if !assessment.is_second_field {
            self.ticket += 1;
            let (ticket, intact_since) = (self.ticket, assessment.intact_since);
            self.output.pending.insert(Entry { ticket, time, is_shown, is_intact, orientation, intact_since });
        } else if !is_intact {
            self.output.pending.mark_broken(self.ticket);
        }
        let (ticket, mut is_damaged) = (self.ticket, false);
        let decoded = self.with_decoder(|decoder, sink| {
            decoder.decode(&picture.bytes, ticket, sink).map(|()| is_damaged = decoder.has_concealed_damage())
        });
        self.output.count_withheld();
        match decoded {
            Err(error) if error.kind() != ErrorKind::Feed => Err(error),
            Err(_) => self.reject_last(),
            Ok(()) if is_damaged && assessment.integrity != Integrity::Broken => self.reject_last(),
            Ok(()) => Ok(()),
        }
    }

    /// Adds a picture to the reference tracker, or restarts decoding at it. Returns `None` if neither is possible, in
    /// which case the picture must be skipped.
    fn assess(&mut self, picture: &Coded) -> Result<Option<Assessment>> {
        let has_new_format = self.decoder.as_ref().is_none_or(|opened| opened.setup.format != picture.format);
        // A plain I picture does not repair damage by itself. Restarting the tracker there lets it work out which of
        // the following pictures are intact.
        let is_unrepaired = self.output.pending.tainted_by().is_some_and(|ticket| !self.references.repairs(ticket));
        if has_new_format || picture.follows_cut || (picture.is_plain_intra() && is_unrepaired) {
            self.drain()?;
        }
        if !self.awaits_key {
            match self.references.add(picture, self.ticket + 1) {
                Ok(assessment) => return Ok(Some(assessment)),
                Err(Loss::Picture) => self.recover(0)?,
                Err(Loss::Field) => self.reject_last()?,
            }
            // A recovery point directly after a loss cannot be trusted, because it may belong to the missing picture.
            if picture.starts_refresh() {
                return Ok(None);
            }
        }
        if !picture.is_key {
            return Ok(None);
        }
        self.configure(&picture.format, picture.messages.orientation, picture.bytes.len())?;
        (self.awaits_key, self.counts_skips) = (false, true);
        if picture.starts_refresh() {
            match self.stand_in_for_references(picture) {
                Err(error) if error.kind() == ErrorKind::Feed => return self.recover(0).map(|()| None),
                other => other?,
            }
        }
        Ok(self.references.add(picture, self.ticket + 1).ok())
    }

    /// Decodes grey frames in place of the references that a gradual refresh lacks. They are not recorded as pending,
    /// so none of them is shown.
    fn stand_in_for_references(&mut self, picture: &Coded) -> Result<()> {
        for distance in (1..=picture.format.reference_frames as u32).rev() {
            let Some(unit) = self.parser.stand_in(picture, distance) else { break };
            self.ticket += 1;
            let ticket = self.ticket;
            self.with_decoder(|decoder, sink| {
                decoder.decode(&unit, ticket, sink)?;
                ensure!(!decoder.has_concealed_damage(), Feed, "the decoder did not take a stand-in for a reference");
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Discards the picture that was decoded last. The other pictures in the decoder went in before it, so they do not
    /// depend on it and are still delivered.
    fn reject_last(&mut self) -> Result<()> {
        match self.output.pending.withdraw(self.ticket) {
            Some(entry) => self.recover(entry.is_shown.into()),
            // The picture has already been output, and its damage was counted then.
            None if self.output.pending.is_tainted() => self.drain(),
            None => self.recover(0),
        }
    }

    fn with_decoder(&mut self, work: impl FnOnce(&mut dyn Decoder, &mut Sink) -> Result<()>) -> Result<()> {
        let Some(Opened { decoder, setup }) = &mut self.decoder else { return Ok(()) };
        work(&mut **decoder, &mut |picture| self.output.handle_picture(picture, setup))
    }

    /// Ensures that the decoder and the ring suit `format`. An old decoder is dropped before the new one is opened, so
    /// the two never take memory at the same time.
    fn configure(&mut self, format: &Format, orientation: Option<DisplayOrientation>, unit_bytes: usize) -> Result<()> {
        let FeedContext { options, host, ring, .. } = self.output.context;
        let conversion = self.output.conversion(format, orientation)?;
        let setup = DecoderSetup { format: *format, conversion, is_live: ring.is_live && !options.realtime };
        if self.decoder.as_ref().is_none_or(|opened| opened.setup != setup) {
            self.decoder = None;
            let decoder_bytes = host.hardware.decoder_bytes(&setup)?;
            // Charge for a typical key frame in advance. Few take more than one bit for each pixel.
            let unit_bytes = unit_bytes.max(format.coded_width * format.coded_height / 8);
            let (codec, width, height) = (format.codec, format.visible.width, format.visible.height);
            let what = format!("a decoder of {width}x{height} {codec} and {} frames", options.frames);
            self.thread_memory.reserve(decoder_bytes, conversion.bytes(), unit_bytes, &what)?;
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
