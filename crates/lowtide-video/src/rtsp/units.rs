//! Groups a camera's NAL units into access units.
//!
//! An access unit has certainly ended when the next one begins, but waiting for that adds a frame of latency. RTP's
//! marker bit signals the end sooner. However, RFC 6184 forbids relying on it, and some cameras set it on every slice
//! or packet. So the marker is trusted once it has been right on a key picture, which has the most slices, and never
//! again once it has been wrong.

use std::collections::VecDeque;

use crate::bitstream::{Role, append_nal, nal_units};
use crate::format::Codec;
use crate::source::Event;

/// If a camera sends no IDR pictures, its marker is trusted after being right on this many other pictures.
const PICTURES_AS_PROOF: usize = 50;

/// How far the camera's marker bit can be trusted.
#[derive(Clone, Copy, PartialEq)]
enum Marker {
    /// It has been right on this many pictures, which is not enough yet.
    Unproved(usize),
    Proved,
    Wrong,
}

pub(crate) struct Units {
    codec: Codec,
    bytes: Vec<u8>,
    time: i64,
    /// The number of slices in the current access unit. `last_slices` is the number in the previous one.
    slices: usize,
    last_slices: usize,
    is_key: bool,
    /// Whether a marker bit has arrived since the last slice.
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

    /// Returns the bytes in the current access unit.
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Sets the timestamp of the packet whose contents come next. A new timestamp ends the current access unit.
    pub fn set_time(&mut self, time: i64) {
        if time != self.time {
            self.finish();
            (self.time, self.is_marked) = (time, false);
        }
    }

    /// Adds complete NAL units in Annex B form. They are split again here, because some cameras send several as one.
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

    /// Notes a marker bit on the last packet of a NAL unit. Markers on parameter sets are common, and are ignored.
    pub fn mark(&mut self) {
        if self.slices > 0 {
            self.is_marked = true;
            if self.marker == Marker::Proved {
                self.finish();
            }
        }
    }

    /// Whether the current access unit should be taken as complete if nothing more arrives.
    fn seems_whole(&self) -> bool {
        self.slices > 0 && self.is_marked && (self.marker != Marker::Wrong || self.slices == self.last_slices)
    }

    /// Emits the current access unit if it seems complete. It is called when the stream has paused or broken off, so
    /// that no next unit can show where this one ends.
    pub fn flush(&mut self) {
        if self.seems_whole() {
            self.emit();
        }
    }

    /// Discards the current access unit, and reports that part of the stream is missing.
    pub fn lose(&mut self) {
        (self.bytes, self.slices, self.is_key, self.is_marked) = (Vec::new(), 0, false, false);
        self.events.push_back(Event::Damage);
    }

    /// Emits the current access unit at its known end, and credits the marker if it predicted that end.
    fn finish(&mut self) {
        if let Marker::Unproved(pictures) = self.marker
            && self.seems_whole()
        {
            let is_proof = self.is_key || pictures >= PICTURES_AS_PROOF;
            self.marker = if is_proof { Marker::Proved } else { Marker::Unproved(pictures + 1) };
        }
        self.emit();
    }

    fn emit(&mut self) {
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

    /// Returns how many access units are ready after each slice, in a stream of three pictures with two slices each.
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
        // The picture on which the marker first fails is split in two. The parser later finds it damaged.
        assert_eq!(ready(|picture, slice| picture > 0 || slice == 1), [0, 0, 2, 2, 3, 3]);
    }
}
