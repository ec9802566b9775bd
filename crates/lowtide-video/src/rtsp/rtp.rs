//! From RTP packets (RFC 3550) to access units of H.264 (RFC 6184) and H.265 (RFC 7798).

use std::collections::VecDeque;

use super::sdp::Stream;
use crate::Codec;
use crate::bitstream::{Damaged, append_nal, prefixed};
use crate::source::{Event, MAX_UNIT_BYTES, microseconds};

pub(crate) struct Packet<'a> {
    pub sequence: u16,
    payload_type: u8,
    ends_unit: bool,
    stamp: u32,
    payload: &'a [u8],
}

impl<'a> Packet<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (&[flags, kind, s0, s1, t0, t1, t2, t3, ..], mut payload) = bytes.split_first_chunk::<12>()?;
        payload.split_off(..4 * usize::from(flags & 0x0f))?;
        if flags & 0x10 != 0 {
            let extension = payload.split_off(..4)?;
            payload.split_off(..4 * usize::from(u16::from_be_bytes([extension[2], extension[3]])))?;
        }
        if flags & 0x20 != 0 {
            payload = &payload[..payload.len().checked_sub(usize::from(*payload.last()?))?];
        }
        (flags >> 6 == 2).then_some(Self {
            sequence: u16::from_be_bytes([s0, s1]),
            payload_type: kind & 0x7f,
            ends_unit: kind & 0x80 != 0,
            stamp: u32::from_be_bytes([t0, t1, t2, t3]),
            payload,
        })
    }
}

pub(crate) struct Assembler {
    codec: Codec,
    payload_type: u8,
    clock_rate: u64,
    next_sequence: Option<u16>,
    /// The last packet's stamp, and the same without wrapping.
    stamp: Option<(u32, i64)>,
    unit: Vec<u8>,
    is_in_fragment: bool,
    /// Something has come whole since the start or the last loss. Until then, the tail of a NAL unit is no surprise.
    is_in_step: bool,
    pub events: VecDeque<Event>,
}

impl Assembler {
    pub fn new(stream: &Stream) -> Self {
        Self {
            codec: stream.codec,
            payload_type: stream.payload_type,
            clock_rate: stream.clock_rate,
            next_sequence: None,
            stamp: None,
            unit: Vec::new(),
            is_in_fragment: false,
            is_in_step: false,
            events: VecDeque::from([Event::Parameters(stream.parameter_sets.clone())]),
        }
    }

    /// Takes the next packet. One that cannot be read shows as a gap when its successor comes.
    pub fn accept(&mut self, bytes: &[u8]) {
        let Some(packet) = Packet::parse(bytes) else { return };
        if self.next_sequence.replace(packet.sequence.wrapping_add(1)).is_some_and(|next| next != packet.sequence) {
            self.lose();
        }
        if packet.payload_type != self.payload_type || packet.payload.is_empty() {
            return;
        }
        let (last, ticks) = self.stamp.unwrap_or((packet.stamp, 0));
        if packet.stamp != last {
            self.finish();
        }
        self.stamp = Some((packet.stamp, ticks.saturating_add((packet.stamp.wrapping_sub(last) as i32).into())));
        if self.add(packet.payload).is_err() || self.unit.len() > MAX_UNIT_BYTES {
            self.lose();
        } else if packet.ends_unit {
            self.finish();
        }
    }

    /// The unit that is growing, and those that wait.
    pub fn held_bytes(&self) -> usize {
        let bytes = |event: &Event| if let Event::Unit { bytes, .. } = event { bytes.len() } else { 0 };
        self.unit.len() + self.events.iter().map(bytes).sum::<usize>()
    }

    fn add(&mut self, payload: &[u8]) -> Result<(), Damaged> {
        let (header, mut body) = payload.split_at_checked(self.codec.header_bytes()).ok_or(Damaged)?;
        let kind = if self.codec == Codec::H264 { header[0] & 0x1f } else { header[0] >> 1 & 0x3f };
        match (self.codec, kind) {
            (Codec::H264, 28) | (Codec::H265, 49) => return self.add_fragment(header, body),
            _ if self.is_in_fragment => return Err(Damaged),
            (Codec::H264, 24) | (Codec::H265, 48) => {
                while !body.is_empty() {
                    append_nal(&mut self.unit, prefixed(&mut body, 2)?);
                }
            }
            (Codec::H264, 25..=29) | (Codec::H265, 50) => return Err(Damaged),
            _ => append_nal(&mut self.unit, payload),
        }
        self.is_in_step = true;
        Ok(())
    }

    fn add_fragment(&mut self, header: &[u8], body: &[u8]) -> Result<(), Damaged> {
        let (flags, data) = body.split_first().ok_or(Damaged)?;
        match (flags & 0x80 != 0, self.is_in_fragment, header) {
            (true, false, [first]) => append_nal(&mut self.unit, &[first & 0xe0 | flags & 0x1f]),
            (true, false, [first, second]) => {
                append_nal(&mut self.unit, &[first & 0x81 | (flags & 0x3f) << 1, *second])
            }
            (false, true, _) => {}
            (false, false, _) if !self.is_in_step => return Ok(()),
            _ => return Err(Damaged),
        }
        self.unit.extend_from_slice(data);
        (self.is_in_fragment, self.is_in_step) = (flags & 0x40 == 0, true);
        Ok(())
    }

    fn finish(&mut self) {
        if self.is_in_fragment {
            self.lose();
        } else if !self.unit.is_empty() {
            let time = self.stamp.map(|(_, ticks)| microseconds(ticks.into(), self.clock_rate));
            self.events.push_back(Event::Unit { bytes: std::mem::take(&mut self.unit), time, is_shown: true });
        }
    }

    fn lose(&mut self) {
        (self.unit, self.is_in_fragment, self.is_in_step) = (Vec::new(), false, false);
        self.events.push_back(Event::Damage);
    }
}
