//! Gathers a camera's NAL units into access units.
//!
//! A unit has certainly ended when the next one begins, but waiting for that costs a frame of latency. RTP's marker bit
//! tells sooner, but RFC 6184 forbids relying on it, and some cameras set it on every slice or packet. So the marker is
//! believed once it has proved right on a key picture, which has the most slices, and never again once it has been wrong.

use std::collections::VecDeque;

use crate::Codec;
use crate::bitstream::{Role, append_nal, nal_units};
use crate::source::Event;

/// A camera that sends no IDR pictures proves its marker on so many others.
const PICTURES_AS_PROOF: usize = 50;

#[derive(Clone, Copy, PartialEq)]
enum Marker {
    /// It has been right on so many pictures.
    Unproved(usize),
    Proved,
    Wrong,
}

pub(crate) struct Units {
    codec: Codec,
    bytes: Vec<u8>,
    time: i64,
    /// Those of the unit that is growing, and of the one before.
    slices: usize,
    last_slices: usize,
    is_key: bool,
    /// A marker has come since the last slice.
    is_marked: bool,
    marker: Marker,
    pub events: VecDeque<Event>,
}

impl Units {
    pub fn new(codec: Codec, first: Event) -> Self {
        Self {
            codec,
            bytes: Vec::new(),
            time: 0,
            slices: 0,
            last_slices: 0,
            is_key: false,
            is_marked: false,
            marker: Marker::Unproved(0),
            events: VecDeque::from([first]),
        }
    }

    /// The unit that is growing.
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Called for each packet, before its contents.
    pub fn set_time(&mut self, time: i64) {
        if time != self.time {
            self.finish();
            (self.time, self.is_marked) = (time, false);
        }
    }

    /// Takes whole NAL units with their start codes. Some cameras pack several into what they send as one.
    pub fn add(&mut self, bytes: &[u8]) {
        for nal in nal_units(self.codec, bytes) {
            if self.slices > 0 && self.codec.starts_unit(nal) {
                self.finish();
            }
            if self.codec.role(nal) == Role::Slice {
                if self.is_marked && !self.codec.starts_unit(nal) {
                    self.marker = Marker::Wrong;
                }
                (self.slices, self.is_marked) = (self.slices + 1, false);
                self.is_key |= self.codec.is_key_slice(nal);
            }
            append_nal(&mut self.bytes, nal);
        }
    }

    /// Called after a NAL unit whose last packet has the marker bit. Markers on parameter sets are common, and harmless.
    pub fn mark(&mut self) {
        if self.slices > 0 {
            self.is_marked = true;
            if self.marker == Marker::Proved {
                self.finish();
            }
        }
    }

    /// Whether the unit that is growing would be taken as whole if nothing more came.
    fn seems_whole(&self) -> bool {
        self.slices > 0 && self.is_marked && (self.marker != Marker::Wrong || self.slices == self.last_slices)
    }

    /// The stream has paused or broken off, so the next unit cannot show where this one ends.
    pub fn flush(&mut self) {
        if self.seems_whole() {
            self.give();
        }
    }

    /// Some of the stream is missing here.
    pub fn lose(&mut self) {
        (self.bytes, self.slices, self.is_key, self.is_marked) = (Vec::new(), 0, false, false);
        self.events.push_back(Event::Damage);
    }

    fn finish(&mut self) {
        if let Marker::Unproved(pictures) = self.marker
            && self.seems_whole()
        {
            let is_proof = self.is_key || pictures >= PICTURES_AS_PROOF;
            self.marker = if is_proof { Marker::Proved } else { Marker::Unproved(pictures + 1) };
        }
        self.give();
    }

    fn give(&mut self) {
        if self.slices > 0 {
            (self.last_slices, self.is_key) = (std::mem::take(&mut self.slices), false);
        }
        if !self.bytes.is_empty() {
            let bytes = std::mem::take(&mut self.bytes);
            self.events.push_back(Event::Unit { bytes, time: Some(self.time), is_shown: true });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The units that are ready after each slice, in a stream of three pictures with two slices each.
    fn ready(is_marked: fn(usize, usize) -> bool) -> Vec<usize> {
        let (mut units, mut counts) = (Units::new(Codec::H264, Event::Cut), Vec::new());
        for (picture, slice) in (0..3).flat_map(|picture| [(picture, 0), (picture, 1)]) {
            units.set_time(picture as i64);
            units.add(&[0, 0, 1, if picture == 0 { 0x65 } else { 0x41 }, [0x88, 0x48][slice]]);
            if is_marked(picture, slice) {
                units.mark();
            }
            counts.push(units.events.len() - 1);
        }
        counts
    }

    #[test]
    fn a_marker_that_is_right_saves_the_wait_for_the_next_picture() {
        assert_eq!(ready(|_, slice| slice == 1), [0, 0, 1, 2, 2, 3]);
    }

    #[test]
    fn a_marker_that_is_wrong_is_ignored() {
        assert_eq!(ready(|_, _| true), [0, 0, 1, 1, 2, 2]);
        assert_eq!(ready(|_, _| false), [0, 0, 1, 1, 2, 2]);
        // The picture on which it first fails is cut in two, and found damaged later.
        assert_eq!(ready(|picture, slice| picture > 0 || slice == 1), [0, 0, 2, 2, 3, 3]);
    }
}
