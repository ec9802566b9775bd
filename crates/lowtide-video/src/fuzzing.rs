//! Runs every parser of this crate over bytes in memory, without a decoder. The fuzzer and the damage tests use it.

use std::time::Instant;

use lowtide_error::{Result, error};

use crate::address::{Address, is_camera};
use crate::bitstream::{Parser, Unit};
use crate::conversion::Conversion;
use crate::file::{self, Reader, Storage};
use crate::options::FeedOptions;
use crate::rtsp::message::{self, Message};
use crate::rtsp::reorder::JitterBuffer;
use crate::rtsp::rtp::Assembler;
use crate::rtsp::sdp;
use crate::source::{Event, Track};

/// The work must be bounded, because an edit list can play a small file a thousand times over.
const MAX_EVENTS: usize = 10_000;

impl Storage for &[u8] {
    fn read(&self, bytes: &mut [u8], at: u64) -> Result<()> {
        let source = self.get(at as usize..).and_then(|rest| rest.get(..bytes.len()));
        source.map(|source| bytes.copy_from_slice(source)).ok_or_else(|| error!(Internal, "a read leaves the file"))
    }
}

/// Parses `bytes` and counts the pictures in them. Their start decides whether they are taken as a camera's side of an
/// RTSP conversation, a camera's address or a file.
pub fn count_pictures(bytes: &[u8]) -> Result<usize> {
    if bytes.starts_with(b"RTSP/") {
        return count_in_conversation(bytes);
    }
    if let Some(text) = str::from_utf8(bytes).ok().filter(|text| is_camera(text.as_ref())) {
        return Address::parse(text.as_ref()).map(|_| 0);
    }
    let mut source = file::open(Reader::new(&bytes, bytes.len() as u64))?;
    let mut counter = Counter::new(source.track());
    for _ in 0..MAX_EVENTS {
        let Some(event) = source.next()? else { break };
        counter.accept(event)?;
    }
    Ok(counter.pictures)
}

fn count_in_conversation(mut bytes: &[u8]) -> Result<usize> {
    let (mut playing, mut reorder, now) = (None, JitterBuffer::default(), Instant::now());
    while let Some((message, len)) = message::parse(bytes)? {
        bytes = &bytes[len..];
        match (message, &mut playing) {
            (Message::Response(response), None) if !response.body.is_empty() => {
                let base = response.header("Content-Base").unwrap_or_default();
                let stream = sdp::parse(&String::from_utf8_lossy(&response.body), base)?;
                playing = Some((Assembler::new(&stream), Counter::new(Track::bare(stream.codec))));
            }
            (Message::Packet { channel: 0, bytes }, Some((assembler, counter))) => {
                reorder.push(&bytes, now);
                std::iter::from_fn(|| reorder.pop(now)).for_each(|packet| assembler.accept(&packet));
                assembler.units.events.drain(..).try_for_each(|event| counter.accept(event))?;
            }
            _ => {}
        }
    }
    Ok(playing.map_or(0, |(_, counter)| counter.pictures))
}

struct Counter {
    track: Track,
    parser: Parser,
    pictures: usize,
}

impl Counter {
    fn new(track: Track) -> Self {
        Self { track, parser: Parser::new(track.codec), pictures: 0 }
    }

    fn accept(&mut self, event: Event) -> Result<()> {
        if let Event::Parameters(bytes) | Event::Unit { bytes, .. } = event
            && let Ok(Unit::Picture(picture)) = self.parser.parse(&bytes)
        {
            Conversion::new(&picture.format, self.track.presentation, &FeedOptions::default())?;
            self.pictures += 1;
        }
        Ok(())
    }
}
